"""The pretrained families, as ONNX at other sizes against transformers, and for accelerators."""

import jax
import numpy as np
import pytest

from jnd import models, nn
from tests.export.runtime import Written, assert_all_close
from tests.support.reference import randn
from tests.support.tiny_transformers import saved, torch


def text(batch, length):
    ids = np.random.default_rng(length).integers(3, 37, (batch, length))
    mask = np.arange(length) < length - np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype("int64")}


def pairs(batch, length):
    return text(batch, length) | {"decoder_input_ids": text(batch, length + 2)["input_ids"]}


def images(batch, _):
    return {"pixel_values": randn(batch, 3, 12, 12)}


def speech(batch, length):
    ids = text(batch, length)["input_ids"]
    return {"input_features": randn(batch, 5, 12), "decoder_input_ids": ids}


SHAPES = {
    "pixel_values": "batch, ...",
    "input_features": "batch, ...",
    "decoder_input_ids": "batch, n",
}


@pytest.mark.parametrize(
    ("name", "inputs", "settings"),
    [
        ("BertForTokenClassification", text, {}),
        ("RobertaForSequenceClassification", text, {}),
        ("DistilBertForMaskedLM", text, {}),
        ("GPT2LMHeadModel", text, {}),
        ("Qwen3ForCausalLM", text, {}),
        ("MistralForCausalLM", text, {"sliding_window": 4}),
        ("MixtralForCausalLM", text, {}),
        ("T5ForConditionalGeneration", pairs, {}),
        ("WhisperForConditionalGeneration", speech, {}),
        ("ViTForImageClassification", images, {}),
        ("Dinov2ForImageClassification", images, {}),
        ("ResNetForImageClassification", images, {}),
    ],
)
def test_family(tmp_path, name, inputs, settings):
    theirs, example, other = saved(tmp_path, name, **settings), inputs(2, 4), inputs(3, 7)
    shapes = [SHAPES.get(key, "batch, length") for key in example]
    model = models.pretrained(tmp_path)
    if inputs is images:
        written = Written(model, *example.values(), shapes=shapes)
    else:
        written = Written(model, **example, shapes=shapes)
    got = written(*other.values())
    assert_all_close(got, theirs(**{k: torch.tensor(x) for k, x in other.items()}).logits, 1e-3)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("MixtralForCausalLM", text),
        ("T5ForConditionalGeneration", pairs),
        ("WhisperForConditionalGeneration", speech),
    ],
)
def test_a_quantised_family_trains_on_accelerators(tmp_path, name, inputs):
    saved(tmp_path, name)
    key, batch = jax.random.key(0), inputs(2, 4)
    model = nn.lora(models.pretrained(tmp_path, bits=4), rank=2, key=key)
    step = jax.jit(nn.value_and_grad(lambda model: nn.train(model, **batch, key=key)[0].sum()))
    lowered = step.trace(model).lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "stablehlo.dot_general" in lowered and "@jnd_kernel" not in lowered
