"""Running a model's blocks on a padded batch of texts with the padding left out.

`fit` says where each text is to lie in fewer, fuller rows. A model that hands its blocks to
`repacked` then computes the same for every token, in less time.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp

from jnd._core.array import NDArray, raw, wrap


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packing:
    """Where the texts of a batch lie in `rows` of `width` tokens, which are counted end to end."""

    starts: Any
    lengths: Any
    rows: int = dataclasses.field(metadata={"static": True})
    width: int = dataclasses.field(metadata={"static": True})


_current: ContextVar[tuple[Any, Packing] | None] = ContextVar("packing", default=None)


@contextlib.contextmanager
def repacking(mask: Any, packing: Packing | None) -> Iterator[None]:
    """In this block, `repacked` uses `packing` for the batch that has this very `(N, T)` mask."""
    token = _current.set(None if packing is None or mask is None else (raw(mask), packing))
    try:
        yield
    finally:
        _current.reset(token)


def repacked(
    blocks: Callable[[Any, Any, Any], NDArray], x: NDArray, mask: Any, positions: Any
) -> NDArray:
    """`blocks(x, mask, positions)` for `x` of `(N, T, E)`, but for its values at the padding.

    `blocks` must mix tokens only by attention, and take a boolean mask of `(N, 1, T, T)` too.
    """
    current = _current.get()
    if current is None or mask is None or raw(mask) is not current[0]:
        return blocks(x, mask, positions)
    packing, (texts, length) = current[1], x.shape[:2]
    shape, at = (packing.rows, packing.width), jnp.arange(length)
    # Padding goes past the end, where it is dropped, and empty slots read from past the end.
    slots = jnp.where(
        at < packing.lengths[:, None], packing.starts[:, None] + at, shape[0] * shape[1]
    )
    tokens = jnp.full(shape[0] * shape[1], texts * length).at[slots.ravel()]
    source = tokens.set(jnp.arange(texts * length), mode="drop").reshape(shape)

    def moved(y: jax.Array, index: jax.Array) -> jax.Array:
        return jnp.take(y.reshape(-1, *y.shape[2:]), index, 0, mode="fill", fill_value=0)

    text = source // length
    seen = (text[:, :, None] == text[:, None]) & (moved(raw(mask), source) != 0)[:, None]
    places = moved(jnp.broadcast_to(raw(positions), (texts, length)), source)
    return wrap(moved(raw(blocks(wrap(moved(raw(x), source)), seen[:, None], places)), slots))
