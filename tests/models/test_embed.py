"""`embed` against sentence-transformers."""

import json

import jax
import numpy as np
import pytest

from jnd import io, models
from tests.support.hub import downloaded
from tests.support.tiny_transformers import saved

tokenizers = pytest.importorskip("tokenizers")
library = pytest.importorskip("sentence_transformers")

RNG = np.random.default_rng(0)
WORDS = ["?", "<pad>", *"abcdefghij"]
TEXTS = [" ".join(RNG.choice([*WORDS, "A"], size)) for size in RNG.integers(1, 45, 60)]


def write(folder, architecture, modules, **own):
    saved(folder, architecture, num_hidden_layers=1, pad_token_id=1)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(WORDS, range(99), strict=False)), "?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    steps = [("Transformer", ""), *((kind, f"{i}_{kind}") for i, kind in enumerate(modules, 1))]
    files = {f"{path}/config.json": modules[kind] for kind, path in steps[1:]}
    files["tokenizer_config.json"] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
    }
    files["sentence_bert_config.json"] = {"max_seq_length": 30} | own
    files["modules.json"] = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(steps)
    ]
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents))


POOLING = {"word_embedding_dimension": 16}
DENSE = {
    "in_features": 32,
    "out_features": 5,
    "activation_function": "torch.nn.modules.activation.Tanh",
}


@pytest.mark.parametrize(
    "architecture, modules, own",
    [
        (
            "RobertaModel",
            {"Pooling": POOLING | {"pooling_mode_mean_tokens": True}, "Normalize": {}},
            {},
        ),
        (
            "DistilBertModel",
            {"Pooling": POOLING | {"pooling_mode": ["max", "cls"]}, "Dense": DENSE},
            {"do_lower_case": True},
        ),
        ("LlamaModel", {"Pooling": POOLING | {"pooling_mode": ["weightedmean", "lasttoken"]}}, {}),
        ("T5EncoderModel", {"Pooling": POOLING | {"pooling_mode": "mean_sqrt_len_tokens"}}, {}),
    ],
)
def test_vectors_are_those_of_sentence_transformers(tmp_path, architecture, modules, own):
    write(tmp_path, architecture, modules, **own)
    if "Dense" in modules:
        weights = {"linear.weight": RNG.random((5, 32), "f") / 9, "linear.bias": RNG.random(5, "f")}
        io.save(tmp_path / "2_Dense" / "model.safetensors", weights)
    want = library.SentenceTransformer(str(tmp_path)).encode(TEXTS, prompt="b ")
    models.pretrained(tmp_path).save_pretrained(tmp_path / "again")
    got = models.embed(models.pretrained(tmp_path / "again"), TEXTS, prompt="b ")
    np.testing.assert_allclose(got, want, atol=2e-4)


def test_a_published_model_and_few_compilations(caplog):
    downloaded(name := "sentence-transformers/all-MiniLM-L6-v2")
    model, texts = models.pretrained(name), ["A cat.", "", "Two dogs run. " * 99, *TEXTS[:9]]
    want = library.SentenceTransformer(name).encode(texts)
    with jax.log_compiles():
        np.testing.assert_allclose(models.embed(model, texts), want, atol=1e-4)
        np.testing.assert_allclose([models.embed(model, text) for text in texts], want, atol=1e-4)
    assert 0 < caplog.text.count("Compiling jit(hidden)") <= 4
    assert models.embed(model, []).shape == (0, 384)
