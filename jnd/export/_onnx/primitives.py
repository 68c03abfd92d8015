"""The table of JAX's primitives, with the rules for shapes, reductions and products."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd.export._onnx import elementwise, indexing, windows
from jnd.export._onnx.node import Unwritable, node, nodes


def _transpose(y: Any, x: jax.Array, permutation: Any) -> Any:
    moved = [axis for axis in permutation if x.shape[axis] != 1]
    if moved == sorted(moved):
        return x.reshape(y.shape)
    return node("Transpose", y.shape, x, perm=tuple(map(int, permutation)))


def _slice(y: Any, x: jax.Array, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    cut = [axis for axis in range(x.ndim) if y.shape[axis] != x.shape[axis]]
    given = (start_indices, limit_indices, range(x.ndim), strides or [1] * x.ndim)
    return node("Slice", y.shape, x, *(tuple(each[a] for a in cut) for each in given)) if cut else x


def _rev(y: Any, x: jax.Array, dimensions: Any) -> Any:
    back, end = (-1,) * len(dimensions), (-(2**62),) * len(dimensions)
    return node("Slice", y.shape, x, back, end, tuple(dimensions), back) if dimensions else x


def _split(_: Any, x: jax.Array, sizes: Any, axis: int) -> Any:
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in spans]


def _tile(y: Any, x: jax.Array, reps: Any) -> Any:
    return node("Tile", y.shape, x, tuple(reps))


def _pad(y: Any, x: jax.Array, fill: jax.Array, padding_config: Any) -> Any:
    for axis, (_, _, gap) in enumerate(padding_config):
        if gap:
            widths = [(0, gap * (a == axis + 1), 0) for a in range(x.ndim + 1)]
            spaced = lax.collapse(
                lax.pad(jnp.expand_dims(x, axis + 1), fill, widths), axis, axis + 2
            )
            x = lax.slice_in_dim(spaced, 0, spaced.shape[axis] - gap, axis=axis)
    before, after, _ = zip(*padding_config, strict=True) if x.ndim else ((), (), ())
    return (
        x if all(n == 0 for n in before + after) else node("Pad", y.shape, x, before + after, fill)
    )


def _iota(y: Any, dimension: int, **_: Any) -> Any:
    (line,) = nodes("Range", [([y.shape[dimension]], y.dtype)], 0, y.shape[dimension], 1)
    return lax.broadcast_in_dim(line, y.shape, [dimension])


def _reduce(op: str, y: Any, x: jax.Array, axes: Any, **_: Any) -> Any:
    if not axes:
        return x
    wide = x.astype(jnp.int32) if x.dtype.kind in "biu" and x.dtype.itemsize < 4 else x
    return node(f"Reduce{op}", y.shape, wide, tuple(axes), keepdims=0).astype(y.dtype)


def _arg(op: str, y: Any, x: jax.Array, axes: Any, **_: Any) -> Any:
    x = x.astype(jnp.int32) if x.dtype == bool else x
    return nodes(op, [(y.shape, y.dtype)], x, axis=axes[0], keepdims=0)[0]


def _running(f: Any, y: Any, x: jax.Array, axis: int, reverse: bool) -> Any:
    def step(total: tuple[jax.Array, jax.Array], row: jax.Array) -> Any:
        new = jnp.where(total[0], f(total[1], row), row)
        return (jnp.array(True), new), new

    rows = jnp.moveaxis(x, axis, 0)
    return jnp.moveaxis(
        lax.scan(step, (jnp.array(False), rows[0]), rows, reverse=reverse)[1], 0, axis
    )


def _top(x: jax.Array, count: Any, axis: int, largest: bool) -> Any:
    keys = x.astype(jnp.int32) if x.dtype.kind in "biu" and x.dtype.itemsize < 4 else x
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    outputs = [(shape, keys.dtype), (shape, jnp.int32)]
    values, order = nodes("TopK", outputs, keys, (count,), axis=axis, largest=int(largest))
    return values.astype(x.dtype), order


def _sort(y: Any, *arrays: jax.Array, dimension: int, num_keys: int, **_: Any) -> Any:
    for i in reversed(range(num_keys)):  # Each pass is stable.
        _, order = _top(arrays[i], y.shape[dimension], dimension, largest=False)
        arrays = tuple(node("GatherElements", y.shape, x, order, axis=dimension) for x in arrays)
    return arrays


def _dot(y: Any, a: jax.Array, b: jax.Array, dimension_numbers: Any, **_: Any) -> Any:
    (a_summed, b_summed), (a_batch, b_batch) = (map(list, pair) for pair in dimension_numbers)
    a_own = [axis for axis in range(a.ndim) if axis not in a_summed + a_batch]
    b_own = [axis for axis in range(b.ndim) if axis not in b_summed + b_batch]
    batch = [a.shape[axis] for axis in a_batch]
    rows, depth = [a.shape[axis] for axis in a_own], math.prod(a.shape[axis] for axis in a_summed)
    columns = math.prod(b.shape[axis] for axis in b_own)
    rows = [math.prod(rows)] if batch or not rows else rows
    a = a.astype(y.dtype).transpose(a_batch + a_own + a_summed).reshape(*batch, *rows, depth)
    b = b.astype(y.dtype).transpose(b_batch + b_summed + b_own).reshape(*batch, depth, columns)
    return node("MatMul", (*batch, *rows, columns), a, b).reshape(y.shape)


def _ragged_dot(y: Any, rows: jax.Array, matrices: jax.Array, sizes: jax.Array, **_: Any) -> Any:
    """ONNX has no such product, so every group takes all the rows and keeps its own."""
    if (rows.ndim, matrices.ndim, y.ndim) != (2, 3, 2):
        raise Unwritable("only groups of rows can be written")
    ends, at = sizes.cumsum(), jnp.arange(rows.shape[0])[:, None]
    result = jnp.zeros(y.shape, y.dtype)
    for i in reversed(range(len(matrices))):
        result = jnp.where(at < ends[i], rows.astype(y.dtype) @ matrices[i].astype(y.dtype), result)
    return result


def _concatenate(y: Any, *arrays: jax.Array, dimension: int) -> Any:
    return node("Concat", y.shape, *(x for x in arrays if 0 not in x.shape), axis=dimension)


_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}
_RUNNING = {"prod": lax.mul, "max": lax.max, "min": lax.min, "logsumexp": jnp.logaddexp}
# Each takes the type of the first result, and then the primitive's operands and parameters.
RULES: dict[str, Callable[..., Any]] = {
    **elementwise.RULES,
    **indexing.RULES,
    **windows.RULES,
    **{f"reduce_{name}": functools.partial(_reduce, op) for name, op in _REDUCTIONS.items()},
    **{f"cum{name}": functools.partial(_running, f) for name, f in _RUNNING.items()},
    "cumsum": lambda y, x, axis, reverse: node("CumSum", y.shape, x, axis, reverse=int(reverse)),
    "argmax": functools.partial(_arg, "ArgMax"),
    "argmin": functools.partial(_arg, "ArgMin"),
    "top_k": lambda y, x, k, axis=-1, **_: _top(x, k, axis % x.ndim, largest=True),
    "sort": _sort,
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "transpose": _transpose,
    "slice": _slice,
    "rev": _rev,
    "split": _split,
    "tile": _tile,
    "pad": _pad,
    "iota": _iota,
    "empty": lambda y, **_: jnp.zeros(y.shape, y.dtype),
    "concatenate": _concatenate,
    "stack": lambda y, *xs, axis: _concatenate(
        y, *(jnp.expand_dims(x, axis) for x in xs), dimension=axis
    ),
    "unstack": lambda y, x, axis: [
        lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])
    ],
}
