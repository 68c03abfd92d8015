import json

import jax
import numpy as np
import pytest

import jnd
from jnd import models, nn
from jnd.models._generation import rows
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
    (folder / "generation_config.json").write_text(json.dumps(settings | {"guidance_scale": 3}))
    with pytest.raises(ValueError, match="'guidance_scale', which generate cannot apply"):
        models.generate(models.pretrained(folder), PROMPTS, 12)
    got = models.generate(models.pretrained(folder), PROMPTS, 12, guidance_scale=None)
    assert [row.tolist() for row in got] == want


@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 2, "forced_eos_token_id": 7, "forced_bos_token_id": 9},
        {"encoder_no_repeat_ngram_size": 1, "begin_suppress_tokens": list(range(20))},
        {"encoder_repetition_penalty": 1.7, "suppress_tokens": list(range(9, 30))},
        {"bad_words_ids": [[a, b] for a in range(37) for b in range(a)] + [[36]]},
        {"sequence_bias": [[[5], 1.5], [[5, 6], 9.0], [[5, 6, 5], -9.0]], "max_length": 44},
        {"eos_token_id": list(range(15)), "min_new_tokens": 4},
        {"eos_token_id": [2], "exponential_decay_length_penalty": [2, 1.6], "min_length": 9},
        {"num_beams": 3, "eos_token_id": [4, 8, 30], "length_penalty": 2.0},
        {"num_beams": 3, "eos_token_id": list(range(9)), "early_stopping": True},
        {"num_beams": 3, "eos_token_id": list(range(9)), "early_stopping": "never"}
        | {"repetition_penalty": 1.3, "renormalize_logits": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_each_setting_gives_the_tokens_of_transformers(mistral, settings):
    model, theirs, _ = mistral
    want = [their_tokens(theirs, prompt, 10, **settings) for prompt in PROMPTS]
    assert [row.tolist() for row in models.generate(model, PROMPTS, 10, **settings)] == want


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3, "num_return_sequences": 2}])
def test_log_probabilities_are_the_models_own(mistral, settings):
    model, theirs, _ = mistral
    made = models.generate(model, PROMPTS, 4, details=True, repetition_penalty=2.0, **settings)
    assert len(made.ids) == 3 * settings.get("num_return_sequences", 1)
    for ids, log_probs in zip(made.ids, made.log_probs, strict=True):
        want = theirs(torch.tensor([ids.tolist()])).logits[0, -5:-1].log_softmax(1).detach()
        np.testing.assert_allclose(log_probs, want[range(4), ids.tolist()[-4:]], atol=1e-4)


def test_a_rule_of_ones_own_sees_the_tokens_so_far(mistral):
    def count_on(logits, tokens, lengths):
        last = jnd.take_along_axis(tokens, lengths[:, None] - 1, axis=1)
        return jnd.where(jnd.arange(37)[None] == (last + 1) % 37, logits, -np.inf)

    got = models.generate(mistral[0], PROMPTS, 3, rules=[count_on])
    assert [row.tolist()[-3:] for row in got] == [
        [(p[-1] + i) % 37 for i in (1, 2, 3)] for p in PROMPTS
    ]
    with pytest.raises(FloatingPointError, match="left no token"):
        models.generate(mistral[0], PROMPTS, 3, suppress_tokens=range(37))


def test_stop_strings_end_a_row_with_the_token_that_completes_them():
    tokenizers = pytest.importorskip("tokenizers")

    def count_on(ids):
        return nn.functional.one_hot((ids + 1) % 5, 5).astype(float)

    count_on.tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(["a", "bc", "d", "ef", "g"])})
    )
    count_on.tokenizer.decoder = tokenizers.decoders.Fuse()
    got = models.generate(count_on, [[0], [1, 2, 3]], 9, stop_strings="cde")
    assert [row.tolist() for row in got] == [[0, 1, 2, 3], [1, 2, 3, 4, 0, 1, 2, 3]]


@pytest.mark.parametrize("beams", [1, 3])
def test_an_encoder_decoder_gives_the_tokens_of_transformers(tmp_path, beams):
    theirs = saved(tmp_path, "T5ForConditionalGeneration", num_layers=1, tie_word_embeddings=False)
    mask = np.array([np.arange(35) < len(prompt) for prompt in PROMPTS])
    inputs = {"input_ids": np.zeros(mask.shape, int), "attention_mask": mask.astype(int)}
    inputs["input_ids"][mask] = np.concatenate(PROMPTS)
    settings = {
        "num_beams": beams,
        "no_repeat_ngram_size": 1,
        "eos_token_id": [5, 6, 7, 8],
        "pad_token_id": 1,
    }
    want = theirs.generate(**jax.tree.map(torch.tensor, inputs), max_new_tokens=9, **settings)
    assert (
        models.generate(models.pretrained(tmp_path), inputs, 9, **settings).tolist()
        == want.tolist()
    )


@pytest.fixture
def little_room(monkeypatch):
    """So that a few tokens make the cache grow."""
    monkeypatch.setattr(rows, "_ROOM", 8)
    monkeypatch.setattr(rows, "_LITTLE_ROOM", 8)


@pytest.mark.parametrize("window", [None, 20])
def test_the_cache_grows_with_the_tokens_and_holds_only_a_window(tmp_path, little_room, window):
    theirs = saved(tmp_path, "MistralForCausalLM", num_hidden_layers=1, sliding_window=window)
    model, want = models.pretrained(tmp_path), their_tokens(theirs, PROMPTS[2], 40)
    assert models.generate(model, PROMPTS[2], 40).tolist() == want
    assert model.init_cache(1, 999)[0].keys.shape[2] == (window or 999)
    short = models.generate(model, PROMPTS[2], 10**6, stop_tokens=want[7], details=True)
    assert short.cache.size == 16


