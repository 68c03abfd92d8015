"""A functional tensor toolkit on JAX, with PyTorch's numbers and files.

This namespace follows the Python array API standard. `jnd.nn` follows torch.
"""

# ruff: noqa: I001, RUF022
# fmt: off
import importlib as _importlib
import typing as _typing
from importlib.util import find_spec as _find_spec
from math import e, inf, nan, pi

from jnd import _compat  # noqa: F401  # Lets old pickles find modules that have moved.
from jnd import _methods  # noqa: F401  # Binds the methods of NDArray.
from jnd import fft, image, linalg, random
from jnd._core.array import ArrayLike, NDArray, Rank0, Rank1, Rank2, Rank3, Rank4, Rank5
from jnd._core.bounds import checked
from jnd._core.naming import publish as _publish
from jnd._core.op import op
from jnd._core.shape import Shape
from jnd._kernels.allocator import tune_cpu
from jnd._ops.autodiff import grad, value_and_grad
from jnd._ops.creation import (
    arange, array, asarray, empty, empty_like, eye, full, full_like, iota, linspace, meshgrid, ones,
    ones_like, zeros, zeros_like,
)
from jnd._ops.dtypes import (
    astype, bfloat16, bool, can_cast, complex128, complex64, finfo, float16, float32, float64,
    iinfo, int16, int32, int64, int8, isdtype, result_type, uint16, uint32, uint64, uint8,
)
from jnd._ops.elements import (
    batch_elem, copy_into, put_flat, swap, take, take_along_axis, take_flat,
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
from jnd._ops.inspection import __array_api_version__, __array_namespace_info__
from jnd._ops.masked import Masked
from jnd._ops.memory import copy, from_dlpack, frombuffer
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
from jnd._ops.sorting import (
    argsort, isin, nonzero, searchsorted, sort, topk, unique_all, unique_counts, unique_inverse,
    unique_values,
)
from jnd._ops.structure import (
    concat, dilate, flip, kernel_rot, pad, repeat, roll, shrink, stack, tile, tril, triu, unstack,
)

if _find_spec("einops"):
    from jnd import _einops  # noqa: F401

__version__ = "0.1.0"
newaxis = None

__all__ = [
    "ArrayLike", "Masked", "NDArray", "Rank0", "Rank1", "Rank2", "Rank3", "Rank4", "Rank5", "Shape",
    "__array_api_version__", "__array_namespace_info__", "abs", "acos", "acosh", "add", "all",
    "allclose", "any", "arange", "argmax", "argmin", "argsort", "array", "array_equal", "asarray",
    "asin", "asinh", "astype", "atan", "atan2", "atanh", "batch_elem", "bfloat16", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "bool", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "can_cast", "ceil", "checked",
    "clip", "complex128", "complex64", "concat", "conj", "contract", "copy", "copy_into",
    "copysign", "cos", "cosh", "count_nonzero", "cumulative_prod", "cumulative_sum", "diff",
    "dilate", "divide", "e", "einsum", "empty", "empty_like", "equal", "erf", "exp", "expand",
    "expand_dims", "expm1", "eye", "fft", "finfo", "flatten", "flip", "float16", "float32",
    "float64", "floor", "floor_divide", "from_dlpack", "frombuffer", "full", "full_like", "grad",
    "greater", "greater_equal", "hypot", "iinfo", "imag", "image", "inf", "int16", "int32", "int64",
    "int8", "iota", "is_valid", "isclose", "isdtype", "isfinite", "isin", "isinf", "isnan",
    "kernel_rot", "less", "less_equal", "linalg", "linspace", "log", "log10", "log1p", "log2",
    "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp", "matmul",
    "matrix_transpose", "matvec", "max", "maximum", "mean", "meshgrid", "min", "minimum",
    "moveaxis", "multiply", "nan", "nan_to_num", "negative", "newaxis", "nextafter", "nonzero",
    "not_equal", "ones", "ones_like", "op", "outer", "pad", "permute", "permute_dims", "pi",
    "positive", "pow", "prod", "put_flat", "random", "real", "reciprocal", "remainder", "repeat",
    "reshape", "result_type", "roll", "round", "rsqrt", "scale", "searchsorted", "shrink", "sign",
    "signbit", "sin", "sinh", "sort", "sqrt", "square", "squeeze", "squeeze_to", "stack", "std",
    "subtract", "sum", "sum_masked", "swap", "take", "take_along_axis", "take_flat", "tan", "tanh",
    "tensordot", "tile", "topk", "transpose", "tril", "triu", "trunc", "tune_cpu", "uint16",
    "uint32", "uint64", "uint8", "unique_all", "unique_counts", "unique_inverse", "unique_values",
    "unsqueeze", "unstack", "value_and_grad", "var", "vecdot", "where", "zeros", "zeros_like",
    "zip_with",
]
# fmt: on
_publish(globals())

if _typing.TYPE_CHECKING:
    from jnd import export as export, io as io, models as models, nn as nn
    from jnd import porting as porting, training as training
else:
    _LAZY = ("export", "io", "models", "nn", "porting", "training")

    def __getattr__(name):
        """Import the larger subpackages on first use, which keeps `import jnd` quick."""
        if name in _LAZY:
            return _importlib.import_module(f"jnd.{name}")
        raise AttributeError(f"module 'jnd' has no attribute {name!r}")

    def __dir__():
        return [*globals(), *_LAZY]
