"""Binds the ops that `jnd._core.members` declares as members of `NDArray`."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jnd._core.array import NDArray
from jnd._core.host import is_torch_tensor
from jnd._core.members import Members
from jnd._ops import (
    activation,
    diagonals,
    dtypes,
    elements,
    elementwise,
    indexing,
    inspection,
    memory,
    products,
    reduction,
    running,
    scattering,
    shaping,
    sorting,
    splitting,
    statistics,
    structure,
    torch_methods,
)

# A member that is declared under an op's name is that op. `jnd.tanh` wins over the activation.
_FAMILIES = (
    diagonals,
    dtypes,
    elements,
    elementwise,
    memory,
    products,
    reduction,
    running,
    scattering,
    shaping,
    sorting,
    splitting,
    statistics,
    structure,
    activation,
)
_ARITHMETIC: dict[str, Callable[[Any, Any], NDArray]] = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.remainder,
    "pow": elementwise.pow,
    "matmul": products.matmul,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
    "lshift": elementwise.bitwise_left_shift,
    "rshift": elementwise.bitwise_right_shift,
}
_COMPARISONS = {
    "eq": elementwise.equal,
    "ne": elementwise.not_equal,
    "lt": elementwise.less,
    "le": elementwise.less_equal,
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
}
_OTHERS = {
    "__abs__": elementwise.abs,
    "__invert__": elementwise.bitwise_invert,
    "__neg__": elementwise.negative,
    "__pos__": elementwise.positive,
    "__getitem__": indexing.getitem,
    "__iter__": indexing.iterate,
    "__array_namespace__": inspection.array_namespace,
    "at": property(indexing.At, doc=indexing.At.__doc__),
    "T": property(shaping.transpose, doc="The array with its axes reversed."),
    "mT": property(shaping.matrix_transpose),
    "real": property(elementwise.real),
    "imag": property(elementwise.imag),
}
# Anything else, such as a `Masked` or None, gets its turn to answer.
_OPERANDS = (NDArray, float, int, complex, np.ndarray, np.generic, list, tuple, jax.Array)


def _operator(f: Callable[[Any, Any], NDArray]) -> Callable[[NDArray, Any], Any]:
    def method(self: NDArray, other: Any) -> Any:
        known = isinstance(other, _OPERANDS) or is_torch_tensor(other)
        return f(self, other) if known else NotImplemented

    return method


def _reflected(f: Callable[[Any, Any], NDArray]) -> Callable[[NDArray, Any], Any]:
    return _operator(lambda self, other: f(other, self))


def _along_axis(f: Callable[..., NDArray]) -> Callable[..., NDArray]:
    """A softmax as a method. Beside `x.sum(axis=1)` it should take `axis` as well as `dim`."""

    def method(
        self: NDArray, dim: int = -1, dtype: Any = None, *, axis: int | None = None
    ) -> NDArray:
        return f(self, dim if axis is None else axis, dtype)

    method.__doc__ = (
        f"`jnd.nn.functional.{f.__name__}` along `dim` or `axis`: by default, the last."
    )
    return method


def _bind() -> None:
    ops = collections.ChainMap(torch_methods.METHODS, *map(vars, _FAMILIES))
    members = {name: ops[name] for name in Members.__annotations__ if name not in _OTHERS}
    members |= {name: _along_axis(ops[name]) for name in ("softmax", "softmin", "log_softmax")}
    members |= {f"__{name}__": _operator(f) for name, f in (_ARITHMETIC | _COMPARISONS).items()}
    members |= {f"__r{name}__": _reflected(f) for name, f in _ARITHMETIC.items()}
    for name, member in (members | _OTHERS).items():
        setattr(NDArray, name, member)


_bind()
