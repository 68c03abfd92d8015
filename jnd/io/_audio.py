"""Loading audio."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jnd._core.array import Rank2, wrap
from jnd._core.errors import as_int
from jnd._core.extras import audio_library
from jnd.io._base.byte_reader import File, Source, open_source
from jnd.io._base.errors import LoadError
from jnd.io._base.lazy_array import Host
from jnd.io._base.limits import DEFAULT_LIMITS, Limits

_BLOCK, _LONGEST_OGG_PAGE = 1 << 18, 65307
# What a recorder that cannot go back writes in place of a WAV's length.
_UNKNOWN_LENGTH = 0x7FFF0000


def load_audio(
    path: File, rate: int | None = None, *, limits: Limits = DEFAULT_LIMITS
) -> tuple[Rank2, int]:
    """Read a sound as float32 `(channels, time)` from -1 to 1, with its samples per second.

    It needs the `audio` extra.

    Args:
        path: A path or a binary file: WAV, FLAC, OGG, MP3, or another format of libsndfile.
        rate: The samples per second to resample to. By default the file's own.
        limits: How much memory the samples may take.

    Raises:
        LoadError: The file is not audio, or is damaged or cut short.

    >>> import wave
    >>> with wave.open("quiet.wav", "wb") as file:
    ...     file.setparams((2, 2, 8000, 0, "NONE", ""))
    ...     file.writeframes(bytes(4 * 8000))
    >>> samples, rate = io.load_audio("quiet.wav", rate=16_000)
    >>> samples.shape, rate
    ((2, 16000), 16000)
    """
    samples, rate = decode(path, rate, limits)
    return wrap(jax.device_put(np.ascontiguousarray(samples), may_alias=True)), rate


def decode(
    path: File, rate: int | None, limits: Limits = DEFAULT_LIMITS, mono: bool = False
) -> tuple[Host, int]:
    """`load_audio`, into host memory. With `mono`, the channels are averaged as they are read."""
    library = audio_library("soundfile")
    rate = None if rate is None else as_int("rate", rate, 1)
    with open_source(path, limits) as source:
        # libsndfile reads what there is of a WAV or an OGG that was cut, and does not say so.
        _check_whole_wav(source)
        _check_whole_ogg(source)
        source.file.seek(0)
        try:
            with library.SoundFile(source.file) as sound:
                rate = rate or sound.samplerate
                return np.concatenate(list(_blocks(sound, rate, mono, source))).T, rate
        except library.LibsndfileError as error:
            raise LoadError(
                "it is not audio in a known format (WAV, FLAC, OGG, MP3), or is damaged: "
                f"{error.error_string}"
            ) from None


def _blocks(sound: Any, rate: int, mono: bool, source: Source) -> Iterator[Host]:
    """`(time, channels)` at `rate`, a little at a time, since a header may claim any length."""
    channels, own, count = 1 if mono else sound.channels, sound.samplerate, 0
    resampler = None if rate == own else audio_library("soxr").ResampleStream(own, rate, channels)
    while True:
        block = sound.read(max(_BLOCK // sound.channels, 1), "float32", always_2d=True)
        count, is_last = count + len(block), not len(block)
        source.check_expansion(4 * channels * count * rate // own)
        block = block.mean(1, keepdims=True) if mono else block
        yield block if resampler is None else resampler.resample_chunk(block, is_last)
        if is_last:
            break
    if count < sound.frames and sound.format != "MP3":  # There it is an estimate.
        raise LoadError(f"it is cut short: its audio ends after {count:,} samples")


def resampled(samples: Host, old: int, new: int) -> Host:
    """`(channels, time)` at another rate."""
    if old == new or not samples.size:
        return samples
    return np.asarray(audio_library("soxr").resample(samples.T, old, new).T)


def _check_whole_wav(source: Source) -> None:
    head, at = source.peek(0, 12), 12
    if head[:4] + head[8:] != b"RIFFWAVE":
        return
    for _ in range(64):  # The samples come after a few chunks of notes.
        chunk = source.peek(at, 8)
        size, at = int.from_bytes(chunk[4:], "little"), at + 8
        if chunk[:4] == b"data" and source.size - at < size < _UNKNOWN_LENGTH:
            raise LoadError(
                f"it is cut short: {source.size - at:,} of its {size:,} bytes are there"
            )
        if chunk[:4] == b"data" or len(chunk) < 8:
            return
        at += size + size % 2


def _check_whole_ogg(source: Source) -> None:
    if source.peek(0, 4) != b"OggS":
        return
    tail = source.peek(max(source.size - _LONGEST_OGG_PAGE, 0), _LONGEST_OGG_PAGE)
    page = tail[max(tail.rfind(b"OggS\0"), 0) :]
    # A page has a header of 27 bytes, whose last counts the lengths that follow.
    if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise LoadError("it is cut short: its last page is not whole")
