"""Telling the training loop what a mean was divided by.

A mean over labels divides by the number that count, or by their weights. The loop needs that
divisor to join the means of several batches, and a loss returns only the mean.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp

from jnd._core.tracing import trace_state

P = ParamSpec("P")


class CountedMean(NamedTuple):
    """A mean, which is 0 if it is of nothing, and its divisor."""

    mean: jax.Array
    divisor: jax.Array


class _Tally(NamedTuple):
    probes: jax.Array
    trace: object
    means: list[CountedMean]


_tally: ContextVar[_Tally | None] = ContextVar("tally", default=None)


@contextlib.contextmanager
def tallying(probes: jax.Array) -> Iterator[list[CountedMean]]:
    """Collect the counted means that the block computes.

    The nth has the nth of `probes`, a zero, added to it. So a score's gradient with respect to the
    probes says which means the score is made of.
    """
    tally = _Tally(probes, trace_state(), [])
    token = _tally.set(tally)
    try:
        yield tally.means
    finally:
        _tally.reset(token)


def counted(mean: jax.Array, divisor: Callable[[], jax.Array | None]) -> jax.Array:
    """`mean`, noted in the tally if one is being kept. A divisor of None leaves it out."""
    tally = _tally.get()
    # A value cannot leave an inner scan, vmap or jit.
    if tally is None or tally.trace != trace_state():
        return mean
    if (position := len(tally.means)) == len(tally.probes) or (total := divisor()) is None:
        return mean
    mean = jnp.where(total == 0, 0, mean)
    tally.means.append(CountedMean(mean, total))
    return mean + tally.probes[position].astype(mean.dtype)


def counts(
    divisor: Callable[..., jax.Array | None],
) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """Make a loss's mean a counted one. `divisor` is called with the loss's arguments, by name."""

    def decorate(loss: Callable[P, Any]) -> Callable[P, Any]:
        @functools.wraps(loss)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            def of_this_call() -> jax.Array | None:
                bound = inspect.signature(loss).bind(*args, **kwargs)
                bound.apply_defaults()
                is_mean = bound.arguments["reduction"] == "mean"
                return divisor(**bound.arguments) if is_mean else None

            return counted(loss(*args, **kwargs), of_this_call)

        return call

    return decorate
