"""The functions of `jnd.image`."""

import enum
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._core.array import ArrayLike, Like, NDArray, raw, wrap
from jnd._core.bounds import check_probability, concrete
from jnd._core.errors import as_axis, as_int, as_ints, check_choice, check_floating, check_rank
from jnd._core.op import op
from jnd._ops.numerics import widened
from jnd._ops.resample import FILTERS, filter_matrix, nearest_pixels, nonzeros

R = TypeVar("R", bound=Literal[3, 4])

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# Pillow weighs 8-bit pixels in fixed point, with this many bits after the point.
_FRACTION_BITS = 22


def as_images(x: ArrayLike) -> jax.Array:
    """The argument `x`, which is CHW or NCHW."""
    data = raw(x)
    check_rank("x", data.shape, (3, 4))
    return data


def as_batch(name: str, image: Any) -> Any:
    """The argument `name`, an HW, CHW or NCHW array that could be drawn, as NCHW."""
    check_rank(name, np.shape(image), (2, 3, 4))
    batch = image.reshape((1,) * (4 - image.ndim) + image.shape)
    if batch.shape[1] not in (1, 3, 4) or batch.size == 0:
        hint = f". For a batch of grey images, add the channel axis: {name}[:, None]"
        if image.shape[-1] in (1, 3, 4):
            hint = f". It looks channels-last: use jnd.moveaxis({name}, -1, -3)"
        raise ValueError(
            f"{name} must be HW, CHW or NCHW with 1, 3 or 4 channels and some pixels, got shape "
            f"{image.shape}{hint if batch.size else ''}"
        )
    return batch


def layout_hint(shape: tuple[int, ...]) -> str:
    """The end of an error's message, if the shape looks channels-last."""
    channels_last = shape[-1] in (1, 3, 4) and shape[-3] not in (1, 3, 4)
    return ". If its channels come last, use jnd.moveaxis(x, -1, -3)" if channels_last else ""


