"""From speech to text."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jnd.models._families.whisper import Whisper
from jnd.models._generation.generate import generate
from jnd.models._generation.settings import merged


def transcribe(
    model: Whisper,
    audio: Any,
    *,
    language: str | None = None,
    task: str | None = None,
    **settings: Any,
) -> str:
    """The text of a recording of any length.

    Beyond 30 s, the model marks the time of each phrase, and each further stretch begins where the
    last whole phrase ended.

    Args:
        model: A `Whisper`.
        audio: An audio file, `(samples, rate)` as from `io.load_audio`, or samples at 16 kHz.
            Samples are `(time,)` or `(channels, time)`, and channels are averaged.
        language: A code such as "fr", or its name. By default it is told from the first 30 s.
        task: "transcribe", or "translate" for a text in English.
        **settings: Those of `generate`, such as `num_beams`.

    >>> model = jnd.models.pretrained("openai/whisper-tiny")  # doctest: +SKIP
    >>> jnd.models.transcribe(model, "speech.flac", language="en")  # doctest: +SKIP
    ' And so my fellow Americans ask not what your country can do for you...'
    """
    chosen = {name: x for name, x in {"language": language, "task": task}.items() if x is not None}
    tokens = [token for part in stretches(model, audio, settings | chosen) for token in part]
    return str(model.detokenize(tokens))


def stretches(model: Whisper, audio: Any, settings: dict[str, Any]) -> Iterator[list[int]]:
    """The tokens of the words, for one stretch of sound after another."""
    if not isinstance(model, Whisper):
        raise TypeError(f"transcribe takes a Whisper, got a {type(model).__name__}")
    if odd := settings.keys() & {"details", "cache", "num_return_sequences"}:
        raise TypeError(f"transcribe gives one text, and takes no {min(odd)}=: use generate")
    steps, _ = model._log_mel(), model.tokenizer  # Its absence should not wait for the end.
    features = steps.features(samples := steps.samples(audio))
    own = merged(model, settings)
    first_time = own.get("no_timestamps_token_id", model.config.vocab_size) + 1
    ends = np.ravel(own.get("eos_token_id", ())).tolist()
    settings = {"max_length": own.get("max_length", model.max_length)} | settings
    if features.shape[1] > steps.frames:
        settings["return_timestamps"] = True
    start, prompt = 0, dict[str, Any]()
    while start < features.shape[1] and len(samples):
        stretch = features[:, start : start + steps.frames]
        stretch = np.pad(stretch, ((0, 0), (0, steps.frames - stretch.shape[1])))
        made = generate(model, {"input_features": stretch, **prompt}, details=True, **settings)
        tokens, begin = made.ids.tolist(), len(made.ids) - len(made.log_probs)
        prompt = {"decoder_input_ids": tokens[:begin]}  # The language is told only once.
        tokens, reached = _whole_phrases([t for t in tokens[begin:] if t not in ends], first_time)
        yield [token for token in tokens if token < first_time]
        start += 2 * reached or steps.frames


def _whole_phrases(tokens: list[int], first_time: int) -> tuple[list[int], int]:
    """The tokens to keep, and the timestamp at which they end, or 0 if they cover the stretch."""
    is_time = [token >= first_time for token in tokens]
    pairs = [i for i in range(len(tokens) - 1) if is_time[i] and is_time[i + 1]]
    if not pairs or is_time[-2:] == [False, True]:
        return tokens, 0
    return tokens[: pairs[-1]], tokens[pairs[-1]] - first_time
