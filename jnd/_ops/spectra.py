"""The spectrum of a signal as it changes over time."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import lax

from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._core.dtypes import is_floating
from jnd._core.errors import as_int, check_choice
from jnd._core.op import op
from jnd._ops.numerics import widened

_PADS = {"reflect": "reflect", "constant": "constant", "replicate": "edge", "circular": "wrap"}


@op
def stft(
    x: ArrayLike,
    /,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: ArrayLike | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
) -> NDArray:
    """The Fourier transform of each of a signal's overlapping frames, as in `torch.stft`.

    Args:
        x: The signal, `(..., time)`.
        n_fft: The length of a frame.
        hop_length: The step from one frame to the next: `n_fft // 4` by default.
        win_length: The length of the window, which is centred in the frame: by default its own.
        window: What each frame is multiplied by: ones by default.
        center: Whether the signal is padded so that frame `t` is centred on `t * hop_length`.
        pad_mode: How: "reflect", "constant", "replicate" or "circular".
        normalized: Whether the result is divided by the root of `n_fft`.
        onesided: Whether to leave out the negative frequencies. By default, for a real signal.

    Returns:
        Complex numbers, `(..., frequencies, frames)`.

    >>> jnd.fft.stft(jnd.ones((2, 1600)), 400, 160).shape
    (2, 201, 11)
    """
    signal, n_fft = widened(raw(x)), as_int("n_fft", n_fft, 1)
    hop = as_int("hop_length", n_fft // 4 if hop_length is None else hop_length, 1)
    check_choice("pad_mode", pad_mode, tuple(_PADS))
    if not signal.ndim or not jnp.issubdtype(raw(x).dtype, jnp.inexact):
        raise TypeError(f"x must be floats (..., time), got {raw(x).dtype} of shape {signal.shape}")
    weights = jnp.ones(win_length or n_fft, signal.dtype) if window is None else raw(window)
    if weights.ndim != 1 or len(weights) > n_fft or win_length not in (None, len(weights)):
        raise ValueError(
            f"window must be (win_length,), of at most n_fft={n_fft}, got {weights.shape}"
        )
    edge, length = n_fft // 2 * center, signal.shape[-1]
    if length + 2 * edge < n_fft or length <= (edge if pad_mode == "reflect" else 0):
        raise ValueError(f"a signal of {length} samples is too short for n_fft={n_fft}")
    signal = jnp.pad(signal, [(0, 0)] * (signal.ndim - 1) + [(edge, edge)], _PADS[pad_mode])
    # Frames are put together from whole hops, which is quicker than gathering each sample.
    count, spans = (signal.shape[-1] - n_fft) // hop + 1, -(-n_fft // hop)
    more = [(0, 0, 0)] * (signal.ndim - 1) + [(0, (count + spans - 1) * hop - signal.shape[-1], 0)]
    hops = lax.pad(signal, jnp.zeros((), signal.dtype), more).reshape(
        *signal.shape[:-1], count + spans - 1, hop
    )
    frames = jnp.concatenate([hops[..., i : i + count, :] for i in range(spans)], -1)[..., :n_fft]
    spare = n_fft - len(weights)
    weights = jnp.pad(weights, (spare // 2, spare - spare // 2))
    frames *= lax.broadcast_to_rank(weights, frames.ndim)
    if onesided and not is_floating(frames.dtype):
        raise ValueError("a complex signal has no one-sided spectrum")
    transform = jnp.fft.rfft if is_floating(frames.dtype) and onesided is not False else jnp.fft.fft
    return wrap(transform(frames).swapaxes(-1, -2) / (math.sqrt(n_fft) if normalized else 1))


@op(static_argnames=("f_min", "f_max"))
def mel_spectrogram(
    x: ArrayLike,
    /,
    rate: int = 16000,
    n_fft: int = 400,
    hop_length: int | None = None,
    n_mels: int = 80,
    f_min: float = 0.0,
    f_max: float | None = None,
    scale: str = "slaney",
    center: bool = True,
) -> NDArray:
    """The power of a signal in bands that are evenly spaced in pitch, under a Hann window.

    Args:
        x: The signal, `(..., time)`.
        rate: Its samples per second.
        n_fft: The length of a frame.
        hop_length: The step from one frame to the next: `n_fft // 4` by default.
        n_mels: The number of bands.
        f_min: Where the lowest begins, in hertz.
        f_max: Where the highest ends: `rate / 2` by default.
        scale: "slaney" for bands of equal area, as in Whisper and librosa, or "htk" for that scale
            and bands of equal height, as in torchaudio.
        center: As in `stft`.

    Returns:
        `(..., n_mels, frames)`.

    >>> jnd.fft.mel_spectrogram(jnd.ones(16000), hop_length=160).shape
    (80, 101)
    """
    check_choice("scale", scale, ("slaney", "htk"))
    highest = as_int("rate", rate, 1) / 2 if f_max is None else f_max
    if not 0 <= f_min < highest:
        raise ValueError(f"expected 0 <= f_min < f_max, got {f_min} and {highest}")
    dtype = jnp.finfo(widened(raw(x)).dtype).dtype
    hann = np.sin(np.pi * np.arange(as_int("n_fft", n_fft, 1)) / n_fft) ** 2
    spectrum = raw(stft(x, n_fft, hop_length, None, hann.astype(dtype), center, onesided=True))
    bands = _bands(
        np.fft.rfftfreq(n_fft, 1 / rate), as_int("n_mels", n_mels, 1), f_min, highest, scale
    )
    power = spectrum.real**2 + spectrum.imag**2  # `abs` has no gradient in silence.
    return wrap(jnp.einsum("mf,...ft->...mt", bands.astype(dtype), power, precision="highest"))


def _bands(hertz: Any, count: int, low: float, high: float, scale: str) -> npt.NDArray[Any]:
    """Triangles that each reach from the peak of the one before to that of the next."""
    ends = np.array([low, high], float)
    if scale == "htk":
        edges = 700 * np.expm1(
            np.linspace(math.log1p(low / 700), math.log1p(high / 700), count + 2)
        )
    else:  # Linear up to 1 kHz, which is 15 mels, and from there 27 mels to a factor of 6.4.
        step = math.log(6.4) / 27
        ends = np.where(ends < 1000, ends * 0.015, 15 + np.log(ends.clip(1000) / 1000) / step)
        mels = np.linspace(ends[0], ends[1], count + 2)
        edges = np.where(mels < 15, mels / 0.015, 1000 * np.exp((mels - 15) * step))
    bands = np.stack([np.interp(hertz, edges[i : i + 3], [0, 1, 0]) for i in range(count)])
    return bands if scale == "htk" else bands * (2 / (edges[2:] - edges[:-2]))[:, None]
