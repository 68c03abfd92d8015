"""Elementwise ops. A private function here mends a case in which JAX leaves NumPy and torch."""

import builtins
from collections.abc import Callable
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax import lax

from jnd._core.array import ArrayLike, Like, NDArray, R, raw, wrap
from jnd._core.dtypes import is_floating
from jnd._core.errors import check_broadcast, naming
from jnd._core.op import op
from jnd._core.overflow import watched
from jnd._ops.lifting import Binary, binary, unary
from jnd._ops.numerics import at_least, at_most, inexact, magnitude, wide_gradients
from jnd._ops.scalars import beside, comparable


def _copysign(a: jax.Array, b: jax.Array) -> jax.Array:
    size = magnitude(inexact(a.astype(jnp.result_type(a, b))))
    return jnp.where(jnp.signbit(b), -size, size)


def _atan2(a: jax.Array, b: jax.Array) -> jax.Array:
    # The gradient at the origin is 0, not NaN.
    origin = (a == 0) & (b == 0)
    a, b = (jnp.where(origin, lax.stop_gradient(v), v) for v in (a, b))
    return jnp.atan2(a, b)


def _floor_divide(a: jax.Array, b: jax.Array) -> jax.Array:
    y = jnp.floor_divide(a, b)
    return jnp.where(b == 0, lax.stop_gradient(a / b) if is_floating(y.dtype) else 0, y)


def _power(a: jax.Array, b: jax.Array) -> jax.Array:
    dtype = jnp.result_type(a, b)
    if jnp.issubdtype(dtype, jnp.inexact):
        # The gradient of x**0 at 0 is 0, not NaN.
        return lax.pow(
            *jnp.broadcast_arrays(
                jnp.where((a == 0) & (b == 0), 1, a).astype(dtype), b.astype(dtype)
            )
        )
    # JAX reads only the exponent's low 6 bits, and ignores its sign.
    base, exponent = (v.astype(int if dtype.kind == "b" else dtype) for v in (a, b))
    y = jnp.ones_like(base)
    for bit in range(8 * base.dtype.itemsize):
        y, base = jnp.where((exponent >> bit) & 1, y * base, y), base * base
    return jnp.where((b < 0) & (jnp.abs(a) != 1), 0, y)


