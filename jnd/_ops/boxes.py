"""The ops of object detectors on boxes, which are `(x1, y1, x2, y2)` as in torchvision."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._core.bounds import check_concrete, concrete, in_range
from jnd._core.errors import as_int, as_ints, check_floating, check_rank, naming
from jnd._ops.numerics import inexact, widened

# How many elements of feature maps `roi_align` works on at once.
_ELEMENTS_AT_ONCE = 2**22


@naming
def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: float,
    *,
    size: int | None = None,
    fill_value: int = -1,
) -> NDArray:
    """Non-maximum suppression, as `torchvision.ops.nms`.

    From the highest score down, a box is kept unless it overlaps one that was kept before.

    Args:
        boxes: `(N, 4)`, each `(x1, y1, x2, y2)`.
        scores: `(N,)`. Of equal scores, the first box goes first.
        iou_threshold: The largest intersection over union that two kept boxes may have.
        size: The length of the result, which `jit` and `vmap` need. It stops after this many boxes.
        fill_value: What follows the indices if fewer than `size` boxes are kept.

    Returns:
        The indices of the kept boxes, by falling score.

    >>> boxes = jnd.array([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
    >>> scores = jnd.array([0.5, 0.9, 0.7])
    >>> jnd.image.nms(boxes, scores, 0.5).tolist()
    [1, 2]
    >>> jax.jit(lambda b, s: jnd.image.nms(b, s, 0.5, size=4))(boxes, scores).tolist()
    [1, 2, -1, -1]
    """
    corners, ranks = raw(boxes), raw(scores)
    if ranks.ndim != 1 or corners.shape != (len(ranks), 4):
        raise ValueError(
            f"boxes must have shape (N, 4) and scores (N,), got {corners.shape} and {ranks.shape}"
        )
    if size is not None:
        length, count = as_int("size", size, 0), len(ranks)
        return wrap(_suppress(corners, ranks, count, iou_threshold, fill_value, length))
    if (known := concrete(corners, ranks, iou_threshold)) is None:
        raise TypeError(
            "the number of boxes kept depends on values, which are traced under jit and vmap. "
            "Pass size=, the most to keep"
        )
    # Padded to a power of two, so that few programs are compiled for the many counts of boxes.
    length = _power_of_two(max(len(ranks), 64))
    padded = (np.pad(x, [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in known[:2])
    kept = np.asarray(_suppress(*padded, len(ranks), iou_threshold, -1, length))
    return NDArray(kept[kept >= 0])


@functools.partial(jax.jit, static_argnames="size")
def _suppress(
    boxes: jax.Array, scores: jax.Array, count: Any, threshold: Any, fill: Any, size: int
) -> jax.Array:
    """`nms` of the first `count` boxes."""
    kept = jnp.full(size, fill, int)
    if not size or not len(scores):
        return kept
    order = jnp.argsort(lax.stop_gradient(scores), descending=True, stable=True)
    x1, y1, x2, y2 = widened(inexact(lax.stop_gradient(boxes)))[order].T
    areas = (x2 - x1) * (y2 - y1)

    def keep_best(carry: Any) -> Any:
        kept, found, left = carry
        i = left.argmax()
        width = jnp.maximum(jnp.minimum(x2[i], x2) - jnp.maximum(x1[i], x1), 0)
        height = jnp.maximum(jnp.minimum(y2[i], y2) - jnp.maximum(y1[i], y1), 0)
        overlap = width * height / (areas[i] + areas - width * height)
        return (
            kept.at[found].set(order[i]),
            found + 1,
            left.at[i].set(False) & ~(overlap > threshold),
        )

    start = kept, 0, order < count
    return lax.while_loop(lambda c: (c[1] < size) & c[2].any(), keep_best, start)[0]


@naming
def roi_align(
    input: ArrayLike,
    boxes: ArrayLike | Sequence[ArrayLike],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> NDArray:
    """A small map of fixed size for each box, as `torchvision.ops.roi_align`.

    Each box is cut into bins, and a bin is the mean of bilinear samples on an even grid inside it.
    It works under `jit`, and has a gradient for `input` alone.

    Args:
        input: Feature maps, `(N, C, H, W)`.
        boxes: `(K, 5)`, each `(image, x1, y1, x2, y2)`; or a list with an `(L, 4)` for each image.
        output_size: The bins: `(height, width)`, or one number for both.
        spatial_scale: What turns the boxes' coordinates into those of `input`, such as `1 / 16`.
        sampling_ratio: The samples along each side of a bin. With 0 or less, as many as the bin
            has pixels, rounded up.
        aligned: Whether the centre of the first pixel is at 0.5, rather than at 0.

    Returns:
        `(K, C, height, width)`.

    >>> ramp = jnd.arange(16.0).reshape(1, 1, 4, 4)
    >>> jnd.image.roi_align(ramp, jnd.array([[0.0, 0, 0, 4, 4]]), 2, aligned=True).tolist()
    [[[[2.5, 4.5], [10.5, 12.5]]]]
    """
    maps = raw(input)
    check_rank("input", maps.shape, [4])
    check_floating("input", maps)
    if isinstance(boxes, list | tuple) and boxes and np.ndim(boxes[0]) == 2:
        each = (jnp.insert(inexact(raw(one)), 0, i, axis=1) for i, one in enumerate(boxes))
        boxes = jnp.concatenate(list(each))
    rois = raw(boxes)
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(
            "boxes must have shape (K, 5), with the image's index first, or be a list with an "
            f"(L, 4) for each image; got shape {rois.shape}"
        )
    bins = as_ints("output_size", output_size, 2, 1)
    if 0 in (len(rois), *maps.shape[1:]):
        return wrap(jnp.zeros((len(rois), maps.shape[1], *bins), maps.dtype))
    for known in concrete(rois) or ():
        check_concrete("the image", known[:, 0].astype(int), 0, len(maps))
    ratio = max(as_int("sampling_ratio", sampling_ratio), 0)
    return wrap(_align(maps, rois, spatial_scale, bins, ratio, bool(aligned)))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _align(
    maps: jax.Array, rois: jax.Array, scale: Any, bins: tuple[int, int], ratio: int, aligned: bool
) -> jax.Array:
    wide = widened(maps)
    rois = lax.stop_gradient(rois).astype(wide.dtype)
    images, corners = rois[:, 0].astype(int), rois[:, 1:] * scale - 0.5 * aligned
    sides = corners[:, 2:] - corners[:, :2]
    sides = sides if aligned else jnp.maximum(sides, 1)
    # Bilinear sampling is separable, so a box's result is `rows @ map @ columns.T`.
    rows, columns = (
        _bin_weights(corners[:, axis], sides[:, axis] / count, count, length, ratio)
        for axis, count, length in zip((1, 0), bins, maps.shape[2:], strict=True)
    )

    @jax.checkpoint  # The backward pass would otherwise keep a copy of the map for each box.
    def pool(box: Any) -> jax.Array:
        image, down, across = box
        return jnp.einsum("ih,chw,jw->cij", down, wide[image], across, precision="highest")

    if ratio:  # Few pixels have any weight then, and picking those is less work than the product.
        pool = functools.partial(_pool_by_picking, wide, 2 * ratio)
    work = maps.shape[1] * (4 * ratio**2 * bins[0] * bins[1] or maps.shape[2] * maps.shape[3])
    at_once = min(max(_ELEMENTS_AT_ONCE // work, 1), len(rois))
    pooled = lax.map(pool, (images, rows, columns), batch_size=at_once)
    valid = in_range("the image", images, 0, len(maps))
    return jnp.where(valid[:, None, None, None], pooled, jnp.nan).astype(maps.dtype)


def _pool_by_picking(maps: jax.Array, taps: int, box: Any) -> jax.Array:
    image, *matrices = box
    (down, ys), (across, xs) = (lax.top_k(m, min(taps, m.shape[1])) for m in matrices)
    pixels = maps[image, :, ys[:, :, None, None], xs]
    return (pixels * (down[:, :, None, None] * across)[..., None]).sum((1, 3)).transpose(2, 0, 1)


def _bin_weights(start: jax.Array, step: jax.Array, bins: int, length: int, ratio: int) -> Any:
    """`(K, bins, length)`: the share that each pixel along one axis has in each bin of each box."""
    start, step = start[:, None, None], step[:, None, None]
    count = jnp.full_like(step, ratio) if ratio else jnp.ceil(step)
    edges = start + jnp.arange(bins, dtype=step.dtype)[:, None] * step
    # Samples that lie before the map add nothing, and a huge box has very many of them.
    first = 0 if ratio else jnp.maximum(jnp.floor((-1 - edges) * count / step) - 1, 0)

    def add_sample(i: Any, total: jax.Array) -> jax.Array:
        at = edges + (first + i + 0.5) * step / count
        counts = (first + i < count) & (at >= -1) & (at <= length)
        distance = abs(jnp.clip(at, 0, length - 1) - jnp.arange(length, dtype=at.dtype))
        return total + jnp.where(counts, jnp.maximum(1 - distance, 0), 0)

    # Samples are more than half a pixel apart, which bounds how many can lie on the map.
    samples = ratio or jnp.minimum(jnp.nan_to_num(count).max(), 2 * length + 6).astype(int)
    total = lax.fori_loop(0, samples, add_sample, jnp.zeros((len(step), bins, length), step.dtype))
    return total / jnp.maximum(count, 1)


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()
