"""Attention in memory that is linear in the length."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd._kernels import cudnn_attention, native
from jnd._kernels.dispatch import Arrays, ByPosition, Kernel

# The XLA form takes `_BLOCK` queries at a time if a head has more than `_MOST_SCORES` scores.
_BLOCK, _MOST_SCORES = 128, 512 * 512
# A causal loop cannot skip hidden keys, so it is cut into this many loops that each see fewer.
_CAUSAL_LOOPS = 4


def masked_scores(q: jax.Array, k: jax.Array, scale: Any, masks: Sequence[jax.Array]) -> jax.Array:
    """The scores in float32 or wider. A mask is added, or if boolean, hides where it is False."""
    wide = jnp.promote_types(q.dtype, jnp.float32)
    scores: jax.Array = jnp.matmul(q, k.mT, preferred_element_type=wide) * scale
    for mask in (lax.broadcast_to_rank(mask, scores.ndim) for mask in masks):
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    return scores


def softmax(scores: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The weights, or zeros if all is hidden; each row's top score; its sum of `exp(x - top)`."""
    top = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    powers = jnp.exp(scores - jnp.where(top == -jnp.inf, 0, top))
    total = powers.sum(-1, keepdims=True)
    return powers / jnp.where(total == 0, 1, total), top[..., 0], lax.stop_gradient(total[..., 0])


