"""Walking a batch in pieces, without gathering one that is sharded.

A loop over a sharded axis makes every device fetch the whole of it. So a kernel never calls
`lax.map` or `lax.scan` on the batch itself: it calls `in_pieces`.
"""

import math
from collections.abc import Callable

import jax
from jax import lax

# The scratch memory for one piece should stay in cache, and below glibc's mmap threshold.
PIECE_BYTES = 8 << 20


def in_pieces(f: Callable[..., jax.Array], *batches: jax.Array, most: int) -> jax.Array:
    """`f(*batches)`, for an `f` that treats each row alone, taken about `most` rows at a time.

    `f` must accept any number of rows: a batch that is known to lie on a mesh is passed whole.
    """
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in batches)]
    if any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in meshes):
        return f(*batches)
    # `jit(in_shardings=...)` shards a batch without its type saying so. In case it has, each piece
    # takes rows from every lane that a device could hold. With one device there is one lane.
    rows = len(batches[0])
    lanes = math.gcd(rows, jax.device_count()) if jax.default_backend() == "cpu" else 1
    width = max(n for n in range(1, max(1, min(most, rows) // lanes) + 1) if rows // lanes % n == 0)
    steps = rows // lanes // width

    def cut(x: jax.Array) -> jax.Array:
        by_step = x.reshape(lanes, steps, width, *x.shape[1:]).swapaxes(0, 1)
        return by_step.reshape(steps, lanes * width, *x.shape[1:])

    out: jax.Array = lax.map(lambda piece: f(*piece), [cut(x) for x in batches])
    by_lane = out.reshape(steps, lanes, width, *out.shape[2:]).swapaxes(0, 1)
    return by_lane.reshape(rows, *out.shape[2:])
