"""Calling the C++ kernels in this folder. They work in float32, on row-major arrays."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._kernels.native import build

# In multiply-adds. A smaller op is left to XLA, so small programs never wait for the build.
LEAST_WORK = 1 << 21
# The cost, in multiply-adds, of one element of a memory-bound op.
ELEMENT_WORK = 64

_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)


def suits(work: int, *arrays: Any) -> bool:
    """Whether to run an op of this size on these arrays natively. This may build the library."""
    if work < max(LEAST_WORK, 1) or not all(x.dtype in _FLOATS and x.size for x in arrays):
        return False
    return build.is_wanted() and jax.default_backend() == "cpu" and build.load()


def call(
    name: str,
    inputs: Sequence[Any],
    shapes: Sequence[Sequence[int]],
    ints: Sequence[int] = (),
    reals: Sequence[float] = (),
    as_stored: Sequence[int] = (),
) -> list[jax.Array]:
    """Run the kernel `name`, whose outputs have `shapes`. An input may be None.

    Floats are cast to float32, but for the inputs at the positions `as_stored`. With no `shapes`,
    the kernel changes its first input, and that is the output.
    """

    def prepared(i: int, x: Any) -> Any:
        if x is None:
            return jnp.zeros(0, jnp.float32)
        cast = i not in as_stored and jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(jnp.float32) if cast else x

    outputs = [jax.ShapeDtypeStruct(tuple(shape), jnp.float32) for shape in shapes]
    # XLA takes no empty list of settings.
    settings = {"ints": np.array([*ints, 0], np.int64), "reals": np.array([*reals, 0], np.float32)}
    run = jax.ffi.ffi_call(
        build.target(), outputs or inputs[:1], input_output_aliases=None if outputs else {0: 0}
    )
    return list(run(*itertools.starmap(prepared, enumerate(inputs)), name=name, **settings))
