"""Published models against transformers. `make test-slow` runs all but the first."""

import jax
import numpy as np
import pytest
from PIL import Image

import jnd
from jnd import io, models
from jnd.__main__ import main
from tests.support.hub import downloaded
from tests.support.shared import shared
from tests.support.tiny_transformers import torch, transformers

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = ["The capital of France is", "Snow is white, and grass is usually a shade of"]
run = jax.jit(lambda model, *inputs: model(*inputs))


def both(name, auto):
    downloaded(name)
    theirs = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32)
    return models.pretrained(name, dtype=jnd.float32), theirs.requires_grad_(False)


@pytest.mark.parametrize(
    "name, auto",
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification"),
                ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
                ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM"),
                (SENTIMENT, "AutoModelForSequenceClassification"),
                ("FacebookAI/roberta-base", "AutoModelForMaskedLM"),
            ]
        ),
    ],
)
def test_encoders(name, auto):
    model, theirs = both(name, auto)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    long = " ".join(TEXTS * 20)
    assert model.tokenizer.encode(long).ids == tokenizer(long).input_ids
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    got = run(model, inputs.input_ids.numpy(), inputs.attention_mask.numpy())
    np.testing.assert_allclose(got, theirs(**inputs)[0], rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", CHAT])
def test_language_models(name, tmp_path):
    model, theirs = both(name, "AutoModelForCausalLM")
    prompts = [model.tokenizer.encode(text).ids for text in TEXTS]
    for prompt, got in zip(prompts, models.generate(model, prompts, 40), strict=True):
        want = theirs.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)
        assert got.tolist() == want[0].tolist()
    np.testing.assert_allclose(run(model, want.numpy()), theirs(want).logits, rtol=0, atol=1e-3)
    model.save_pretrained(tmp_path)
    writer = transformers.pipeline("text-generation", str(tmp_path))
    text = writer(TEXTS[1], max_new_tokens=40, do_sample=False)[0]["generated_text"]
    assert text == model.tokenizer.decode(got.tolist())


@pytest.mark.slow
def test_a_chat(capsys, monkeypatch):
    monkeypatch.setattr(jnd, "tune_cpu", lambda: False)
    monkeypatch.setattr("jnd.__main__.keep_programs", lambda: None)
    model, theirs = both(CHAT, "AutoModelForCausalLM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    messages = [{"role": "user", "content": "Say 'café' in Chinese."}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    assert model.chat_ids(messages) == inputs.input_ids[0].tolist()
    reply = theirs.generate(**inputs, max_new_tokens=30)[0, inputs.input_ids.shape[1] :]
    assert not main(["generate", messages[0]["content"], "--dtype=float32", "--max-new-tokens=30"])
    assert capsys.readouterr().out == tokenizer.decode(reply, skip_special_tokens=True) + "\n"


@pytest.mark.slow
def test_dinov2():
    model, theirs = both("facebook/dinov2-small", "AutoModel")
    photo = shared("data/photos/china.jpg")
    processor = transformers.BitImageProcessorPil.from_pretrained("facebook/dinov2-small")
    x = processor(Image.open(photo), return_tensors="pt").pixel_values
    np.testing.assert_allclose(model.preprocess(photo), x, atol=1e-5)
    np.testing.assert_allclose(run(model, x.numpy()), theirs(x)[0], rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5(name):
    model, theirs = both(name, "AutoModelForSeq2SeqLM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [
        f"translate English to German: {TEXTS[1]} green.",
        f"summarize: {'. '.join(TEXTS * 9)}",
    ]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    for beams in (1, 4):
        want = theirs.generate(**inputs, max_new_tokens=32, num_beams=beams)
        got = models.generate(model, model.tokenize(prompts), 32, num_beams=beams)
        assert model.detokenize(got) == tokenizer.decode(want, skip_special_tokens=True)
    got = run(model, inputs.input_ids.numpy(), inputs.attention_mask.numpy(), want.numpy())
    np.testing.assert_allclose(got, theirs(**inputs, decoder_input_ids=want).logits, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "repeats, settings",
    [
        (1, {}),
        (1, {"num_beams": 3}),
        (1, {"language": "de", "task": "translate"}),
        (5, {}),
        (4, {"num_beams": 2}),
    ],
)
def test_whisper(repeats, settings):
    model, theirs = both("openai/whisper-tiny", "WhisperForConditionalGeneration")
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    sound = np.tile(
        np.asarray(io.load_audio(shared("data/speech/jfk.flac"), 16000)[0]).mean(0), repeats
    )
    whole = {"truncation": False, "padding": "longest"} if repeats > 1 else {}
    inputs = processor(sound, sampling_rate=16000, return_tensors="pt", **whole)
    want = theirs.generate(**inputs, return_timestamps=repeats > 1, **settings)
    assert models.transcribe(model, sound, **settings) == processor.decode(
        want[0], skip_special_tokens=True
    )
