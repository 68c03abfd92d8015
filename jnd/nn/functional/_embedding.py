"""Looking up rows by index."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._core.array import ArrayLike, Like, NDArray, Rank2, operand, wrap
from jnd._core.bounds import check_concrete, in_range
from jnd._core.docstrings import documented
from jnd._core.errors import as_int, check_choice
from jnd._core.faults import depending_on, required
from jnd._core.op import op
from jnd._kernels.lookup import AddRows, TakeRows
from jnd._kernels.packed import PackedWeight
from jnd._ops.numerics import p_norm, wide_gradients, widened
from jnd.nn.functional._arguments import floating, integers, shaped_weights

_TABLE = """
Args:
    weight: The table, `(rows, width)`.
    max_norm: Rows with a larger norm are scaled down to it. The table itself does not change.
    norm_type: Which norm that is.
    scale_grad_by_freq: Whether a row's gradient is divided by how often it was looked up.
    sparse: Ignored: gradients are always dense.
"""


def _check_rows(input: ArrayLike, weight: ArrayLike) -> None:
    if (
        shape := weight.shape
        if isinstance(weight, NDArray)
        else jnp.shape(operand(weight, copy=False))
    ):
        check_concrete("index", input, 0, shape[0])


def _check_bags(input: ArrayLike, weight: ArrayLike, offsets: ArrayLike | None) -> None:
    _check_rows(input, weight)
    if offsets is not None and not isinstance(operand(offsets), jax.core.Tracer):
        check_concrete("offset", offsets, 0, jnp.size(operand(input)) + 1)
        starts = np.ravel(operand(offsets))
        if starts[:1].any() or (starts[1:] < starts[:-1]).any():
            raise ValueError(f"offsets must start at 0 and never fall, got offsets={starts}")


@documented(_TABLE)
@op(static_argnames=("max_norm", "norm_type"), check=_check_rows)
def embedding(
    input: ArrayLike,
    weight: Like[Literal[2]],
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> NDArray:
    """Look up rows of a table by index. An index out of range is an error, or NaN if it is traced.

    Args:
        input: Indices, of any shape.
        padding_idx: A row that gets no gradient.

    Returns:
        `(*input.shape, width)`.

    >>> F.embedding(jnd.array([2, 0]), jnd.iota((3, 2))).tolist()
    [[4.0, 5.0], [0.0, 1.0]]
    """
    table = _table(weight)
    rows = _rows(
        integers("input", input), table, padding_idx, max_norm, norm_type, scale_grad_by_freq
    )
    return wrap(rows.astype(table.dtype))


def _table(weight: ArrayLike) -> Any:
    return weight if isinstance(weight, PackedWeight) else floating("weight", weight)


def _read(table: Any, index: jax.Array) -> jax.Array:
    return table.rows(index) if isinstance(table, PackedWeight) else TakeRows().of(table, index)


def _rows(
    index: jax.Array,
    table: Any,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
) -> jax.Array:
    """`embedding`, in at least float32."""
    valid = in_range("index", index, 0, len(table))[..., None]
    rows = widened(wide_gradients(_read)(table, index))
    scale = jnp.ones(index.shape, rows.dtype)
    if scale_grad_by_freq:
        scale /= jnp.zeros(len(table), jnp.int32).at[index].add(1)[index].astype(rows.dtype)
    if padding_idx is not None:
        scale = jnp.where(index == padding_row(padding_idx, len(table)), 0, scale)
    if scale_grad_by_freq or padding_idx is not None:
        rows = _with_derivative(rows, scale[..., None], rows)
    if max_norm is not None:
        norm = p_norm(rows, norm_type, (-1,), keepdims=True)
        shrunk = jnp.where(norm > max_norm, rows * (max_norm / (norm + 1e-7)), rows)
        rows = _with_derivative(rows, jnp.ones_like(norm), shrunk)
    return jnp.where(valid, rows, jnp.nan)


@documented(_TABLE)
@op(static_argnames=("max_norm", "norm_type"), check=_check_bags)
def embedding_bag(
    input: Like[Literal[1, 2]],
    weight: Like[Literal[2]],
    offsets: Like[Literal[1]] | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: ArrayLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Rank2:
    """Look up rows of a table, and reduce each bag of them to one. An empty bag gives zeros.

    Args:
        input: Indices: `(bags, length)`, or with `offsets` all the bags end to end.
        offsets: `(bags,)`: where each bag starts.
        mode: "sum", "mean" or "max".
        per_sample_weights: For "sum", a factor for each index, in the shape of `input`.
        include_last_offset: Whether `offsets` has one more entry, the end of the last bag.
        padding_idx: An index that is left out of every bag.

    Returns:
        `(bags, width)`.

    >>> indices, offsets = jnd.array([0, 2, 1]), jnd.array([0, 2])
    >>> F.embedding_bag(indices, jnd.iota((3, 2)), offsets, mode="sum").tolist()
    [[4.0, 6.0], [2.0, 3.0]]
    """
    check_choice("mode", mode, ("sum", "mean", "max"))
    index = integers("input", input)
    if (index.ndim == 1) == (offsets is None):
        raise ValueError("offsets must be given for input of rank 1, and only then")
    if offsets is None:
        bags, bag = len(index), jnp.repeat(jnp.arange(len(index)), index.shape[1])
    else:
        starts = integers("offsets", offsets)
        is_sorted = jnp.append(starts[:1] == 0, starts[1:] >= starts[:-1])
        message = "offsets must start at 0 and never fall, got the offset {}"
        valid = in_range("offset", starts, 0, len(index) + 1)
        starts = depending_on(valid & required(is_sorted, starts, ValueError, message), starts)
        bags = len(starts) - include_last_offset
        bag = jnp.searchsorted(starts, jnp.arange(len(index)), side="right") - 1
    flat, table = index.ravel(), _table(weight)
    dtype, length = table.dtype, len(table)
    if isinstance(table, PackedWeight) or max_norm is not None or scale_grad_by_freq:
        table = _rows(flat, table, None, max_norm, norm_type, scale_grad_by_freq)
        source, valid = jnp.arange(len(flat)), jnp.ones(len(flat), bool)
    else:
        valid = in_range("index", flat, 0, length)
        source = jnp.where(valid, flat, 0)
    factors = jnp.ones(len(flat), jnp.promote_types(dtype, jnp.float32))
    if padding_idx is not None:
        bag = jnp.where(flat == padding_row(padding_idx, length), bags, bag)
    count = jax.ops.segment_sum(jnp.where(valid, factors, jnp.nan), bag, bags)[:, None]
    if per_sample_weights is not None:
        if mode != "sum":
            raise ValueError(f"per_sample_weights needs mode='sum', got mode={mode!r}")
        factors = shaped_weights("per_sample_weights", per_sample_weights, factors, index.shape)
    if mode == "max":
        y = jnp.where(count > 0, _first_largest(table, source, bag, bags), 0)
    else:
        (y,) = AddRows(bags)(table, source, bag, factors.ravel())
    y = y / jnp.fmax(count, 1) if mode == "mean" else y
    return wrap(jnp.where(jnp.isnan(count), jnp.nan, y).astype(dtype))


def one_hot(tensor: ArrayLike, num_classes: int = -1) -> NDArray:
    """A new last axis that is 1 at each index and 0 elsewhere.

    Args:
        tensor: Indices, of any shape. A traced one that is out of range gives a row of zeros, or an
            error in `fit` and under `jnd.checked`.
        num_classes: The length of the new axis. By default it is one more than the largest index,
            which cannot be known under `jit`.

    Returns:
        Integers, `(*tensor.shape, num_classes)`.

    >>> F.one_hot(jnd.array([2, 0]), 3).tolist()
    [[0, 0, 1], [1, 0, 0]]
    """
    if num_classes == -1:
        index = operand(tensor)
        if isinstance(index, jax.core.Tracer) or not np.size(index):
            raise ValueError("one_hot: give num_classes, since the input is traced or empty")
        num_classes = max(int(np.max(index)) + 1, 1)
    return _one_hot(tensor, num_classes)


@op(check=lambda tensor, num_classes: check_concrete("index", tensor, 0, num_classes))
def _one_hot(tensor: ArrayLike, num_classes: int) -> NDArray:
    index = integers("tensor", tensor)
    valid = in_range("index", index, 0, as_int("num_classes", num_classes, 1))
    return wrap(jax.nn.one_hot(depending_on(valid, index), num_classes, dtype=int))


def padding_row(padding_idx: int, rows: int) -> int:
    """`padding_idx`, counted from the front."""
    if not -rows <= padding_idx < rows:
        raise IndexError(f"padding_idx={padding_idx} is out of range for {rows} rows")
    return padding_idx % rows


@jax.custom_jvp
def _with_derivative(x: jax.Array, factor: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, differentiated as if it were `factor * x`."""
    return value


_with_derivative.defjvps(lambda dx, _, x, factor, value: dx * factor, None, None)


def _first_largest(table: jax.Array, source: jax.Array, bag: jax.Array, bags: int) -> jax.Array:
    """Each bag's maximum, taken from one row so that a tie does not share the gradient."""
    if not len(source):
        return jnp.zeros((bags, table.shape[1]), table.dtype)
    seen = _read(lax.stop_gradient(table), source)
    best = jax.ops.segment_max(seen, bag, bags).at[bag].get(mode="clip")
    place = jnp.where((seen == best) | jnp.isnan(seen), jnp.arange(len(seen))[:, None], len(seen))
    winners = source.at[jax.ops.segment_min(place, bag, bags)].get(mode="clip")
    return wide_gradients(jnp.take_along_axis)(table, winners, 0, mode="clip")
