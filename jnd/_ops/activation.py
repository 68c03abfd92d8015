"""The activations of `torch.nn.functional`, with torch's gradients at their kinks.

Each is written so that NaN passes through, and so that the branch not taken cannot overflow into
the gradient.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jnd._core.array import ArrayLike, Like, NDArray, R, raw, wrap
from jnd._core.docstrings import documented
from jnd._core.dtypes import DTypeLike, as_dtype, is_floating
from jnd._core.errors import as_axis, check_choice, check_floating
from jnd._core.op import op
from jnd._ops.lifting import named
from jnd._ops.numerics import inexact, magnitude, widened

_ELEMENTWISE = """
Args:
    input: Floats, of any shape.

Returns:
    An array of the same shape and dtype.
"""
_ALONG_AXIS = """
Args:
    input: Floats, of any shape.
    dim: The axis. By default it is torch's choice: 0 at ranks 0, 1 and 3, and otherwise 1.
    dtype: What to cast the input to first.

Returns:
    An array of the same shape.
"""

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _activate(
    f: Callable[..., jax.Array] | str,
    input: ArrayLike,
    integers: Literal["refuse", "keep", "promote"] = "refuse",
    slopes: Any = None,
    analytic: bool = False,
) -> NDArray:
    """The traced body of every elementwise activation. Half precision is worked in float32.

    An `analytic` one also takes complex numbers.
    """
    x = inexact(raw(input)) if integers == "promote" else raw(input)
    if integers == "refuse" and not (analytic and x.dtype.kind == "c"):
        check_floating("input", x)
    more = [] if slopes is None else [slopes]
    return wrap(fusible(f)(x, *more) if isinstance(f, str) else _in_float32(f, x, *more))


def _in_float32(f: Callable[..., jax.Array], x: jax.Array, *more: Any) -> jax.Array:
    slopes = (lax.broadcast_to_rank(each, x.ndim) for each in more)
    return f(widened(x) if is_floating(x.dtype) else x, *slopes).astype(x.dtype)


@functools.cache
def fusible(name: str) -> Callable[..., jax.Array]:
    """One of `FUSIBLE`, compiled under the name by which fusion knows it."""
    # Only here, since they slow `import jnd`.
    from jnd._kernels import activation, native

    definition = functools.partial(_in_float32, FUSIBLE[name])

    def activate(x: jax.Array, *more: Any) -> jax.Array:
        is_smooth = name in ("silu", "gelu", "gelu_tanh")
        if is_smooth and native.is_worthwhile(x.size * native.ELEMENT_WORK, x):
            return activation.Activation(name, definition)(x)[0]
        return definition(x, *more)

    return jax.jit(named(activate, f"jnd.{name}", ""))


def _clamp(x: jax.Array, low: float, high: float) -> jax.Array:
    if not is_floating(x.dtype):
        info = jnp.iinfo(x.dtype)
        low, high = max(low, info.min), min(high, info.max)
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _leaky(x: jax.Array, slope: jax.Array | float) -> jax.Array:
    return jnp.where(x > 0, x, x * slope)


# The activations that the native products can apply, by their names in epilogue.cc.
FUSIBLE: dict[str, Callable[..., jax.Array]] = {
    "relu": lambda x: jnp.where(x <= 0, 0, x),
    "relu6": lambda x: _clamp(x, 0, 6),
    "leaky_relu": _leaky,
    "silu": lambda x: x * lax.logistic(x),
    "gelu": lambda x: 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5))),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "hardswish": lambda x: x * (_clamp(x, -3, 3) + 3) / 6,
}


def _elu(x: jax.Array, alpha: float, stretch: float = 1.0) -> jax.Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / stretch))


@jax.custom_jvp
def _softplus(x: jax.Array) -> jax.Array:
    small = jnp.exp(-jnp.abs(x))
    if x.dtype != jnp.float32:
        return jnp.maximum(x, 0) + jnp.log1p(small)
    # log1p(e) is 2 atanh(e / (2 + e)), whose series is three times as quick as XLA's logarithm.
    s = small / (2 + small)
    series = functools.reduce(lambda total, k: total * (s * s) + 2 / k, range(13, 0, -2), s * 0)
    return jnp.maximum(x, 0) + s * series


_softplus.defjvps(lambda dx, _, x: dx * lax.logistic(x))


@documented(_ELEMENTWISE)
@op(inline=True)
def relu(input: Like[R]) -> NDArray[R]:
    """The rectifier, `max(x, 0)`.

    >>> F.relu(jnd.array([-2.0, 0.5, 4.0])).tolist()
    [0.0, 0.5, 4.0]
    """
    return _activate("relu", input, "keep")


@documented(_ELEMENTWISE)
@op(inline=True)
def relu6(input: Like[R]) -> NDArray[R]:
    """The rectifier with a ceiling, `min(max(x, 0), 6)`.

    >>> F.relu6(jnd.array([-2.0, 0.5, 9.0])).tolist()
    [0.0, 0.5, 6.0]
    """
    return _activate("relu6", input, "keep")


@documented(_ELEMENTWISE)
@op(inline=True)
def leaky_relu(input: Like[R], negative_slope: float = 0.01) -> NDArray[R]:
    """`x` above 0, and `negative_slope * x` elsewhere.

    Args:
        negative_slope: The slope below 0.

    >>> F.leaky_relu(jnd.array([-2.0, 0.5, 4.0]), negative_slope=0.25).tolist()
    [-0.5, 0.5, 4.0]
    """
    return _activate("leaky_relu", input, slopes=negative_slope)


@documented(_ELEMENTWISE)
@op
def prelu(input: Like[R], weight: Like[Literal[0, 1]]) -> NDArray[R]:
    """A leaky rectifier with learned slopes: `x` above 0, and `weight * x` elsewhere.

    Args:
        input: `(N, C, ...)`, or any shape for a single slope.
        weight: One slope, or one for each channel, `(C,)`.

    >>> F.prelu(jnd.array([[-2.0, -2.0]]), jnd.array([0.5, 0.25])).tolist()
    [[-1.0, -0.5]]
    """
    shape, slopes = raw(input).shape, raw(weight)
    channels = shape[1] if len(shape) > 1 else 1
    if slopes.size not in (1, channels):
        raise ValueError(
            f"weight must have 1 element or one per channel ({channels}), got {slopes.size}"
        )
    slopes = slopes.reshape(() if slopes.size == 1 else (channels, *[1] * (len(shape) - 2)))
    return _activate(_leaky, input, slopes=slopes)


@documented(_ELEMENTWISE)
@op(static_argnames=("lower", "upper"))
def rrelu(
    input: Like[R],
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    *,
    key: jax.Array | None = None,
) -> NDArray[R]:
    """A leaky rectifier whose slopes are random in training, and otherwise their mean.

    Args:
        lower: The least slope.
        upper: The greatest slope.
        training: Whether to draw a slope for each element.
        key: The source of those draws.

    >>> F.rrelu(jnd.array([-2.0, 0.5, 4.0]), lower=0.25, upper=0.75).tolist()
    [-1.0, 0.5, 4.0]
    """
    if lower > upper:
        raise ValueError(f"lower cannot exceed upper, got lower={lower} and upper={upper}")
    if not training:
        return _activate(lambda x: _leaky(x, (lower + upper) / 2), input)
    if key is None:
        raise ValueError("training=True needs a key, got key=None. Pass key=jnd.random.key(seed)")
    slopes = jax.random.uniform(key, raw(input).shape, minval=lower, maxval=upper)
    return _activate(_leaky, input, slopes=slopes)


@documented(_ELEMENTWISE)
@op
def elu(input: Like[R], alpha: float = 1.0) -> NDArray[R]:
    """The exponential linear unit: `x` above 0, and `alpha * (exp(x) - 1)` elsewhere.

    Args:
        alpha: How far below 0 the result can go.

    >>> round(F.elu(-1.0).item(), 3)
    -0.632
    """
    return _activate(lambda x: _elu(x, alpha), input)


@documented(_ELEMENTWISE)
@op(static_argnames="alpha")
def celu(input: Like[R], alpha: float = 1.0) -> NDArray[R]:
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` elsewhere, so that its gradient is smooth.

    Args:
        alpha: How far below 0 the result can go.

    >>> round(F.celu(-2.0, alpha=2.0).item(), 3)
    -1.264
    """
    if alpha == 0:
        raise ValueError(f"alpha cannot be zero, got alpha={alpha}")
    return _activate(lambda x: _elu(x, alpha, alpha), input)


