"""Arithmetic, comparisons and activations."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from jnd._core.array import raw
from jnd._core.dtypes import is_half
from jnd._ops import elementwise, scattering
from jnd._ops.special import digamma
from jnd.io._programs.aten.promotion import cast, floating, promote, result_type
from jnd.io._programs.aten.table import Function, Kind, aten, define
from jnd.nn import functional as F

pointwise = functools.partial(aten, kind=Kind.POINTWISE)


def _promoting(f: Function) -> Function:
    return lambda self, other: f(*promote(self, other))


def _on_floats(f: Function) -> Function:
    return lambda *operands: f(*map(floating, promote(*operands)))


def _rounding(f: Function) -> Function:
    return lambda x, **options: x if x.dtype.kind in "iub" else f(x, **options)


def _scaled(f: Function) -> Function:
    """A number meets a half-precision tensor without being rounded to that first."""

    def call(a: Any, b: Any) -> Any:
        dtype = result_type(a, b)
        if is_half(dtype) and not (jnp.ndim(a) and jnp.ndim(b)):
            return raw(f(cast(a, jnp.float32), cast(b, jnp.float32))).astype(dtype)
        return f(a, b)

    return call


mul = _scaled(lambda a, b: raw(elementwise.multiply(*promote(a, b))))
_divide = _scaled(_on_floats(jnp.divide))


@pointwise("add")
def add(self: Any, other: Any, alpha: Any = 1) -> Array:
    """`self + alpha * other`."""
    a, b = promote(self, other)
    b = b if alpha == 1 else mul(b, cast(alpha, b.dtype))
    return raw(elementwise.add(a, b))


@pointwise("sub subtract")
def _sub(self: Any, other: Any, alpha: Any = 1) -> Any:
    a, b = promote(self, other)
    return raw(elementwise.subtract(a, b if alpha == 1 else b * alpha))


@pointwise("div divide true_divide truediv")
def _div(self: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _divide(self, other)
    a, b = promote(self, other)
    if rounding_mode == "floor":
        return elementwise.floor_divide(a, b)
    return lax.div(*jnp.broadcast_arrays(a, b)) if a.dtype.kind in "iu" else jnp.trunc(a / b)


@pointwise("pow")
def _pow(self: Any, exponent: Any) -> Any:
    a, b = promote(self, exponent)
    if type(exponent) in (int, float) and abs(exponent) <= 64 and exponent == int(exponent):
        return a ** int(exponent)
    return raw(elementwise.pow(a, b))


@pointwise("clamp clip")
def _clamp(self: Array, min: Any = None, max: Any = None) -> Any:
    return elementwise.clip(*promote(self, min, max)).data


@pointwise("where")
def _where(condition: Array, self: Any = None, other: Any = None) -> Any:
    if self is None:
        return list(jnp.nonzero(condition))
    return elementwise.where(condition, *promote(self, other))


@pointwise("logit special_logit")
def _logit(self: Array, eps: float | None = None) -> Any:
    x = floating(self)
    return special.logit(x if eps is None else _clamp(x, eps, 1 - eps))


@pointwise("elu")
def _elu(self: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    if scale == input_scale == 1:
        return F.elu(self, alpha)
    return scale * jnp.where(self > 0, self, F.elu(self * input_scale, alpha).data)


def _hardtanh(self: Array, min_val: float = -1, max_val: float = 1) -> Any:
    if self.dtype.kind in "iu":
        return _clamp(self, int(min_val), int(max_val))
    return F.hardtanh(self, min_val, max_val)


def _sign(x: Array) -> Array:
    return x if x.dtype == bool else jnp.where(jnp.isnan(x), 0, jnp.sign(x))


_ON_FLOATS: dict[str, Function] = {
    **{name: getattr(jnp, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "sqrt", "exp")},
    **{name: getattr(jnp, name) for name in ("log", "log2", "log10", "hypot")},
    **{name: getattr(jnp, name) for name in ("deg2rad", "rad2deg", "logaddexp", "logaddexp2")},
    **{f"{name} special_{name}": getattr(jnp, name) for name in ("exp2", "expm1", "log1p", "sinc")},
    **{
        f"a{name} arc{name}": getattr(jnp, f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    "atan2 arctan2": elementwise.atan2,
    "copysign": elementwise.copysign,
    **{
        f"{name} special_{name}": getattr(special, name) for name in ("erf", "erfc", "erfinv", "i0")
    },
    **{
        f"special_{name}": getattr(special, name)
        for name in ("i0e", "i1", "i1e", "ndtr", "ndtri", "entr")
    },
    "xlogy special_xlogy": special.xlogy,
    "special_xlog1py": special.xlog1py,
    "lgamma special_gammaln": special.gammaln,
    "digamma special_digamma special_psi": digamma,
    "special_log_ndtr": special.log_ndtr,
    "rsqrt": lax.rsqrt,
    "reciprocal": jnp.reciprocal,
    "nextafter": jnp.nextafter,
    "angle": jnp.angle,
    "sigmoid special_expit": F.sigmoid,
    "tanh": F.tanh,
}
_PROMOTING: dict[str, Function] = {
    "eq": jnp.equal,
    "ne not_equal": jnp.not_equal,
    "lt less": jnp.less,
    "le less_equal": jnp.less_equal,
    "gt greater": jnp.greater,
    "ge greater_equal": jnp.greater_equal,
    "floor_divide floordiv": elementwise.floor_divide,
    "remainder mod": jnp.remainder,
    "bitwise_and __and__ and_": jnp.bitwise_and,
    "bitwise_or __or__ or_": jnp.bitwise_or,
    "bitwise_xor __xor__": jnp.bitwise_xor,
    "bitwise_left_shift __lshift__": elementwise.bitwise_left_shift,
    "bitwise_right_shift __rshift__": jnp.right_shift,
    **{name: getattr(jnp, name) for name in ("maximum", "minimum", "fmax", "fmin", "fmod")},
    "gcd": jnp.gcd,
    "lcm": jnp.lcm,
    "heaviside": lambda x, at_zero: jnp.where(x == 0, at_zero, x > 0),
    **{name: getattr(jnp, name) for name in ("logical_and", "logical_or", "logical_xor")},
}
_ACTIVATIONS = (
    "relu relu6 leaky_relu gelu silu mish selu celu hardsigmoid hardswish hardshrink softshrink "
    "softplus threshold"
)
_SAME_IN_JAX = "logical_not bitwise_not isnan isinf isfinite isposinf isneginf signbit real imag"

define({names: _on_floats(f) for names, f in _ON_FLOATS.items()}, Kind.POINTWISE)
define({names: _promoting(f) for names, f in _PROMOTING.items()}, Kind.POINTWISE)
define({name: getattr(F, name) for name in _ACTIVATIONS.split()}, Kind.POINTWISE)
define({name: getattr(jnp, name) for name in _SAME_IN_JAX.split()}, Kind.POINTWISE)
define(
    {
        "mul multiply": mul,
        "lerp": lambda self, end, weight: elementwise.lerp(self, end, weight),
        "rsub": lambda self, other, alpha=1: _sub(other, self, alpha),
        "neg negative": jnp.negative,
        "abs absolute prim::abs": elementwise.abs,
        "__not__": jnp.logical_not,
        "prim::max": _promoting(jnp.maximum),
        "prim::min": _promoting(jnp.minimum),
        "sign": _sign,
        "sgn": lambda x: jnp.sign(x) if x.dtype.kind == "c" else _sign(x),
        "square": lambda x: _pow(x, 2),
        "floor": _rounding(jnp.floor),
        "ceil": _rounding(jnp.ceil),
        "trunc fix": _rounding(jnp.trunc),
        "round special_round": _rounding(elementwise.round),
        "frac": lambda x: x - jnp.trunc(x),
        "clamp_min": lambda self, min: _clamp(self, min),
        "clamp_max": lambda self, max: _clamp(self, None, max),
        "addcmul": lambda self, a, b, value=1: add(self, mul(a, b), value),
        "addcdiv": lambda self, a, b, value=1: add(self, _divide(a, b), value),
        "ldexp": lambda self, other: mul(self, jnp.exp2(floating(other))),
        "masked_fill": lambda self, mask, value: scattering.masked_fill(
            self, mask != 0, cast(value, self.dtype)
        ),
        "nan_to_num": lambda self, nan=None, posinf=None, neginf=None: elementwise.nan_to_num(
            self, nan=nan or 0, posinf=posinf, neginf=neginf
        ),
        "isclose": elementwise.isclose,
        "conj _conj conj_physical _conj_physical": jnp.conj,
        "complex": lambda real, imag: lax.complex(*jnp.broadcast_arrays(real, imag)),
        "polar": lambda abs, angle: lax.complex(abs * jnp.cos(angle), abs * jnp.sin(angle)),
        "hardtanh": _hardtanh,
        "log_sigmoid": F.logsigmoid,
        "log_sigmoid_forward": lambda x: (F.logsigmoid(x), x),
        "prelu": F.prelu,
        "_prelu_kernel": lambda x, weight: jnp.where(x > 0, x, weight * x),
    },
    Kind.POINTWISE,
)
