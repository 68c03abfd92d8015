"""Losses that rank and embed."""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, raw, wrap
from jnd._core.docstrings import documented
from jnd._core.op import op
from jnd._ops.activation import logsigmoid
from jnd._ops.numerics import at_least
from jnd.nn.functional._distance import pairwise_distance
from jnd.nn.functional._reduction import LOSS, Loss, paired, prediction, reduced

_TRIPLETS = """
It is `max(0, margin + d(anchor, positive) - d(anchor, negative))`.

Args:
    anchor: Vectors, `(N, D)` or `(D,)`.
    positive: Those that should lie near them, in the same shape.
    negative: Those that should lie further away.
    margin: How much further.
    swap: Whether to take `d(positive, negative)` as the second distance where it is smaller.
"""


@documented(LOSS)
@op
def soft_margin_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Loss:
    """The logistic loss, `log(1 + exp(-t * x))`.

    Args:
        input: The scores `x`, of any shape.
        target: 1 or -1 for each, as `t`.

    >>> round(float(F.soft_margin_loss(jnd.zeros(2), jnd.array([1.0, -1.0]))), 3)
    0.693
    """
    x, t = paired(input, target)
    return reduced(-logsigmoid(t * x).data, reduction)


@documented(LOSS)
@op
def hinge_embedding_loss(
    input: ArrayLike, target: ArrayLike, margin: float = 1.0, *, reduction: str = "mean"
) -> Loss:
    """`x` where the target is 1, and `max(0, margin - x)` where it is -1.

    Args:
        input: The distances `x` within pairs, of any shape.
        target: 1 for a pair that should be close, and -1 for one that should not.
        margin: The distance beyond which an unlike pair costs nothing.

    >>> x, t = jnd.array([0.5, 0.25]), jnd.array([1.0, -1.0])
    >>> round(float(F.hinge_embedding_loss(x, t, reduction="sum")), 3)
    1.25
    """
    x, t = paired(input, target)
    return reduced(
        jnp.where(t != 1, at_least(margin - x, 0), 0) + jnp.where(t != -1, x, 0), reduction
    )


@documented(LOSS)
@op
def margin_ranking_loss(
    input1: ArrayLike,
    input2: ArrayLike,
    target: ArrayLike,
    margin: float = 0.0,
    *,
    reduction: str = "mean",
) -> Loss:
    """`max(0, margin - t * (x1 - x2))`, which asks for scores in the right order.

    Args:
        input1: The scores `x1`, usually `(N,)`.
        input2: The scores `x2`, in the same shape.
        target: 1 where `x1` should be the larger, and -1 where `x2` should.
        margin: By how much.

    >>> x1, x2 = jnd.array([1.0]), jnd.array([3.0])
    >>> round(float(F.margin_ranking_loss(x1, x2, jnd.ones(1), margin=0.5)), 3)
    2.5
    """
    x1, x2 = paired(input1, input2)
    gap, t = paired(x1 - x2, target)
    return reduced(at_least(margin - t * gap, 0), reduction)


@documented(LOSS)
@op
def cosine_embedding_loss(
    input1: Like[Literal[1, 2]],
    input2: Like[Literal[1, 2]],
    target: Like[Literal[0, 1]],
    margin: float = 0.0,
    *,
    reduction: str = "mean",
) -> Loss:
    """`1 - cos` for vectors that should be alike, and `max(0, cos - margin)` for others.

    Args:
        input1: Vectors, `(N, D)` or `(D,)`.
        input2: Their partners, in the same shape.
        target: `(N,)`: 1 for a pair that should be alike, and -1 for one that should not.
        margin: The cosine below which an unlike pair costs nothing.

    >>> x1, x2 = jnd.array([[1.0, 0.0]]), jnd.array([[0.0, 1.0]])
    >>> round(float(F.cosine_embedding_loss(x1, x2, jnd.ones(1))), 3)
    1.0
    """
    a, b = paired(input1, input2)
    cos = (a * b).sum(-1) / jnp.sqrt(((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12))
    cos, t = paired(cos, target)
    apart = jnp.where(t == -1, at_least(cos - margin, 0), 0)
    return reduced(jnp.where(t == 1, 1 - cos, apart), reduction)


@documented(_TRIPLETS, LOSS)
@op(static_argnames=("margin", "p"))
def triplet_margin_loss(
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Loss:
    """The triplet loss, with `pairwise_distance` as the distance `d`.

    Args:
        p: Which norm: 2 is the Euclidean one.
        eps: Keeps the gradient finite for equal vectors.

    >>> a, p, n = jnd.array([[0.0]]), jnd.array([[2.0]]), jnd.array([[2.5]])
    >>> round(float(F.triplet_margin_loss(a, p, n)), 3)
    0.5
    """
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda a, b: pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=reduction,
    )


# Not an `op`: the distance may be a layer, whose weights must stay differentiable.
@documented(_TRIPLETS, LOSS)
def triplet_margin_with_distance_loss(
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    *,
    distance_function: Callable[[NDArray, NDArray], ArrayLike] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Loss:
    """The triplet loss, with a distance `d` of your own.

    Args:
        distance_function: From two batches of vectors to `(N,)`. By default, `pairwise_distance`.

    >>> a, p, n = jnd.array([[0.0]]), jnd.array([[2.0]]), jnd.array([[2.5]])
    >>> round(float(F.triplet_margin_with_distance_loss(a, p, n, margin=2.0)), 3)
    1.5
    """
    if margin <= 0:
        raise ValueError(f"margin must be above 0, got margin={margin}")
    named = {"anchor": anchor, "positive": positive, "negative": negative}
    a, near, far = (wrap(prediction(name, x)) for name, x in named.items())
    if not a.rank == near.rank == far.rank:
        raise ValueError(
            "anchor, positive and negative must have one rank, "
            f"got shapes {a.shape}, {near.shape} and {far.shape}"
        )
    distance = distance_function or pairwise_distance
    apart = raw(distance(a, far))
    if swap:
        apart = jnp.minimum(apart, raw(distance(near, far)))
    return reduced(at_least(margin + raw(distance(a, near)) - apart, 0), reduction)
