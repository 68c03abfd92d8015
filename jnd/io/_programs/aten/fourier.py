"""Fourier transforms."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jnd._ops import fft, spectra
from jnd.io._programs.aten.table import Function, aten, define

# By the number that the lowest ops give them: no scaling, 1/sqrt(n), 1/n.
_NORMS = ("backward", "ortho", "forward")


@aten("_fft_r2c")
def _fft_r2c(self: Array, dim: Sequence[int], normalization: int, onesided: bool) -> Any:
    return (fft.rfftn if onesided else fft.fftn)(self, None, dim, _NORMS[normalization])


@aten("_fft_c2r")
def _fft_c2r(self: Array, dim: Sequence[int], normalization: int, last_dim_size: int) -> Any:
    sizes = [*(self.shape[d] for d in dim[:-1]), last_dim_size]
    return fft.irfftn(self, sizes, dim, _NORMS[2 - normalization])


@aten("_fft_c2c")
def _fft_c2c(self: Array, dim: Sequence[int], normalization: int, forward: bool) -> Any:
    if forward:
        return fft.fftn(self, None, dim, _NORMS[normalization])
    return fft.ifftn(self, None, dim, _NORMS[2 - normalization])


@aten("stft")
def _stft(
    self: Array,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Array | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Array:
    if align_to_window or isinstance(onesided, str):
        raise ValueError("align_to_window and the overload that centres are not supported")
    options: Any = {"center": False, "normalized": normalized, "onesided": onesided}
    spectrum = spectra.stft(self, n_fft, hop_length, win_length, window, **options).data
    real = self.dtype.kind != "c" and (window is None or window.dtype.kind != "c")
    as_pairs = real if return_complex is None else not return_complex
    return jnp.stack([spectrum.real, spectrum.imag], -1) if as_pairs else spectrum


def _transform(f: Function) -> Function:
    return lambda self, n=None, dim=-1, norm=None: f(self, n, dim, norm)


def _transform_over(f: Function, default: Any) -> Function:
    def transform(self: Array, s: Any = None, dim: Any = default, norm: Any = None) -> Any:
        return f(self, s, dim, norm)

    return transform


for _name in ("fft", "ifft", "rfft", "irfft"):
    _over = getattr(fft, f"{_name}n")
    define({f"fft_{_name}": _transform(getattr(fft, _name))})
    define({f"fft_{_name}2": _transform_over(_over, (-2, -1))})
    define({f"fft_{_name}n": _transform_over(_over, None)})

define(
    {
        "fft_fftshift": lambda self, dim=None: fft.fftshift(self, dim),
        "fft_ifftshift": lambda self, dim=None: fft.ifftshift(self, dim),
    }
)
