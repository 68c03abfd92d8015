"""The methods of torch's tensors, and its `softmax`, where jnd's ops have another form."""

import functools
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jnd._core.array import ArrayLike, Like, NDArray, R
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import naming
from jnd._ops import (
    activation,
    autodiff,
    creation,
    dtypes,
    elementwise,
    linalg,
    memory,
    products,
    shaping,
    structure,
)
from jnd._ops.reduction import Axes


@naming
def softmax(x: Like[R], /, axis: int) -> NDArray[R]:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return activation.softmax(x, axis)


@naming
def log_softmax(x: Like[R], /, axis: int) -> NDArray[R]:
    """`log(softmax(x, axis))`, without overflow."""
    return activation.log_softmax(x, axis)


def _cast(dtype: DTypeLike, doc: str) -> Any:
    def cast(self: NDArray) -> NDArray:
        return dtypes.astype(self, dtype, copy=False)

    cast.__doc__ = doc
    return cast


def _to(self: NDArray, target: Any = None, *, dtype: Any = None, device: Any = None) -> NDArray:
    """The array in a dtype, in that of another array, or on a JAX device or sharding."""
    given = [each for each in (target, dtype, device) if each is not None]
    return functools.reduce(_moved_or_cast, given, self)


def _moved_or_cast(self: NDArray, target: Any) -> NDArray:
    if isinstance(target, str) and target.partition(":")[0] in ("cpu", "cuda", "mps"):
        raise TypeError(
            f"to: {target!r} is torch's name for a device. JAX uses the accelerator that it finds; "
            "to choose a device, pass one of jax.devices()"
        )
    if isinstance(target, creation.DEVICES):
        return self.to_device(target)
    is_array = isinstance(target, NDArray | jax.Array | np.ndarray)
    return dtypes.astype(self, target.dtype if is_array else target, copy=False)


def _numpy(self: NDArray) -> npt.NDArray[Any]:
    """A NumPy copy of the values."""
    return np.array(self.data)


def _cpu(self: NDArray) -> NDArray:
    """The array on the CPU."""
    return self.to_device(jax.local_devices(backend="cpu")[0])


def _dim(self: NDArray) -> int:
    """The rank."""
    return self.ndim


def _numel(self: NDArray) -> int:
    """The number of elements."""
    return self.data.size


def _contiguous(self: NDArray) -> NDArray:
    """The array itself, since XLA chooses the layout."""
    return self


def _t(self: NDArray) -> NDArray:
    """The transpose of a matrix."""
    if self.ndim > 2:
        raise ValueError(f"t: the rank must be at most 2, got shape {self.shape}: use x.mT")
    return shaping.transpose(self)


def _norm(self: NDArray, p: float | str = 2, dim: Axes = None, keepdim: bool = False) -> NDArray:
    """The `p`-norm of the elements along `dim`, as one vector: `jnd.linalg.vector_norm`."""
    if isinstance(p, str) and p != "fro":
        raise ValueError(f"norm: for p={p!r}, use jnd.linalg.matrix_norm")
    return linalg.vector_norm(self, axis=dim, keepdims=keepdim, ord=2 if isinstance(p, str) else p)


def _clamp_min(self: NDArray, min: ArrayLike) -> NDArray:
    """`clip`, from below."""
    return elementwise.clip(self, min)


def _clamp_max(self: NDArray, max: ArrayLike) -> NDArray:
    """`clip`, from above."""
    return elementwise.clip(self, None, max)


def _reshape_as(self: NDArray, other: NDArray) -> NDArray:
    """`reshape`, to the shape of `other`."""
    return shaping.reshape(self, other.shape)


def _expand_as(self: NDArray, other: NDArray) -> NDArray:
    """`expand`, to the shape of `other`."""
    return shaping.expand(self, other.shape)


def _new_full(self: NDArray, size: creation.ShapeLike, fill_value: ArrayLike) -> NDArray:
    """`jnd.full`, in this array's dtype."""
    return creation.full(size, fill_value, self.dtype)


def _filled(value: int) -> Any:
    def new(self: NDArray, size: creation.ShapeLike, *more: int) -> NDArray:
        return _new_full(self, shaping.joined("size", size, more), value)

    new.__doc__ = f"An array of this dtype and the shape `size`, filled with {value}."
    return new


METHODS: dict[str, Any] = {
    "bfloat16": _cast(dtypes.bfloat16, "The array as bfloat16."),
    "bool": _cast(dtypes.bool, "Where the array is not zero."),
    "double": _cast(dtypes.float64, "The array as float64, which needs JAX's 64-bit types."),
    "float": _cast(dtypes.float32, "The array as float32."),
    "half": _cast(dtypes.float16, "The array as float16."),
    "int": _cast(dtypes.int32, "The array as int32."),
    "long": _cast(int, "The array as int32, or as int64 with JAX's 64-bit types on."),
    "bmm": products.matmul,
    "clamp": elementwise.clip,
    "clamp_max": _clamp_max,
    "clamp_min": _clamp_min,
    "clone": memory.copy,
    "contiguous": _contiguous,
    "cpu": _cpu,
    "detach": autodiff.stop_gradient,
    "dim": _dim,
    "div": elementwise.divide,
    "eq": elementwise.equal,
    "expand_as": _expand_as,
    "ge": elementwise.greater_equal,
    "gt": elementwise.greater,
    "le": elementwise.less_equal,
    "lt": elementwise.less,
    "mm": products.matmul,
    "movedim": shaping.moveaxis,
    "mul": elementwise.multiply,
    "ne": elementwise.not_equal,
    "neg": elementwise.negative,
    "new_full": _new_full,
    "new_ones": _filled(1),
    "new_zeros": _filled(0),
    "norm": _norm,
    "numel": _numel,
    "numpy": _numpy,
    "repeat_interleave": structure.repeat,
    "reshape_as": _reshape_as,
    "sub": elementwise.subtract,
    "t": _t,
    "to": _to,
    "type_as": _to,
    "unbind": structure.unstack,
}
