"""Turning stored arrays into `NDArray`s."""

import os
import warnings
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jnd._core.array import wrap
from jnd._core.dtypes import ENABLE_X64, DType, cast_exactly, is_floating, narrow_dtype
from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError, LoadOverflowError
from jnd.io._base.lazy_array import Host, Stored, allocate, is_numeric
from jnd.io._base.nested_containers import leaves, rebuild
from jnd.io._base.placement import Placement, place_for, put

THREADS = min(8, os.cpu_count() or 1)
_WORTH_THREADS = 2**17  # Threads pay off once the arrays average this many bytes.
_HELD_BYTES = 2**30  # About this much is read into host memory before it goes to its devices.


def materialise(tree: Any, source: Source, dtype: DType | None, device: Placement = None) -> Any:
    """`tree` with each `Stored` read, cast if `dtype` is given, and put where `device` says.

    An array that JAX cannot hold is an error when it is all that was asked for. Among others it is
    kept exactly, as a NumPy array, so that it does not stand in their way.
    """
    alone = isinstance(tree, Stored)
    stored = _find(tree, source)
    if alone and not is_numeric(tree.dtype):
        tree.read()  # The format's reader may raise a more specific error.
        raise LoadError(
            f"it holds values of dtype {tree.dtype}, which JAX lacks. Loaded among other entries, "
            "it is a NumPy array; a lone .npy opens with numpy.load"
        )
    if alone and tree.is_image and dtype is not None and not is_floating(dtype):
        raise LoadError(f"an image is read as floats from 0 to 1, which dtype={dtype} cannot hold")
    # Decided here, because JAX's 64-bit setting can differ from thread to thread.
    asked = {s: dtype for s in stored if dtype is not None and (alone or _casts(s.dtype, dtype))}
    targets = {s: asked.get(s, narrow_dtype(s.dtype)) for s in stored if is_numeric(s.dtype)}
    places = {} if device is None else _places(tree, source, targets, device)
    too_wide: list[str] = []

    def read(one: Stored) -> Host:
        values = one.read()
        if one not in targets:
            return values
        try:
            if one in asked:
                return cast(values, targets[one], "ask for a wider dtype")
            narrow = cast(values, targets[one], ENABLE_X64)
            if values.dtype.kind == "f" and _rounds(values.dtype, narrow.dtype):
                _check_rounding(values, narrow)
            return narrow
        except LoadOverflowError as error:
            if alone or one in asked:
                raise
            too_wide.append(str(error))
            del targets[one]
            return values

    source.check_expansion(sum(s.cost for s in stored))
    arrays: dict[Stored, Any] = {}
    for group in _groups(stored):
        arrays |= zip(group, read_all(read, group, source), strict=True)
        held = [s for s in group if s in targets]
        placed = put([arrays[s] for s in held], [places.get(s) for s in held])
        arrays |= zip(held, map(wrap, jax.block_until_ready(placed)), strict=True)
    rounded = sum(s not in asked and _rounds(s.dtype, to) for s, to in targets.items())
    _warn(source.name, rounded, too_wide)
    return rebuild(tree, lambda n: arrays[n] if isinstance(n, Stored) else n, source.limits)


def cast(values: Host, dtype: DType, remedy: str) -> Host:
    """Values from a file in `dtype`, in row-major order. They may round, but must fit."""
    if values.dtype.kind == "c" and dtype.kind != "c":
        raise LoadError(f"it holds {values.dtype}, which dtype={dtype} would cut to its real part")
    if values.dtype == np.bool_:  # XLA takes for granted that a true byte is 1.
        return np.asarray(values.view(np.uint8) != 0, dtype)
    if values.dtype == dtype:
        return values
    # In pieces, so that the checks need little memory, and into a buffer that JAX can adopt.
    out = allocate(values.shape, dtype)
    flat, flat_out, step = values.reshape(-1), out.reshape(-1), 2**18
    try:
        for i in range(0, flat.size, step):
            flat_out[i : i + step] = cast_exactly(flat[i : i + step], dtype, remedy)
    except OverflowError as error:
        raise LoadOverflowError(str(error)) from None
    return out


def _check_rounding(values: Host, narrow: Host) -> None:
    """Raise where float32 loses more than digits: of ids, of timestamps, or of tiny values."""
    finite = np.isfinite(values)
    low, high = values.min(initial=np.inf, where=finite), values.max(initial=-np.inf, where=finite)
    largest = max(-low, high)
    is_lost = 0 < largest < np.finfo(np.float32).tiny
    if 2**24 < largest <= 2**53:
        is_close = 0 < high - low < 1000 * np.spacing(np.float32(largest))
        is_lost = is_close or np.array_equal(values, values.round(), equal_nan=True)
    if is_lost and (changed := finite & (narrow != values)).any():
        value = values[changed].flat[0]
        raise LoadOverflowError(
            f"float32 would turn {value} into {float(np.float32(value))}: pass dtype=jnd.float32 "
            f"to accept that, or {ENABLE_X64}"
        )


def _find(tree: Any, source: Source) -> list[Stored]:
    found: list[Stored] = []

    def note(node: Any) -> Any:
        if isinstance(node, Stored):
            found.append(node)
        return node

    rebuild(tree, note, source.limits)
    return found


def _places(
    tree: Any, source: Source, wanted: Container[Stored], device: Placement
) -> dict[Stored, Any]:
    """Where each array goes. One that has several names is asked for under the first."""
    places = {}
    for name, leaf in leaves(tree, source):
        if isinstance(leaf, Stored) and leaf in wanted and leaf not in places:
            places[leaf] = place_for(device, name, leaf.shape)
    return places


def _groups(stored: list[Stored]) -> Iterator[list[Stored]]:
    first = size = 0
    for end, one in enumerate(stored, 1):
        size += one.cost
        if size >= _HELD_BYTES or end == len(stored):
            yield stored[first:end]
            first, size = end, 0


def read_all(read: Callable[[Stored], Host], stored: list[Stored], source: Source) -> list[Host]:
    """`read` of each array, on threads if they are large, once the limits allow them all."""
    total = sum(s.cost for s in stored)
    source.check_expansion(total)
    if len(stored) < 2 or total < _WORTH_THREADS * len(stored):
        return list(map(read, stored))
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(read, stored))


def _casts(stored: DType, asked: DType) -> bool:
    """Whether `dtype=` applies to one array of many. As in torch, a float dtype is for floats."""
    return is_numeric(stored) and (is_floating(stored) or not is_floating(asked))


def _rounds(stored: DType, target: DType) -> bool:
    return stored.kind in "fc" and target.itemsize < stored.itemsize


def _warn(name: str, rounded: int, too_wide: list[str]) -> None:
    messages = []
    if rounded:
        messages.append(
            f"float64 data was narrowed to float32, in {rounded} array(s). Pass dtype=jnd.float32 "
            f"to accept that, or {ENABLE_X64}"
        )
    if too_wide:
        messages.append(
            f"{len(too_wide)} array(s) stay 64-bit NumPy arrays, because {min(too_wide)}"
        )
    for message in messages:
        warnings.warn(f"{name}: {message}", stacklevel=4)  # The caller of `load`.
