"""Arrays in a form that can be stored, and their checksums."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.counter import with_plain_counts
from jnd._core.dtypes import as_keys
from jnd.io._base.leaf_names import is_key


def plain(x: Any) -> Any:
    """A leaf as an array of numbers: a key gives its data."""
    return jax.random.key_data(x) if is_key(x) else jnp.asarray(x)


def from_plain(x: jax.Array, like: Any) -> Any:
    """The inverse of `plain`, for a leaf of the dtype of `like`."""
    return as_keys(x, like.dtype) if is_key(like) else x


def by_position(state: Any) -> dict[str, jax.Array]:
    """The leaves by position, without the empty ones, which Orbax refuses."""
    leaves = jax.tree.leaves(with_plain_counts(state))
    return {str(i): x for i, x in enumerate(map(plain, leaves)) if x.size}


def checksums(arrays: dict[str, Any]) -> dict[str, int]:
    """A sum for each array that is the same however it is sharded. Orbax misses a flipped bit."""
    # Each is awaited in turn, since many sums across CPU devices at once can deadlock.
    return {name: int(np.asarray(_weighted_sum(x))) for name, x in arrays.items()}


@jax.jit
def _weighted_sum(x: jax.Array) -> jax.Array:
    words = jnp.atleast_1d(x).view(f"uint{8 * min(x.dtype.itemsize, 4)}").astype(jnp.uint32)
    # An odd weight cannot hide a change modulo 2³², and distinct ones catch a reordering.
    weights = 2 * jnp.arange(words.size, dtype=jnp.uint32).reshape(words.shape) + 1
    return jnp.sum(words * weights, dtype=jnp.uint32)
