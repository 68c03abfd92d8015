"""Dropout masks. On a CPU the random bits are the cost, so each element gets only sixteen."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd._kernels.dispatch import Arrays, Kernel

_LEVELS = 1 << 16
# Sixteen bits round a rate nearer than this to 0 or 1 by more than a thousandth of itself.
_MARGIN = 1 / 128


def dropout(x: jax.Array, key: jax.Array, rate: float, shape: tuple[int, ...]) -> jax.Array:
    """Zero elements of `x` at `0 < rate < 1`, by a mask of `shape`, and scale up the rest."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    mask = _Mask(rate, shape, wide)
    sized = not any(map(jax.export.is_symbolic_dim, shape))
    (factors,) = (mask if sized and _MARGIN <= rate <= 1 - _MARGIN else mask.plain)(key)
    # A product, as in torch: a dropped NaN stays NaN, so a diverged run is not masked.
    return (x.astype(wide) * factors).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class _Mask(Kernel):
    """From a key, zeros at `rate` and the scale elsewhere."""

    rate: float
    shape: tuple[int, ...]
    dtype: Any

    def plain(self, key: jax.Array) -> Arrays:
        return self._scaled(jax.random.bernoulli(key, 1 - self.rate, self.shape), 1 - self.rate)

    def portable(self, key: jax.Array) -> Arrays:
        dropped = round(self.rate * _LEVELS)
        # The scale follows the rate really used, which keeps the mean exact.
        return self._scaled(_sixteen_bits(key, self.shape) >= dropped, 1 - dropped / _LEVELS)

    def _scaled(self, keep: jax.Array, kept: float) -> Arrays:
        return [jnp.where(keep, 1 / kept, 0).astype(self.dtype)]


def _sixteen_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if not shape:
        return jax.random.bits(key, (), jnp.uint16)
    # Rows are drawn whole, so that a batch sharded by rows stays sharded.
    rows, width = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, shape[0])
    words = jax.random.bits(key, (rows, (width + 1) // 2), jnp.uint32)
    halves = lax.bitcast_convert_type(words, jnp.uint16).reshape(rows, 2 * words.shape[1])
    return halves[:, :width].reshape(shape)
