"""A functional tensor toolkit on JAX, with PyTorch's numbers and files.

This namespace follows the Python array API standard. `jnd.nn` follows torch.
"""

# ruff: noqa: I001
# fmt: off
import importlib as _importlib
import typing as _typing
from math import e, inf, nan, pi

from jnd import _methods  # noqa: F401  # Binds the methods of NDArray.
from jnd import random
from jnd._core.array import ArrayLike, NDArray, Rank0, Rank1, Rank2, Rank3, Rank4, Rank5
from jnd._core.bounds import checked
from jnd._core.op import op
from jnd._core.shape import Shape
from jnd._kernels.allocator import tune_cpu
from jnd._ops.creation import (
    arange, array, asarray, empty, empty_like, eye, full, full_like, iota, linspace, meshgrid, ones,
    ones_like, zeros, zeros_like,
)
from jnd._ops.dtypes import (
    astype, bfloat16, bool, can_cast, complex128, complex64, finfo, float16, float32, float64,
    iinfo, int16, int32, int64, int8, isdtype, result_type, uint16, uint32, uint64, uint8,
)
from jnd._ops.elementwise import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert,
    bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, ceil, clip, conj, copysign,
    cos, cosh, divide, equal, erf, exp, expm1, floor, floor_divide, greater, greater_equal, hypot,
    imag, isclose, isfinite, isinf, isnan, less, less_equal, log, log10, log1p, log2, logaddexp,
    logical_and, logical_not, logical_or, logical_xor, maximum, minimum, multiply, nan_to_num,
    negative, nextafter, not_equal, positive, pow, real, reciprocal, remainder, round, rsqrt, scale,
    sign, signbit, sin, sinh, sqrt, square, subtract, tan, tanh, trunc, where, zip_with,
)
from jnd._ops.products import contract, einsum, matmul, matvec, outer, tensordot, vecdot
from jnd._ops.reduction import (
    all, allclose, any, argmax, argmin, array_equal, count_nonzero, cumulative_prod, cumulative_sum,
    diff, is_valid, logsumexp, max, mean, min, prod, std, sum, sum_masked, var,
)
from jnd._ops.shaping import (
    broadcast_arrays, broadcast_shapes, broadcast_to, expand, expand_dims, flatten,
    matrix_transpose, moveaxis, permute, permute_dims, reshape, squeeze, squeeze_to, transpose,
    unsqueeze,
)

__version__ = "0.1.0"
newaxis = None

__all__ = [
    "ArrayLike",
    "NDArray",
    "Rank0",
    "Rank1",
    "Rank2",
    "Rank3",
    "Rank4",
    "Rank5",
    "Shape",
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "allclose",
    "any",
    "arange",
    "argmax",
    "argmin",
    "array",
    "array_equal",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "bfloat16",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "ceil",
    "checked",
    "clip",
    "complex64",
    "complex128",
    "conj",
    "contract",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "divide",
    "e",
    "einsum",
    "empty",
    "empty_like",
    "equal",
    "erf",
    "exp",
    "expand",
    "expand_dims",
    "expm1",
    "eye",
    "finfo",
    "flatten",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "full",
    "full_like",
    "greater",
    "greater_equal",
    "hypot",
    "iinfo",
    "imag",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "iota",
    "is_valid",
    "isclose",
    "isdtype",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "linspace",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "matmul",
    "matrix_transpose",
    "matvec",
    "max",
    "maximum",
    "mean",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "nan",
    "nan_to_num",
    "negative",
    "newaxis",
    "nextafter",
    "not_equal",
    "ones",
    "ones_like",
    "op",
    "outer",
    "permute",
    "permute_dims",
    "pi",
    "positive",
    "pow",
    "prod",
    "random",
    "real",
    "reciprocal",
    "remainder",
    "reshape",
    "result_type",
    "round",
    "rsqrt",
    "scale",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "squeeze",
    "squeeze_to",
    "std",
    "subtract",
    "sum",
    "sum_masked",
    "tan",
    "tanh",
    "tensordot",
    "transpose",
    "trunc",
    "tune_cpu",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unsqueeze",
    "var",
    "vecdot",
    "where",
    "zeros",
    "zeros_like",
    "zip_with",
]
# fmt: on

if _typing.TYPE_CHECKING:
    from jnd import export as export, io as io, models as models, nn as nn, training as training
else:
    _LAZY = ("export", "io", "models", "nn", "training")

    def __getattr__(name):
        """Import the larger subpackages on first use, which keeps `import jnd` quick."""
        if name in _LAZY:
            try:
                return _importlib.import_module(f"jnd.{name}")
            except ModuleNotFoundError as error:
                if error.name != f"jnd.{name}":
                    raise
        raise AttributeError(f"module 'jnd' has no attribute {name!r}")

    def __dir__():
        return [*globals(), *_LAZY]
