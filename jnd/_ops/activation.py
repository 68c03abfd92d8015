"""The activations of `torch.nn.functional`, with torch's slopes at their kinks.

Each is written so that NaN passes through, and so that the branch not taken cannot overflow into
the gradient.
"""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jnd._core.array import ArrayLike, Like, NDArray, R, raw, wrap
from jnd._core.dtypes import DTypeLike, as_dtype, is_floating
from jnd._core.errors import as_axis, check_choice, check_floating
from jnd._core.op import op
from jnd._ops.numerics import inexact, magnitude, widened

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _activate(
    f: Callable[..., jax.Array],
    input: ArrayLike,
    integers: Literal["refuse", "keep", "promote"] = "refuse",
    slopes: jax.Array | None = None,
    analytic: bool = False,
) -> NDArray:
    """The traced body of every elementwise activation. Half precision is worked in float32.

    An `analytic` one also takes complex numbers.
    """
    x = inexact(raw(input)) if integers == "promote" else raw(input)
    if integers == "refuse" and not (analytic and x.dtype.kind == "c"):
        check_floating("input", x)
    more = [] if slopes is None else [lax.broadcast_to_rank(slopes, x.ndim)]
    return wrap(f(widened(x) if is_floating(x.dtype) else x, *more).astype(x.dtype))


def _clamp(x: jax.Array, low: float, high: float) -> jax.Array:
    if not is_floating(x.dtype):
        info = jnp.iinfo(x.dtype)
        low, high = max(low, info.min), min(high, info.max)
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _leaky(x: jax.Array, slope: jax.Array | float) -> jax.Array:
    return jnp.where(x > 0, x, x * slope)


def _elu(x: jax.Array, alpha: float, stretch: float = 1.0) -> jax.Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / stretch))


@jax.custom_jvp
def _softplus(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


_softplus.defjvps(lambda dx, _, x: dx * lax.logistic(x))


@op
def relu(input: Like[R]) -> NDArray[R]:
    """`max(x, 0)`."""
    return _activate(lambda x: jnp.where(x <= 0, 0, x), input, "keep")


@op
def relu6(input: Like[R]) -> NDArray[R]:
    """`min(max(x, 0), 6)`."""
    return _activate(lambda x: _clamp(x, 0, 6), input, "keep")


@op
def leaky_relu(input: Like[R], negative_slope: float = 0.01) -> NDArray[R]:
    """`x` above 0, and `negative_slope * x` elsewhere."""
    return _activate(lambda x: _leaky(x, negative_slope), input)


@op
def prelu(input: Like[R], weight: Like[Literal[0, 1]]) -> NDArray[R]:
    """`leaky_relu` with learned slopes: one in all, or one for each channel of axis 1."""
    shape, slopes = raw(input).shape, raw(weight)
    channels = shape[1] if len(shape) > 1 else 1
    if slopes.size not in (1, channels):
        raise ValueError(
            f"weight must have 1 element or one per channel ({channels}), got {slopes.size}"
        )
    slopes = slopes.reshape(() if slopes.size == 1 else (channels, *[1] * (len(shape) - 2)))
    return _activate(_leaky, input, slopes=slopes)


@op(static_argnames=("lower", "upper"))
def rrelu(
    input: Like[R],
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    *,
    key: jax.Array | None = None,
) -> NDArray[R]:
    """`leaky_relu` with slopes drawn from `lower` to `upper` in training, else with their mean."""
    if lower > upper:
        raise ValueError(f"lower cannot exceed upper, got lower={lower} and upper={upper}")
    if not training:
        return _activate(lambda x: _leaky(x, (lower + upper) / 2), input)
    if key is None:
        raise ValueError("training=True needs a key, got key=None. Pass key=jnd.random.key(seed)")
    slopes = jax.random.uniform(key, raw(input).shape, minval=lower, maxval=upper)
    return _activate(_leaky, input, slopes=slopes)


@op
def elu(input: Like[R], alpha: float = 1.0) -> NDArray[R]:
    """`x` above 0, and `alpha * (exp(x) - 1)` elsewhere."""
    return _activate(lambda x: _elu(x, alpha), input)


@op(static_argnames="alpha")
def celu(input: Like[R], alpha: float = 1.0) -> NDArray[R]:
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    if alpha == 0:
        raise ValueError(f"alpha cannot be zero, got alpha={alpha}")
    return _activate(lambda x: _elu(x, alpha, alpha), input)


@op
def selu(input: Like[R]) -> NDArray[R]:
    """`elu`, with the constants that keep activations at zero mean and unit variance."""
    return _activate(lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA), input)


@op
def gelu(input: Like[R], approximate: str = "none") -> NDArray[R]:
    """`x` times the normal distribution function of `x`; exact unless `approximate="tanh"`."""
    check_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        return _activate(lambda x: jax.nn.gelu(x, approximate=True), input)
    return _activate(lambda x: 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5))), input)


@op
def silu(input: Like[R]) -> NDArray[R]:
    """`x * sigmoid(x)`."""
    return _activate(lambda x: x * lax.logistic(x), input, analytic=True)


@op
def mish(input: Like[R]) -> NDArray[R]:
    """`x * tanh(softplus(x))`."""
    return _activate(lambda x: x * jnp.tanh(_softplus(x)), input)


