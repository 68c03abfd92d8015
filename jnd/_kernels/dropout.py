"""Dropout masks, and their keys. On a CPU the random bits are the cost, so an element gets 16."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, Kernel

_USUAL = "threefry2x32"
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
        dropped, kept = self._rounded()
        return self._scaled(_sixteen_bits(key, self.shape) >= dropped, kept)

    def native(self, key: jax.Array) -> Arrays | None:
        size, (dropped, kept) = math.prod(self.shape), self._rounded()
        if not (self.shape and 0 < size < 2**32 and self.dtype == jnp.float32 and _is_usual(key)):
            return None
        if not native.suits(size * native.ELEMENT_WORK):
            return None
        y, scale = native.shaped(_as_rows(self.shape)), 1 / kept
        (y,) = native.call("dropout_mask", {"y": y}, key=_words(key), dropped=dropped, scale=scale)
        return [y.reshape(self.shape)]

    def _rounded(self) -> tuple[int, float]:
        """The levels that are dropped, and the share really kept, by which the mean stays exact."""
        dropped = round(self.rate * _LEVELS)
        return dropped, 1 - dropped / _LEVELS

    def _scaled(self, keep: jax.Array, kept: float) -> Arrays:
        return [jnp.where(keep, 1 / kept, 0).astype(self.dtype)]


def fold_in(key: jax.Array, number: Any) -> jax.Array:
    """`jax.random.fold_in`, in a form that is quick to compile."""
    if not (isinstance(key, jax.core.Tracer) and key.dtype == _usual_dtype() and not key.ndim):
        return jax.random.fold_in(key, number)
    (words,) = _Folded()(jax.random.key_data(key), jnp.asarray(number, jnp.int32))
    folded: jax.Array = jax.random.wrap_key_data(words, impl=_USUAL)
    return folded


class _Folded(Kernel):
    """From the words of a key and a number, the words of a new key."""

    def plain(self, words: jax.Array, number: jax.Array) -> Arrays:
        key = jax.random.wrap_key_data(words, impl=_USUAL)
        return [jax.random.key_data(jax.random.fold_in(key, number))]

    def native(self, words: jax.Array, number: jax.Array) -> Arrays | None:
        if not native.build.load_if_built():  # This is not worth a build.
            return None
        key = words.view(jnp.int32)
        return [native.call("fold_in", {"folded": key}, key=key, number=number)[0].view(jnp.uint32)]


@functools.cache
def _usual_dtype() -> Any:
    return jax.eval_shape(lambda: jax.random.key(0, impl=_USUAL)).dtype


def _is_usual(key: jax.Array) -> bool:
    """Whether JAX draws from this key as the native library does."""
    by_position: bool = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    return by_position and key.dtype == _usual_dtype()


def _words(key: jax.Array) -> jax.Array:
    return jax.random.key_data(key).view(jnp.int32)


def _as_rows(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows are drawn whole, so that a batch sharded by rows stays sharded."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, shape[0])


def _sixteen_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if not shape:
        return jax.random.bits(key, (), jnp.uint16)
    rows, width = _as_rows(shape)
    words = jax.random.bits(key, (rows, (width + 1) // 2), jnp.uint32)
    halves = lax.bitcast_convert_type(words, jnp.uint16).reshape(rows, 2 * words.shape[1])
    return halves[:, :width].reshape(shape)
