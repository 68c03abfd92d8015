"""Fourier transforms, as in the array API standard.

`n` and `s` give the lengths to which the input is cut or padded with zeros. `norm` says which
direction is divided by the length: "backward", "forward", or "ortho" for its root in both.
"""

from jnd._core.docstrings import describe_arguments as _describe_arguments
from jnd._ops import argument_texts as _texts
from jnd._ops.fft import (
    fft,
    fft2,
    fftfreq,
    fftn,
    fftshift,
    hfft,
    ifft,
    ifft2,
    ifftn,
    ifftshift,
    ihfft,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftfreq,
    rfftn,
)

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]
_describe_arguments(globals(), _texts.FFT, _texts.REDUCING)
