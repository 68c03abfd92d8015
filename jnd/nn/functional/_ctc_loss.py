"""Connectionist temporal classification."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._core.array import ArrayLike, Like, operand
from jnd._core.bounds import check_concrete, in_range
from jnd._core.docstrings import documented
from jnd._core.op import op
from jnd.nn.functional._arguments import check_shape, integers
from jnd.nn.functional._reduction import LOSS, Loss, prediction, reduced

# The log of zero. Minus infinity would put NaN in the gradients.
_NEVER = -1e30


def _check(
    log_probs: ArrayLike, targets: ArrayLike, input_lengths: ArrayLike, target_lengths: ArrayLike
) -> None:
    shape, labels, lengths = (
        jnp.shape(operand(log_probs)),
        operand(targets),
        operand(target_lengths),
    )
    if not shape or not jnp.ndim(labels):
        return
    check_concrete("input length", input_lengths, 0, shape[0] + 1)
    check_concrete("target length", lengths, 0, labels.shape[-1] + 1)
    if not any(isinstance(x, jax.core.Tracer) for x in (labels, lengths)):
        counts = np.asarray(lengths).reshape(-1, 1)
        counts = counts if labels.ndim == 2 else counts.sum()
        used = np.arange(labels.shape[-1]) < counts
        if used.shape == labels.shape:
            check_concrete("target", np.asarray(labels)[used], 0, shape[-1])


@documented(LOSS)
@op(check=_check)
def ctc_loss(
    log_probs: Like[Literal[2, 3]],
    targets: Like[Literal[1, 2]],
    input_lengths: ArrayLike,
    target_lengths: ArrayLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Loss:
    """The negative log-probability of the targets, summed over their alignments with the input.

    This is connectionist temporal classification, for speech and handwriting.

    Args:
        log_probs: `(T, N, C)` or `(T, C)`, from `log_softmax`.
        targets: Labels: `(N, S)` and padded, or all of them end to end.
        input_lengths: `(N,)`: how many of the `T` steps of each sample count.
        target_lengths: `(N,)`: how many labels each has.
        blank: The class that stands for no label.
        reduction: "sum", "none", or "mean", which divides each loss by its target's length first.
        zero_infinity: Whether a target too long for its input costs 0 rather than infinity.

    >>> log_probs = jnd.log(jnd.full((2, 1, 2), 0.5))  # Three of the four paths spell the target.
    >>> round(float(F.ctc_loss(log_probs, jnd.array([[1]]), jnd.array([2]), jnd.array([1]))), 3)
    0.288
    """
    given = prediction("log_probs", log_probs)
    x = given if given.ndim == 3 else given[:, None]
    steps, batch, classes = x.shape
    if not 0 <= blank < classes:
        raise IndexError(f"blank={blank} is out of range for {classes} classes")
    ends = jnp.atleast_1d(integers("input_lengths", input_lengths))
    lengths = jnp.atleast_1d(integers("target_lengths", target_lengths))
    check_shape("input_lengths", ends, (batch,))
    check_shape("target_lengths", lengths, (batch,))
    labels = integers("targets", targets)
    longest = labels.shape[-1]
    valid = in_range("input length", ends, 0, steps + 1)
    if labels.ndim == 1:
        stops = jnp.cumsum(lengths)
        valid &= in_range("total target length", stops, 0, longest + 1)
        labels = labels.at[(stops - lengths)[:, None] + jnp.arange(longest)[None]].get(mode="clip")
    check_shape("targets", labels, (batch, longest))
    labels = jnp.where(jnp.arange(longest)[None] < lengths[:, None], labels, blank)
    valid &= in_range("target length", lengths, 0, longest + 1)
    valid &= in_range("target", labels, 0, classes).all(1)

    live = (jnp.arange(steps)[:, None] < ends[None])[..., None]
    x = jnp.where(live, jnp.maximum(x, _NEVER), _NEVER)
    losses = -_log_likelihood(x, live, labels, lengths, blank)
    # torch's gradient assumes a log_softmax before it, and so has this further term.
    mass = jnp.exp(x).sum((0, 2))
    losses += mass - lax.stop_gradient(mass)
    losses = jnp.where(losses > -_NEVER / 2, 0 if zero_infinity else jnp.inf, losses)
    losses = jnp.where(valid, losses, jnp.nan)
    if reduction == "mean":
        losses /= jnp.maximum(lengths, 1).astype(x.dtype)
    return reduced(losses.reshape(given.shape[1:-1]), reduction)


def _log_likelihood(
    x: jax.Array, live: jax.Array, labels: jax.Array, lengths: jax.Array, blank: int
) -> jax.Array:
    """The forward algorithm, over states that are the labels with blanks around them."""
    states = lax.pad(labels, jnp.array(blank, labels.dtype), [(0, 0, 0), (1, 1, 1)])
    states = states[:, : 2 * labels.shape[1] + 1]

    def behind(a: jax.Array, n: int, fill: float) -> jax.Array:
        return jnp.pad(a, [(0, 0), (n, 0)], constant_values=fill)[:, : a.shape[1]]

    may_skip = states != behind(states, 2, blank)

    def step(alpha: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        log_probs, alive = now
        skipped = jnp.where(may_skip, behind(alpha, 2, _NEVER), _NEVER)
        arrived = jax.nn.logsumexp(jnp.stack([alpha, behind(alpha, 1, _NEVER), skipped]), 0)
        emitted = arrived + jnp.take_along_axis(log_probs, states, 1, mode="clip")
        return jnp.where(alive, emitted, alpha), None

    alpha, _ = lax.scan(step, jnp.full(states.shape, _NEVER, x.dtype).at[:, 0].set(0), (x, live))
    last = 2 * lengths[:, None]
    endings = [
        jnp.take_along_axis(a, last, 1, mode="clip") for a in (alpha, behind(alpha, 1, _NEVER))
    ]
    return jnp.logaddexp(*endings)[:, 0]
