"""Storages, and tensors as strided views of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jnd._core.dtypes import DType
from jnd._core.shape import Shape
from jnd.io._base.errors import LoadError
from jnd.io._base.lazy_array import Host, Stored, allocate, checked_shape
from jnd.io._base.limits import Limits


@dataclass(eq=False)
class Storage:
    """A run of bytes in a file.

    Attributes:
        dtype: The type of its elements, unless a tensor says otherwise.
        size: Its length in bytes.
        fetch: Given an offset and a count, reads those bytes into a new aligned buffer.
        big_endian: The order of each element's bytes.
        compressed: Whether reading any of it takes inflating what comes before.
    """

    dtype: DType
    size: int
    fetch: Callable[[int, int], Host]
    big_endian: bool = False
    compressed: bool = False
    _views: dict[tuple[Any, ...], Stored] = field(default_factory=dict)

    def whole(self, limits: Limits) -> Stored:
        """All of it, as a vector."""
        return self.view(0, (self.size // self.dtype.itemsize,), (1,), self.dtype, limits)

    def view(self, offset: Any, shape: Any, strides: Any, dtype: DType, limits: Limits) -> Stored:
        """The tensor that a file describes so, in elements. Tied tensors are read only once."""
        shape = checked_shape(shape, limits)
        steps = (offset, *strides)
        if len(strides) != len(shape) or any(type(n) is not int or n < 0 for n in steps):
            raise LoadError(f"it is damaged: a tensor of shape {shape} has a bad stride or offset")
        # Along an axis of length 1 the stride is never used, and may be anything.
        strides = tuple(step if n > 1 else 0 for n, step in zip(shape, strides, strict=True))
        if (key := (offset, shape, strides, dtype)) not in self._views:
            self._views[key] = self._view(*key)
        return self._views[key]

    def _view(
        self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Stored:
        if 0 in shape:
            return Stored(shape, dtype, lambda: np.empty(shape, dtype))
        span = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        start, count = offset * dtype.itemsize, span * dtype.itemsize
        if start + count > self.size:
            raise LoadError(
                f"it is damaged: the offset and strides of a tensor of shape {shape} reach past "
                f"the {self.size:,} bytes of its storage"
            )
        axes = zip(shape, strides, Shape(shape).strides, strict=True)
        dense = all(n == 1 or step == expected for n, step, expected in axes)

        def fetch() -> Host:
            data = self.fetch(start, count)
            if self.big_endian:
                part = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
                data.view(f"u{part}").byteswap(inplace=True)
            if dense:
                return data.view(dtype)
            out = allocate(shape, dtype)
            steps = [step * dtype.itemsize for step in strides]
            # As plain bytes, since `as_strided` cannot describe bfloat16 or float8.
            opaque = f"V{dtype.itemsize}"
            out.view(opaque)[...] = as_strided(data.view(opaque), shape, steps, writeable=False)
            return out

        return Stored(shape, dtype, fetch, start + count if self.compressed and not dense else 0)
