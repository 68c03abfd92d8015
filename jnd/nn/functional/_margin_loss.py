"""Losses that rank and embed. Each takes `reduction`: "mean", "sum" or "none"."""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, raw, wrap
from jnd._core.op import op
from jnd._ops.activation import logsigmoid
from jnd._ops.numerics import at_least
from jnd.nn.functional._distance import pairwise_distance
from jnd.nn.functional._reduction import Loss, paired, prediction, reduced


@op
def soft_margin_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Loss:
    """`log(1 + exp(-t x))` for targets of 1 and -1."""
    x, t = paired(input, target)
    return reduced(-logsigmoid(t * x).data, reduction)


@op
def hinge_embedding_loss(
    input: ArrayLike, target: ArrayLike, margin: float = 1.0, *, reduction: str = "mean"
) -> Loss:
    """`x` where the target is 1, and `max(0, margin - x)` where it is -1."""
    x, t = paired(input, target)
    return reduced(
        jnp.where(t != 1, at_least(margin - x, 0), 0) + jnp.where(t != -1, x, 0), reduction
    )


@op
def margin_ranking_loss(
    input1: ArrayLike,
    input2: ArrayLike,
    target: ArrayLike,
    margin: float = 0.0,
    *,
    reduction: str = "mean",
) -> Loss:
    """`max(0, margin - t (x1 - x2))`: a target of 1 asks for `x1` above `x2`, and -1 for below."""
    x1, x2 = paired(input1, input2)
    gap, t = paired(x1 - x2, target)
    return reduced(at_least(margin - t * gap, 0), reduction)


@op
def cosine_embedding_loss(
    input1: Like[Literal[1, 2]],
    input2: Like[Literal[1, 2]],
    target: Like[Literal[0, 1]],
    margin: float = 0.0,
    *,
    reduction: str = "mean",
) -> Loss:
    """`1 - cos` where the target is 1, and `max(0, cos - margin)` where it is -1."""
    a, b = paired(input1, input2)
    cos = (a * b).sum(-1) / jnp.sqrt(((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12))
    cos, t = paired(cos, target)
    apart = jnp.where(t == -1, at_least(cos - margin, 0), 0)
    return reduced(jnp.where(t == 1, 1 - cos, apart), reduction)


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
    """`triplet_margin_with_distance_loss` under `pairwise_distance(..., p, eps)`."""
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
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`.

    `swap` takes `d(positive, negative)` for the second distance where that is smaller.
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
