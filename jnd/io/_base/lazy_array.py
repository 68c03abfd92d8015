"""Arrays that are known by shape and dtype, but not read yet.

Each format's reader returns a tree of these. `inspect` lists them, and `load` reads the ones that
were asked for.
"""

import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jnd._core.dtypes import DType
from jnd.io._base.errors import LoadError
from jnd.io._base.limits import Limits, check_limit

Host: TypeAlias = npt.NDArray[Any]

# XLA on CPU uses a host buffer in place if it starts at a multiple of this.
_ALIGNMENT = 64
# From here up NumPy asks for huge pages, and waiting for those can double the time of a load.
_HUGE = (4 << 20) - _ALIGNMENT
NUMPY_MAX_RANK = 64


@dataclass(eq=False)
class Stored:
    """An array in a file.

    Attributes:
        shape: Its shape, which `checked_shape` has passed.
        dtype: Its dtype in the file.
        fetch: Reads the elements: in this shape, or flat in row-major order.
        scratch: Bytes that `fetch` needs beside its result, where the file need not hold them.
        is_image: An image has a limit of its own, and may turn once all its EXIF data is read.
    """

    shape: tuple[int, ...]
    dtype: DType
    fetch: Callable[[], Host]
    scratch: int = 0
    is_image: bool = False

    @property
    def cost(self) -> int:
        """The bytes that count towards the limit on expanded size."""
        return 0 if self.is_image else byte_count(self.shape, self.dtype) + self.scratch

    def read(self) -> Host:
        """The values."""
        return self.fetch() if self.is_image else self.fetch().reshape(self.shape)


def checked_shape(shape: Any, limits: Limits) -> tuple[int, ...]:
    """A shape that a file claims, as a tuple, once it is known to be a possible one."""
    if not isinstance(shape, tuple | list) or any(type(n) is not int for n in shape):
        raise LoadError("it is damaged: an array's shape is not a list of integers")
    check_limit(limits, "rank", len(shape), "an array has rank")
    if len(shape) > NUMPY_MAX_RANK:
        raise LoadError(f"an array has rank {len(shape)}, and NumPy stops at {NUMPY_MAX_RANK}")
    # An empty array needs no bytes, so nothing else bounds its other axes.
    if any(n < 0 for n in shape) or math.prod(n or 1 for n in shape) >= 2**58:
        raise LoadError("it is damaged: an array has a negative or impossibly large size")
    return tuple(shape)


def is_numeric(dtype: DType) -> bool:
    """Whether JAX has this dtype, with 64-bit types on."""
    exotic = dtype.kind in "mM" or dtype.type in (np.longdouble, np.clongdouble)
    return not exotic and (dtype == np.bool_ or bool(jnp.issubdtype(dtype, jnp.number)))


def byte_count(shape: tuple[int, ...], dtype: DType) -> int:
    """The size of a dense array."""
    return math.prod(shape) * dtype.itemsize


def allocate(shape: tuple[int, ...], dtype: DType) -> Host:
    """An uninitialised array that JAX can adopt without a copy."""
    count = byte_count(shape, dtype)
    if count >= _HUGE:
        try:
            pages = mmap.mmap(-1, count, access=mmap.ACCESS_COPY)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"could not allocate {count:,} bytes") from error
        return np.frombuffer(pages, np.uint8).view(dtype).reshape(shape)
    block = np.empty(count + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + count].view(dtype).reshape(shape)
