"""Resampling, where each new position is made of a few old ones."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, ByPosition, Kernel


@dataclasses.dataclass(frozen=True)
class Resample(Kernel):
    """Weighted sums. It takes an array, and the `(positions, taps)` indices and weights.

    An index is in range, or at the end of a row -1, for a tap that reads nothing.
    """

    axis: int

    def plain(self, x: jax.Array, index: jax.Array, weights: jax.Array) -> Arrays:
        taken = x.take(index, self.axis, mode="clip") * self._spread(weights, x)
        return [jnp.where(self._spread(index, x) < 0, 0, taken).sum(self.axis + 1)]

    def native(self, x: jax.Array, index: jax.Array, weights: jax.Array) -> Arrays | None:
        return self._call(x, index, weights, len(index), x.dtype, "sums")

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        x, index, weights = operands
        found = self._call(cotangents[0], index, weights, x.shape[self.axis], x.dtype, "gradient")
        return None if found is None else {0: found[0]}

    def _spread(self, table: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.expand_dims(table, [*range(self.axis), *range(self.axis + 2, x.ndim + 1)])

    def _call(
        self, x: jax.Array, index: jax.Array, weights: Any, length: int, dtype: Any, gives: str
    ) -> Arrays | None:
        rows = x.size // max(x.shape[self.axis], 1)
        if not (index.size and native.suits(rows * index.size * native.ELEMENT_WORK, x)):
            return None
        y = native.shaped((*x.shape[: self.axis], length, *x.shape[self.axis + 1 :]), dtype)
        return native.call(
            "resample", {"y": y}, x=x, index=index, weights=weights, axis=self.axis, gives=gives
        )


class Winners(Resample):
    """For each new position, the index of its largest: the last NaN, or else the first of equals.

    It takes no weights, and each position must read something.
    """

    def plain(self, x: jax.Array, index: jax.Array) -> Arrays:  # type: ignore[override]
        places = self._spread(index, x)
        seen = jnp.where(places < 0, -jnp.inf, x.take(index, self.axis, mode="clip"))
        last_nan = jnp.where(jnp.isnan(seen), places, -1).max(self.axis + 1)
        first = jnp.take_along_axis(
            places, seen.argmax(self.axis + 1, keepdims=True), self.axis + 1
        )
        return [jnp.where(last_nan < 0, first.squeeze(self.axis + 1), last_nan)]

    def native(self, x: jax.Array, index: jax.Array) -> Arrays | None:  # type: ignore[override]
        found = self._call(x, index, None, len(index), jnp.float32, "winners")
        return found and [found[0].view(jnp.int32)]


@dataclasses.dataclass(frozen=True)
class Sample(Kernel):
    """Weighted sums of `(N, C, length)` planes, by `(N, taps, points)` indices and weights.

    An index of -1 reads zero.
    """

    def plain(self, x: jax.Array, index: jax.Array, weights: jax.Array) -> Arrays:
        # With the channels last, each point reads whole rows.
        rows, index = x.mT, index[..., None]
        terms = [
            jnp.where(index[:, t] < 0, 0, jnp.take_along_axis(rows, index[:, t], 1, mode="clip"))
            * weights[:, t, :, None]
            for t in range(index.shape[1])
        ]
        return [functools.reduce(operator.add, terms).mT]

    def native(self, x: jax.Array, index: jax.Array, weights: jax.Array) -> Arrays | None:
        if not self._suits(x, weights):
            return None
        y = native.shaped((*x.shape[:2], index.shape[2]))
        return native.call("sample", {"y": y}, x=x, index=index, weights=weights, transposed=False)

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        (x, index, weights), dy = operands, cotangents[0]
        if not self._suits(x, weights):
            return None
        (dx,) = native.call("sample", {"y": x}, x=dy, index=index, weights=weights, transposed=True)
        (dw,) = native.call(
            "sample_weight_gradient", {"dweights": weights}, x=x, dy=dy, index=index
        )
        return {0: dx, 2: dw}

    def _suits(self, x: jax.Array, weights: jax.Array) -> bool:
        work = x.shape[1] * weights.size * native.ELEMENT_WORK
        return x.dtype == jnp.float32 and native.suits(work, x, weights)


def spans(start: npt.NDArray[Any], stop: npt.NDArray[Any]) -> jax.Array:
    """The indices for positions that each read a range."""
    index = start[:, None] + np.arange((stop - start).max(initial=1))
    return jnp.asarray(np.where(index < stop[:, None], index, -1), jnp.int32)


def sums_over(x: jax.Array, tables: Sequence[jax.Array]) -> jax.Array:
    """The sum of each box of NC... input, given the `spans` of each spatial axis."""
    for axis, index in enumerate(tables, 2):
        (x,) = Resample(axis)(x, index, jnp.ones(index.shape, x.dtype))
    return x


def largest_over(x: jax.Array, tables: Sequence[jax.Array]) -> jax.Array:
    """As `sums_over`. The last axis goes first, so that the winner is torch's."""
    for axis, index in reversed(list(enumerate(tables, 2))):
        (winners,) = Winners(axis)(jax.lax.stop_gradient(x), index)
        x = jnp.take_along_axis(x, winners, axis, mode="clip")
    return x
