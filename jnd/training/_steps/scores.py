"""A batch's scores with their weights, and their means over many batches."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._core.array import raw
from jnd._ops.numerics import widened
from jnd.nn.functional._counted_means import CountedMean, tallied

T = TypeVar("T")
# A score's name, and the number of one of its terms.
Term: TypeAlias = tuple[str, int]
# Beyond this many counted means in one objective, the rest must count every label.
_MOST_MEANS = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class Scores:
    """A value and a weight for each term of each score, in one array, which is quick to fetch.

    A score is the sum of its terms. Over several batches, each term has its own weighted mean. Only
    the loss has more than one: a term for each counted mean in it, and one for the rest.

    `divisors` repeats the weights of those counted means, straight after they were measured. Unlike
    the table, they can usually be computed without running the model.

    `held` is the output and the targets, if the metrics in `held_for` need those of all batches.
    """

    table: jax.Array
    terms: tuple[Term, ...] = dataclasses.field(metadata={"static": True})
    divisors: jax.Array | None = None
    held: Any = None
    held_for: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def names(self) -> list[str]:
        """The scores' names, in order."""
        return [name for name, number in self.terms if number == 0] + list(self.held_for)

    def value(self, name: str) -> jax.Array:
        """One score, to which a term of no weight adds nothing."""
        values, weights = self._of(name)
        return jnp.where(weights == 0, 0, values).sum()

    def share_of_loss(self, divisors: jax.Array, rows: int) -> jax.Array:
        """What this part adds to the loss of a batch that has these `divisors` and `rows`."""
        values, weights = self._of("loss")
        totals = jnp.append(divisors, rows)
        shares = lax.stop_gradient(weights / jnp.where(totals == 0, 1, totals))
        return (jnp.where(weights == 0, 0, values) * shares).sum()

    def is_empty(self, name: str) -> jax.Array:
        """Whether this score counted nothing, as when every label is ignored."""
        return (self._of(name)[1] == 0).all()

    def extended(self, values: Mapping[str, Any], rows: int) -> "Scores":
        """These scores and some more, which are weighed by the batch's rows."""
        if taken := set(values) & set(self.names):
            raise ValueError(f"log= asks for {min(taken)!r}, which is already the name of a score")
        more = jnp.array([(v, rows) for v in values.values()], self.table.dtype).reshape(-1, 2)
        table, terms = jnp.concatenate([self.table, more]), (*self.terms, *((k, 0) for k in values))
        return Scores(table, terms, None, self.held, self.held_for)

    def _of(self, name: str) -> tuple[jax.Array, jax.Array]:
        rows = jnp.stack([self.table[i] for i, term in enumerate(self.terms) if term[0] == name])
        return rows[:, 0], rows[:, 1]


def measured(
    f: Callable[[], tuple[Mapping[str, Any], T]], rows: int, parts: int = 1
) -> tuple[jax.Array, Scores, T]:
    """Call `f`, which gives scalars by name, "loss" first, and something else to pass on.

    `parts` is the number of parts in which `f` itself takes the batch.

    Returns:
        The loss, all the scores with their weights, and what `f` passed on.
    """
    names: list[str] = []

    def scalars() -> tuple[list[jax.Array], T]:
        values, other = f()
        names[:] = values
        return [_scalar(name, value) for name, value in values.items()], other

    def probed(probes: jax.Array) -> tuple[list[jax.Array], Any]:
        (values, other), means = tallied(scalars, probes, None if parts == rows > 1 else rows)
        return values, (means, other)

    values, pull_back, (means, other) = jax.vjp(probed, jnp.zeros(_MOST_MEANS), has_aux=True)
    gradients = []
    for i in range(len(values)):
        unit = [np.asarray(i == j, value.dtype) for j, value in enumerate(values)]
        gradients.append(lax.stop_gradient(pull_back(unit)[0]) if means else None)
    return values[0], _weighed(tuple(names), values, gradients, means, rows), other


# Compiled apart, so that a step that is traced again does not trace it.
@functools.partial(jax.jit, static_argnames=("names", "rows"))
def _weighed(
    names: tuple[str, ...],
    values: list[jax.Array],
    gradients: list[Any],
    means: list[CountedMean],
    rows: int,
) -> Scores:
    """The scores, given the gradient of each with respect to the counted means."""
    terms: dict[Term, tuple[Any, Any]] = {}
    divisors = jnp.zeros(0)
    for name, value, gradient in zip(names, values, gradients, strict=True):
        if not means:
            terms[name, 0] = value, rows
            continue
        grads = jnp.where(jnp.isfinite(gradient), gradient, 0)[: len(means)]
        weights = jnp.where(grads == 0, 0, jnp.stack([mean.divisor for mean in means]))
        if name != "loss":
            terms[name, 0] = value, jnp.where(grads.any(), weights.sum(), rows)
            continue
        divisors = weights
        shares = grads * jnp.where(grads == 0, 0, jnp.stack([mean.mean for mean in means]))
        terms |= {(name, j): (shares[j], weights[j]) for j in range(len(means))}
        is_empty = grads.any() & ~weights.any() & (value == 0)
        terms[name, len(means)] = value - shares.sum(), jnp.where(is_empty, 0, rows)
    table = jnp.array(list(terms.values()), jnp.result_type(*values))
    return Scores(table, tuple(terms), divisors)


def joined(stacks: Sequence[Scores]) -> Scores:
    """The scores of a batch, from stacks of those of its parts."""
    each = jax.tree.map(lambda *x: jnp.concatenate(x), *stacks)
    values, weights = each.table[..., 0], lax.stop_gradient(each.table[..., 1])
    total = weights.sum(0)
    mean = (jnp.where(weights == 0, 0, values) * weights).sum(0) / jnp.where(total == 0, 1, total)
    return Scores(jnp.stack([mean, total], -1), each.terms)


class Means:
    """Running means of scores, on the host."""

    def __init__(self, sums: Iterable[Sequence[Any]] = ()) -> None:
        """No scores yet, or those that `sums()` gave."""
        self._sums = {(name, number): [total, weight] for name, number, total, weight in sums}

    def add(self, terms: Iterable[Term], table: Iterable[Sequence[float]]) -> None:
        """Count a batch, given the value and the weight of each term."""
        for term, (value, weight) in zip(terms, table, strict=True):
            sums = self._sums.setdefault(term, [0.0, 0.0])
            if weight:
                sums[0] += value * weight
                sums[1] += weight

    def result(self) -> dict[str, float]:
        """The means so far, the loss first. One that has counted nothing is NaN."""
        means: dict[str, list[float]] = {}
        for (name, _), (total, weight) in self._sums.items():
            means.setdefault(name, []).extend([total / weight] if weight else [])
        names = sorted(means, key=lambda name: name != "loss")
        return {name: sum(means[name]) if means[name] else math.nan for name in names}

    def sums(self) -> list[list[Any]]:
        """A copy for JSON."""
        return [[*term, *sums] for term, sums in self._sums.items()]


def _scalar(name: str, value: Any) -> jax.Array:
    score = raw(value)
    if score.ndim:
        raise ValueError(f"{name} must be a scalar, the batch's mean, but has shape {score.shape}")
    if jnp.iscomplexobj(score):
        raise TypeError(f"{name} must be real, but is {score.dtype}: take its abs or its real part")
    return widened(score)
