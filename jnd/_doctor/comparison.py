"""The default device's results, held to those of the CPU in float64.

float64 never takes the native kernels, so on a machine with only a CPU those are checked.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.dtypes import enable_x64
from jnd._doctor import cases

# A function of the dtype to compute in.
_Work = Callable[[Any], list[Any]]
# The error that each dtype may have, as a share of an array's norm.
_TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}


class Result(NamedTuple):
    """One comparison. `detail` is the size of the error, or what was raised."""

    name: str
    passed: bool
    detail: str


def compare() -> Iterator[Result]:
    """Each comparison, as soon as it is done. One that raises does not stop the others."""
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise RuntimeError("the check needs the CPU too: add `,cpu` to JAX_PLATFORMS") from None

    @functools.cache
    def expected(work: _Work) -> list[Any]:
        with jax.default_device(cpu), enable_x64(True):
            return [np.asarray(y, np.float64) for y in work(np.float64)]

    for title, dtype, work, reference in _plan():
        name = f"{title}, {dtype}"
        try:
            # By default an accelerator rounds the factors of a float32 product, which hides faults.
            with jax.default_matmul_precision("highest" if dtype == "float32" else None):
                found = work(jnp.dtype(dtype))
            error = np.max([_error(*pair) for pair in zip(found, expected(reference), strict=True)])
        except Exception as failure:
            yield Result(name, False, f"{type(failure).__name__}: {failure!s:.600}")
            continue
        passed = bool(error < _TOLERANCES[dtype])
        excess = "" if passed else f", where {_TOLERANCES[dtype]:.0e} is allowed"
        yield Result(name, passed, f"{error:.0e}{excess}")


def fuses_attention() -> bool:
    """Whether bfloat16 attention is compiled to cuDNN's on the default device."""
    x = jax.ShapeDtypeStruct(cases.LONG, jnp.bfloat16)
    program = jax.jit(cases.causal_attention).lower(x, x, x).compile()
    return "cudnn$fmha" in (program.as_text() or "")


def _plan() -> Iterator[tuple[str, str, _Work, _Work]]:
    for title, case in cases.CASES.items():
        work = functools.partial(cases.with_gradients, case)
        for dtype in list(_TOLERANCES)[: 1 + case.half]:
            yield title, dtype, work, work
    yield "decoding with a cache", "float32", cases.decoded, cases.decoded
    yield "fit", "float32", cases.fitted, cases.fitted
    if len(devices := jax.local_devices()) > 1:
        shared = functools.partial(cases.fitted, mesh=jax.sharding.Mesh(devices, ("batch",)))
        yield f"fit on {len(devices)} devices", "float32", shared, cases.fitted


def _error(found: Any, expected: Any) -> float:
    if found.shape != expected.shape:
        raise ValueError(f"a result has shape {found.shape}, and on the CPU {expected.shape}")
    difference = np.asarray(found).astype(np.float64) - expected
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))
