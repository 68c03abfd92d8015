"""Each family against transformers: values, gradients, and the folders that both read."""

import dataclasses
import pickle

import jax
import numpy as np
import optax
import pytest

import jnd
from jnd import io, models, nn, training
from tests.support.reference import assert_close, randn
from tests.support.tiny_transformers import saved, torch, transformers

KEY = jnd.random.key(0)
IDS = np.random.default_rng(0).integers(2, 37, (2, 9))
MASK = (np.arange(9) < np.array([[9], [6]])).astype(int)
PADDED = {"input_ids": np.where(MASK, IDS, 1), "attention_mask": MASK}
TYPED = PADDED | {"token_type_ids": IDS % 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE = {"rope_theta": 50.0, "original_max_position_embeddings": 20}
ONE = {"num_hidden_layers": 1}
CASES = [
    ("GPT2LMHeadModel", {}, PADDED | {"position_ids": np.arange(9)[None] + np.array([[0], [3]])}),
    (
        "GPT2Model",
        {"n_inner": 20, "activation_function": "relu", "layer_norm_epsilon": 0.1}
        | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
        {"input_ids": IDS},
    ),
    (
        "LlamaForCausalLM",
        {"num_key_value_heads": 2, "tie_word_embeddings": True, "head_dim": 12, "pad_token_id": 1}
        | {"rope_parameters": LLAMA3 | ROPE},
        PADDED,
    ),
    (
        "LlamaModel",
        {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"}
        | {"rms_norm_eps": 0.1, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
        {"input_ids": IDS},
    ),
    ("MistralForCausalLM", {"sliding_window": 3}, PADDED),
    ("LlamaForSequenceClassification", ONE | {"num_labels": 1, "pad_token_id": 1}, PADDED),
    ("GPT2ForSequenceClassification", {"n_layer": 1}, {"inputs_embeds": randn(1, 5, 16)}),
    (
        "Qwen2ForCausalLM",
        {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
        {"input_ids": IDS},
    ),
    (
        "Qwen3ForCausalLM",
        {"attention_bias": True, "rope_parameters": {"rope_type": "yarn", "factor": 2.0} | ROPE},
        PADDED,
    ),
    ("MixtralForCausalLM", ONE | {"sliding_window": 4}, PADDED),
    ("Qwen3MoeForCausalLM", {"mlp_only_layers": [0], "moe_intermediate_size": 12}, PADDED),
    ("DistilBertForMaskedLM", {"activation": "relu"}, PADDED),
    ("DistilBertForSequenceClassification", {"num_labels": 3}, PADDED),
    (
        "T5ForConditionalGeneration",
        {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6},
        PADDED | {"decoder_input_ids": IDS[::-1].copy(), "decoder_attention_mask": MASK},
    ),
    (
        "T5ForConditionalGeneration",
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_layers": 1},
        {"input_ids": IDS, "labels": np.where(MASK, IDS, -100)[:, 2:]},
    ),
    ("T5EncoderModel", {"num_layers": 1}, {"input_ids": np.resize(IDS, (1, 140))}),
    (
        "WhisperForConditionalGeneration",
        {},
        {"input_features": randn(2, 5, 12), "decoder_input_ids": IDS},
    ),
    ("BertModel", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}, TYPED),
    ("BertForSequenceClassification", {"num_labels": 3, "num_hidden_layers": 1}, TYPED),
    ("BertForMaskedLM", {"num_hidden_layers": 1}, PADDED),
    ("BertForQuestionAnswering", {"num_hidden_layers": 1}, {"input_ids": IDS}),
    ("RobertaForSequenceClassification", {"num_labels": 1}, PADDED),
    ("RobertaForMaskedLM", {"tie_word_embeddings": False, "num_hidden_layers": 1}, PADDED),
    ("XLMRobertaForTokenClassification", {"num_labels": 5, "num_hidden_layers": 1}, PADDED),
    ("Dinov2Model", {"use_swiglu_ffn": True, "qkv_bias": False}, randn(2, 3, 9, 22)),
    (
        "Dinov2ForImageClassification",
        {"num_labels": 3, "mlp_ratio": 2, "num_channels": 1, "use_mask_token": False},
        randn(2, 1, 12, 12),
    ),
]


def call(model, inputs, convert=lambda x: x):
    if isinstance(inputs, dict):
        return model(**{name: convert(x) for name, x in inputs.items()})
    return model(convert(inputs))


def output_of(theirs, inputs):
    result = call(theirs, inputs, torch.tensor)
    return (
        torch.stack(result[:2], -1) if "start_logits" in result else result.get("logits", result[0])
    )


@pytest.mark.parametrize("architecture, settings, inputs", CASES, ids=[case[0] for case in CASES])
def test_values_gradients_and_saving(tmp_path, architecture, settings, inputs):
    theirs = saved(tmp_path / "theirs", architecture, **settings)
    model = models.pretrained(tmp_path / "theirs")
    want = output_of(theirs, inputs)
    slope = randn(*want.shape)
    want.backward(torch.tensor(slope))

    def score(model):
        y = call(model, inputs)
        return (y * slope).sum(), y

    (_, got), grads = jax.jit(nn.value_and_grad(score, has_aux=True))(model)
    assert_close(got, want)
    expected = dict(theirs.named_parameters(remove_duplicate=False))
    for name, grad in nn.state_dict(grads).items():
        their = expected[name].grad
        their = torch.zeros(grad.shape) if their is None else their
        assert_close(grad, their.T if ".c_" in name and their.ndim == 2 else their, 1e-3, name)

    model.save_pretrained(tmp_path / "ours")
    again, report = type(theirs).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values()) and again.config.architectures == [architecture]
    assert_close(got, output_of(again, inputs))
    jax.tree.map(
        np.testing.assert_array_equal,
        *map(nn.state_dict, (model, models.pretrained(tmp_path / "ours"))),
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, saved(folder, "LlamaForCausalLM", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, saved(folder, "BertForMaskedLM", num_hidden_layers=1)


def test_shards_dtypes_and_places(llama, tmp_path):
    theirs = type(llama[1]).from_pretrained(llama[0], dtype=torch.bfloat16)
    theirs.save_pretrained(tmp_path, max_shard_size=2000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert {x.dtype for x in jax.tree.leaves(models.pretrained(tmp_path))} == {
        np.dtype(jnd.bfloat16)
    }
    asked = []
    model = models.pretrained(
        tmp_path, dtype=jnd.float32, device=lambda name, _: asked.append(name)
    )
    assert "model.layers.1.mlp.up_proj.weight" in asked
    assert model.lm_head.weight.data is model.model.embed_tokens.weight.data
    assert_close(model.lm_head.weight, theirs.lm_head.weight.float())
    # Whichever form is written last is the one that is read.
    for value, shard_bytes in [(1.0, None), (2.0, 3000), (3.0, None)]:
        nn.map_parameters(lambda _, p, value=value: 0 * p + value, model).save_pretrained(
            tmp_path, shard_bytes=shard_bytes
        )
        assert type(theirs).from_pretrained(tmp_path).model.norm.weight[0] == value


def test_a_key_alone_draws_fresh_weights_without_reading_any(llama, tmp_path):
    (tmp_path / "config.json").write_bytes((llama[0] / "config.json").read_bytes())
    state = nn.state_dict(models.pretrained(tmp_path, key=KEY))
    first, second = (np.asarray(state[f"model.layers.{i}.mlp.up_proj.weight"]) for i in (0, 1))
    assert first.std() == pytest.approx(0.02, rel=0.15) and (first != second).all()
    assert (np.asarray(state["model.norm.weight"]) == 1).all()


def test_a_new_head_keeps_the_body_and_trains_with_dropout(bert, tmp_path):
    folder, theirs = bert
    model = models.pretrained(folder, num_classes=3, key=KEY)
    assert_close(jax.jit(type(model).features)(model, IDS), theirs.bert(torch.tensor(IDS))[0])
    train = jax.jit(lambda seed: nn.train(model, IDS, key=jnd.random.key(seed))[0])
    assert train(0).shape == (2, 3) and (train(0) != train(1)).all()
    model.save_pretrained(tmp_path)
    again = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_close(jax.jit(lambda: model(IDS))(), again(torch.tensor(IDS)).logits)
    assert "pooler" not in vars(models.pretrained(folder, head="none"))
    with pytest.raises(io.LoadError, match=r"(?s)classifier\.weight.*pass key="):
        models.pretrained(folder, head="token")
    with pytest.raises(ValueError, match=r"no longer fits its config, at classifier"):
        model.replace(classifier=nn.Linear(16, 4, key=KEY)).save_pretrained(tmp_path)


def test_the_keys_of_older_files(bert, tmp_path):
    folder, theirs = bert
    state = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in theirs.state_dict().items()
    }
    state |= {
        "bert.embeddings.position_ids": torch.arange(40),
        "cls.seq_relationship.bias": torch.ones(2),
    }
    torch.save(state, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_bytes(b"\xef\xbb\xbf" + (folder / "config.json").read_bytes())
    old, new = (nn.state_dict(models.pretrained(each)) for each in (tmp_path, folder))
    jax.tree.map(np.testing.assert_array_equal, old, new)


def test_two_loads_and_a_pickle_share_a_compiled_program(llama):
    first, second = (models.pretrained(llama[0]) for _ in "12")
    trees = {jax.tree.structure(m) for m in (first, second, pickle.loads(pickle.dumps(first)))}
    assert len(trees) == 1


def test_merged_adapters_save_as_a_plain_model(llama, tmp_path):
    model = nn.lora(models.pretrained(llama[0]), "*.q_proj", "lm_head", rank=2, key=KEY)
    model = nn.merge(model, jax.tree.map(lambda p: p + 0.1, nn.parameters(model)))
    with pytest.raises(ValueError, match="merge_lora"):
        model.save_pretrained(tmp_path)
    nn.merge_lora(model).save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(jax.jit(lambda m: m(IDS))(model), theirs(torch.tensor(IDS)).logits)


def test_packed_texts_do_not_see_each_other(llama):
    model, texts = models.pretrained(llama[0]), [IDS[:1, :4], IDS[:1, 4:7]]
    want = torch.cat([llama[1](torch.tensor(text)).logits for text in texts], 1)
    positions, mask = np.array([[0, 1, 2, 3, 0, 1, 2, 0, 0]]), np.array([[1] * 7 + [0] * 2])
    run = jax.jit(lambda *inputs: model(*inputs))
    assert_close(run(IDS[:1], mask, positions)[:, :7], want)
    assert_close(run(IDS[:1], None, positions)[:, :7], want)
    # Padding in the middle of a text begins no new one.
    mask, positions = (
        np.array([[1, 1, 0, 0, 1, 1, 0, 0, 0]]),
        np.array([[0, 1, 0, 0, 2, 3, 0, 0, 0]]),
    )
    want = llama[1](torch.tensor(IDS[:1, [0, 1, 4, 5]])).logits
    assert_close(run(IDS[:1], mask, positions)[:, 4:6], want[:, 2:])


def test_a_head_that_differs_from_the_table_is_not_tied(tmp_path):
    theirs = saved(tmp_path, "LlamaForCausalLM", **ONE)
    model = models.pretrained(tmp_path, config={"tie_word_embeddings": True})
    assert_close(model.lm_head.weight, theirs.lm_head.weight)


def test_the_balancing_loss_is_that_of_transformers(tmp_path):
    theirs = saved(
        tmp_path, "MixtralForCausalLM", output_router_logits=True, router_aux_loss_coef=0.5
    )
    want = 0.5 * call(theirs, PADDED, torch.tensor).aux_loss
    want.backward()

    def loss(model):
        return nn.train_with_losses(model, **PADDED)[2]["balance"]

    got, grads = jax.jit(nn.value_and_grad(loss))(models.pretrained(tmp_path))
    assert_close(got, want)
    assert_close(grads.model.layers[0].mlp.gate.weight, theirs.model.layers[0].mlp.gate.weight.grad)


def test_fit_trains_an_encoder_decoder_on_its_labels(tmp_path):
    theirs = saved(tmp_path, "T5ForConditionalGeneration", num_layers=1, dropout_rate=0.0)
    batch = PADDED | {"labels": np.where(MASK, IDS, -100)[::-1].copy()}
    state = training.TrainState.create(models.pretrained(tmp_path), optax.sgd(0.1), key=KEY)
    _, history = training.fit(state, batch, batch_size=2, progress=False)
    assert history["loss"] == [pytest.approx(call(theirs, batch, torch.tensor).loss.item(), 1e-4)]


def test_mistakes(bert, llama):
    model = models.pretrained(bert[0])
    with pytest.raises(ValueError, match="positions for 40 tokens, got 41"):
        model(np.ones((1, 41), int))
    with pytest.raises(TypeError, match=r"model\.tokenize"):
        model("hello")
    with pytest.raises(ValueError, match=r"mask must have shape \(2, 9\)"):
        jax.eval_shape(model, IDS, MASK[:, :5])
    with pytest.raises(FileNotFoundError, match=r"without a tokenizer\.json"):
        _ = model.tokenizer
    with pytest.raises(ValueError, match="needs a classifying head"):
        models.pretrained(llama[0], head="lm", num_classes=2, key=KEY)
    with pytest.raises(ValueError, match="revision= is for a Hugging Face repository"):
        models.pretrained(llama[0], revision="main")
    with pytest.raises(TypeError, match=r"must be a models\.LlamaConfig"):
        models.Llama(model.config, key=KEY)
    with pytest.raises(ValueError, match="hidden_size must be int"):
        dataclasses.replace(model.config, hidden_size=16.0)
