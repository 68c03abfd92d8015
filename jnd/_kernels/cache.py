"""Writing to a key-value cache."""

import dataclasses

import jax
import jax.numpy as jnp

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, Kernel


@dataclasses.dataclass(frozen=True)
class CacheWrite(Kernel):
    """`(N, G, S, E)` slots, with `(N, G, T, E)` rows put at `(N, T)` positions that lie inside."""

    def plain(self, slots: jax.Array, positions: jax.Array, rows: jax.Array) -> Arrays:
        def one(slots: jax.Array, at: jax.Array, rows: jax.Array) -> jax.Array:
            return slots.at[:, at].set(rows, mode="drop", wrap_negative_indices=False)

        return [jax.vmap(one)(slots, positions, rows)]

    def abstract(self, slots: jax.Array, *rest: jax.Array) -> Arrays:
        return [slots]

    def native(self, slots: jax.Array, positions: jax.Array, rows: jax.Array) -> Arrays | None:
        if positions.dtype != jnp.int32 or not native.suits(
            slots.size * native.ELEMENT_WORK, slots, rows
        ):
            return None
        arrays = {"cache": slots, "positions": positions, "rows": rows.swapaxes(1, 2)}
        return native.call("cache_write", {"y": slots}, in_place=True, **arrays)