@documented(_ELEMENTWISE)
@op
def selu(input: Like[R]) -> NDArray[R]:
    """`1.0507 * elu(x, alpha=1.6733)`, which keeps activations at zero mean and unit variance.

    >>> round(F.selu(1.0).item(), 3)
    1.051
    """
    return _activate(lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA), input)


@documented(_ELEMENTWISE)
@op(inline=True)
def gelu(input: Like[R], approximate: str = "none") -> NDArray[R]:
    """`x * P(X <= x)` for a standard normal `X`.

    Args:
        approximate: "none" for the exact value, or "tanh" for the approximation that GPT-2 uses.

    >>> round(F.gelu(1.0).item(), 3)
    0.841
    """
    check_choice("approximate", approximate, ("none", "tanh"))
    return _activate("gelu_tanh" if approximate == "tanh" else "gelu", input)


@documented(_ELEMENTWISE)
@op(inline=True)
def silu(input: Like[R]) -> NDArray[R]:
    """`x * sigmoid(x)`, also known as swish.

    >>> round(F.silu(1.0).item(), 3)
    0.731
    """
    return _activate("silu", input, analytic=True)


@documented(_ELEMENTWISE)
@op
def mish(input: Like[R]) -> NDArray[R]:
    """`x * tanh(softplus(x))`.

    >>> round(F.mish(1.0).item(), 3)
    0.865
    """
    return _activate(lambda x: x * jnp.tanh(_softplus(x)), input)


