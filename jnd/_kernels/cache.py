"""Writing to a key-value cache, and attending to it from one new token."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jnd._kernels import native
from jnd._kernels.attention import Attention
from jnd._kernels.dispatch import Arrays, Kernel


@dataclasses.dataclass(frozen=True)
class CacheWrite(Kernel):
    """`(N, G, S, E)` slots, with `(N, G, T, E)` rows put at `(N, T)` positions that lie inside."""

    def plain(self, slots: jax.Array, positions: jax.Array, rows: jax.Array) -> Arrays:
        def one(slots: jax.Array, at: jax.Array, rows: jax.Array) -> jax.Array:
            return slots.at[:, at].set(rows, mode="drop", wrap_negative_indices=False)

        return [jax.vmap(one)(slots, positions, rows)]

    def outline(self, slots: jax.Array, *rest: jax.Array) -> Arrays:
        return [slots]

    def native(self, slots: jax.Array, positions: jax.Array, rows: jax.Array) -> Arrays | None:
        if positions.dtype != jnp.int32 or not _suits(slots, rows):
            return None
        return native.call("cache_write", [slots, positions, rows], [], as_stored=(0, 2))


@dataclasses.dataclass(frozen=True)
class CacheAttention(Attention):
    """`Attention` with a boolean mask `(N, 1, 1, S)`, and as many heads of queries as of keys."""

    def native(
        self, q: jax.Array, k: jax.Array, v: jax.Array, scale: jax.Array, mask: Any = None
    ) -> Arrays | None:
        if k.dtype not in (jnp.float32, jnp.bfloat16) or not _suits(k, q):
            return None
        shapes = [q.shape, q.shape[:3], q.shape[:3]]
        return native.call("cache_attention", [q, k, v, scale, mask], shapes, as_stored=(1, 2))


def _suits(slots: jax.Array, other: jax.Array) -> bool:
    return native.suits(slots.size * native.ELEMENT_WORK, slots, other)