@op
def resize(x: Like[R], size: int | Sequence[int], filter: str = "bilinear") -> NDArray[R]:
    """Images resampled as Pillow's `Image.resize` does it, which removes aliasing.

    Args:
        x: `(C, H, W)` or `(N, C, H, W)`. uint8 gives Pillow's very bytes. Floats are neither
            rounded nor clipped, so "bicubic" and "lanczos" can overshoot.
        size: `(height, width)`; or an int for the shorter side, which keeps the aspect ratio.
        filter: "nearest", "box", "bilinear", "hamming", "bicubic", "lanczos", "mks2013" or
            "mks2021"; or Pillow's constant for one.

    >>> jnd.image.resize(jnd.zeros((3, 480, 640)), 240).shape
    (3, 240, 320)
    """
    data = as_images(x)
    name = filter.name.lower() if isinstance(filter, enum.Enum) else filter
    check_choice("filter", name, FILTERS)
    height, width = old = data.shape[-2:]
    if 0 in old:
        raise ValueError(f"x has no pixels to resample: its shape is {data.shape}")
    new = as_ints("size", size, 2, 1)
    if not isinstance(size, Sequence) or len(size) == 1:
        new = tuple(new[0] * n // min(old) for n in old)
    if name != "nearest" and data.dtype != np.uint8:
        check_floating("x", data)
    y = data if name == "nearest" or data.dtype == np.uint8 else widened(data)
    # The order of the passes decides how bytes are rounded, so it is Pillow's.
    for axis in (-2, -1) if height > 100 * width and new[0] < height else (-1, -2):
        if new[axis] != old[axis]:
            y = _resample(y, axis, new[axis], name)
    return wrap(y.astype(data.dtype))


def _resample(x: jax.Array, axis: int, length: int, filter: str) -> jax.Array:
    old = x.shape[axis]
    if filter == "nearest":
        return jnp.take(x, nearest_pixels(old, length, old / length), axis, mode="clip")
    # Only the band of the matrix that is not zero: less work, and a NaN stays where it is.
    taps, weights = nonzeros(filter_matrix(old, length, filter))
    weights = weights.reshape(weights.shape + (1,) * (-1 - axis))
    pixels = jnp.take(x, taps, axis, mode="clip")
    if x.dtype != np.uint8:
        return jnp.where(weights == 0, 0, pixels * weights.astype(x.dtype)).sum(axis)
    fixed = np.trunc(weights * 2**_FRACTION_BITS + np.copysign(0.5, weights)).astype(np.int32)
    total: jax.Array = (pixels.astype(np.int32) * fixed).sum(axis) + 2 ** (_FRACTION_BITS - 1)
    return (total >> _FRACTION_BITS).clip(0, 255).astype(np.uint8)


def _window(shape: tuple[int, ...], size: int | Sequence[int]) -> tuple[int, ...]:
    window = as_ints("size", size, 2, 1)
    if window[0] > shape[-2] or window[1] > shape[-1]:
        raise ValueError(f"size={size} does not fit in x of shape {shape}{layout_hint(shape)}")
    return window


@op
def center_crop(x: Like[R], size: int | Sequence[int]) -> NDArray[R]:
    """The middle `(height, width)` of each image; an int means a square.

    An odd margin is split as torchvision splits it.
    """
    data = as_images(x)
    height, width = _window(data.shape, size)
    top, left = round((data.shape[-2] - height) / 2), round((data.shape[-1] - width) / 2)
    return wrap(data[..., top : top + height, left : left + width])


@op
def random_crop(
    key: jax.Array, x: Like[R], size: int | Sequence[int], padding: int = 0
) -> NDArray[R]:
    """A `(height, width)` window of each image, drawn for each, after `padding` zeros all round.

    Args:
        padding: The width of a border of zeros, which is added first.
    """
    data = as_images(x)
    border = (as_int("padding", padding, 0),) * 2
    padded = jnp.pad(data, [(0, 0)] * (data.ndim - 2) + [border] * 2)
    window = _window(padded.shape, size)
    room = np.subtract(padded.shape[-2:], window) + 1
    corners = jax.random.randint(key, (*data.shape[:-3], 2), 0, room[(None,) * (data.ndim - 3)])

    def crop(image: jax.Array, corner: jax.Array) -> jax.Array:
        return lax.dynamic_slice(image, (0, *corner), (len(image), *window))

    return wrap((crop if data.ndim == 3 else jax.vmap(crop))(padded, corners))


@op(check=lambda p: check_probability("p", p))
def random_flip(key: jax.Array, x: Like[R], p: float = 0.5, axis: int = -1) -> NDArray[R]:
    """Each image mirrored with probability `p`: left to right, or with `axis=-2` top to bottom.

    Args:
        p: The probability.
        axis: -1 or -2.
    """
    data = as_images(x)
    if as_axis("axis", axis, data.ndim) < data.ndim - 2:
        raise ValueError(f"axis must be the height (-2) or the width (-1), got axis={axis}")
    chosen = jax.random.uniform(key, (*data.shape[:-3], 1, 1, 1)) < p
    return wrap(jnp.where(chosen, jnp.flip(data, axis), data))


def _check_std(std: ArrayLike) -> None:
    if (values := concrete(std)) and not values[0].all():
        raise ValueError(f"std cannot be zero, got std={std}")


def _normalized(x: ArrayLike, mean: ArrayLike, std: ArrayLike) -> NDArray:
    data = as_images(x)
    check_floating("x", data)

    def per_channel(name: str, value: ArrayLike) -> jax.Array:
        values = raw(value)
        if values.size not in (1, data.shape[-3]):
            raise ValueError(
                f"{name} is for {values.size} channels, but x of shape {data.shape} has "
                f"{data.shape[-3]}{layout_hint(data.shape)}"
            )
        return values.reshape(*[1] * (data.ndim - 3), -1, 1, 1)

    y = (widened(data) - per_channel("mean", mean)) / per_channel("std", std)
    return wrap(y.astype(data.dtype))


@op(check=_check_std)
def normalize(x: Like[R], mean: ArrayLike, std: ArrayLike) -> NDArray[R]:
    """`(x - mean) / std`, with one mean and deviation in all or one for each channel.

    Args:
        mean: What is subtracted.
        std: What is then divided by.
    """
    return _normalized(x, mean, std)


@op
def imagenet_normalize(x: Like[R]) -> NDArray[R]:
    """`normalize` with ImageNet's means and deviations, for RGB images that run from 0 to 1."""
    return _normalized(x, IMAGENET_MEAN, IMAGENET_STD)