@documented(_ELEMENTWISE)
@op
def sigmoid(input: Like[R]) -> NDArray[R]:
    """The logistic function, `1 / (1 + exp(-x))`.

    >>> F.sigmoid(0.0).item()
    0.5
    """
    return _activate(lax.logistic, input, "promote")


@documented(_ELEMENTWISE)
@op
def logsigmoid(input: Like[R]) -> NDArray[R]:
    """`log(sigmoid(x))`, without overflow.

    >>> F.logsigmoid(-200.0).item()
    -200.0
    """
    return _activate(lambda x: -_softplus(-x), input)


@documented(_ELEMENTWISE)
@op
def tanh(input: Like[R]) -> NDArray[R]:
    """The hyperbolic tangent, which runs from -1 to 1.

    >>> round(F.tanh(1.0).item(), 3)
    0.762
    """
    return _activate(jnp.tanh, input, "promote")


@documented(_ELEMENTWISE)
@op
def tanhshrink(input: Like[R]) -> NDArray[R]:
    """`x - tanh(x)`.

    >>> round(F.tanhshrink(1.0).item(), 3)
    0.238
    """
    return _activate(lambda x: x - jnp.tanh(x), input, "promote")


@documented(_ELEMENTWISE)
@op
def softsign(input: Like[R]) -> NDArray[R]:
    """`x / (1 + abs(x))`.

    >>> F.softsign(jnd.array([-1.0, 3.0])).tolist()
    [-0.5, 0.75]
    """
    return _activate(lambda x: x / (1 + magnitude(x)), input, "promote")


@documented(_ELEMENTWISE)
@op
def softplus(input: Like[R], beta: float = 1.0, threshold: float = 20.0) -> NDArray[R]:
    """A smooth rectifier, `log(1 + exp(beta * x)) / beta`.

    Args:
        beta: The larger it is, the sharper the bend.
        threshold: Where `beta * x` is above it, the result is plain `x`.

    >>> round(F.softplus(0.0).item(), 3)
    0.693
    """
    return _activate(
        lambda x: jnp.where(x * beta > threshold, x, _softplus(x * beta) / beta), input
    )


@documented(_ELEMENTWISE)
@op(inline=True)
def hardswish(input: Like[R]) -> NDArray[R]:
    """`x * hardsigmoid(x)`, a cheap approximation of `silu`.

    >>> round(F.hardswish(1.5).item(), 3)
    1.125
    """
    return _activate("hardswish", input)


@documented(_ELEMENTWISE)
@op
def hardsigmoid(input: Like[R]) -> NDArray[R]:
    """0 up to -3, 1 from 3 on, and a straight line between.

    >>> F.hardsigmoid(jnd.array([-4.0, 0.0, 4.0])).tolist()
    [0.0, 0.5, 1.0]
    """
    return _activate(lambda x: (_clamp(x, -3, 3) + 3) / 6, input)


@documented(_ELEMENTWISE)
@op(static_argnames=("min_val", "max_val"), inline=True)
def hardtanh(input: Like[R], min_val: float = -1.0, max_val: float = 1.0) -> NDArray[R]:
    """`x` held between `min_val` and `max_val`.

    Args:
        min_val: The least result.
        max_val: The greatest result.

    >>> F.hardtanh(jnd.array([-2.0, 0.5, 4.0])).tolist()
    [-1.0, 0.5, 1.0]
    """
    if min_val > max_val:
        raise ValueError(
            f"min_val cannot exceed max_val, got min_val={min_val} and max_val={max_val}"
        )
    if (min_val, max_val) == (0, 6):  # As torch saves ReLU6.
        return _activate("relu6", input, "keep")
    return _activate(lambda x: _clamp(x, min_val, max_val), input, "keep")


