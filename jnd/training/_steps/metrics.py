"""Means that stay right when batches are joined."""

import functools

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, raw
from jnd._core.bounds import check_concrete, in_range
from jnd._core.dtypes import is_floating
from jnd._core.errors import naming
from jnd.nn.functional._counted_means import counted
from jnd.nn.functional._reduction import spread


@naming
def weighted_mean(values: ArrayLike, weights: ArrayLike) -> jax.Array:
    """`sum(values * weights) / sum(weights)`, for a loss or a metric that masks or weighs.

    `fit` and `evaluate` weigh each batch's mean by its `sum(weights)`, so the score does not depend
    on the batch size. A value whose weight is 0 may be NaN.

    Args:
        values: An array of any shape.
        weights: Numbers or a mask, which broadcast to that shape.

    >>> float(jnd.training.weighted_mean([1.0, 2.0, 9.0], [True, True, False]))
    1.5
    """
    x = raw(values)
    mean, total = _weighted(x, raw(weights))
    return counted(mean, lambda: (total, x.size))


# The arithmetic is compiled apart, so that a step that is traced again does not trace it.
@jax.jit
def _weighted(values: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = values.astype(jnp.result_type(values, jnp.float32))
    share = spread("weights", weights, x)
    total = share.sum()
    # With no weight the mean is NaN, but its gradient is zero.
    mean = (jnp.where(share == 0, 0, x) * share).sum() / jnp.where(total == 0, 1, total)
    return mean + jnp.where(total == 0, jnp.nan, 0), total


def accuracy(logits: ArrayLike, labels: ArrayLike, *, ignore_index: int = -100) -> jax.Array:
    """The share of `labels` that have the largest logit.

    Args:
        logits: `(N, C, ...)`.
        labels: `(N, ...)`; or probabilities in the logits' shape, for their likeliest class.
        ignore_index: A label that is not counted, as in `cross_entropy`.

    >>> float(jnd.training.accuracy([[0, 1], [1, 0], [0, 1]], [1, 1, -100]))
    0.5
    """
    scores, target = raw(logits), raw(labels)
    hits = _hits(scores, target, ignore_index)
    check_concrete("accuracy: label", target, 0, scores.shape[1], ignore_index)
    return weighted_mean(*hits)


@functools.partial(jax.jit, static_argnums=2)
def _hits(scores: jax.Array, target: jax.Array, ignore_index: int) -> tuple[jax.Array, jax.Array]:
    """Which labels have the largest logit, and which count."""
    if target.shape == scores.shape and is_floating(target.dtype):
        target = target.argmax(1)
    guess = scores.argmax(1)
    if guess.shape != target.shape:
        raise ValueError(f"accuracy: labels {target.shape} do not fit logits {scores.shape}")
    target = target.astype(guess.dtype)
    valid = in_range("accuracy: label", target, 0, scores.shape[1], target == ignore_index)
    return jnp.where(valid, guess == target, jnp.nan), target != ignore_index
