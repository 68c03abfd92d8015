"""The functions of `jnd.fft`."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import Like, NDArray, R, Rank1, raw, wrap
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_axes, as_axis, as_int, check_choice, naming
from jnd._core.op import op
from jnd._ops.creation import Device, array
from jnd._ops.lifting import named
from jnd._ops.numerics import widened
from jnd._ops.reduction import Axes

_NORMS = ("backward", "ortho", "forward", None)


class _AlongAxis(Protocol):
    def __call__(
        self, x: Like[R], /, n: int | None = None, axis: int = -1, norm: str = "backward"
    ) -> NDArray[R]: ...


class _AlongAxes(Protocol):
    def __call__(
        self,
        x: Like[R],
        /,
        s: Sequence[int] | None = None,
        axes: Sequence[int] | None = None,
        norm: str = "backward",
    ) -> NDArray[R]: ...


def _along_axis(f: Callable[..., jax.Array], doc: str) -> _AlongAxis:
    def transform(
        x: Like[R], /, n: int | None = None, axis: int = -1, norm: str = "backward"
    ) -> NDArray[R]:
        check_choice("norm", norm, _NORMS)
        data, length = widened(raw(x)), None if n is None else as_int("n", n, 1)
        return wrap(f(data, length, as_axis("axis", axis, data.ndim), norm))

    return op(named(transform, f.__name__, doc, "jnd.fft"))


def _along_axes(
    f: Callable[..., jax.Array], doc: str, default: tuple[int, ...] | None = None
) -> _AlongAxes:
    def transform(
        x: Like[R],
        /,
        s: Sequence[int] | None = None,
        axes: Sequence[int] | None = default,
        norm: str = "backward",
    ) -> NDArray[R]:
        check_choice("norm", norm, _NORMS)
        data = widened(raw(x))
        along = as_axes("axes", range(-len(s), 0) if axes is None and s else axes, data.ndim)
        if s is not None:
            if len(s) != len(along):
                raise ValueError(f"s={s} must have one length for each of axes={axes}")
            s = [
                data.shape[a] if n == -1 else as_int("s", n, 1)
                for n, a in zip(s, along, strict=True)
            ]
        return wrap(f(data, s, along, norm))

    return op(named(transform, f.__name__, doc, "jnd.fft"))


@functools.wraps(jnp.fft.fft)
def _fft(x: jax.Array, n: int | None, axis: int, norm: str) -> jax.Array:
    length = x.shape[axis] if n is None else n
    if jnp.iscomplexobj(x) or not isinstance(length, int) or length < 3:
        return jnp.fft.fft(x, n, axis, norm)
    # Half the spectrum of real values mirrors the other half.
    half = jnp.fft.rfft(x, n, axis, norm)
    mirrored = jax.lax.slice_in_dim(half, 1, (length + 1) // 2, axis=axis)
    return jnp.concatenate([half, jnp.flip(mirrored, axis).conj()], axis)


fft = _along_axis(_fft, "The discrete Fourier transform along an axis.")
ifft = _along_axis(jnp.fft.ifft, "The inverse of `fft`.")
rfft = _along_axis(jnp.fft.rfft, "`fft` of real values, without the negative frequencies.")
irfft = _along_axis(jnp.fft.irfft, "The inverse of `rfft`; `n` is the length of the result.")
hfft = _along_axis(jnp.fft.hfft, "The real `fft` of a Hermitian signal, given its first half.")
ihfft = _along_axis(jnp.fft.ihfft, "The inverse of `hfft`.")
fftn = _along_axes(jnp.fft.fftn, "`fft` along several axes: by default, all.")
ifftn = _along_axes(jnp.fft.ifftn, "The inverse of `fftn`.")
rfftn = _along_axes(jnp.fft.rfftn, "`fftn` of real values; the last axis is halved as in `rfft`.")
irfftn = _along_axes(jnp.fft.irfftn, "The inverse of `rfftn`; `s` gives the result's lengths.")
fft2 = _along_axes(jnp.fft.fft2, "`fftn` along the last two axes.", (-2, -1))
ifft2 = _along_axes(jnp.fft.ifft2, "The inverse of `fft2`.", (-2, -1))
rfft2 = _along_axes(jnp.fft.rfft2, "`rfftn` along the last two axes.", (-2, -1))
irfft2 = _along_axes(jnp.fft.irfft2, "The inverse of `rfft2`.", (-2, -1))


@op
def fftshift(x: Like[R], /, axes: Axes = None) -> NDArray[R]:
    """A spectrum with frequency zero moved to the middle."""
    return wrap(jnp.fft.fftshift(raw(x), as_axes("axes", axes, raw(x).ndim)))


@op
def ifftshift(x: Like[R], /, axes: Axes = None) -> NDArray[R]:
    """The inverse of `fftshift`."""
    return wrap(jnp.fft.ifftshift(raw(x), as_axes("axes", axes, raw(x).ndim)))


@naming
def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: Device | None = None
) -> Rank1:
    """The frequencies of `fft` for `n` samples that are `d` apart.

    Args:
        n: The number of samples.
    """
    return array(np.fft.fftfreq(as_int("n", n, 1)) / d, dtype, device=device)


@naming
def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: Device | None = None
) -> Rank1:
    """The frequencies of `rfft` for `n` samples that are `d` apart.

    Args:
        n: The number of samples.
    """
    return array(np.fft.rfftfreq(as_int("n", n, 1)) / d, dtype, device=device)
