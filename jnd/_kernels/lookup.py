"""Reading rows and elements by index."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, ByPosition, Kernel


@dataclasses.dataclass(frozen=True)
class AddRows(Kernel):
    """`y[to[i]] += weights[i] * x[source[i]]`, into `count` rows of the weights' dtype.

    A `source` is in range. A `to` that is not adds nothing.
    """

    count: int

    def plain(self, x: jax.Array, source: jax.Array, to: jax.Array, weights: jax.Array) -> Arrays:
        rows = x.astype(weights.dtype).at[source].get(mode="clip")
        return [jax.ops.segment_sum(rows * weights[:, None], to, self.count)]

    def native(
        self, x: jax.Array, source: jax.Array, to: jax.Array, weights: jax.Array
    ) -> Arrays | None:
        work = source.size * x.shape[1] * native.ELEMENT_WORK
        if not (self.count and weights.dtype == jnp.float32 and native.suits(work, x, weights)):
            return None
        y = native.shaped((self.count, x.shape[1]))
        source, to = source.astype(jnp.int32), to.astype(jnp.int32)
        return native.call("add_rows", {"y": y}, x=x, source=source, to=to, weights=weights)

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        (x, source, to, weights), dy = operands, cotangents[0]
        is_added = (to >= 0) & (to < self.count)
        to = to.clip(0, self.count - 1)
        dx = AddRows(len(x)).native(dy, to, jnp.where(is_added, source, -1), weights)
        if dx is None:
            return None
        return {0: dx[0], 3: jnp.where(is_added, (x[source] * dy[to]).sum(1), 0)}


class TakeRows(Kernel):
    """`table[index]`, with the indices clipped to the range."""

    def plain(self, table: jax.Array, index: jax.Array) -> Arrays:
        return [table.at[index].get(mode="clip")]

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        # Most of this is zeroing new memory, which a native result gets in large pages.
        (table, index), rows = operands, cotangents[0]
        to = jnp.arange(len(table)).at[index.ravel()].get(mode="clip")
        rows, ones = rows.reshape(len(to), table.shape[1]), jnp.ones(len(to), jnp.float32)
        found = AddRows(len(table)).native(rows, jnp.arange(len(to)), to, ones)
        return None if found is None else {0: found[0]}

    def of(self, table: jax.Array, index: jax.Array) -> jax.Array:
        """The rows. Those of a small table stay XLA's own op."""
        return (self if native.is_worthwhile(table.size, table) else self.plain)(table, index)[0]


@dataclasses.dataclass(frozen=True)
class TakeAlong(Kernel):
    """`take_along_axis`, which gives NaN for an index past the end."""

    axis: int

    def plain(self, x: jax.Array, index: jax.Array) -> Arrays:
        return [jnp.take_along_axis(x, index, self.axis, mode="fill")]

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        # XLA scatters twice as fast by one flat index as by one for each axis.
        (x, index), dy = operands, cotangents[0]
        if x.size >= 2**31:
            return None
        flat = jnp.zeros(dy.shape, jnp.int32)
        for axis, n in enumerate(x.shape):
            own = lax.broadcasted_iota(jnp.int32, dy.shape, axis) * (n > 1)
            at = jnp.where(index < 0, index + n, index) if axis == self.axis else own
            flat += at * math.prod(x.shape[axis + 1 :])
        flat = jnp.where(index < x.shape[self.axis], flat, x.size)
        return {0: jax.ops.segment_sum(dy.ravel(), flat.ravel(), x.size).reshape(x.shape)}

    def of(self, x: jax.Array, index: jax.Array) -> jax.Array:
        """The elements. A small op, or one on integers, stays XLA's own."""
        is_large = native.is_worthwhile(index.size * native.ELEMENT_WORK, x)
        return (self if is_large else self.plain)(x, index)[0]
