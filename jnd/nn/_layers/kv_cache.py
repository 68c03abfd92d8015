"""The keys and values of earlier tokens, for decoding."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jnd._core.array import ArrayLike, NDArray, Rank4, raw, wrap
from jnd._core.bounds import check_concrete, in_range
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_int, check_rank
from jnd._core.faults import required
from jnd._kernels.attention import Attention
from jnd._kernels.cache import CacheWrite
from jnd.nn._base import fresh_weights
from jnd.nn._base.layer import Layer
from jnd.nn._base.pytree import with_children
from jnd.nn._base.sealing import buffer
from jnd.nn.functional._arguments import floating, integers, widened


class KVCache(Layer):
    """The keys and values of one attention layer, with a slot for each position. It is a value.

    `write` gives a new cache. Under `jax.jit(step, donate_argnames="cache")`, or as the carry of a
    loop, that reuses the old one's memory and copies nothing. Each row has positions of its own, so
    sequences of unequal length need no padding mask.

    Args:
        batch: The number of sequences, `N`.
        heads: The number of key and value heads, `G`.
        length: The number of slots, `S`.
        head_dim: The width of a head, `E`.
        dtype: What keys and values are kept in.

    Attributes:
        keys: `(N, G, S, E)`.
        values: `(N, G, S, E)`.

    >>> cache = nn.KVCache(batch=1, heads=2, length=16, head_dim=4)
    >>> q = k = v = jnd.ones((1, 2, 3, 4))
    >>> cache = cache.write(k, v, jnd.arange(3))
    >>> cache.attend(q, jnd.arange(3)).shape
    (1, 2, 3, 4)
    """

    keys: Rank4
    values: Rank4

    def __init__(
        self, batch: int, heads: int, length: int, head_dim: int, *, dtype: DTypeLike = jnp.float32
    ) -> None:
        sizes = {"batch": batch, "heads": heads, "length": length, "head_dim": head_dim}
        shape = tuple(as_int(name, size, 1) for name, size in sizes.items())
        self.keys = buffer(fresh_weights.constant(0, shape, dtype))
        self.values = buffer(fresh_weights.constant(0, shape, dtype))

    def write(self, keys: ArrayLike, values: ArrayLike, positions: ArrayLike) -> Self:
        """A cache that holds these too, in place of whatever was at their positions.

        Args:
            keys: `(N, G, T, E)`.
            values: `(N, G, T, E)`.
            positions: `(T,)` or `(N, T)`. One outside the cache is an error. If it is traced,
                nothing is written, and `attend` gives NaN for it.
        """
        at = self._positions(positions, "keys", raw(keys))
        return with_children(self, _written(self, keys, values, at))

    def attend(
        self,
        query: ArrayLike,
        positions: ArrayLike,
        *,
        window: int | None = None,
        scale: float | None = None,
        mask: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> NDArray:
        """Causal attention: each query sees the slots up to its own position.

        Args:
            query: `(N, H, T, E)`, where `G` divides `H`.
            positions: `(T,)` or `(N, T)`.
            window: How many of the latest slots a query sees, its own included. By default, all.
            scale: Multiplies the scores: `1 / sqrt(E)` by default.
            mask: `(N, S)`. Slots that are False or 0 are hidden.
            bias: Added to the scores. It broadcasts to `(N, H, T, S)`.

        Returns:
            `(N, H, T, E)`.
        """
        q = floating("query", query)
        at = self._positions(positions, "query", q)
        batch, _, length, _ = self.keys.shape
        seen = visible(at, length, window) & present(mask, (batch, length))
        y = _attended(q, raw(self.keys), raw(self.values), biased(seen, bias), scale)
        return wrap(jnp.where(in_range("position", at, 0, length)[:, None, :, None], y, jnp.nan))

    def _positions(self, positions: ArrayLike, name: str, x: jax.Array) -> jax.Array:
        check_concrete("cache position", positions, 0, self.keys.shape[2])
        return _by_row(positions, self.keys.shape[0], name, x)


class WindowCache(Layer):
    """The keys and values of the latest `window` tokens, for attention with a sliding window.

    It is a value, like `KVCache`. Position `p` takes the slot of `p - window`, so a sequence may
    grow for ever, but can go back by only one token once it is longer than the window.

    Args:
        batch: The number of sequences, `N`.
        heads: The number of key and value heads, `G`.
        length: The most tokens in a sequence. If that is less than `window`, fewer slots are held.
        head_dim: The width of a head, `E`.
        window: How many of the latest tokens a query sees, its own included.
        dtype: What keys and values are kept in.

    Attributes:
        keys: `(N, G, S, E)`, where `S` is `min(length, window)`.
        values: `(N, G, S, E)`.
        positions: `(N, S)`: that of the token in each slot, or -1.

    >>> cache = nn.WindowCache(batch=1, heads=2, length=1000, head_dim=4, window=3)
    >>> q = k = v = jnd.ones((1, 2, 5, 4))
    >>> y, cache = cache.step(q, k, v, jnd.arange(5))
    >>> y.shape, cache.positions.tolist()
    ((1, 2, 5, 4), [[3, 4, 2]])
    """

    def __init__(
        self,
        batch: int,
        heads: int,
        length: int,
        head_dim: int,
        window: int,
        *,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.window = as_int("window", window, 1)
        slots = KVCache(
            batch, heads, min(as_int("length", length, 1), window), head_dim, dtype=dtype
        )
        self.keys, self.values = buffer(slots.keys), buffer(slots.values)
        self.positions = wrap(jnp.full((batch, slots.keys.shape[2]), -1, jnp.int32))

    def step(
        self,
        query: ArrayLike,
        keys: ArrayLike,
        values: ArrayLike,
        positions: ArrayLike,
        *,
        scale: float | None = None,
        mask: ArrayLike | None = None,
    ) -> tuple[NDArray, Self]:
        """Attention for further tokens, `(N, H, T, E)`, and the cache with the latest of them.

        Args:
            query: `(N, H, T, E)`, where `G` divides `H`.
            keys: `(N, G, T, E)`.
            values: `(N, G, T, E)`.
            positions: `(T,)` or `(N, T)`, which rise. Of equal ones, the last counts. A query
                whose window the cache does not hold gives NaN.
            scale: Multiplies the scores: `1 / sqrt(E)` by default.
            mask: `(N, length)`. Positions that are False or 0 are hidden.
        """
        q, (batch, _, slots, _) = floating("query", query), self.keys.shape
        check_concrete("cache position", positions, 0, 2**31 - 1 if slots == self.window else slots)
        at, before = _by_row(positions, batch, "query", q), raw(self.positions)
        counts = jnp.pad(at[:, 1:] != at[:, :-1], ((0, 0), (0, 1)), constant_values=True)
        is_kept = counts & (at >= 0) & (at > at[:, -1:] - slots)
        slot = jnp.where(is_kept, at % slots, slots).astype(jnp.int32)
        new = _written(self, keys, values, slot)
        held = before.at[jnp.arange(batch)[:, None], slot].set(at.astype(before.dtype), mode="drop")
        cache = with_children(self, new | {"positions": wrap(held)})
        k, v = raw(cache.keys), raw(cache.values)
        if q.shape[2] > 1:  # The first of these tokens need what the last have overwritten.
            pairs = (self.keys, keys), (self.values, values)
            k, v = (jnp.concatenate([raw(a), raw(b).astype(a.dtype)], 2) for a, b in pairs)
            parts = jnp.where(before < at[:, :1], before, -1), jnp.where(counts, at, -1)
            held = jnp.concatenate(parts, 1)
        behind = at[:, :, None] - held[:, None]
        seen = (held >= 0)[:, None] & (behind >= 0) & (behind < self.window)
        is_whole = (at >= 0) & (seen.sum(2) == jnp.minimum(at + 1, self.window))
        is_whole = required(is_whole, at, IndexError, "the cache lacks the window of position {}")
        if mask is not None:
            real = present(mask, (batch, raw(mask).shape[-1]))[:, 0, 0]
            seen &= jnp.take_along_axis(real, held.clip(0), 1, mode="clip")[:, None]
        y = _attended(q, k, v, seen[:, None], scale)
        return wrap(jnp.where(is_whole[:, None, :, None], y, jnp.nan)), cache


def _by_row(positions: ArrayLike, batch: int, name: str, x: jax.Array) -> jax.Array:
    """As `(N, T)`, for the array `x`."""
    check_rank(name, x.shape, (4,))
    at, shape = integers("positions", positions), (batch, x.shape[2])
    if len(x) != shape[0] or at.shape not in (shape, shape[1:], (1, shape[1])):
        raise ValueError(
            f"expected {name} (N, heads, T, E) and positions (T,) or (N, T), with the cache's "
            f"N={shape[0]}, got shapes {x.shape} and {at.shape}"
        )
    return jnp.broadcast_to(at, shape)


def _written(cache: Any, keys: ArrayLike, values: ArrayLike, at: jax.Array) -> dict[str, NDArray]:
    """The cache's keys and values, with these in the slots `at`."""
    (batch, heads, _, width), written = cache.keys.shape, {}
    for name, x in {"keys": raw(keys), "values": raw(values)}.items():
        if x.shape != (batch, heads, at.shape[1], width):
            raise ValueError(
                f"{name} must have shape {(batch, heads, at.shape[1], width)} to fit a cache "
                f"of shape {cache.keys.shape}, got {x.shape}"
            )
        old = raw(vars(cache)[name])
        written[name] = wrap(CacheWrite()(old, at, x.astype(old.dtype))[0])
    return written