@dataclasses.dataclass(frozen=True)
class Attention(Kernel):
    """From `(B, H, L, E)` queries, `(B, G, S, ·)` keys and values, a scale, and perhaps a mask.

    `G` divides `H`, and the mask has rank 4. Beside the result it gives the two statistics of
    `softmax`; the second is zero for a query that sees nothing.
    """

    causal: bool
    # Whether the keys and values lie in memory head by head, as in a cache. The native kernel
    # otherwise takes them, like the queries, as projections leave them.
    stored: bool = False
    kept = (0, 1, 2)

    def abstract(self, q: jax.Array, k: jax.Array, v: jax.Array, *rest: jax.Array) -> Arrays:
        return self._whole(q, k, v, *rest)

    def plain(self, q: jax.Array, k: jax.Array, v: jax.Array, *rest: jax.Array) -> Arrays:
        queries, scores = q.shape[2], q.shape[2] * k.shape[2]
        if not isinstance(scores, int) or scores <= _MOST_SCORES or queries < 2 * _BLOCK:
            return self._whole(q, k, v, *rest)
        blocks, loops = queries // _BLOCK, _CAUSAL_LOOPS if self.causal else 1
        edges = sorted({queries, *(blocks * i // loops * _BLOCK for i in range(loops + 1))})
        parts = [self._loop(q, k, v, rest, *span) for span in itertools.pairwise(edges)]
        return [jnp.concatenate(each, 2) for each in zip(*parts, strict=True)]

    def native(self, q: jax.Array, k: jax.Array, v: jax.Array, *rest: jax.Array) -> Arrays | None:
        if not self._suits(q, k, v):
            return None
        batch, heads, queries = q.shape[:3]
        y, statistic = (
            native.shaped((batch, queries, heads, v.shape[3]), q.dtype),
            native.shaped(q.shape[:3]),
        )
        outputs = {"y": y, "top": statistic, "total": statistic}
        y, top, total = native.call("attention", outputs, **self._arguments(q, k, v, *rest))
        return [y.swapaxes(1, 2), top, total]

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        if list(cotangents) != [0] or max(wanted) > 2 or not self._suits(*operands[:3]):
            return None
        given, (y, top, total) = self._arguments(*operands), kept
        outputs = {f"d{name}": given[name] for name in ("query", "key", "value")}
        y, dy = y.swapaxes(1, 2), cotangents[0].swapaxes(1, 2)
        found = native.call(
            "attention_backward", outputs, **given, y=y, dy=dy, top=top, total=total
        )
        return {
            i: x if i and given["keys_by_head"] else x.swapaxes(1, 2) for i, x in enumerate(found)
        }

    def cuda(self, devices: int, *operands: jax.Array) -> Arrays | None:
        if (fused := cudnn_attention.attend(devices, self.causal, operands)) is None:
            return None
        # Off a CPU, the softmax statistics are read only to find fully masked queries.
        total = jnp.ones(operands[0].shape[:3], jnp.float32)
        for mask in operands[4:]:
            total *= cudnn_attention.sees_a_key(self.causal, total.shape[2], mask)
        return [*fused, jnp.zeros_like(total), total]

    def cuda_backward(
        self, devices: int, operands: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        if list(cotangents) != [0] or max(wanted) > 2:
            return None
        found = cudnn_attention.attend(devices, self.causal, operands, cotangents[0])
        return None if found is None else dict(enumerate(found))

    def _suits(self, q: jax.Array, k: jax.Array, v: jax.Array) -> bool:
        work = math.prod(q.shape[:3]) * k.shape[2] * (q.shape[3] + v.shape[3])
        # XLA is slow at small products, and copies keys that several heads share.
        return native.suits(max(8 * work, k.size * native.ELEMENT_WORK), q, k, v)

    def _arguments(
        self, q: jax.Array, k: jax.Array, v: jax.Array, scale: jax.Array, mask: Any = None
    ) -> dict[str, Any]:
        # For a few queries, transposing the keys would cost more than all the rest.
        by_head = self.stored or 4 * q.shape[2] < k.shape[2]
        key, value = (x if by_head else x.swapaxes(1, 2) for x in (k, v))
        arrays = {
            "query": q.swapaxes(1, 2),
            "key": key,
            "value": value,
            "scale": scale,
            "mask": mask,
        }
        return arrays | {"causal": self.causal, "keys_by_head": by_head, "exact": native.is_exact()}

    def _whole(
        self, q: jax.Array, k: jax.Array, v: jax.Array, *rest: jax.Array, first: Any = 0
    ) -> Arrays:
        """All at once, for queries whose positions begin at `first`."""
        scale, *masks = rest
        if q.shape[2] == 1 and k.shape[1] != q.shape[1] and not self.causal:
            # One token's heads are the queries of their group, so a cache is read once for each.
            def grouped(x: jax.Array) -> jax.Array:
                return x if x.shape[1] == 1 else x.reshape(x.shape[0], k.shape[1], -1, x.shape[3])

            outputs = self._whole(grouped(q), k, v, scale, *map(grouped, masks))
            return [y.reshape(*q.shape[:3], *y.shape[3:]) for y in outputs]
        if k.shape[1] not in (1, q.shape[1]):
            k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
        if self.causal:
            masks.append(first + jnp.arange(q.shape[2])[:, None] >= jnp.arange(k.shape[2])[None])
        weights, top, total = softmax(masked_scores(q, k, scale, masks))
        return [weights.astype(q.dtype) @ v, top, total]

    def _loop(
        self, q: jax.Array, k: jax.Array, v: jax.Array, rest: Arrays, begin: int, end: int
    ) -> Arrays:
        """The queries from `begin` to `end`, in blocks that the backward pass works out again."""
        size, (scale, *masks) = min(_BLOCK, end - begin), rest
        if self.causal:
            k, v, masks = k[:, :, :end], v[:, :, :end], [mask[..., :end] for mask in masks]

        # The gradients of what all blocks share are summed over the blocks.
        k, v = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (k, v))

        def cut(x: jax.Array) -> jax.Array:
            return jnp.moveaxis(
                x[:, :, begin:end].reshape(*x.shape[:2], (end - begin) // size, size, x.shape[3]),
                2,
                0,
            )

        def block(given: tuple[jax.Array, jax.Array, Arrays]) -> Arrays:
            first, queries, own = given
            shared = k.astype(q.dtype), v.astype(q.dtype)
            return self._whole(queries, *shared, scale, *(own or masks), first=first)

        items = (jnp.arange(begin, end, size), cut(q), [cut(m) for m in masks if m.shape[2] > 1])
        blocks = lax.map(jax.checkpoint(block), items)
        return [
            jnp.moveaxis(y, 0, 2).reshape(*q.shape[:2], end - begin, *y.shape[4:]) for y in blocks
        ]
