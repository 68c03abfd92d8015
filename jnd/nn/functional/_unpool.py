"""Putting pooled values back where they came from."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, operand, wrap
from jnd._core.bounds import check_concrete, in_range
from jnd._core.docstrings import documented
from jnd._core.errors import as_ints, check_rank
from jnd._core.op import op
from jnd.nn.functional._arguments import Ints, R1d, R2d, R3d, check_shape, floating, integers

_UNPOOL = """
Args:
    input: The pooled values: `(N, C, <size>)`, or `(C, <size>)` without a batch.
    indices: Their positions, from `return_indices=True`, in the same shape.
    kernel_size: The window of the pooling that is undone.
    stride: The stride of that pooling.
    padding: The padding of that pooling.
    output_size: Pooling maps several sizes to one, and this picks one other than the smallest.

Returns:
    `(N, C, <out>)`. An axis of length `n` gets the length
    `(n - 1) * stride - 2 * padding + kernel_size`, unless `output_size` gives another.

>>> values, indices = F.max_pool<n>d(jnd.ones((2, 3, <8>)), 2, return_indices=True)
>>> F.max_unpool<n>d(values, indices, kernel_size=2).shape
(2, 3, <8>)
"""


def _index_check(dims: int) -> Callable[..., None]:
    def check(
        input: ArrayLike,
        indices: ArrayLike,
        kernel_size: Ints,
        stride: Ints | None,
        padding: Ints,
        output_size: Sequence[int] | None,
    ) -> None:
        shape = jnp.shape(operand(input))
        sizes = _sizes(dims, shape, kernel_size, stride, padding, output_size)
        check_concrete("index", indices, 0, math.prod(sizes))

    return check


@documented(_UNPOOL, dims=1)
@op(check=_index_check(1))
def max_unpool1d(
    input: Like[R1d],
    indices: Like[R1d],
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> NDArray[R1d]:
    """Put the values of `max_pool1d` back where they came from, among zeros."""
    return _unpool(1, input, indices, kernel_size, stride, padding, output_size)


@documented(_UNPOOL, dims=2)
@op(check=_index_check(2))
def max_unpool2d(
    input: Like[R2d],
    indices: Like[R2d],
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> NDArray[R2d]:
    """Put the values of `max_pool2d` back where they came from, among zeros."""
    return _unpool(2, input, indices, kernel_size, stride, padding, output_size)


@documented(_UNPOOL, dims=3)
@op(check=_index_check(3))
def max_unpool3d(
    input: Like[R3d],
    indices: Like[R3d],
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> NDArray[R3d]:
    """Put the values of `max_pool3d` back where they came from, among zeros."""
    return _unpool(3, input, indices, kernel_size, stride, padding, output_size)


def _sizes(
    dims: int,
    shape: tuple[int, ...],
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    output_size: Sequence[int] | None,
) -> tuple[int, ...]:
    check_rank("input", shape, (dims + 1, dims + 2))
    kernel = as_ints("kernel_size", kernel_size, dims, 1)
    steps = kernel if stride is None else as_ints("stride", stride, dims, 1)
    axes = zip(shape[-dims:], kernel, steps, as_ints("padding", padding, dims, 0), strict=True)
    usual = tuple((n - 1) * s + k - 2 * p for n, k, s, p in axes)
    if output_size is None:
        return as_ints("the output's size", usual, dims, 0)
    sizes = as_ints("output_size", tuple(output_size)[-dims:], dims, 0)
    if any(abs(m - n) >= s for m, n, s in zip(sizes, usual, steps, strict=True)):
        raise ValueError(f"output_size must be within a stride of {usual}, got {output_size}")
    return sizes


def _unpool(
    dims: int,
    input: ArrayLike,
    indices: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    output_size: Sequence[int] | None,
) -> NDArray:
    shape = jnp.shape(operand(input))
    return unpool_to(input, indices, _sizes(dims, shape, kernel_size, stride, padding, output_size))


def unpool_to(input: ArrayLike, indices: ArrayLike, sizes: Sequence[int]) -> NDArray:
    """Zeros whose last axes have these sizes, with each value of `input` at its index."""
    x, index, dims = floating("input", input), integers("indices", indices), len(sizes)
    check_shape("indices", index, x.shape)
    planes = (math.prod(x.shape[:-dims]), math.prod(x.shape[-dims:]))
    index = index.reshape(planes)
    valid = in_range("index", index, 0, math.prod(sizes)).all(1, keepdims=True)
    y = _scatter(jnp.zeros((planes[0], math.prod(sizes)), x.dtype), index, x.reshape(planes))
    return wrap(jnp.where(valid, y, jnp.nan).reshape(*x.shape[:-dims], *sizes))


@jax.custom_jvp
def _scatter(zeros: jax.Array, index: jax.Array, x: jax.Array) -> jax.Array:
    return zeros.at[jnp.arange(x.shape[0])[:, None], index].set(x)


# Overlapping windows can share a winner. torch gives each of them the gradient.
_scatter.defjvps(
    None,
    None,
    lambda dx, _, zeros, index, x: zeros.at[jnp.arange(x.shape[0])[:, None], index].add(dx),
)
