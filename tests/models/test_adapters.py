"""Adapters in both directions, against peft."""

import json

import jax
import numpy as np
import pytest

import jnd
from jnd import io, models, nn
from tests.support.reference import assert_close, randn
from tests.support.tiny_transformers import saved, torch, transformers

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KEY, IDS = jnd.random.key(0), np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
LLAMA, GPT2, BERT = "LlamaForCausalLM", "GPT2LMHeadModel", "BertForSequenceClassification"
VIT, RESNET = "ViTForImageClassification", "ResNetForImageClassification"


def base(folder, name):
    settings = {"tie_word_embeddings": True} if name == LLAMA else {}
    saved(folder / "base", name, **settings)
    x = randn(2, 3, 12, 12) if "Image" in name else IDS
    return getattr(transformers, name).from_pretrained(folder / "base"), x


def logits(model, x):
    if isinstance(model, nn.Layer):
        return jax.jit(lambda model: model(x))(model)
    return model.eval()(torch.tensor(x)).logits


def disturbed(model):
    rng = np.random.default_rng(0)
    moved = jax.tree.map(lambda p: rng.normal(p, 0.2).astype("f"), nn.parameters(model))
    return nn.merge(model, moved)


def written_by_peft(folder, name, **settings):
    theirs, x = base(folder, name)
    theirs = peft.get_peft_model(theirs, peft.LoraConfig(r=2, **settings))
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.2 * parameter.requires_grad * torch.randn_like(parameter)
    theirs.save_pretrained(folder / "adapter")
    return theirs, x


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            LLAMA,
            {
                "target_modules": "all-linear",
                "use_rslora": True,
                "lora_dropout": 0.1,
                "rank_pattern": {"q_proj": 3},
                "alpha_pattern": {"^model.layers.1.*": 5},
            },
        ),
        (LLAMA, {"target_modules": ["embed_tokens"]}),
        (LLAMA, {"target_modules": ["lm_head"], "modules_to_save": ["norm"]}),
        (LLAMA, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
        (LLAMA, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (
            LLAMA,
            {
                "target_modules": ["v_proj"],
                "modules_to_save": ["embed_tokens"],
                "ensure_weight_tying": True,
            },
        ),
        (GPT2, {"target_modules": ["c_attn", "wpe"], "modules_to_save": ["c_fc"], "bias": "all"}),
        (BERT, {"task_type": "SEQ_CLS", "bias": "lora_only"}),
        (VIT, {"target_modules": "all-linear", "modules_to_save": ["classifier"]}),
        (RESNET, {"target_modules": ["convolution"]}),
    ],
)
def test_what_peft_wrote_loads_and_is_written_back(tmp_path, name, settings):
    theirs, x = written_by_peft(tmp_path, name, **settings)
    ours = models.pretrained(tmp_path / "adapter")
    want = logits(theirs, x)
    assert_close(logits(ours, x), want, 1e-3)
    assert_close(logits(nn.merge_lora(ours), x), want, 1e-3)
    models.save_adapter(ours, tmp_path / "again")
    again = peft.PeftModel.from_pretrained(base(tmp_path, name)[0], tmp_path / "again")
    assert_close(logits(again, x).detach().numpy(), want, 1e-3)


@pytest.mark.parametrize(
    ("name", "globs", "trained"),
    [
        (LLAMA, ["*.q_proj", "*.embed_tokens"], []),
        (LLAMA, ["lm_head"], ["*.norm"]),
        (GPT2, [], []),
        (BERT, ["*.query"], ["classifier"]),
        (VIT, ["blocks"], ["fc"]),
    ],
)
def test_peft_loads_what_was_trained_here(tmp_path, name, globs, trained):
    theirs, x = base(tmp_path, name)
    ours = nn.lora(models.pretrained(tmp_path / "base"), *globs, rank=2, alpha=3, key=KEY)
    ours = disturbed(nn.set_trainable(ours, True, *trained) if trained else ours)
    models.save_adapter(ours, tmp_path / "adapter")
    want = logits(peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter"), x)
    assert_close(logits(ours, x), want, 1e-3)
    assert_close(logits(models.pretrained(tmp_path / "adapter"), x), want, 1e-3)


def test_a_new_head_comes_with_its_adapter(tmp_path):
    saved(tmp_path / "base", "BertModel")
    model = models.pretrained(tmp_path / "base", num_classes=3, key=jnd.random.key(7))
    model = disturbed(nn.lora(model, "*.value", rank=2, key=KEY))
    models.save_adapter(model, tmp_path / "adapter")
    auto = peft.AutoPeftModelForSequenceClassification
    want = logits(auto.from_pretrained(tmp_path / "adapter", num_labels=3), IDS)
    for each in (model, models.pretrained(tmp_path / "adapter")):
        assert_close(logits(each, IDS), want, 1e-3)


def test_a_quantised_base_takes_one(tmp_path):
    theirs, x = written_by_peft(
        tmp_path, LLAMA, target_modules=["q_proj", "lm_head"], lora_dropout=0.5
    )
    ours = models.pretrained(tmp_path / "adapter", bits=8)
    assert_close(logits(ours, x), logits(theirs, x), 0.2)
    with theirs.disable_adapter():
        assert_close(logits(nn.without_lora(ours), x), logits(theirs, x), 0.2)
    assert not np.allclose(nn.train(ours, x, key=KEY)[0], logits(ours, x), atol=0.01)


def test_what_is_not_supported_is_refused_by_name(tmp_path):
    written_by_peft(tmp_path, LLAMA)
    model, path = models.pretrained(tmp_path / "base"), tmp_path / "adapter/adapter_config.json"
    config = json.loads(path.read_text())
    odd = {"use_dora": True, "peft_type": "IA3", "init_lora_weights": "pissa", "next_idea": [1]}
    for field, value in odd.items():
        path.write_text(json.dumps(config | {field: value}))
        with pytest.raises(io.LoadError, match=field):
            models.load_adapter(model, path.parent)
    path.write_text(json.dumps(config))
    saved(tmp_path / "wider", LLAMA, hidden_size=32)
    with pytest.raises(io.LoadError, match=r"_proj is for the shape \(16, 16\)"):
        models.load_adapter(models.pretrained(tmp_path / "wider"), path.parent)
    with pytest.raises(io.LoadError, match="which this model lacks"):
        models.load_adapter(nn.Linear(2, 2, key=KEY), path.parent)
    with pytest.raises(FileNotFoundError, match="holds no adapter"):
        models.load_adapter(model, tmp_path / "base")
