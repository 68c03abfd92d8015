"""Fourier transforms, as in the array API standard, and spectrograms.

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
from jnd._ops.spectra import mel_spectrogram, stft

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
    "mel_spectrogram",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
    "stft",
]
_describe_arguments(globals(), _texts.FFT, _texts.REDUCING)
