"""Weights in and out, under torch's keys and in its layouts."""

import re
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import NDArray, wrap
from jnd._core.counter import Counter
from jnd._core.dtypes import as_keys, cast_exactly
from jnd._core.errors import printable
from jnd._core.host import to_numpy
from jnd._kernels.packed import PackedWeight, packed
from jnd._kernels.quantized import STORED_ENDS, QuantizedWeight, from_stored, quantized
from jnd.nn._base.layer import L, Layer
from jnd.nn._base.pytree import children, join, path_of, segment, with_children

# DataParallel and torch.compile put these in the keys of what they wrap.
_WRAPPERS = ("module", "_orig_mod")
# The ends of the keys of `weight_norm` and `spectral_norm`, and those that torch's older forms use.
_OLDER_ENDS = {"original0": "g", "original1": "v", "original": "orig", "0._u": "u", "0._v": "v"}


def state_dict(model: Layer) -> dict[str, NDArray]:
    """The parameters and buffers of `model`, with the keys and the order that torch gives them.

    A quantised weight stays narrow: its key has the codes, and two more end in `_scales` and
    `_layout`. For torch's form, call `nn.dequantize` first.

    Args:
        model: The model.

    >>> list(nn.state_dict(nn.BatchNorm1d(2)))
    ['weight', 'bias', 'running_mean', 'running_var', 'num_batches_tracked']
    """
    state: dict[str, Any] = {}
    for key, _, array in _entries(model, "", ""):
        if isinstance(array, QuantizedWeight):
            state |= {key + end: wrap(part) for end, part in array.stored().items()}
        else:
            state[key] = wrap(array.data if isinstance(array, NDArray) else array)
    return state


def load_state_dict(model: L, state: Mapping[str, Any], *, strict: bool = True) -> L:
    """A copy of `model` that holds the arrays of `state`, cast to the model's dtypes.

    The `module.` and `_orig_mod.` that torch's wrappers add to keys are ignored. As in torch, batch
    norm's `num_batches_tracked` may be absent. A weight that is quantised in `state` or in `model`
    is so in the result.

    Args:
        model: The model.
        state: Arrays by key, as from `nn.state_dict`, `io.load` or torch's `state_dict()`.
        strict: With False, missing and unexpected keys are passed over. Shapes must still fit.

    Raises:
        ValueError: It lists every key that is missing, unexpected or of the wrong shape.

    >>> nn.load_state_dict(nn.PReLU(), {"weight": np.array([0.5])}).weight.tolist()
    [0.5]
    """
    if not isinstance(state, Mapping):
        hint = ". Read the file with io.load(path)" if isinstance(state, str | PathLike) else ""
        raise TypeError(f"load_state_dict: state must be a dict, got {type(state).__name__}{hint}")
    entries = list(_entries(model, "", ""))
    wanted = {key for key, _, _ in entries}
    older = {_older_key(key): key for key in wanted if key not in state}
    state = _without_wrappers(state, wanted | older.keys())
    state = {older.get(key, key): value for key, value in state.items()}
    for key in wanted & state.keys():
        if all(key + end in state and key + end not in wanted for end in STORED_ENDS[1:]):
            state[key] = _Narrow({end: state.pop(key + end) for end in STORED_ENDS})
    if wanted and wanted.isdisjoint(state):
        _explain_no_match(state, wanted, strict)

    loaded: dict[str, Any] = {}
    problems = []
    for key, home, old in entries:
        if key in state:
            try:
                new = _converted(state[key], old)
                if home in loaded and not _equal(loaded[home], new):
                    raise ValueError(f"differs from {home}, to which the model ties it")
                loaded[home] = new
            except (TypeError, ValueError, OverflowError) as error:
                problems.append(f"{key}: {error}")
    if strict:
        given = {home for key, home, _ in entries if key in state}
        missing = [k for k, home, _ in entries if home not in given and not _is_optional(k)]
        unexpected = [str(key) for key in state if key not in wanted]
        listed = {"missing": missing, "unexpected": unexpected}
        problems[:0] = [f"{kind} keys: {', '.join(keys)}" for kind, keys in listed.items() if keys]
    if problems:
        title = f"load_state_dict: the weights do not fit this {type(model).__name__}"
        raise ValueError("\n  ".join([title, *map(printable, problems)]))
    return _filled(model, "", loaded)


def _entries(layer: Layer, prefix: str, home: str) -> Iterator[tuple[str, str, Any]]:
    """Each array's key, the key of the first name that it has, and the array."""
    sources = {
        join(home, path_of(layer, place)): join(home, path_of(layer, source))
        for place, source in layer._structure.ties.items()
    }
    for key, own, array in _untied_entries(layer, prefix, home):
        yield key, sources.get(own, own), array


def _untied_entries(layer: Layer, prefix: str, home: str) -> Iterator[tuple[str, str, Any]]:
    structure = layer._structure
    held = {name: vars(layer)[name] for name in structure.slots}
    arrays = [k for k, v in held.items() if v is not None and not isinstance(v, Layer)]
    for name in sorted(arrays, key=structure.buffers.__contains__):
        if name not in structure.unsaved:
            yield join(prefix, name), join(home, name), held[name]
    for name, child in held.items():
        if isinstance(child, Layer):
            (first,) = structure.ties.get((name,), (name,))
            keys = join(prefix, segment(layer, name)), join(home, segment(layer, first))
            yield from _entries(child, *keys)


