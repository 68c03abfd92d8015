"""A tiny Whisper with random weights against transformers', from sound to text."""

import json

import numpy as np
import pytest

from jnd import models
from tests.support.tiny_transformers import saved, transformers

tokenizers = pytest.importorskip("tokenizers")

END, START, TRANSLATE, TRANSCRIBE, UNTIMED = 20, 21, 25, 26, 27
SETTINGS = {"eos_token_id": END, "pad_token_id": END, "decoder_start_token_id": START}
SOUND = np.random.default_rng(0).normal(size=45000).astype("f") * np.sin(
    np.arange(45000) / 900, dtype="f"
)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """It takes a second at once, and so has 51 timestamps."""
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"vocab_size": 79, "max_source_positions": 50, "max_target_positions": 16}
    saved(folder, "WhisperForConditionalGeneration", **sizes, **SETTINGS, tie_word_embeddings=False)
    own = {"lang_to_id": {"<|en|>": 22, "<|de|>": 23, "<|fr|>": 24}, "is_multilingual": True}
    own |= {"task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE}, "max_length": 16}
    own |= {"no_timestamps_token_id": UNTIMED, "max_initial_timestamp_index": 5}
    own |= {"suppress_tokens": list(range(START, UNTIMED)), "begin_suppress_tokens": [END]}
    own |= {"forced_decoder_ids": [[1, None], [2, TRANSCRIBE]]}
    (folder / "generation_config.json").write_text(json.dumps(SETTINGS | own))
    words = tokenizers.models.BPE({chr(97 + i): i for i in range(END)}, [])
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    processor = transformers.WhisperFeatureExtractor(feature_size=5, chunk_length=1)
    processor.save_pretrained(folder)
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    return models.pretrained(folder), theirs, processor


@pytest.mark.parametrize(
    "length, settings",
    [
        (9000, {}),
        (16000, {"language": "French", "task": "translate"}),
        (45000, {}),
        (30050, {"num_beams": 2}),
    ],
)
def test_the_text_is_that_of_transformers(whisper, length, settings):
    model, theirs, processor = whisper
    whole = {"truncation": False, "padding": "longest"} if length > 16000 else {}
    inputs = processor(SOUND[:length], sampling_rate=16000, return_tensors="pt", **whole)
    want = theirs.generate(**inputs, return_timestamps=length > 16000, **settings)[0].tolist()
    text = models.transcribe(model, SOUND[:length], **settings)
    assert text and text == "".join(chr(97 + token) for token in want if token < END)


def test_features_are_those_of_transformers_from_any_form_of_sound(whisper, tmp_path):
    model, _, processor = whisper
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", SOUND[:9000], 16000, "FLOAT")
    stereo = np.stack([SOUND[:9000] * 2, SOUND[:9000] * 0])
    want = processor(SOUND[:9000], sampling_rate=16000).input_features[0]
    got = model.preprocess(SOUND[:9000], tmp_path / "a.wav", (stereo, 16000))
    np.testing.assert_allclose(got, np.stack([want] * 3), atol=1e-4)


@pytest.mark.parametrize(
    "sound, options, message",
    [
        (np.zeros(99, np.int16), {}, "floats from -1 to 1"),
        (np.zeros((99, 2), "f"), {}, r"\(channels, time\)"),
        (np.full(99, np.nan), {}, "NaN"),
        (SOUND, {"language": "xx"}, "codes de en fr"),
    ],
)
def test_mistakes(whisper, sound, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        models.transcribe(whisper[0], sound, **options)
    with pytest.raises(ValueError, match=r"up to 1 s\. For longer ones, use models\.transcribe"):
        whisper[0].preprocess(SOUND)