@documented(_ELEMENTWISE)
@op
def hardshrink(input: Like[R], lambd: float = 0.5) -> NDArray[R]:
    """0 where `abs(x) <= lambd`, and `x` elsewhere.

    Args:
        lambd: The largest size that becomes 0.

    >>> F.hardshrink(jnd.array([-2.0, 0.5, 4.0])).tolist()
    [-2.0, 0.0, 4.0]
    """
    return _activate(lambda x: jnp.where(jnp.abs(x) <= lambd, 0, x), input)


@documented(_ELEMENTWISE)
@op(static_argnames="lambd")
def softshrink(input: Like[R], lambd: float = 0.5) -> NDArray[R]:
    """`x` moved towards 0 by `lambd`, and no further than 0.

    Args:
        lambd: How far to move, 0 or more.

    >>> F.softshrink(jnd.array([-2.0, 4.0]), lambd=1.5).tolist()
    [-0.5, 2.5]
    """
    if lambd < 0:
        raise ValueError(f"lambd cannot be negative, got lambd={lambd}")
    return _activate(lambda x: jnp.where(jnp.abs(x) <= lambd, 0, x - lambd * jnp.sign(x)), input)


@documented(_ELEMENTWISE)
@op
def threshold(input: Like[R], threshold: float, value: float) -> NDArray[R]:
    """`value` where `x <= threshold`, and `x` elsewhere.

    Args:
        threshold: The largest element that is replaced.
        value: What replaces it.

    >>> F.threshold(jnd.array([-2.0, 0.5, 4.0]), threshold=1.0, value=9.0).tolist()
    [9.0, 9.0, 4.0]
    """
    return _activate(lambda x: jnp.where(x <= threshold, value, x), input, "keep")


@op
def glu(input: Like[R], dim: int = -1) -> NDArray[R]:
    """The gated linear unit: the first half of the input, times the sigmoid of the second half.

    Args:
        input: Floats, with an even length along `dim`.
        dim: The axis to halve.

    Returns:
        An array like the input, but half as long along `dim`.

    >>> F.glu(jnd.array([2.0, 6.0, 0.0, 0.0])).tolist()
    [1.0, 3.0]
    """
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


@documented(_ALONG_AXIS)
@op
def softmax(input: Like[R], dim: int | None = None, dtype: DTypeLike | None = None) -> NDArray[R]:
    """`exp(x) / sum(exp(x))` along an axis, which turns logits into probabilities.

    >>> F.softmax(jnd.zeros((1, 4)), dim=1).tolist()
    [[0.25, 0.25, 0.25, 0.25]]
    """
    return _normalize(jax.nn.softmax, input, dim, dtype)


@op
def gumbel_softmax(
    logits: Like[R], tau: float = 1.0, hard: bool = False, *, dim: int = -1, key: jax.Array
) -> NDArray[R]:
    """A draw of a class that has a gradient: `softmax((logits + gumbel noise) / tau)`.

    Args:
        logits: Unnormalised log-probabilities, of any shape.
        tau: The temperature, which may be traced. The lower it is, the nearer to one-hot the draws.
        hard: Whether to return one-hot draws, which have the gradient of the soft ones.
        dim: The axis of the classes.
        key: The source of the noise.

    >>> F.gumbel_softmax(jnd.array([0.0, 99.0, 0.0]), hard=True, key=jax.random.key(0)).tolist()
    [0.0, 1.0, 0.0]
    """

    def draw(x: jax.Array, axis: int) -> jax.Array:
        noisy = x + jax.random.gumbel(key, x.shape, x.dtype)
        soft = jax.nn.softmax(noisy / raw(tau), axis)
        if not hard:
            return soft
        chosen = jax.nn.one_hot(noisy.argmax(axis), x.shape[axis], dtype=soft.dtype, axis=axis)
        return chosen + (soft - jax.lax.stop_gradient(soft))

    return _normalize(draw, logits, dim, None)


@documented(_ALONG_AXIS)
@op
def softmin(input: Like[R], dim: int | None = None, dtype: DTypeLike | None = None) -> NDArray[R]:
    """`softmax(-x)`, in which the least element gets the most weight.

    >>> F.softmin(jnd.array([3.0, 1.0, 2.0]), dim=0).argmax().item()
    1
    """
    return _normalize(lambda x, axis: jax.nn.softmax(-x, axis), input, dim, dtype)


@documented(_ALONG_AXIS)
@op
def log_softmax(
    input: Like[R], dim: int | None = None, dtype: DTypeLike | None = None
) -> NDArray[R]:
    """`x - log(sum(exp(x)))` along an axis: the logarithm of `softmax`, without overflow.

    >>> F.log_softmax(jnd.array([0.0, 500.0]), dim=0).tolist()
    [-500.0, 0.0]
    """
    return _normalize(jax.nn.log_softmax, input, dim, dtype)
