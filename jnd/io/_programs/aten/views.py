"""Ops whose results may share memory with their input."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jnd._core.array import wrap
from jnd._core.dtypes import DType
from jnd.io._programs.aten import wide
from jnd.io._programs.aten.dispatch import apply, view
from jnd.io._programs.aten.promotion import cast, dtype_of, named_dtype
from jnd.io._programs.aten.run import Run
from jnd.io._programs.aten.table import Function, Kind, aten, define
from jnd.io._programs.aten.tensor import Tensor

# TorchScript's numbers for memory formats.
_CONTIGUOUS, _PRESERVE = 0, 1


def axis(x: Any, dim: int) -> int:
    """`dim` counted from 0. As in torch, a tensor of rank 0 answers to 0 and -1."""
    return normalize_axis_index(dim, max(len(x.shape), 1))


def along(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    """The index that applies `index` to one axis."""
    return (*[slice(None)] * axis(x, dim), index, ...)


def span(start: int | None = None, end: int | None = None, step: int = 1) -> slice:
    """A slice whose bounds are safe to narrow: models write int64's largest for "to the end"."""
    return slice(
        *(n if n is None else max(-(2**31), min(n, 2**31 - 1)) for n in (start, end, step))
    )


@aten("slice", Kind.VIEW)
def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return x[along(x, dim, span(start, end, step))]


@aten("narrow", Kind.VIEW)
def _narrow(x: Any, dim: int, start: int, length: int) -> Any:
    start += x.shape[dim] if start < 0 else 0
    if not 0 <= start <= start + length <= x.shape[dim]:
        raise IndexError(f"{length} elements from {start} do not fit in an axis of {x.shape[dim]}")
    return _slice(x, dim, start, start + length)


@aten("select", Kind.VIEW)
def _select(x: Any, dim: int, index: int) -> Any:
    return x[along(x, dim, index)]


@aten("squeeze", Kind.VIEW)
def _squeeze(x: Any, dim: Any = None) -> Any:
    dims = range(x.ndim) if dim is None else [axis(x, d) for d in np.ravel(dim)]
    return x.reshape([n for i, n in enumerate(x.shape) if n != 1 or i not in dims])


@aten("flatten", Kind.VIEW)
def _flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, end = axis(x, start_dim), axis(x, end_dim) + 1
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:])


@aten("expand broadcast_to", Kind.VIEW)
def _expand(x: Any, size: Sequence[int], implicit: bool = False) -> Any:
    shape = [x.shape[i - len(size)] if n == -1 else n for i, n in enumerate(size)]
    return x.__array_namespace__().broadcast_to(x, tuple(shape))


@aten("unfold", Kind.VIEW)
def _unfold(x: Any, dimension: int, size: int, step: int) -> Any:
    if not x.ndim:
        return x[None][:size]
    dim = axis(x, dimension)
    if isinstance(x, np.ndarray):
        return _slice(np.lib.stride_tricks.sliding_window_view(x, size, dim), dim, step=step)
    starts = np.arange(0, x.shape[dim] - size + 1, step)
    return jnp.moveaxis(x[along(x, dim, starts[:, None] + np.arange(size))], dim + 1, -1)


def _transpose(x: Any, dim0: int, dim1: int) -> Any:
    return x.swapaxes(dim0, dim1) if x.ndim else x


define(
    {
        "alias lift_fresh positive resolve_conj resolve_neg": lambda x: x,
        "reshape _unsafe_view": lambda x, shape: x.reshape(shape),
        "_reshape_alias": lambda x, size, stride: x.reshape(size),
        "ravel": lambda x: x.ravel(),
        "unflatten": lambda x, dim, sizes: x.reshape(
            *x.shape[:dim], *sizes, *x.shape[axis(x, dim) + 1 :]
        ),
        "unsqueeze": lambda x, dim: x.__array_namespace__().expand_dims(x, axis=dim),
        "permute": lambda x, dims: x.transpose(dims),
        "transpose swapaxes swapdims": _transpose,
        "t numpy_T": lambda x: x.T,
        "mT": lambda x: _transpose(x, -1, -2),
        "movedim moveaxis": lambda x, source, destination: x.__array_namespace__().moveaxis(
            x, source, destination
        ),
        "diagonal": lambda x, offset=0, dim1=0, dim2=1: x.diagonal(offset, dim1, dim2),
        "linalg_diagonal": lambda x, offset=0, dim1=-2, dim2=-1: x.diagonal(offset, dim1, dim2),
    },
    Kind.VIEW,
)


@aten("view", Kind.DIRECT)
def _view(run: Run, x: Tensor, size: Any) -> Any:
    if not isinstance(size, list | tuple):
        return _reinterpreted(x, named_dtype(size))
    shape = [int(n.value) if isinstance(n, Tensor) else n for n in size]
    return x.view(lambda data: data.reshape(shape), x.layout.reshape(shape))


def _reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    # A float32 may stand for a float64, whose bits are not there.
    if dtype == np.float64 or (dtype == wide.INT64 and x.dtype == np.float32):
        raise TypeError(f"viewing the bytes of {x.dtype} as {dtype} is not supported")
    return Tensor.of(wrap(wide.convert(lambda data: data.view(dtype), x.value.data)))