def _lcm(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.abs(a) // jnp.gcd(a, b).clip(1) * jnp.abs(b)


def _lcm_in_floats(x1: ArrayLike, x2: ArrayLike) -> NDArray:
    return abs(divide(x1, maximum(gcd(x1, x2), 1)) * x2)


def _arithmetic(
    name: str,
    f: Callable[[jax.Array, jax.Array], jax.Array],
    doc: str,
    in_floats: Callable[..., NDArray] | None = None,
) -> Binary:
    """A binary op whose integers may overflow."""
    return watched("x1", "x2", in_floats=in_floats)(binary(name, f, doc))


abs = watched("x")(unary("abs", magnitude, "The absolute value. Its gradient at 0 is 0."))
acos = unary("acos", jnp.acos, "The inverse cosine.")
acosh = unary("acosh", jnp.acosh, "The inverse hyperbolic cosine.")
asin = unary("asin", jnp.asin, "The inverse sine.")
asinh = unary("asinh", jnp.asinh, "The inverse hyperbolic sine.")
atan = unary("atan", jnp.atan, "The inverse tangent.")
atanh = unary("atanh", jnp.atanh, "The inverse hyperbolic tangent.")
bitwise_invert = unary("bitwise_invert", jnp.invert, "`~x`: every bit flipped.")
ceil = unary("ceil", jnp.ceil, "The least whole number that is not below `x`.")
conj = unary("conj", jnp.conj, "The complex conjugate.")
cos = unary("cos", jnp.cos, "The cosine of radians.")
cosh = unary("cosh", jnp.cosh, "The hyperbolic cosine.")
erf = unary("erf", lambda x: lax.erf(inexact(x)), "The error function.")
exp = unary("exp", jnp.exp, "`e ** x`.")
expm1 = unary("expm1", jnp.expm1, "`exp(x) - 1`, accurate near 0.")
floor = unary("floor", jnp.floor, "The greatest whole number that is not above `x`.")
imag = unary("imag", jnp.imag, "The imaginary part.")
isfinite = unary("isfinite", jnp.isfinite, "Where `x` is neither NaN nor infinite.")
isinf = unary("isinf", jnp.isinf, "Where `x` is infinite.")
isnan = unary("isnan", jnp.isnan, "Where `x` is NaN.")
log = unary("log", jnp.log, "The natural logarithm.")
log10 = unary("log10", jnp.log10, "The logarithm to base 10.")
log1p = unary("log1p", jnp.log1p, "`log(1 + x)`, accurate near 0.")
log2 = unary("log2", jnp.log2, "The logarithm to base 2.")
logical_not = unary("logical_not", jnp.logical_not, "Where `x` is false or zero.")
negative = watched("x")(unary("negative", jnp.negative, "`-x`."))
positive = unary("positive", jnp.positive, "`+x`.")
real = unary("real", jnp.real, "The real part.")
reciprocal = unary("reciprocal", jnp.reciprocal, "`1 / x`.")
rsqrt = unary("rsqrt", lambda x: lax.rsqrt(inexact(x)), "`1 / sqrt(x)`.")
sign = unary("sign", jnp.sign, "-1, 0 or 1, or NaN for NaN; `x / abs(x)` for complex numbers.")
signbit = unary("signbit", jnp.signbit, "Where the sign bit is set, as it is in -0.0.")
sin = unary("sin", jnp.sin, "The sine of radians.")
sinh = unary("sinh", jnp.sinh, "The hyperbolic sine.")
sqrt = unary("sqrt", jnp.sqrt, "The square root.")
square = watched("x")(unary("square", jnp.square, "`x * x`."))
tan = unary("tan", jnp.tan, "The tangent of radians.")
tanh = unary("tanh", jnp.tanh, "The hyperbolic tangent.")
trunc = unary("trunc", jnp.trunc, "`x` rounded towards zero.")
angle = unary("angle", jnp.angle, "The angle of a complex number, in radians.")
cbrt = unary("cbrt", jnp.cbrt, "The real cube root.")
deg2rad = unary("deg2rad", jnp.deg2rad, "Degrees as radians.")
exp2 = unary("exp2", jnp.exp2, "`2 ** x`.")
isneginf = unary("isneginf", jnp.isneginf, "Where `x` is minus infinity.")
isposinf = unary("isposinf", jnp.isposinf, "Where `x` is plus infinity.")
rad2deg = unary("rad2deg", jnp.rad2deg, "Radians as degrees.")
rint = unary("rint", jnp.rint, "`x` rounded to a whole float; halves go to the even neighbour.")
sinc = unary("sinc", jnp.sinc, "`sin(pi * x) / (pi * x)`, which is 1 at 0.")

add = _arithmetic("add", jnp.add, "`x1 + x2`.")
atan2 = binary(
    "atan2", wide_gradients(_atan2), "The angle of the point `(x2, x1)`, in radians.", widen=True
)
bitwise_and = binary("bitwise_and", jnp.bitwise_and, "`x1 & x2`.")
bitwise_left_shift = _arithmetic(
    "bitwise_left_shift", jnp.left_shift, "`x1 << x2`.", lambda a, b: multiply(a, exp2(b))
)
bitwise_or = binary("bitwise_or", jnp.bitwise_or, "`x1 | x2`.")
bitwise_right_shift = binary("bitwise_right_shift", jnp.right_shift, "`x1 >> x2`.")
bitwise_xor = binary("bitwise_xor", jnp.bitwise_xor, "`x1 ^ x2`.")
copysign = binary(
    "copysign", wide_gradients(_copysign), "The size of `x1` with the sign of `x2`.", widen=True
)
divide = binary("divide", jnp.divide, "`x1 / x2`; integers give floats.", widen=True)
equal = binary("equal", jnp.equal, "`x1 == x2`.", widen=True)
floor_divide = binary("floor_divide", _floor_divide, "`x1 // x2`; an integer over 0 gives 0.")
greater = binary("greater", jnp.greater, "`x1 > x2`.", widen=True)
greater_equal = binary("greater_equal", jnp.greater_equal, "`x1 >= x2`.", widen=True)
hypot = binary(
    "hypot", wide_gradients(jnp.hypot), "`sqrt(x1**2 + x2**2)`, without overflow.", widen=True
)
less = binary("less", jnp.less, "`x1 < x2`.", widen=True)
less_equal = binary("less_equal", jnp.less_equal, "`x1 <= x2`.", widen=True)
logaddexp = binary(
    "logaddexp", wide_gradients(jnp.logaddexp), "`log(exp(x1) + exp(x2))`, stably.", widen=True
)
logical_and = binary("logical_and", jnp.logical_and, "Where both are true.", widen=True)
logical_or = binary("logical_or", jnp.logical_or, "Where either is true.", widen=True)
logical_xor = binary("logical_xor", jnp.logical_xor, "Where just one is true.", widen=True)
maximum = binary(
    "maximum", wide_gradients(jnp.maximum), "The larger of the two; NaN if either is NaN."
)
minimum = binary(
    "minimum", wide_gradients(jnp.minimum), "The smaller of the two; NaN if either is NaN."
)
multiply: Binary = _arithmetic("multiply", jnp.multiply, "`x1 * x2`.")
nextafter = binary("nextafter", jnp.nextafter, "The next float from `x1` towards `x2`.", widen=True)
not_equal = binary("not_equal", jnp.not_equal, "`x1 != x2`.", widen=True)
remainder = binary(
    "remainder", wide_gradients(jnp.remainder), "`x1 % x2`, which has the sign of `x2`."
)
subtract = _arithmetic("subtract", jnp.subtract, "`x1 - x2`.")
fmax = binary("fmax", jnp.fmax, "The larger of the two; NaN only if both are NaN.")
fmin = binary("fmin", jnp.fmin, "The smaller of the two; NaN only if both are NaN.")
fmod = binary("fmod", jnp.fmod, "The remainder that has the sign of `x1`.")
gcd = binary("gcd", jnp.gcd, "The greatest common divisor of integers.")
heaviside = binary(
    "heaviside", wide_gradients(jnp.heaviside), "0 where `x1` is below 0, 1 above, and `x2` at 0."
)
lcm = watched(in_floats=_lcm_in_floats)(
    binary("lcm", _lcm, "The least common multiple of integers.")
)
ldexp = binary("ldexp", jnp.ldexp, "`x1 * 2 ** x2`, for integers `x2`.", widen=True)
logaddexp2 = binary(
    "logaddexp2", wide_gradients(jnp.logaddexp2), "`log2(2**x1 + 2**x2)`, stably.", widen=True
)
_general_pow = _arithmetic("pow", _power, "`x1 ** x2`.", lambda a, b: pow(a, maximum(b, 0)))


@overload
def pow(x1: NDArray[R], x2: complex, /) -> NDArray[R]: ...
@overload
def pow(x1: ArrayLike, x2: ArrayLike, /) -> NDArray: ...
def pow(x1: ArrayLike, x2: ArrayLike, /) -> NDArray:
    """`x1 ** x2`."""
    # Small whole powers are products, which are exact and quick; each compiles once.
    return _pow(x1, x2) if type(x2) is int and x2 <= 16 else _general_pow(x1, x2)


@watched("x1")
@op
def _pow(x1: ArrayLike, x2: int) -> NDArray:
    if x2 < 0 and raw(x1).dtype.kind in "biu":
        raise ValueError(f"integers have no negative powers, got x2={x2}: convert x1 to floats")
    return wrap(jnp.power(raw(x1), x2))


@op
def round(x: Like[R], /, decimals: int = 0) -> NDArray[R]:
    """`x` rounded to this many decimals; halves go to the even neighbour.

    Args:
        decimals: How many. A negative number rounds to tens, hundreds and so on.
    """
    return wrap(jnp.round(raw(x), decimals))


@naming
def clip(x: Like[R], /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> NDArray[R]:
    """`x` held between `min` and `max`, either of which may be None. Its gradient at a bound is 1.

    Args:
        min: The lower bound: a number, or an array that broadcasts.
        max: The upper one.
    """
    return _clip(x, _bound(min, x, builtins.max), _bound(max, x, builtins.min))


def _bound(value: Any, x: Any, tighter: Callable[[int, int], int]) -> Any:
    if type(value) is int and hasattr(x, "dtype") and x.dtype.kind in "iu":
        # A bound outside the dtype's range clips nothing.
        info = jnp.iinfo(x.dtype)
        value = tighter(value, int(info.min if tighter is builtins.max else info.max))
    return None if value is None else beside(value, x)


@op
@wide_gradients
def _clip(x: ArrayLike, min: ArrayLike | None, max: ArrayLike | None) -> NDArray:
    y = raw(x)
    for name, bound, hold in (("min", min, at_least), ("max", max, at_most)):
        if bound is not None:
            limit = raw(bound)
            check_broadcast(x=y.shape, **{name: limit.shape})
            y = hold(y, limit)
    return wrap(y)


@naming
def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> NDArray:
    """`x1` where `condition` holds, and `x2` elsewhere.

    Args:
        condition: Booleans. All three arrays broadcast.
    """
    if type(x1) is not NDArray or type(x2) is not NDArray:
        x1, x2 = beside(x1, x2), beside(x2, x1)
    return _where(condition, x1, x2)


@op
@wide_gradients
def _where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike) -> NDArray:
    flags, a, b = raw(condition), raw(x1), raw(x2)
    check_broadcast(condition=flags.shape, x1=a.shape, x2=b.shape)
    return wrap(jnp.where(flags, a, b))


@naming
def scale(x: Like[R], a: ArrayLike, b: ArrayLike = 0) -> NDArray[R]:
    """`a * x + b`.

    Args:
        a: The factor.
        b: What is then added.
    """
    return add(multiply(x, a), b)


@naming
def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[NDArray, NDArray]:
    """`floor_divide` and `remainder`."""
    return floor_divide(x1, x2), remainder(x1, x2)


@op
def modf(x: Like[R], /) -> tuple[NDArray[R], NDArray[R]]:
    """The fractional part and the whole part, both with the sign of `x`."""
    fraction, whole = jnp.modf(raw(x))
    return wrap(fraction), wrap(whole)


@op
def frexp(x: Like[R], /) -> tuple[NDArray[R], NDArray[R]]:
    """The mantissa, from 0.5 up to 1 in size, and the exponent that `ldexp` takes."""
    mantissa, exponent = jnp.frexp(raw(x))
    return wrap(mantissa), wrap(exponent)


@op
@wide_gradients
def lerp(start: ArrayLike, end: ArrayLike, weight: ArrayLike) -> NDArray:
    """`start + weight * (end - start)`, which is exact at both ends.

    Args:
        start: The result for a weight of 0.
        end: That for a weight of 1.
        weight: How far to go from one to the other.
    """
    a, b, w = raw(start), raw(end), raw(weight)
    check_broadcast(start=a.shape, end=b.shape, weight=w.shape)
    return wrap(jnp.where(jnp.abs(w) < 0.5, a + w * (b - a), b - (b - a) * (1 - w)))


@op
def nan_to_num(
    x: Like[R], /, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> NDArray[R]:
    """`x` with NaN and the infinities replaced: by default, with 0 and the extreme floats.

    Args:
        nan: What replaces NaN.
        posinf: What replaces infinity.
        neginf: What replaces minus infinity.
    """
    return wrap(jnp.nan_to_num(raw(x), nan=nan, posinf=posinf, neginf=neginf))


@op
def isclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> NDArray:
    """Where `abs(a - b) <= atol + rtol * abs(b)`."""
    check_broadcast(a=raw(a).shape, b=raw(b).shape)
    return wrap(jnp.isclose(*comparable(a, b), rtol, atol, equal_nan))


@naming
def zip_with(f: Callable[[Any, Any], ArrayLike], a: ArrayLike, b: ArrayLike) -> NDArray:
    """`f` of each pair of elements of `a` and `b`, which broadcast. `f` gets bare JAX scalars.

    Args:
        f: A function of two scalars.

    >>> jnd.zip_with(lambda p, q: p * 10 + q, jnd.arange(3), 1).tolist()
    [1, 11, 21]
    """
    left, right = raw(a), raw(b)
    shape = check_broadcast(a=left.shape, b=right.shape)
    pairs = (v.ravel() for v in wide_gradients(jnp.broadcast_arrays)(left, right))
    results = jax.vmap(lambda p, q: raw(f(p, q)))(*pairs)
    if results.ndim != 1:
        raise ValueError(f"f must return a scalar, got shape {results.shape[1:]}")
    return wrap(results.reshape(shape))
