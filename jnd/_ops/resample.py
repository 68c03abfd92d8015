"""Pillow's resampling weights, as matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from jnd._core.errors import check_choice

_Floats = npt.NDArray[np.floating[Any]]


def _bicubic(t: _Floats) -> _Floats:
    # Keys' cubic with a = -1/2.
    t = np.abs(t)
    return np.where(t < 1, (1.5 * t - 2.5) * t * t + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2) * (t < 2)


def _magic_2013(t: _Floats) -> _Floats:
    t = np.abs(t)
    pieces = [17 / 16 - 7 / 4 * t * t, (1 - t) * (7 / 4 - t), -((t - 2.5) ** 2) / 8]
    return np.select([t < end for end in (0.5, 1.5, 2.5)], pieces)


def _magic_2021(t: _Floats) -> _Floats:
    t = np.abs(t)
    pieces = [
        577 / 576 - 239 / 144 * t * t,
        35 / 36 * (t - 1) * (t - 239 / 140),
        (t - 2) * (65 / 24 - t) / 6,
        (t - 3) * (t - 15 / 4) / 36,
        -((t - 4.5) ** 2) / 288,
    ]
    return np.select([t < end for end in (0.5, 1.5, 2.5, 3.5, 4.5)], pieces)


# Each filter's half-width, and its weight at an offset.
_FILTERS: dict[str, tuple[float, Callable[[_Floats], _Floats]]] = {
    "box": (0.5, lambda t: 1.0 * ((t > -0.5) & (t <= 0.5))),
    "bilinear": (1, lambda t: np.maximum(1 - np.abs(t), 0)),
    "hamming": (1, lambda t: np.sinc(t) * (0.54 + 0.46 * np.cos(np.pi * t)) * (np.abs(t) < 1)),
    "bicubic": (2, _bicubic),
    "lanczos": (3, lambda t: np.sinc(t) * np.sinc(t / 3) * (np.abs(t) < 3)),
    "mks2013": (2.5, _magic_2013),
    "mks2021": (4.5, _magic_2021),
}
FILTERS = ("nearest", *_FILTERS)


def filter_matrix(
    length_in: int, length_out: int, filter: str, scale: float | None = None
) -> _Floats:
    """The `(length_out, length_in)` float64 matrix that resamples one axis; each row sums to 1.

    `scale` is input pixels per output pixel, by default `length_in / length_out`. When it is above
    1 the filter is stretched by as much, which is what removes aliasing.
    """
    check_choice("filter", filter, FILTERS)
    if scale is None:
        scale = length_in / length_out
    if filter == "nearest":
        return np.eye(length_in)[nearest_pixels(length_in, length_out, scale)]
    half_width, weight_at = _FILTERS[filter]
    stretch = max(scale, 1.0)
    centres = (np.arange(length_out)[:, None] + 0.5) * scale
    pixels = np.arange(length_in)
    first, stop = (np.trunc(centres + side * half_width * stretch + 0.5) for side in (-1, 1))
    weights = weight_at((pixels - centres + 0.5) * (1 / stretch))
    weights *= (pixels >= first) & (pixels < stop)
    totals = weights.sum(1, keepdims=True)
    return weights / np.where(totals == 0, 1, totals)


def nearest_pixels(length_in: int, length_out: int, scale: float) -> npt.NDArray[np.int32]:
    """The input pixel under the centre of each output pixel."""
    # Pillow adds the step up pixel by pixel, and its rounding decides the ties.
    centres = np.cumsum([scale / 2, *[scale] * (length_out - 1)])
    return np.asarray(np.minimum(centres, length_in - 1), np.int32)


def nonzeros(matrix: npt.NDArray[Any]) -> tuple[npt.NDArray[Any], npt.NDArray[Any]]:
    """The columns and the values of each row's nonzeros, with as many for each as the most.

    A short row names its first column again, with value 0, so that no NaN comes from further away.
    """
    row, column = np.nonzero(matrix)
    place = np.arange(len(row)) - np.searchsorted(row, row)
    values = np.zeros((len(matrix), place.max(initial=0) + 1), matrix.dtype)
    columns = np.zeros(values.shape, np.int32)
    columns[row, place], values[row, place] = column, matrix[row, column]
    return np.where(values == 0, columns[:, :1], columns), values
