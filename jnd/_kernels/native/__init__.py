"""Calling the C++ kernels in this folder. They take row-major arrays, and sum in float32."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._kernels.native import build

# In multiply-adds. A smaller op is left to XLA, so small programs never wait for the build.
LEAST_WORK = 1 << 21
# The cost, in multiply-adds, of one element of a memory-bound op.
ELEMENT_WORK = 64

FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
# The arguments of a product's epilogue that make it do nothing.
NO_EPILOGUE = {
    "gate": None,
    "residual": None,
    "late_residual": False,
    "activation": "none",
    "leak": 0.0,
}


def is_worthwhile(work: Any, *arrays: Any) -> bool:
    """Whether an op of this size on these arrays would run natively, given the library."""
    if not isinstance(work, int) or work < max(LEAST_WORK, 1):
        return False
    return all(x.dtype in FLOATS and x.size for x in arrays) and jax.default_backend() == "cpu"


def suits(work: int, *arrays: Any) -> bool:
    """Whether to run it natively. This may build the library."""
    return is_worthwhile(work, *arrays) and build.is_wanted() and build.load()


def is_exact() -> bool:
    """Whether JAX's precision forbids forms of a float32 product that round more."""
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return precision not in (None, "default", "bfloat16")


def shaped(shape: Sequence[int], dtype: Any = jnp.float32) -> Any:
    """An output, for `call`."""
    return jax.ShapeDtypeStruct(tuple(shape), dtype)


def call(
    kernel: str, outputs: Mapping[str, Any], /, *, in_place: Any = False, **arguments: Any
) -> list[Any]:
    """Run a kernel, which takes its arguments by name and refuses any other names.

    Args:
        kernel: Its name.
        outputs: For each, something with its shape and dtype. None leaves one out.
        in_place: Whether the first output is the first array, changed.
        **arguments: Arrays, or None for one that is absent; and numbers, texts and lists of ints.
    """
    inputs = {k: x for k, x in arguments.items() if x is None or isinstance(x, jax.Array)}
    settings = {k: _setting(x) for k, x in arguments.items() if k not in inputs}
    names = " ".join(name + "?" * (x is None) for name, x in (inputs | dict(outputs)).items())
    run = jax.ffi.ffi_call(
        build.target(),
        [shaped(y.shape, y.dtype) for y in outputs.values() if y is not None],
        input_output_aliases={0: 0} if in_place else None,
    )
    given = [x for x in inputs.values() if x is not None]
    results = iter(run(*given, kernel=kernel, arrays=names, **settings))
    return [None if y is None else next(results) for y in outputs.values()]


def _setting(value: Any) -> Any:
    if isinstance(value, str):
        return value
    return np.float32(value) if isinstance(value, float) else np.array(value, np.int64)[()]
