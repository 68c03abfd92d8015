"""Binds the ops that `jnd._core.members` declares as members of `NDArray`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jnd._core.array import NDArray
from jnd._ops import activation, dtypes, elementwise, indexing, products, reduction, shaping

_METHODS = {
    activation: """relu relu6 leaky_relu elu celu selu gelu silu mish sigmoid logsigmoid tanhshrink
        softsign softplus hardswish hardsigmoid hardtanh hardshrink softshrink threshold rrelu
        softmax softmin log_softmax""",
    dtypes: "astype",
    elementwise: """abs ceil clip conj cos exp floor isfinite isinf isnan log log1p maximum minimum
        pow reciprocal round rsqrt scale sign sin sqrt square tan tanh""",
    products: "contract matmul matvec outer",
    reduction: "all any argmax argmin logsumexp max mean min prod std sum sum_masked var",
    shaping: "expand flatten permute reshape squeeze squeeze_to transpose unsqueeze",
}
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
    "at": property(indexing.At, doc=indexing.At.__doc__),
    "T": property(shaping.transpose, doc="The array with its axes reversed."),
    "mT": property(shaping.matrix_transpose),
    "real": property(elementwise.real),
    "imag": property(elementwise.imag),
}
# Anything else, such as a `Masked` or None, gets its turn to answer.
_OPERANDS = (NDArray, float, int, complex, np.ndarray, np.generic, list, tuple, jax.Array)


def _operator(f: Callable[[Any, Any], NDArray]) -> Callable[[NDArray, Any], Any]:
    return lambda self, other: f(self, other) if isinstance(other, _OPERANDS) else NotImplemented


def _reflected(f: Callable[[Any, Any], NDArray]) -> Callable[[NDArray, Any], Any]:
    return lambda self, other: f(other, self) if isinstance(other, _OPERANDS) else NotImplemented


def _bind() -> None:
    members = {name: getattr(m, name) for m, names in _METHODS.items() for name in names.split()}
    members |= {f"__{name}__": _operator(f) for name, f in (_ARITHMETIC | _COMPARISONS).items()}
    members |= {f"__r{name}__": _reflected(f) for name, f in _ARITHMETIC.items()}
    for name, member in (members | _OTHERS).items():
        setattr(NDArray, name, member)


_bind()