def _attended(
    query: jax.Array, k: jax.Array, v: jax.Array, seen: jax.Array, scale: float | None
) -> jax.Array:
    """Attention over keys and values that lie head by head, in any dtype."""
    (_, groups, _, width), (_, heads, tokens, _) = k.shape, query.shape
    if heads % groups or query.shape[3] != width:
        raise ValueError(
            f"query must have a multiple of {groups} heads, of width {width}, to fit a cache "
            f"of shape {k.shape}, got {query.shape}"
        )
    q = query.astype(jnp.promote_types(query.dtype, k.dtype))
    factor = jnp.asarray(width**-0.5 if scale is None else scale, widened(q).dtype)
    seen = seen if seen.dtype == bool else seen.astype(factor.dtype)
    if tokens > 1:  # cuDNN takes one dtype, and one token is not worth a copy of the cache.
        k, v = k.astype(q.dtype), v.astype(q.dtype)
    y = Attention(False, stored=True)(q, k, v, factor, seen)[0]
    return y.astype(query.dtype)


def biased(seen: Any, bias: ArrayLike | None) -> Any:
    """One mask for both: `seen`, which may be None, or `bias` with `-inf` where that is False."""
    if bias is None:
        return seen
    added = lax.broadcast_to_rank(floating("bias", bias), 4)
    return added if seen is None else jnp.where(lax.broadcast_to_rank(seen, 4), added, -jnp.inf)


def visible(places: jax.Array, length: int, window: int | None) -> jax.Array:
    """Which of `length` keys the queries at `(N, T)` places see, as `(N, 1, T, length)`."""
    behind = places[:, None, :, None] - jnp.arange(length, dtype=places.dtype)[None, None, None]
    return (behind >= 0) if window is None else (behind >= 0) & (behind < window)


def present(mask: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array:
    """A padding mask of this shape, `(N, S)`, as booleans that broadcast over the scores."""
    if mask is None:
        return jnp.array(True)
    given = raw(mask)
    if given.shape != tuple(shape):
        raise ValueError(
            f"the mask must have shape {tuple(shape)}, with 1 for a token and 0 for padding, "
            f"got shape {given.shape}"
        )
    return (given != 0)[:, None, None]
