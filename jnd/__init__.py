"""A functional tensor toolkit on JAX, with PyTorch's numbers and files.

This namespace follows NumPy and the array API standard. `jnd.nn` follows torch.
"""

# ruff: noqa: I001, RUF022
# fmt: off
import importlib as _importlib
import typing as _typing
from importlib.util import find_spec as _find_spec
from math import e, inf, nan, pi

from jnd import _compat  # noqa: F401  # Lets old pickles find modules that have moved.
from jnd import _kernels  # noqa: F401  # Registers the native library, if it has been built.
from jnd import _methods  # noqa: F401  # Binds the methods of NDArray.
from jnd import fft, image, linalg, random, special
from jnd._core.array import ArrayLike, NDArray, Rank0, Rank1, Rank2, Rank3, Rank4, Rank5
from jnd._core.bounds import checked
from jnd._core.docstrings import describe_arguments as _describe_arguments
from jnd._core.naming import publish as _publish
from jnd._core.op import op
from jnd._core.shape import Shape
from jnd._ops import argument_texts as _texts
from jnd._core.torch_spellings import FUNCTIONS as _TORCH_FUNCTIONS
from jnd._core.allocator import tune_cpu
from jnd._ops.activation import relu, sigmoid
from jnd._ops.control_flow import cond, fori_loop, scan, while_loop
from jnd._ops.autodiff import grad, stop_gradient, value_and_grad
from jnd._ops.counting import bincount, digitize, histogram
from jnd._ops.creation import (
    arange, array, asarray, empty, empty_like, eye, full, full_like, geomspace, indices, iota,
    linspace, logspace, meshgrid, ones, ones_like, zeros, zeros_like,
)
from jnd._ops.diagonals import (
    diag, diagonal, fliplr, flipud, identity, rot90, trace, tri, tril_indices, triu_indices,
)
from jnd._ops.dtypes import (
    astype, bfloat16, bool, can_cast, complex128, complex64, finfo, float16, float32, float64,
    iinfo, int16, int32, int64, int8, isdtype, result_type, uint16, uint32, uint64, uint8,
)
from jnd._ops.elements import (
    batch_elem, copy_into, put_flat, swap, take, take_along_axis, take_flat,
)
from jnd._ops.elementwise import (
    abs, acos, acosh, add, angle, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert,
    bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, cbrt, ceil, clip, conj,
    copysign, cos, cosh, deg2rad, divide, divmod, equal, erf, exp, exp2, expm1, floor, floor_divide,
    fmax, fmin, fmod, frexp, gcd, greater, greater_equal, heaviside, hypot, imag, isclose, isfinite,
    isinf, isnan, isneginf, isposinf, lcm, ldexp, lerp, less, less_equal, log, log10, log1p, log2,
    logaddexp, logaddexp2, logical_and, logical_not, logical_or, logical_xor, maximum, minimum,
    modf, multiply, nan_to_num, negative, nextafter, not_equal, positive, pow, rad2deg, real,
    reciprocal, remainder, rint, round, rsqrt, scale, sign, signbit, sin, sinc, sinh, sqrt, square,
    subtract, tan, tanh, trunc, where, zip_with,
)
from jnd._ops.inspection import __array_api_version__, __array_namespace_info__
from jnd._ops.linalg import cross
from jnd._ops.masked import Masked
from jnd._ops.memory import copy, from_dlpack, frombuffer
from jnd._ops.products import (
    contract, dot, einsum, inner, kron, matmul, matvec, outer, tensordot, vdot, vecdot,
)
from jnd._ops.quantiles import median, nanmedian, nanpercentile, nanquantile, percentile, quantile
from jnd._ops.reduction import (
    all, allclose, amax, amin, any, argmax, argmin, array_equal, count_nonzero,
    diff, is_valid, logsumexp, max, mean, min, prod, std, sum, sum_masked, var,
)
from jnd._ops.running import (
    cummax, cummin, cumprod, cumsum, cumulative_prod, cumulative_sum, logcumsumexp,
)
from jnd._ops.scattering import gather, index_add, index_select, masked_fill, scatter, scatter_add
from jnd._ops.selecting import (
    apply_along_axis, argpartition, argwhere, flatnonzero, intersect1d, lexsort, partition,
    put_along_axis, ravel_multi_index, select, setdiff1d, union1d, unique, unravel_index,
)
from jnd._ops.shaping import (
    atleast_1d, atleast_2d, atleast_3d, broadcast_arrays, broadcast_shapes, broadcast_to, expand,
    expand_dims, flatten, matrix_transpose, moveaxis, permute, permute_dims, ravel, reshape,
    squeeze, squeeze_to, swapaxes, transpose, unflatten, unsqueeze,
)
from jnd._ops.signals import (
    bartlett, blackman, convolve, correlate, gradient, hamming, hanning, interp, polyfit, polyval,
    trapezoid, unwrap, vander,
)
from jnd._ops.skip_nan import (
    nanargmax, nanargmin, nancumprod, nancumsum, nanmax, nanmean, nanmin, nanprod, nanstd, nansum,
    nanvar,
)
from jnd._ops.sorting import (
    argsort, isin, nonzero, searchsorted, sort, topk, unique_all, unique_counts, unique_inverse,
    unique_values,
)
from jnd._ops.special import digamma, erfc, erfinv, gammaln, i0, logit, xlogy
from jnd._ops.splitting import (
    append, array_split, chunk, column_stack, delete, dstack, dynamic_slice, dynamic_slice_in_dim,
    dynamic_update_slice, dynamic_update_slice_in_dim, hsplit, hstack, insert, narrow, split,
    split_with_sizes, vsplit, vstack,
)
from jnd._ops.statistics import average, corrcoef, cov, ptp
from jnd._ops.structure import (
    concat, dilate, flip, kernel_rot, pad, repeat, roll, shrink, stack, tile, tril, triu, unstack,
)
from jnd._ops.torch_methods import log_softmax, softmax

