"""Passing values between the processes of a `jax.distributed` run."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

T = TypeVar("T")


def from_each(tree: Any, processes: int) -> Any:
    """Every process's `tree` of host arrays, stacked. Each of them must call this."""
    if processes == 1:
        return jax.tree.map(lambda x: np.asarray(x)[None], tree)
    return multihost_utils.process_allgather(tree)


def spans_processes(tree: Any) -> bool:
    """Whether `tree` has an array of which this process holds only some shards."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return any(not x.is_fully_addressable and not x.is_fully_replicated for x in arrays)


def local(tree: T, *, gather: bool = True) -> T:
    """`tree` with a copy of this process's own for each array that spans processes.

    Every process must call this, unless `gather` is off, which leaves arrays in shards as they are.
    """

    def fetch(x: Any) -> Any:
        if not isinstance(x, jax.Array) or x.is_fully_addressable:
            return x
        if x.is_fully_replicated:
            return jnp.array(np.asarray(x))
        return jnp.array(multihost_utils.process_allgather(x, tiled=True)) if gather else x

    fetched: T = jax.tree.map(fetch, tree)
    return fetched