def _filled(layer: L, prefix: str, loaded: dict[str, Any]) -> L:
    changes: dict[str, Any] = {}
    for name, child in children(layer).items():
        key = join(prefix, segment(layer, name))
        if isinstance(child, Layer):
            changes[name] = _filled(child, key, loaded)
        elif key in loaded:
            new = loaded[key]
            if isinstance(child, Counter):
                new = Counter.of(new, child)
            elif isinstance(child, NDArray) and not isinstance(new, QuantizedWeight):
                new = packed(wrap(new)) if isinstance(child, PackedWeight) else wrap(new)
            changes[name] = new
    return with_children(layer, changes)


class _Narrow(dict[str, Any]):
    """The entries of one quantised weight, by the ends of their keys."""


def _converted(value: Any, old: Any) -> Any:
    if isinstance(value, _Narrow):
        return from_stored(value, tuple(old.shape), old.dtype)
    if isinstance(old, QuantizedWeight):
        plain = _converted(value, jax.ShapeDtypeStruct(old.shape, old.dtype))
        return quantized(plain, old.layout.bits)
    value = value.data if isinstance(value, NDArray) else value
    if jnp.issubdtype(old.dtype, jax.dtypes.prng_key):
        return _as_key(value, old.data if isinstance(old, NDArray) else old)
    if not isinstance(value, jax.Array):
        value = to_numpy(value)
        if value.dtype.kind in "OUS":
            raise TypeError("is not an array")
    if value.shape != tuple(old.shape):
        hint = ". It looks transposed" if value.shape[::-1] == tuple(old.shape) else ""
        raise ValueError(f"the model has shape {tuple(old.shape)}, got {value.shape}{hint}")
    if value.dtype != old.dtype and not isinstance(value, jax.core.Tracer):
        host, place = np.asarray(value), value.sharding if getattr(value, "committed", 0) else None
        if host.dtype.kind == "c" != old.dtype.kind:
            raise TypeError(f"the model has dtype {old.dtype}, got {host.dtype}")
        value = cast_exactly(host, old.dtype, "the model's dtype is too narrow")
        if not jnp.issubdtype(old.dtype, jnp.inexact) and (value != host).any():
            raise TypeError(f"the model has dtype {old.dtype}, which cannot hold these values")
        if place is not None:  # Shards stay where they are, and never meet on one device.
            cast: jax.Array = jax.device_put(value, place)
            return cast
    # Host arrays are copied: JAX could otherwise share memory that torch goes on changing.
    return (jnp.array if isinstance(value, np.ndarray) else jnp.asarray)(value, old.dtype)


def _equal(first: Any, second: Any) -> bool:
    structures: list[Any] = [jax.tree.structure(x) for x in (first, second)]
    if structures[0] != structures[1]:
        return False
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(((a == b) | ((a != a) & (b != b))).all() for a, b in pairs)


def _as_key(value: Any, old: Any) -> jax.Array:
    """A file holds a random key as its integers."""
    typed = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    like = jax.eval_shape(jax.random.key_data, old)
    data = _converted(jax.random.key_data(value) if typed else value, like)
    return as_keys(data, old.dtype)


def _older_key(key: str) -> str:
    found = re.fullmatch(r"(.*?)\bparametrizations\.(\w+)\.(.+)", key)
    if found is None or found[3] not in _OLDER_ENDS:
        return key
    return f"{found[1]}{found[2]}_{_OLDER_ENDS[found[3]]}"


def _is_optional(key: str) -> bool:
    return key.rpartition(".")[2] == "num_batches_tracked"


def _without_wrappers(state: Mapping[Any, Any], wanted: set[str]) -> Mapping[Any, Any]:
    def unwrapped(key: Any) -> Any:
        if not isinstance(key, str) or key in wanted:
            return key
        parts = key.split(".")
        while join(*parts) not in wanted and parts[0] in _WRAPPERS and len(parts) > 1:
            del parts[0]
        inner = join(*(part for part in parts if part not in _WRAPPERS))
        return inner if join(*parts) not in wanted and inner in wanted else ".".join(parts)

    renamed = {unwrapped(key): value for key, value in state.items()}
    return renamed if len(renamed) == len(state) else state


def _explain_no_match(state: Mapping[Any, Any], wanted: set[str], strict: bool) -> None:
    """No key fits: say where the weights are, if they are one step away."""
    for key, value in state.items():
        if isinstance(value, Mapping) and not wanted.isdisjoint(_without_wrappers(value, wanted)):
            raise ValueError(
                f"load_state_dict: the weights are under the key {key!r}: pass state[{key!r}]"
            )
    some = max(wanted, key=len)
    for key in map(str, state):
        if key.endswith(f".{some}"):
            prefix = key.removesuffix(some)
            raise ValueError(
                f"load_state_dict: the keys start with {prefix!r}, and the model's do not. "
                f"Pass {{k.removeprefix({prefix!r}): v for k, v in state.items()}}"
            )
    if state and not strict:
        raise ValueError(
            f"load_state_dict: no key fits. The model has {min(wanted)!r}, for one, "
            f"and the state has {next(iter(state))!r}"
        )