class Recurrent(nn.Layer):
    """Its state has the batch on its second axis, and with `slots` also depends on the length."""

    max_length = None

    def __init__(self, slots=False):
        self.tokens, self.head = nn.Embedding(37, 8, key=KEY), nn.Linear(8, 37, key=KEY)
        self.slots = slots

    def __call__(self, ids):
        return self.head(self.tokens(ids).cumsum(1).sin())

    def init_cache(self, batch, length):
        return {
            "sum": jnd.zeros((1, batch, 8)),
            "other": jnd.zeros((batch, length if self.slots else 1)),
        }

    def decode(self, ids, positions, cache):
        sums = cache["sum"][0][:, None] + self.tokens(ids).cumsum(1)
        return self.head(sums.sin()), cache | {"sum": sums[:, -1][None]}


@pytest.mark.parametrize("slots, beams", [(False, 1), (True, 1), (False, 2)])
def test_a_recurrent_state_sees_each_token_once(little_room, slots, beams):
    model, prompts = Recurrent(slots), [PROMPTS[2] * 2, PROMPTS[2]]
    want = models.generate(lambda ids: model(ids), prompts, 25, num_beams=beams)
    got = models.generate(model, prompts, 25, num_beams=beams)
    assert [row.tolist() for row in got] == [row.tolist() for row in want]


@pytest.mark.parametrize("kind", ["window", "slots", "state"])
def test_a_kept_cache_saves_reading_and_changes_nothing(mistral, tmp_path, monkeypatch, kind):
    if kind == "slots":
        saved(tmp_path, "GPT2LMHeadModel", n_layer=1, n_positions=64)
    model = {"window": mistral[0], "state": Recurrent()}.get(kind) or models.pretrained(tmp_path)
    *_, last = steps = list(models.stream(model, PROMPTS[1], 4, details=True))
    history = PROMPTS[1] + [int(step.ids[0]) for step in steps]
    starts, read = [], rows.Rows._read
    monkeypatch.setattr(rows.Rows, "_read", lambda *a: starts.append(a[2][0]) or read(*a))
    # The second goes back on the history, and the third shows that the cache is as it was.
    for prompt in ([*history, 1, 2], [*history[:20], 1, 2], [*history, 3, 4, 5, 6, 7, 8]):
        got = models.generate(model, prompt, 4, cache=last.cache)
        assert got.tolist() == models.generate(model, prompt, 4).tolist()
    assert starts[::2] == [38, 20 if kind == "slots" else 0, 38]
    with pytest.raises(ValueError, match="other weights"):
        models.generate(jax.tree.map(lambda x: x + 0, model), history, 1, cache=last.cache)


def test_other_lengths_and_settings_compile_the_model_no_more(mistral, caplog):
    models.generate(mistral[0], PROMPTS, 3, temperature=0.5, key=KEY)
    with jax.log_compiles():
        for length in (2, 17, 150):
            prompts = [[1] * length, [2], [3, 4]]
            models.generate(mistral[0], prompts, length % 7, temperature=length / 10, key=KEY)
    assert "Compiling jit(read)" not in caplog.text and "Compiling jit(steps)" not in caplog.text
    with jax.log_compiles():  # The name is the right one.
        models.generate(mistral[0], PROMPTS * 3, 3)
    assert "Compiling jit(steps)" in caplog.text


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
    "name, value, warper",
    [
        ("min_p", 0.3, "MinP"),
        ("typical_p", 0.5, "Typical"),
        ("epsilon_cutoff", 0.1, "Epsilon"),
        ("eta_cutoff", 0.3, "Eta"),
    ],
)
def test_other_cuts_keep_the_tokens_that_transformers_keeps(name, value, warper):
    want = getattr(transformers, f"{warper}LogitsWarper")(value)(None, torch.tensor(LOGITS)[None])
    drawn = models.generate(fixed, np.zeros((2000, 1), int), 3, key=KEY, **{name: value})
    assert (
        np.unique(np.asarray(drawn)[:, 1:]).tolist() == np.flatnonzero(want[0].isfinite()).tolist()
    )


@pytest.mark.parametrize(
    "ids, options, error, message",
    [
        ("hello", {}, TypeError, "model.tokenize"),
        (["a", "b"], {}, TypeError, "integer token ids"),
        ([[1], []], {}, ValueError, "one or more tokens"),
        ([[37]], {}, IndexError, "token 37"),
        ([[1]], {"temperature": 0.5}, ValueError, "needs key="),
        ([[1]], {"top_k": 5}, ValueError, "needs key="),
        ([[1]], {"top_p": 90, "key": KEY}, ValueError, "at most 1"),
        ([[1]], {"temperature": -1, "key": KEY}, ValueError, "0 or more"),
        ([[1]], {"num_beams": 2, "key": KEY}, ValueError, "takes no key="),
        ([[1]], {"num_beams": 2}, ValueError, "use generate"),
        ([[1]], {"no_repeat_ngram": 2}, TypeError, "try 'no_repeat_ngram_size'"),
        ([[1]], {"stop_strings": "a"}, FileNotFoundError, "tokenizer"),
        ({"input_ids": [1], "position_ids": [0]}, {}, TypeError, "position_ids"),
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
