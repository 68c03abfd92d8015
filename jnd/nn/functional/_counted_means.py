"""Telling the training loop what a mean was divided by.

A mean over labels divides by the number that count, or by their weights. The loop needs that
divisor to join the means of several batches, and a loss returns only the mean.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jnd._core.faults import depending_on, required
from jnd._core.jaxprs import Loops, Replay, all_equations, opened
from jnd._core.tracing import trace_state

P = ParamSpec("P")
T = TypeVar("T")
# What a mean was divided by, and how many elements it was of.
Divisor: TypeAlias = tuple[jax.Array, int]

_UNEVEN = (
    "a mean that ignores or weighs labels is taken inside a scan, vmap or cond, or as one of too "
    "many, so batches cannot be joined by what it counts. Return the losses from there with "
    'reduction="none", and take training.weighted_mean(losses, mask) outside. With accumulate=, '
    "compute a model's own loss in an objective="
)


class CountedMean(NamedTuple):
    """A mean, which is 0 if it is of nothing, and its divisor."""

    mean: jax.Array
    divisor: jax.Array


class _Tally(NamedTuple):
    probes: jax.Array
    trace: object
    means: list[CountedMean]


_tally: ContextVar[_Tally | None] = ContextVar("tally", default=None)
# Part of jit's cache key, so that a loss that was compiled elsewhere is traced again, with marks.
_marking = jax.make_user_context(False)


def tallied(f: Callable[[], T], probes: jax.Array, rows: int | None) -> tuple[T, list[CountedMean]]:
    """`f()`, which gives arrays, and the counted means that it computes.

    The nth has the nth of `probes`, a zero, added to it. So a score's gradient with respect to the
    probes says which means the score is made of. A scan or a vmap of `rows` steps is taken to go
    over the batch's samples, and the means inside it are rightly left out.
    """
    with _marking(True):
        # A value cannot leave an inner transform, but it can be fetched from the traced program.
        if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            jaxpr, shapes = jax.make_jaxpr(lambda: f(), return_shape=True)()
            if any(each.primitive is _mark_p for each in all_equations(jaxpr.eqns)):
                replay = Replay({_mark_p: functools.partial(_fetched, probes, rows)})
                outputs, means = replay.run(*opened(jaxpr), [])
                return jax.tree.unflatten(jax.tree.structure(shapes), outputs), means
        token = _tally.set(tally := _Tally(probes, trace_state(), []))
        try:
            return f(), tally.means
        finally:
            _tally.reset(token)


def counted(mean: jax.Array, divisor: Callable[[], Divisor | None]) -> jax.Array:
    """`mean`, noted in the tally if one is being kept. A divisor of None leaves it out."""
    if not _marking.value or (found := divisor()) is None:
        return mean
    total, size = jax.lax.stop_gradient(found[0]), found[1]
    if (tally := _tally.get()) is not None and tally.trace == trace_state():
        return _noted(mean, total, size, tally.probes, tally.means)
    marked: jax.Array = _mark_p.bind(mean, total, size=size)
    return marked


def counts(
    divisor: Callable[..., Divisor | None],
) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """Make a loss's mean a counted one. `divisor` is called with the loss's arguments, by name."""

    def decorate(loss: Callable[P, Any]) -> Callable[P, Any]:
        @functools.wraps(loss)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            if not _marking.value:
                return loss(*args, **kwargs)

            def of_this_call() -> Divisor | None:
                bound = inspect.signature(loss).bind(*args, **kwargs)
                bound.apply_defaults()
                is_mean = bound.arguments["reduction"] == "mean"
                return divisor(**bound.arguments) if is_mean else None

            with _marking(False):  # It may be made of other counted means.
                mean = loss(*args, **kwargs)
            return counted(mean, of_this_call)

        return call

    return decorate


def _noted(
    mean: jax.Array, total: jax.Array, size: int, probes: jax.Array, means: list[CountedMean]
) -> jax.Array:
    """`mean` with its probe, once it has been added to `means`."""
    if (position := len(means)) == len(probes):
        return _by_rows(mean, total, size)
    mean = jnp.where(total == 0, 0, mean)
    means.append(CountedMean(mean.mean(), total))  # Several from a vmap may share a divisor.
    return mean + probes[position].astype(mean.dtype)


def _by_rows(mean: jax.Array, total: jax.Array, size: int) -> jax.Array:
    """A mean that will be weighed by the batch's rows, which is right only if all labels count."""
    is_even = required((total == size).all(), jnp.int32(0), ValueError, _UNEVEN)
    return depending_on(is_even, mean)


def _fetched(
    probes: jax.Array,
    rows: int | None,
    mark: JaxprEqn,
    inputs: list[Any],
    means: list[CountedMean],
    loops: Loops,
) -> Any:
    (mean, total), size = map(jnp.asarray, inputs), mark.params["size"]
    if not loops and not total.shape:
        return [_noted(mean, total, size, probes, means := list(means))], means
    is_of_one_sample = rows is not None and rows in (*loops, *total.shape)
    return [mean if is_of_one_sample else _by_rows(mean, total, size)], means


def _mark_under_vmap(axis: Any, operands: Any, dims: Any, *, size: int) -> Any:
    if all(dim is None for dim in dims):
        return _mark_p.bind(*operands, size=size), None
    mean, total = (
        x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(operands, dims, strict=True)
    )
    if dims[0] is None:
        mean = jnp.broadcast_to(mean, (axis.size, *mean.shape))
    return _mark_p.bind(mean, total, size=size), 0


_mark_p = Primitive("jnd_counted_mean")
_mark_p.def_impl(lambda mean, total, size: mean)
_mark_p.def_abstract_eval(lambda mean, total, size: mean)
mlir.register_lowering(_mark_p, lambda ctx, mean, total, size: [mean])
ad.defjvp(_mark_p, lambda tangent, mean, total, size: tangent, None)
batching.fancy_primitive_batchers[_mark_p] = _mark_under_vmap
