"""The keys and values of earlier tokens, for decoding."""

from typing import Self

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, NDArray, Rank4, raw, wrap
from jnd._core.bounds import check_concrete, in_range
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_int, check_rank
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
        batch, heads, _, width = self.keys.shape
        new = {"keys": raw(keys), "values": raw(values)}
        at = self._positions(positions, "keys", new["keys"])
        for name, x in new.items():
            if x.shape != (batch, heads, at.shape[1], width):
                raise ValueError(
                    f"{name} must have shape {(batch, heads, at.shape[1], width)} to fit a cache "
                    f"of shape {self.keys.shape}, got {x.shape}"
                )
        old = {name: raw(vars(self)[name]) for name in new}
        written = {k: CacheWrite()(old[k], at, x.astype(old[k].dtype))[0] for k, x in new.items()}
        return with_children(self, {name: wrap(x) for name, x in written.items()})

    def attend(
        self,
        query: ArrayLike,
        positions: ArrayLike,
        *,
        window: int | None = None,
        scale: float | None = None,
        mask: ArrayLike | None = None,
    ) -> NDArray:
        """Causal attention: each query sees the slots up to its own position.

        Args:
            query: `(N, H, T, E)`, where `G` divides `H`.
            positions: `(T,)` or `(N, T)`.
            window: How many of the latest slots a query sees, its own included. By default, all.
            scale: Multiplies the scores: `1 / sqrt(E)` by default.
            mask: `(N, S)`. Slots that are False or 0 are hidden.

        Returns:
            `(N, H, T, E)`.
        """
        q = floating("query", query)
        at = self._positions(positions, "query", q)
        batch, groups, length, width = self.keys.shape
        seen = visible(at, length, window) & present(mask, (batch, length))
        if q.shape[1] % groups or q.shape[3] != width:
            raise ValueError(
                f"query must have a multiple of {groups} heads, of width {width}, to fit a cache "
                f"of shape {self.keys.shape}, got {q.shape}"
            )
        factor = jnp.asarray(width**-0.5 if scale is None else scale, widened(q).dtype)
        stored = raw(self.keys), raw(self.values)
        if q.shape[2] > 1:  # cuDNN takes one dtype, and one token is not worth a copy of the cache.
            stored = stored[0].astype(q.dtype), stored[1].astype(q.dtype)
        # One token's heads are the queries of their group, so the cache is read once for each.
        grouped = q.reshape(batch, groups, -1, width) if q.shape[2] == 1 else q
        y = Attention(False, stored=True)(grouped, *stored, factor, seen)[0]
        y = y.astype(q.dtype).reshape(q.shape)
        return wrap(jnp.where(in_range("position", at, 0, length)[:, None, :, None], y, jnp.nan))

    def _positions(self, positions: ArrayLike, name: str, x: jax.Array) -> jax.Array:
        """As `(N, T)`, for the array `x`."""
        check_rank(name, x.shape, (4,))
        check_concrete("cache position", positions, 0, self.keys.shape[2])
        at, shape = integers("positions", positions), (self.keys.shape[0], x.shape[2])
        if len(x) != shape[0] or at.shape not in (shape, shape[1:], (1, shape[1])):
            raise ValueError(
                f"expected {name} (N, heads, T, E) and positions (T,) or (N, T), with the cache's "
                f"N={shape[0]}, got shapes {x.shape} and {at.shape}"
            )
        return jnp.broadcast_to(at, shape)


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
