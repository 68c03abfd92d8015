"""Losses between two arrays of values. Each takes `reduction`: "mean", "sum" or "none"."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import xlogy

from jnd._core.array import ArrayLike
from jnd._core.bounds import concrete
from jnd._core.errors import check_choice
from jnd._core.op import op
from jnd._ops.numerics import at_least, magnitude
from jnd.nn.functional._arguments import shaped_weights
from jnd.nn.functional._reduction import Loss, paired, prediction, reduced, spread


@op
def l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", weight: ArrayLike | None = None
) -> Loss:
    """`|x - t|`. With `weight`, a mean divides by the sum of the weights."""
    x, t = paired(input, target, warn=True)
    return _weighted(magnitude(x - t), weight, reduction)


@op
def mse_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", weight: ArrayLike | None = None
) -> Loss:
    """`(x - t)²`. With `weight`, a mean divides by the sum of the weights."""
    x, t = paired(input, target, warn=True)
    return _weighted((x - t) ** 2, weight, reduction)


@op(static_argnames="beta")
def smooth_l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", beta: float = 1.0
) -> Loss:
    """`huber_loss` divided by `beta`, its `delta`; for `beta=0`, `l1_loss`."""
    if beta < 0:
        raise ValueError(f"beta cannot be negative, got beta={beta}")
    x, t = paired(input, target, warn=True)
    return reduced(_huber(x - t, beta) / beta if beta else magnitude(x - t), reduction)


@op(static_argnames="delta")
def huber_loss(
    input: ArrayLike,
    target: ArrayLike,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: ArrayLike | None = None,
) -> Loss:
    """`(x - t)² / 2` within `delta` of the target, and a straight line beyond."""
    if delta <= 0:
        raise ValueError(f"delta must be above 0, got delta={delta}")
    x, t = paired(input, target, warn=True)
    losses = _huber(x - t, delta)
    if weight is not None:
        losses *= shaped_weights("weight", weight, x, x.shape)
    return reduced(losses, reduction)


@op
def kl_div(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", log_target: bool = False
) -> Loss:
    """`t (log t - x)` for log-probabilities `x`.

    The divergence as it is defined is `reduction="batchmean"`: the sum over the batch size.
    """
    check_choice("reduction", reduction, ("mean", "batchmean", "sum", "none"))
    x, t = paired(input, target)
    losses = jnp.exp(t) * (t - x) if log_target else xlogy(t, t) - t * x
    if reduction == "batchmean":
        return reduced(losses, "mean", jnp.atleast_1d(prediction("input", input)).shape[0])
    return reduced(losses, reduction)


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
    """`rate - t log(rate)`; `full` adds Stirling's approximation of `log(t!)`."""
    x, t = paired(input, target)
    losses = jnp.exp(x) - t * x if log_input else x - t * jnp.log(x + eps)
    if full:
        n = jnp.where(t <= 1, 1, t)
        losses += jnp.where(t <= 1, 0, n * jnp.log(n) - n + jnp.log(2 * math.pi * n) / 2)
    return reduced(losses, reduction)


def _check_variance(var: ArrayLike) -> None:
    if (values := concrete(var)) and (values[0] < 0).any():
        raise ValueError(f"var cannot be negative, got {values[0].min()}")


@op(check=_check_variance)
def gaussian_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    var: ArrayLike,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Loss:
    """`(log(var) + (x - t)² / var) / 2`, with `var` at least `eps`; `full` adds the constant.

    `var` may lack the input's last axis.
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
