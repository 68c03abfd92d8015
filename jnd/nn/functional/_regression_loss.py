"""Losses between two arrays of values."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import xlogy

from jnd._core.array import ArrayLike
from jnd._core.bounds import concrete
from jnd._core.docstrings import documented
from jnd._core.errors import check_choice
from jnd._core.op import op
from jnd._ops.numerics import at_least, magnitude
from jnd.nn.functional._arguments import shaped_weights
from jnd.nn.functional._reduction import LOSS, Loss, paired, prediction, reduced, spread


@documented(LOSS)
@op
def l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", weight: ArrayLike | None = None
) -> Loss:
    """The absolute error, `abs(x - t)`.

    Args:
        weight: A factor for each element, in the same shape. A mean then divides by their sum.

    >>> x, t = jnd.array([0.5, 3.0]), jnd.zeros(2)
    >>> round(float(F.l1_loss(x, t)), 3)
    1.75
    """
    x, t = paired(input, target, warn=True)
    return _weighted(magnitude(x - t), weight, reduction)


@documented(LOSS)
@op
def mse_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", weight: ArrayLike | None = None
) -> Loss:
    """The squared error, `(x - t) ** 2`.

    Args:
        weight: A factor for each element, in the same shape. A mean then divides by their sum.

    >>> x, t = jnd.array([0.5, 3.0]), jnd.zeros(2)
    >>> round(float(F.mse_loss(x, t)), 3)
    4.625
    """
    x, t = paired(input, target, warn=True)
    return _weighted((x - t) ** 2, weight, reduction)


@documented(LOSS)
@op(static_argnames="beta")
def smooth_l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", beta: float = 1.0
) -> Loss:
    """`(x - t) ** 2 / (2 * beta)` within `beta` of the target, and `abs(x - t) - beta / 2` beyond.

    Args:
        beta: Where the curve becomes a line. 0 gives `l1_loss`.

    >>> x, t = jnd.array([0.5, 3.0]), jnd.zeros(2)
    >>> round(float(F.smooth_l1_loss(x, t, reduction="sum")), 3)
    2.625
    """
    if beta < 0:
        raise ValueError(f"beta cannot be negative, got beta={beta}")
    x, t = paired(input, target, warn=True)
    return reduced(_huber(x - t, beta) / beta if beta else magnitude(x - t), reduction)


@documented(LOSS)
@op(static_argnames="delta")
def huber_loss(
    input: ArrayLike,
    target: ArrayLike,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: ArrayLike | None = None,
) -> Loss:
    """`(x - t) ** 2 / 2` within `delta` of the target, and a straight line beyond.

    That line is `delta * (abs(x - t) - delta / 2)`, so outliers pull less than under `mse_loss`.

    Args:
        delta: Where the curve becomes a line.
        weight: A factor for each element, in the same shape.

    >>> x, t = jnd.array([0.5, 3.0]), jnd.zeros(2)
    >>> round(float(F.huber_loss(x, t, reduction="sum", delta=2.0)), 3)
    4.125
    """
    if delta <= 0:
        raise ValueError(f"delta must be above 0, got delta={delta}")
    x, t = paired(input, target, warn=True)
    losses = _huber(x - t, delta)
    if weight is not None:
        losses *= shaped_weights("weight", weight, x, x.shape)
    return reduced(losses, reduction)


@documented(LOSS)
@op
def kl_div(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", log_target: bool = False
) -> Loss:
    """The terms of the Kullback-Leibler divergence, `t * (log(t) - x)`.

    Args:
        input: The predicted log-probabilities `x`, usually `(N, C)`.
        target: The true probabilities `t`, in the same shape.
        reduction: "batchmean" is the divergence itself: the sum, divided by `N`. The others are
            "mean", "sum" and "none".
        log_target: Whether the target holds log-probabilities too.

    >>> x, t = jnd.log(jnd.array([[0.5, 0.5]])), jnd.array([[1.0, 0.0]])
    >>> round(float(F.kl_div(x, t, reduction="batchmean")), 3)
    0.693
    """
    check_choice("reduction", reduction, ("mean", "batchmean", "sum", "none"))
    x, t = paired(input, target)
    losses = jnp.exp(t) * (t - x) if log_target else xlogy(t, t) - t * x
    if reduction == "batchmean":
        return reduced(losses, "mean", jnp.atleast_1d(prediction("input", input)).shape[0])
    return reduced(losses, reduction)


@documented(LOSS)
@op
def poisson_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Loss:
    """The negative log-likelihood of Poisson counts: `rate - t * log(rate)`.

    Args:
        input: The logarithm of the predicted rate, of any shape.
        target: The counts `t`, in the same shape.
        log_input: With False, the input is the rate itself.
        full: Whether to add Stirling's approximation of `log(t!)`, which has no gradient.
        eps: Added to a plain rate before its logarithm is taken.

    >>> round(float(F.poisson_nll_loss(jnd.zeros(2), jnd.array([1.0, 4.0]))), 3)
    1.0
    """
    x, t = paired(input, target)
    losses = jnp.exp(x) - t * x if log_input else x - t * jnp.log(x + eps)
    if full:
        n = jnp.where(t <= 1, 1, t)
        losses += jnp.where(t <= 1, 0, n * jnp.log(n) - n + jnp.log(2 * math.pi * n) / 2)
    return reduced(losses, reduction)


def _check_variance(var: ArrayLike) -> None:
    if (values := concrete(var)) and (values[0] < 0).any():
        raise ValueError(f"var cannot be negative, got {values[0].min()}")


@documented(LOSS)
@op(check=_check_variance)
def gaussian_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    var: ArrayLike,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Loss:
    """The negative log-likelihood under a Gaussian: `(log(var) + (x - t) ** 2 / var) / 2`.

    Args:
        input: The predicted means `x`, of any shape.
        var: The predicted variances, in the same shape or without its last axis.
        full: Whether to add the constant, `log(2 * pi) / 2`.
        eps: The least variance.

    >>> x, t = jnd.array([0.5, 3.0]), jnd.zeros(2)
    >>> round(float(F.gaussian_nll_loss(x, t, jnd.ones(2), reduction="sum")), 3)
    4.625
    """
    x, t = paired(input, target)
    v = prediction("var", var)
    v = spread("var", v[..., None] if v.shape == x.shape[:-1] != x.shape else v, x)
    # torch raises a small variance to eps without telling autograd.
    v = jnp.where(v < 0, jnp.nan, v + lax.stop_gradient(at_least(eps - v, 0)))
    losses = (jnp.log(v) + (x - t) ** 2 / v) / 2
    return reduced(losses + full * math.log(2 * math.pi) / 2, reduction)


def _huber(error: jax.Array, delta: float) -> jax.Array:
    size = magnitude(error)
    return jnp.where(size < delta, error * error / 2, delta * (size - delta / 2))


def _weighted(losses: jax.Array, weight: ArrayLike | None, reduction: str) -> Loss:
    if weight is None:
        return reduced(losses, reduction)
    weights = shaped_weights("weight", weight, losses, losses.shape)
    return reduced(losses * weights, reduction, weights.sum())
