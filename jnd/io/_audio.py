"""Loading audio."""

import jax
import numpy as np

from jnd._core.array import Rank2, wrap
from jnd._core.errors import as_int
from jnd._core.extras import audio_library
from jnd.io._base.byte_reader import File, Source, open_source
from jnd.io._base.errors import LoadError
from jnd.io._base.lazy_array import Host
from jnd.io._base.limits import DEFAULT_LIMITS, Limits, check_expansion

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
    >>> samples, rate = io.load_audio("quiet.wav", rate=16_000)  # doctest: +SKIP
    >>> samples.shape, rate  # doctest: +SKIP
    ((2, 16000), 16000)
    """
    samples, rate = decode(path, rate, limits)
    return wrap(jax.device_put(np.ascontiguousarray(samples), may_alias=True)), rate


def decode(path: File, rate: int | None, limits: Limits = DEFAULT_LIMITS) -> tuple[Host, int]:
    """`load_audio`, into host memory."""
    library = audio_library("soundfile")
    rate = None if rate is None else as_int("rate", rate, 1)
    with open_source(path, limits) as source:
        # libsndfile reads what there is of a WAV or an OGG that was cut, and does not say so.
        _check_whole_wav(source)
        _check_whole_ogg(source)
        source.file.seek(0)
        try:
            with library.SoundFile(source.file) as sound:
                own, blocks, count = sound.samplerate, [np.zeros((0, sound.channels), "f")], 0
                # In blocks, since a header may claim any length.
                while len(block := sound.read(_BLOCK, "float32", always_2d=True)):
                    blocks.append(block)
                    count += len(block)
                    size = 4 * sound.channels * max(count, count * (rate or own) // own)
                    check_expansion(limits, size, source.size)
                if count < sound.frames and sound.format != "MP3":  # There it is an estimate.
                    raise LoadError(f"it is cut short: its audio ends after {count:,} samples")
        except library.LibsndfileError as error:
            raise LoadError(
                f"it is not audio in a known format (WAV, FLAC, OGG, MP3), or is damaged: "
                f"{error.error_string}"
            ) from None
    return resampled(np.concatenate(blocks).T, own, rate or own), rate or own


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