if _find_spec("einops"):
    from jnd import _einops  # noqa: F401

__version__ = "0.1.0"
newaxis = None

# NumPy's other names for these functions.
absolute = abs
arccos = acos
arccosh = acosh
arcsin = asin
arcsinh = asinh
arctan = atan
arctan2 = atan2
arctanh = atanh
around = round
bitwise_not = bitwise_invert
concatenate = concat
conjugate = conj
degrees = rad2deg
invert = bitwise_invert
left_shift = bitwise_left_shift
mod = remainder
power = pow
radians = deg2rad
right_shift = bitwise_right_shift
true_divide = divide
# torch's names for these functions.
cat = concat
clamp = clip
lgamma = gammaln
movedim = moveaxis
repeat_interleave = repeat
unbind = unstack

__all__ = [
    "ArrayLike", "Masked", "NDArray", "Rank0", "Rank1", "Rank2", "Rank3", "Rank4", "Rank5", "Shape",
    "__array_api_version__", "__array_namespace_info__", "abs", "absolute", "acos", "acosh", "add",
    "all", "allclose", "amax", "amin", "angle", "any", "append", "apply_along_axis", "arange",
    "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin",
    "argpartition", "argsort", "argwhere", "around", "array", "array_equal", "array_split",
    "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh", "atleast_1d", "atleast_2d",
    "atleast_3d", "average", "bartlett", "batch_elem", "bfloat16", "bincount", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "blackman", "bool", "broadcast_arrays", "broadcast_shapes", "broadcast_to",
    "can_cast", "cat", "cbrt", "ceil", "checked", "chunk", "clamp", "clip", "column_stack",
    "complex128", "complex64", "concat", "concatenate", "cond", "conj", "conjugate", "contract",
    "convolve", "copy", "copy_into", "copysign", "corrcoef", "correlate", "cos", "cosh",
    "count_nonzero", "cov", "cross", "cummax", "cummin", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "deg2rad", "degrees", "delete", "diag", "diagonal", "diff", "digamma",
    "digitize", "dilate", "divide", "divmod", "dot", "dstack", "dynamic_slice",
    "dynamic_slice_in_dim", "dynamic_update_slice", "dynamic_update_slice_in_dim", "e", "einsum",
    "empty", "empty_like", "equal", "erf", "erfc", "erfinv", "exp", "exp2", "expand", "expand_dims",
    "expm1", "eye", "fft", "finfo", "flatnonzero", "flatten", "flip", "fliplr", "flipud", "float16",
    "float32", "float64", "floor", "floor_divide", "fmax", "fmin", "fmod", "fori_loop", "frexp",
    "from_dlpack", "frombuffer", "full", "full_like", "gammaln", "gather", "gcd", "geomspace",
    "grad", "gradient", "greater", "greater_equal", "hamming", "hanning", "heaviside", "histogram",
    "hsplit", "hstack", "hypot", "i0", "identity", "iinfo", "imag", "image", "index_add",
    "index_select", "indices", "inf", "inner", "insert", "int16", "int32", "int64", "int8",
    "interp", "intersect1d", "invert", "iota", "is_valid", "isclose", "isdtype", "isfinite", "isin",
    "isinf", "isnan", "isneginf", "isposinf", "kernel_rot", "kron", "lcm", "ldexp", "left_shift",
    "lerp", "less", "less_equal", "lexsort", "lgamma", "linalg", "linspace", "log", "log10",
    "log1p", "log2", "log_softmax", "logaddexp", "logaddexp2", "logcumsumexp", "logical_and",
    "logical_not", "logical_or", "logical_xor", "logit", "logspace", "logsumexp", "masked_fill",
    "matmul", "matrix_transpose", "matvec", "max", "maximum", "mean", "median", "meshgrid", "min",
    "minimum", "mod", "modf", "moveaxis", "movedim", "multiply", "nan", "nan_to_num", "nanargmax",
    "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmedian", "nanmin",
    "nanpercentile", "nanprod", "nanquantile", "nanstd", "nansum", "nanvar", "narrow", "negative",
    "newaxis", "nextafter", "nonzero", "not_equal", "ones", "ones_like", "op", "outer", "pad",
    "partition", "percentile", "permute", "permute_dims", "pi", "polyfit", "polyval", "positive",
    "pow", "power", "prod", "ptp", "put_along_axis", "put_flat", "quantile", "rad2deg", "radians",
    "random", "ravel", "ravel_multi_index", "real", "reciprocal", "relu", "remainder", "repeat",
    "repeat_interleave", "reshape", "result_type", "right_shift", "rint", "roll", "rot90", "round",
    "rsqrt", "scale", "scan", "scatter", "scatter_add", "searchsorted", "select", "setdiff1d",
    "shrink", "sigmoid", "sign", "signbit", "sin", "sinc", "sinh", "softmax", "sort", "special",
    "split", "split_with_sizes", "sqrt", "square", "squeeze", "squeeze_to", "stack", "std",
    "stop_gradient", "subtract", "sum", "sum_masked", "swap", "swapaxes", "take", "take_along_axis",
    "take_flat", "tan", "tanh", "tensordot", "tile", "topk", "trace", "transpose", "trapezoid",
    "tri", "tril", "tril_indices", "triu", "triu_indices", "true_divide", "trunc", "tune_cpu",
    "uint16", "uint32", "uint64", "uint8", "unbind", "unflatten", "union1d", "unique", "unique_all",
    "unique_counts", "unique_inverse", "unique_values", "unravel_index", "unsqueeze", "unstack",
    "unwrap", "value_and_grad", "vander", "var", "vdot", "vecdot", "vsplit", "vstack", "where",
    "while_loop", "xlogy", "zeros", "zeros_like", "zip_with",
]
# fmt: on
_publish(globals())
_describe_arguments(globals(), _texts.COMMON, _texts.REDUCING)

if _typing.TYPE_CHECKING:
    from jnd import export as export, io as io, models as models, nn as nn
    from jnd import porting as porting, training as training
else:
    _LAZY = ("export", "io", "models", "nn", "porting", "training")

    def __getattr__(name):
        """Import the larger subpackages on first use, which keeps `import jnd` quick."""
        if name in _LAZY:
            return _importlib.import_module(f"jnd.{name}")
        advice = f": {_TORCH_FUNCTIONS[name]}" if name in _TORCH_FUNCTIONS else ""
        raise AttributeError(f"module 'jnd' has no attribute {name!r}{advice}")

    def __dir__():
        return [*globals(), *_LAZY]
