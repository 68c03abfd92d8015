import json

import jax
import numpy as np
import pytest

import jnd
from jnd import models, nn
from tests.support.tiny_transformers import saved, torch, transformers

KEY = jnd.random.key(0)
RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(37, size=n).tolist() for n in (1, 35, 6)]


def their_tokens(theirs, prompt, count, **options):
    ids = torch.tensor([prompt])
    return theirs.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options
    )[0].tolist()


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    theirs = saved(folder, "MistralForCausalLM", sliding_window=5)
    return models.pretrained(folder), theirs, folder


def test_unequal_prompts_get_the_greedy_tokens_of_transformers(mistral):
    model, theirs, _ = mistral
    want = [their_tokens(theirs, prompt, 12) for prompt in PROMPTS]
    assert [row.tolist() for row in models.generate(model, PROMPTS, 12)] == want
    mask = np.array([np.arange(35) >= 35 - len(prompt) for prompt in PROMPTS])
    padded = np.zeros(mask.shape, int)
    padded[mask] = np.concatenate(PROMPTS)
    got = models.generate(model, padded, 12, attention_mask=mask)
    assert got[:, :35].tolist() == padded.tolist()
    assert got[:, 35:].tolist() == [row[-12:] for row in want]
    assert np.array(list(models.stream(model, PROMPTS, 12))).T.tolist() == got[:, 35:].tolist()


def test_a_table_of_positions_is_used_to_its_end_and_no_further(tmp_path):
    theirs = saved(tmp_path, "GPT2LMHeadModel", n_positions=43)
    model = models.pretrained(tmp_path)
    want = [their_tokens(theirs, prompt, 9) for prompt in PROMPTS]
    assert [row.tolist() for row in models.generate(model, PROMPTS, 9)] == want
    with pytest.raises(ValueError, match="max_new_tokens can be at most 9"):
        models.generate(model, PROMPTS, 10)


def test_stop_tokens_and_the_generation_config(mistral):
    model, theirs, folder = mistral
    stops = [their_tokens(theirs, prompt, 4, repetition_penalty=1.5)[-1] for prompt in PROMPTS]
    settings = {"eos_token_id": stops, "repetition_penalty": 1.5}
    want = [their_tokens(theirs, prompt, 12, **settings) for prompt in PROMPTS]
    got = models.generate(model, PROMPTS, 12, stop_tokens=stops, repetition_penalty=1.5)
    assert [row.tolist() for row in got] == want
    (folder / "generation_config.json").write_text(json.dumps(settings | {"num_beams": 3}))
    with pytest.warns(UserWarning, match="does not apply num_beams"):
        got = models.generate(models.pretrained(folder), PROMPTS, 12)
    assert [row.tolist() for row in got] == want


def test_other_lengths_and_settings_compile_the_model_no_more(mistral, caplog):
    models.generate(mistral[0], PROMPTS, 3)
    with jax.log_compiles():
        for length in (2, 17, 150):
            prompts = [[1] * length, [2], [3, 4]]
            models.generate(mistral[0], prompts, length % 7, temperature=length / 10, key=KEY)
    assert "Compiling jit(read)" not in caplog.text and "Compiling jit(logits)" not in caplog.text


class Own(nn.Layer):
    """A model with neither a cache nor a `max_length`, and a short table of positions."""

    def __init__(self):
        keys = jnd.random.split(KEY, 4)
        self.tokens, self.places = (
            nn.Embedding(37, 8, key=keys[0]),
            nn.Embedding(11, 8, key=keys[1]),
        )
        self.block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, key=keys[2])
        self.head = nn.Linear(8, 37, key=keys[3])

    def __call__(self, ids):
        x = self.tokens(ids) + self.places.weight[None, : ids.shape[1]]
        return self.head(self.block(x, is_causal=True))


def test_a_model_with_no_cache():
    model, ids = Own(), np.zeros((2, 11), np.int32)
    ids[0, :6], ids[1, :1] = PROMPTS[2], PROMPTS[0]
    run = jax.jit(lambda ids: model(ids).argmax(-1))
    for step in range(5):
        best = np.asarray(run(ids))
        ids[0, 6 + step], ids[1, 1 + step] = best[0, 5 + step], best[1, step]
    got = models.generate(model, [PROMPTS[2], PROMPTS[0]], 5)
    assert [row.tolist() for row in got] == [ids[0].tolist(), ids[1, :6].tolist()]
    assert models.generate(model, np.array(PROMPTS[2]), 0).tolist() == PROMPTS[2]


