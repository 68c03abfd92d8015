"""Sampling images at arbitrary points."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import Like, NDArray, R, wrap
from jnd._core.errors import as_ints, check_choice, check_rank
from jnd._core.op import op
from jnd._kernels.resample import Sample
from jnd.nn.functional._arguments import check_shape, floating, widened
from jnd.nn.functional._interpolate import cubic_weights


@op
def grid_sample(
    input: Like[R],
    grid: Like[Literal[4, 5]],
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> NDArray[R]:
    """Sample `input` at the points of `grid`.

    Args:
        input: `(N, C, H, W)` or `(N, C, D, H, W)`.
        grid: `(N, H', W', 2)` or `(N, D', H', W', 3)`. Each point is `(x, y)` or `(x, y, z)`: the
            last axis first. The input spans -1 to 1.
        mode: "bilinear", "nearest", or for rank 4 "bicubic".
        padding_mode: What lies outside: "zeros", "border" or "reflection".
        align_corners: Whether -1 and 1 are the centres of the corner pixels, not their edges.

    Returns:
        `(N, C, H', W')` or `(N, C, D', H', W')`.

    >>> x, centre = jnd.array([[[[0.0, 2.0], [4.0, 6.0]]]]), jnd.zeros((1, 1, 1, 2))
    >>> F.grid_sample(x, centre, align_corners=False).item()
    3.0
    """
    given, points = floating("input", input), widened(floating("grid", grid))
    check_rank("input", given.shape, (4, 5))
    dims = given.ndim - 2
    check_choice("mode", mode, ("bilinear", "nearest", "bicubic")[: 5 - dims])
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if (points.ndim, points.shape[0], points.shape[-1]) != (given.ndim, given.shape[0], dims):
        raise ValueError(
            f"grid must have rank {given.ndim} and shape ({given.shape[0]}, ..., {dims}) for "
            f"input of shape {given.shape}, got {points.shape}"
        )
    if 0 in given.shape[2:]:
        raise ValueError(f"input has an empty spatial axis: its shape is {given.shape}")
    lengths, count = given.shape[2:], math.prod(points.shape[1:-1])
    x = widened(given).reshape(*given.shape[:2], math.prod(lengths))
    flat = points.reshape(points.shape[0], count, dims).astype(x.dtype)
    taps = [
        _taps(flat[..., dims - 1 - axis], n, mode, padding_mode, bool(align_corners))
        for axis, n in enumerate(lengths)
    ]
    indices, weights = [], []
    for corner in itertools.product(*taps):
        index: Any = 0
        inside: Any = True
        for (position, _), n in zip(corner, lengths, strict=True):
            inside &= (position >= 0) & (position < n)
            index = index * n + jnp.clip(position, 0, n - 1).astype(jnp.int32)
        indices.append(jnp.where(inside, index, -1))
        weights.append(jnp.full(index.shape, math.prod(weight for _, weight in corner), x.dtype))
    (y,) = Sample()(x, jnp.stack(indices, 1), jnp.stack(weights, 1))
    return wrap(y.reshape(*given.shape[:2], *points.shape[1:-1]).astype(given.dtype))


@op
def affine_grid(
    theta: Like[Literal[3]], size: Sequence[int], align_corners: bool | None = None
) -> NDArray:
    """The grid with which `grid_sample` turns, scales, shears or shifts images.

    Each point `(x, y)` of the output, with both running from -1 to 1, is taken from the point
    `theta @ (x, y, 1)` of the input.

    Args:
        theta: The matrices: `(N, 2, 3)` for images, or `(N, 3, 4)` for volumes.
        size: The shape of the output: `(N, C, H, W)` or `(N, C, D, H, W)`.
        align_corners: Whether -1 and 1 are the centres of the corner pixels, rather than their
            edges. Give `grid_sample` the same.

    Returns:
        `(N, H, W, 2)` or `(N, D, H, W, 3)`.

    >>> mirror, x = jnd.array([[[-1.0, 0, 0], [0, 1, 0]]]), jnd.iota((1, 1, 1, 4))
    >>> F.grid_sample(x, F.affine_grid(mirror, x.shape, False), "nearest", "zeros", False).tolist()
    [[[[3.0, 2.0, 1.0, 0.0]]]]
    """
    matrices = floating("theta", theta)
    if len(size) not in (4, 5):
        raise ValueError(f"size must have 4 or 5 entries, got size={size}")
    lengths = as_ints("size", size[2:], len(size) - 2, 1)
    check_shape("theta", matrices, (size[0], len(lengths), len(lengths) + 1))
    axes = [np.linspace(-1, 1, n) * (n > 1 if align_corners else (n - 1) / n) for n in lengths]
    mesh = jnp.meshgrid(*(axis.astype(matrices.dtype) for axis in axes), indexing="ij")
    points = jnp.stack([*mesh[::-1], jnp.ones_like(mesh[0])], -1)
    return wrap(jnp.einsum("...j,nij->n...i", points, matrices, precision="highest"))


def _taps(
    point: jax.Array, n: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[jax.Array, Any]]:
    """The pixels that each point reads along one axis, with their weights."""
    place = functools.partial(_padded, n=n, padding_mode=padding_mode, align_corners=align_corners)
    source = (point + 1) * ((n - 1) / 2) if align_corners else (point + 1) * (n / 2) - 0.5
    if mode == "nearest":
        return [(jnp.round(place(source)), 1)]
    if mode == "bicubic":
        left = jnp.floor(source)
        return [(place(left + k), w) for k, w in enumerate(cubic_weights(source - left), -1)]
    source = place(source)
    left = jnp.floor(source)
    return [(left, 1 - (source - left)), (left + 1, source - left)]


def _padded(source: jax.Array, n: int, padding_mode: str, align_corners: bool) -> jax.Array:
    if padding_mode == "zeros":
        return source
    low, span = (0.0, n - 1) if align_corners else (-0.5, n)
    if padding_mode == "reflection" and span:
        phase = jnp.abs(source - low) % (2 * span)
        source = low + jnp.where(phase < span, phase, 2 * span - phase)
    return jnp.where(source <= 0, 0, jnp.where(source >= n - 1, n - 1, source))