@op
def sigmoid(input: Like[R]) -> NDArray[R]:
    """`1 / (1 + exp(-x))`."""
    return _activate(lax.logistic, input, "promote")


@op
def logsigmoid(input: Like[R]) -> NDArray[R]:
    """`log(sigmoid(x))`, without overflow."""
    return _activate(lambda x: -_softplus(-x), input)


@op
def tanh(input: Like[R]) -> NDArray[R]:
    """The hyperbolic tangent."""
    return _activate(jnp.tanh, input, "promote")


@op
def tanhshrink(input: Like[R]) -> NDArray[R]:
    """`x - tanh(x)`."""
    return _activate(lambda x: x - jnp.tanh(x), input, "promote")


@op
def softsign(input: Like[R]) -> NDArray[R]:
    """`x / (1 + abs(x))`."""
    return _activate(lambda x: x / (1 + magnitude(x)), input, "promote")


@op
def softplus(input: Like[R], beta: float = 1.0, threshold: float = 20.0) -> NDArray[R]:
    """`log(1 + exp(beta * x)) / beta`, and plain `x` where `beta * x > threshold`."""
    return _activate(
        lambda x: jnp.where(x * beta > threshold, x, _softplus(x * beta) / beta), input
    )


@op
def hardswish(input: Like[R]) -> NDArray[R]:
    """`x * hardsigmoid(x)`."""
    return _activate(lambda x: x * (_clamp(x, -3, 3) + 3) / 6, input)


@op
def hardsigmoid(input: Like[R]) -> NDArray[R]:
    """0 up to -3, 1 from 3 on, and a straight line between."""
    return _activate(lambda x: (_clamp(x, -3, 3) + 3) / 6, input)


@op(static_argnames=("min_val", "max_val"))
def hardtanh(input: Like[R], min_val: float = -1.0, max_val: float = 1.0) -> NDArray[R]:
    """`x` held between `min_val` and `max_val`."""
    if min_val > max_val:
        raise ValueError(
            f"min_val cannot exceed max_val, got min_val={min_val} and max_val={max_val}"
        )
    return _activate(lambda x: _clamp(x, min_val, max_val), input, "keep")


@op
def hardshrink(input: Like[R], lambd: float = 0.5) -> NDArray[R]:
    """0 where `abs(x) <= lambd`, and `x` elsewhere."""
    return _activate(lambda x: jnp.where(jnp.abs(x) <= lambd, 0, x), input)


@op(static_argnames="lambd")
def softshrink(input: Like[R], lambd: float = 0.5) -> NDArray[R]:
    """`x` moved towards 0 by `lambd`, and no further than 0."""
    if lambd < 0:
        raise ValueError(f"lambd cannot be negative, got lambd={lambd}")
    return _activate(lambda x: jnp.where(jnp.abs(x) <= lambd, 0, x - lambd * jnp.sign(x)), input)


@op
def threshold(input: Like[R], threshold: float, value: float) -> NDArray[R]:
    """`value` where `x <= threshold`, and `x` elsewhere."""
    return _activate(lambda x: jnp.where(x <= threshold, value, x), input, "keep")


@op
def glu(input: Like[R], dim: int = -1) -> NDArray[R]:
    """The first half of `input` along `dim`, times the sigmoid of the second half."""
    x = raw(input)
    check_floating("input", x)
    if x.shape[as_axis("dim", dim, x.ndim)] % 2:
        raise ValueError(f"dim={dim} must have an even length, got shape {x.shape}")
    values, gates = jnp.split(widened(x), 2, dim)
    return wrap((values * lax.logistic(gates)).astype(x.dtype))


def _normalize(
    f: Callable[[jax.Array, int], jax.Array],
    input: ArrayLike,
    dim: int | None,
    dtype: DTypeLike | None,
) -> NDArray:
    x = raw(input) if dtype is None else raw(input).astype(as_dtype(dtype))
    check_floating("input", x)
    if dim is None:
        dim = 0 if x.ndim in (0, 1, 3) else 1
    rows = jnp.atleast_1d(widened(x))
    return wrap(f(rows, as_axis("dim", dim, rows.ndim)).reshape(x.shape).astype(x.dtype))


@op
def softmax(input: Like[R], dim: int | None = None, dtype: DTypeLike | None = None) -> NDArray[R]:
    """`exp(x)`, scaled to sum to 1 along `dim`. `dtype` casts the input first.

    Without `dim` it makes torch's choice: axis 0 at ranks 0, 1 and 3, and otherwise axis 1.
    """
    return _normalize(jax.nn.softmax, input, dim, dtype)


@op
def softmin(input: Like[R], dim: int | None = None, dtype: DTypeLike | None = None) -> NDArray[R]:
    """`softmax(-x)`."""
    return _normalize(lambda x, axis: jax.nn.softmax(-x, axis), input, dim, dtype)


@op
def log_softmax(
    input: Like[R], dim: int | None = None, dtype: DTypeLike | None = None
) -> NDArray[R]:
    """`log(softmax(x))`, without overflow."""
    return _normalize(jax.nn.log_softmax, input, dim, dtype)
