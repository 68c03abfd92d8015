"""From sounds to a model's input."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from jnd import fft
from jnd._core.errors import as_int
from jnd.io._audio import decode, resampled

Floats = npt.NDArray[np.float32]


@dataclasses.dataclass(frozen=True)
class LogMel:
    """Whisper's features. `frames` is how many the model takes at once."""

    rate: int
    n_fft: int
    hop: int
    mels: int
    frames: int

    @classmethod
    def of(cls, settings: Mapping[str, Any], mels: int, frames: int) -> Self:
        """Those of a preprocessor_config.json, for a model of this size."""
        for name, only in {"dither": 0, "padding_value": 0, "feature_size": mels}.items():
            if settings.get(name, only) != only:
                raise ValueError(
                    f"the preprocessor's {name} must be {only}, got {settings[name]!r:.40}"
                )
        usual = {"sampling_rate": 16000, "n_fft": 400, "hop_length": 160}
        rate, n_fft, hop = (as_int(k, settings.get(k, value), 1) for k, value in usual.items())
        return cls(rate, n_fft, hop, mels, frames)

    @property
    def seconds(self) -> float:
        """How long a sound the model takes at once."""
        return self.frames * self.hop / self.rate

    def samples(self, sound: Any) -> Floats:
        """One channel at the model's rate, from a file, `(samples, rate)` or bare samples."""
        if isinstance(sound, str | os.PathLike) or hasattr(sound, "read"):
            sound = decode(sound, self.rate, mono=True)
        is_pair = isinstance(sound, tuple) and len(sound) == 2 and np.ndim(sound[0])
        given, rate = sound if is_pair else (sound, self.rate)
        x = np.asarray(given)
        if (
            x.dtype.kind != "f"
            or x.ndim not in (1, 2)
            or (x.ndim == 2 and len(x) > max(x.shape[1], 8))
        ):
            raise TypeError(
                "a sound is a file, or floats from -1 to 1 of shape (time,) or (channels, time), "
                f"got {x.dtype} of shape {x.shape}"
            )
        if not np.isfinite(x).all():
            raise ValueError("the sound has a NaN or an infinity")
        mono = np.atleast_2d(x).mean(0, np.float32, keepdims=True)
        return np.asarray(resampled(mono, as_int("rate", rate, 1), self.rate)[0], np.float32)

    def features(self, samples: Floats) -> Floats:
        """`(mels, frames)`, or more for a longer sound. A short one is padded with silence."""
        span = self.frames * self.hop
        samples = np.pad(samples, (0, max(span - len(samples), 0)))
        padded, pieces = np.pad(samples, self.n_fft // 2, "reflect"), []
        for start in range(0, len(samples) - self.hop + 1, span):  # One length is compiled.
            piece = padded[start : start + span + self.n_fft - self.hop]
            piece = np.pad(piece, (0, span + self.n_fft - self.hop - len(piece)))
            sizes = self.rate, self.n_fft, self.hop, self.mels
            pieces.append(fft.mel_spectrogram(piece, *sizes, f_max=8000.0, center=False))
        power = np.concatenate(pieces, 1)[:, : len(samples) // self.hop]
        levels = np.log10(power.clip(1e-10))
        return np.asarray(np.maximum(levels, levels.max() - 8) / 4 + 1, np.float32)
