"""Fingerprints of a run's state and of its step, which hold on any number of devices."""

import dataclasses
import functools
import hashlib
import re
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Literal

from jnd._core.jaxprs import Body, is_jaxpr, opened
from jnd.training._checkpoints.leaves import by_position, checksums

# For each array its checksum; or for floats, which other devices may round in another way, their
# norm and their projection on a fixed direction.
Sketch: TypeAlias = list[Any]
_TOLERANCE = 1e-4


def sketch(tree: Any) -> Sketch:
    """The fingerprint of some arrays."""
    arrays = by_position(tree)
    floats = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
    found: dict[str, Any] = checksums({name: x for name, x in arrays.items() if name not in floats})
    found |= {name: np.asarray(_projected(x)).tolist() for name, x in floats.items()}
    return [found[name] for name in arrays]


def are_alike(ours: Sketch, theirs: Sketch) -> bool:
    """Whether two sketches are of the same arrays, but for rounding."""

    def is_alike(a: Any, b: Any) -> bool:
        if not isinstance(a, list) or not isinstance(b, list):
            return bool(a == b)
        return bool(np.allclose(a, b, rtol=0, atol=_TOLERANCE * a[0], equal_nan=True))

    return len(ours) == len(theirs) and all(map(is_alike, ours, theirs))


@jax.jit
def _projected(x: jax.Array) -> jax.Array:
    x = (x.real + x.imag / 2 if jnp.iscomplexobj(x) else x).astype(jnp.float32)
    x = jnp.where(abs(x) < 1e12, x, 1)  # A mask's values would overflow.
    bits = jnp.arange(1, x.size + 1, dtype=jnp.uint32).reshape(x.shape) * np.uint32(0x9E3779B1)
    bits = (bits ^ bits >> 15) * np.uint32(0x85EBCA6B)
    direction = (bits >> 8).astype(jnp.float32) / 2**23 - 1
    return jnp.stack([jnp.sqrt((x * x).sum()), (x * direction).sum()])


def step_print(jaxpr: Any) -> dict[str, Any]:
    """The fingerprint of a traced step, which holds the optimiser's rates, the loss and the model.

    Two can be compared only if their "setting" is the same, since any release may change a trace.
    """
    body, constants = opened(jaxpr)
    types = [(x.shape, x.dtype) for x in jaxpr.in_avals]
    setting = jax.__version__, optax.__version__, _own_source(), jax.default_backend(), types
    inputs = [_digest(np.shape(x)) for x in constants] + list(map(_digest, range(len(types))))
    operations = _operations(body, inputs, {})
    return {"setting": _digest(setting), "operations": operations, "constants": sketch(constants)}


def is_another_step(ours: dict[str, Any] | None, theirs: dict[str, Any] | None) -> bool | None:
    """Whether two such fingerprints are of different steps. None if there is no telling."""
    if ours is None or theirs is None or ours["setting"] != theirs["setting"]:
        return None
    same = ours["operations"] == theirs["operations"]
    return not (same and are_alike(ours["constants"], theirs["constants"]))


def _operations(body: Body, inputs: list[str], known: dict[int, str]) -> str:
    """A digest of all that the outputs depend on, which leaves out a print and its like."""
    digests = dict(zip(body.inputs, inputs, strict=True))

    def read(var: Any) -> str:
        return _of_array(var.val) if isinstance(var, Literal) else digests[var]

    def describe(value: Any) -> Any:
        if isinstance(value, tuple):
            return list(map(describe, value))
        if is_jaxpr(value):
            if id(value) not in known:
                inner, constants = opened(value)
                given = [
                    *map(_of_array, constants),
                    *map(_digest, range(len(inner.inputs) - len(constants))),
                ]
                known[id(value)] = _operations(inner, given, known)
            return known[id(value)]
        if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jnd."):
            return re.sub("0x[0-9a-f]+", "", repr(value))
        return value if isinstance(value, int | float | np.dtype) else None

    for equation in body.equations:
        settings = [describe(value) for _, value in sorted(equation.params.items())]
        digest = _digest((equation.primitive.name, settings, list(map(read, equation.invars))))
        digests |= {var: f"{digest}{i}" for i, var in enumerate(equation.outvars)}
    return _digest(list(map(read, body.outputs)))


def _of_array(x: Any) -> str:
    if isinstance(x, jax.core.Tracer):  # Left in an inner jaxpr that is given it as an input.
        return ""
    return _digest([np.asarray(each).tobytes() for each in by_position(x).values()])


def _digest(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


@functools.cache
def _own_source() -> str:
    digest = hashlib.blake2b()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