LOGITS = np.float32([0.3, 2, -1, 1.1, -np.inf, 1.6, 0, -0.4])


def fixed(ids):
    return jnd.broadcast_to(LOGITS, (*ids.shape, 8))


@pytest.mark.parametrize(
    "temperature, top_k, top_p",
    [(1.0, 0, 1.0), (0.5, 3, 1.0), (2.0, 0, 0.7), (1.5, 5, 0.8), (1.0, 1, 1.0), (1.0, 99, 1e-6)],
)
def test_samples_follow_the_distribution_of_transformers(temperature, top_k, top_p):
    scores = torch.tensor(LOGITS)[None] / temperature
    scores = transformers.TopKLogitsWarper(top_k or 8)(None, scores)
    want = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(1)[0].numpy()
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "key": KEY}
    drawn = np.asarray(models.generate(fixed, np.zeros((2000, 1), int), 3, **settings))[:, 1:]
    shares = np.bincount(drawn.ravel(), minlength=8) / drawn.size
    np.testing.assert_array_equal(shares > 0, want > 0)
    np.testing.assert_allclose(shares, want, atol=0.025)
    assert (drawn[:, 0] == drawn[:, 1]).mean() == pytest.approx((want**2).sum(), abs=0.04)


@pytest.mark.parametrize(
    "ids, options, error, message",
    [
        ("hello", {}, TypeError, "tokenizer.encode"),
        (["a", "b"], {}, TypeError, "integer token ids"),
        ([[1], []], {}, ValueError, "one or more tokens"),
        ([[37]], {}, IndexError, "token 37"),
        ([[1]], {"temperature": 0.5}, ValueError, "needs key="),
        ([[1]], {"top_k": 5}, ValueError, "needs key="),
        ([[1]], {"top_p": 90, "key": KEY}, ValueError, "at most 1"),
        ([[1]], {"temperature": -1, "key": KEY}, ValueError, "0 or more"),
        ([[1]], {"key": 0}, TypeError, "jnd.random.key"),
        ([[1]], {"attention_mask": [[1, 1]]}, ValueError, "shape of ids"),
    ],
)
def test_mistakes(mistral, ids, options, error, message):
    with pytest.raises(error, match=message):
        models.stream(mistral[0], ids, **options)


def test_a_changed_variable_is_read_and_an_index_out_of_range_is_named():
    def skipping(ids):
        return nn.functional.one_hot(ids + stride, 8).astype(float)

    for stride in (1, 2):
        assert models.generate(skipping, [0], 3).tolist() == [0, stride, 2 * stride, 3 * stride]
    tokens = models.stream(skipping, [0], 9)
    assert [next(tokens).item() for _ in range(3)] == [2, 4, 6]
    with pytest.raises(IndexError, match="index 8 is out of range: it must be from 0 to 7"):
        next(tokens)


def test_a_model_that_gives_no_logits_is_named():
    with pytest.raises(FloatingPointError, match="NaN for new token 1 of row 0"):
        models.generate(lambda ids: fixed(ids) * np.nan, [[1]])
    with pytest.raises(ValueError, match=r"must give logits \(N, T, vocabulary\)"):
        models.generate(lambda ids: fixed(ids)[:, -1], [[1]])
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda ids: models.generate(fixed, ids))(np.ones((1, 1), int))
    with pytest.raises(TypeError, match="repeat it along the batch"):
        jax.vmap(lambda key: models.generate(fixed, [[1]], key=key))(jax.random.split(KEY))


def test_a_live_model_of_transformers_gives_its_tokens():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.GPTNeoXConfig(
        **sizes, vocab_size=50, num_hidden_layers=1, use_cache=False, eos_token_id=None
    )
    torch.manual_seed(0)
    theirs = transformers.GPTNeoXForCausalLM(config).eval()
    ids = torch.tensor([[3, 1, 4, 1, 5], [2, 7, 1, 8, 2]])
    got = models.generate(jnd.porting.from_torch(theirs, ids), ids, 4)
    assert got.tolist() == theirs.generate(ids, max_new_tokens=4).tolist()