@aten("as_strided", Kind.DIRECT)
def _as_strided(run: Run, x: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Tensor:
    start = x.offset if storage_offset is None else storage_offset
    whole = x.memory.layout
    order = sorted(range(whole.ndim), key=lambda dim: -whole.strides[dim])
    # NumPy refuses strides that would leave the memory.
    layout = np.ndarray(size, np.uint8, whole.transpose(order).reshape(-1), start, stride)
    steps = zip(np.indices(size, sparse=True), stride, strict=True)
    places = np.broadcast_to(start + sum(i * step for i, step in steps), size)
    return Tensor(x.memory, layout, lambda data: data.transpose(order).ravel()[places], x.detached)


@aten("as_strided_scatter", Kind.DIRECT)
def _as_strided_scatter(run: Run, x: Tensor, src: Tensor, *args: Any) -> Tensor:
    result = Tensor.of(x.value, strides=x.order)
    _as_strided(run, result, *args).write(src.value.data)
    return result


def _pieces(x: Tensor, dim: int, bounds: Sequence[int]) -> list[Tensor]:
    return [view(_slice, x, dim, start, end) for start, end in itertools.pairwise(bounds)]


@aten("split split_with_sizes unsafe_split unsafe_split_with_sizes", Kind.DIRECT)
def _split(run: Run, x: Tensor, split_size: Any, dim: int = 0) -> list[Tensor]:
    length = x.shape[dim]
    if isinstance(split_size, int):
        return _pieces(x, dim, [*range(0, length or 1, split_size or 1), length])
    if sum(split_size) != length:
        raise ValueError(f"the sizes {split_size} do not add up to the axis' length, {length}")
    return _pieces(x, dim, [0, *itertools.accumulate(split_size)])


@aten("chunk unsafe_chunk", Kind.DIRECT)
def _chunk(run: Run, x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    return _split(run, x, -(-x.shape[dim] // chunks) or [0] * chunks, dim)


@aten("tensor_split", Kind.DIRECT)
def _tensor_split(run: Run, x: Tensor, parts: Any, dim: int = 0) -> list[Tensor]:
    parts = parts.value.tolist() if isinstance(parts, Tensor) else parts
    if not isinstance(parts, int):
        return _pieces(x, dim, [0, *parts, x.shape[dim]])
    each, spare = divmod(x.shape[dim], parts)
    return _split(run, x, [each + (i < spare) for i in range(parts)], dim)


def _strides(x: Tensor, memory_format: int | None) -> Sequence[int]:
    """Strides that put the axes in the order of a memory format."""
    rank = len(x.shape)
    if memory_format in (None, _PRESERVE):
        return x.order
    return () if memory_format == _CONTIGUOUS else (rank, 0, *range(rank - 1, 1, -1))


@aten("clone", Kind.DIRECT)
def _clone(run: Run, x: Tensor, memory_format: int | None = None) -> Tensor:
    source = x if run.grad_enabled or x.memory.static else _detach(run, x)
    return source.copy(_strides(x, memory_format))


@aten("detach prim::data", Kind.DIRECT)
def _detach(run: Run, x: Tensor) -> Tensor:
    return x.view(lambda data: data, x.layout, detach=True)


@aten("is_contiguous sym_is_contiguous", Kind.DIRECT)
def _is_contiguous(run: Run, x: Tensor, memory_format: int = _CONTIGUOUS) -> bool:
    layout = x.layout if memory_format == _CONTIGUOUS else np.moveaxis(x.layout, 1, -1)
    return layout.flags.c_contiguous


@aten("contiguous", Kind.DIRECT)
def _contiguous(run: Run, x: Tensor, memory_format: int = _CONTIGUOUS) -> Tensor:
    return x if _is_contiguous(run, x, memory_format) else _clone(run, x, memory_format)


@aten("to type_as", Kind.DIRECT)
def _to(run: Run, x: Tensor, *args: Any, memory_format: Any = None, **options: Any) -> Any:
    """After an optional device come a dtype or a tensor, `non_blocking`, `copy` and a format."""
    rest = list(args[1:] if args and (args[0] is None or isinstance(args[0], str)) else args)
    dtype = rest.pop(0) if rest and not isinstance(rest[0], bool) else options.get("dtype")
    dtype = named_dtype(x.dtype if dtype is None else getattr(dtype, "dtype", dtype))
    memory_format = rest[2] if len(rest) > 2 else memory_format
    if x.dtype != (dtype if dtype == wide.INT64 else dtype_of(dtype)):
        return apply(run, "aten::_to_copy", (x,), {"dtype": dtype})
    if options.get("copy", len(rest) > 1 and rest[1]):
        return _clone(run, x, memory_format)
    return x if memory_format in (None, _PRESERVE) else _contiguous(run, x, memory_format)


@aten("_to_copy", Kind.POINTWISE)
def _to_copy(x: jax.Array, dtype: Any = None) -> jax.Array:
    return cast(x, dtype_of(dtype))


def _in_place(name: str) -> Function:
    return lambda run, *args: apply(run, f"aten::{name}_", args, {})


define(
    {
        "cpu cuda pin_memory": lambda run, x: x,
        "requires_grad": lambda run, x, wanted=True: x,
        "view_as": lambda run, x, other: _view(run, x, other.shape),
        "reshape_as": lambda run, x, other: apply(run, "aten::reshape", (x, other.shape), {}),
        "expand_as": lambda run, x, other: view(_expand, x, other.shape),
        "hsplit": lambda run, x, parts: _tensor_split(run, x, parts, int(len(x.shape) > 1)),
        "vsplit": lambda run, x, parts: _tensor_split(run, x, parts, 0),
        "dsplit": lambda run, x, parts: _tensor_split(run, x, parts, 2),
        "unbind": lambda run, x, dim=0: [view(_select, x, dim, i) for i in range(x.shape[dim])],
        **{f"__i{name}__": _in_place(f"bitwise_{name}") for name in ("and", "or", "xor")},
    },
    Kind.DIRECT,
)
