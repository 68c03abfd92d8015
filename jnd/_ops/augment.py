"""Random changes to images, with the arguments and the distributions of torchvision's."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

from jnd._core.array import ArrayLike, Like, NDArray, wrap
from jnd._core.bounds import check_probability
from jnd._core.dtypes import is_floating
from jnd._core.errors import as_ints, check_choice, check_floating
from jnd._core.op import op
from jnd._ops.image import R, as_images, layout_hint
from jnd._ops.numerics import widened

# A single number means a range of that radius around the neutral value.
Range = float | Sequence[float]
# How many random boxes are tried. The first that fits the image is used.
_TRIES = 10
_LUMA = (0.2989, 0.587, 0.114)


@op(static_argnames=("scale", "ratio"))
def random_resized_crop(
    key: jax.Array,
    x: Like[R],
    size: int | Sequence[int],
    scale: Sequence[float] = (0.08, 1.0),
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    *,
    filter: str = "bilinear",
) -> NDArray[R]:
    """A box of each image, drawn for each, brought to one size as `resize` does it.

    Args:
        key: The same key cuts the same boxes from any array of that height and width.
        x: `(C, H, W)` or `(N, C, H, W)`, of floats or uint8.
        size: The result's `(height, width)`; an int means a square.
        scale: The range of the box's share of the image's area.
        ratio: The range of its width over its height, whose logarithm is drawn uniformly. If ten
            draws do not fit, the box is the largest central one with a ratio in this range.
        filter: "bilinear"; or "nearest", which suits a mask of any dtype.

    >>> jnd.image.random_resized_crop(jax.random.key(0), jnd.ones((8, 3, 40, 50)), 32).shape
    (8, 3, 32, 32)
    """
    images, given = _batch(x, filter)
    height, width = images.shape[2:]
    new = as_ints("size", size, 2, 1)
    low, high = _range("ratio", ratio, above=0)
    widest = min(height, round(width / low)), min(width, round(height * high))
    size_key, corner_key = jax.random.split(key)
    sides = _box_sides(size_key, images, scale, ratio)[..., ::-1]
    fits = ((sides > 0) & (sides <= np.array([[[height, width]]]))).all(-1)
    sides, found = _first_fitting(sides, fits, np.maximum(widest, 1))
    room = np.array([[height, width]]) - sides
    corners = jnp.where(found, jax.random.randint(corner_key, room.shape, 0, room + 1), room // 2)

    def crop(image: jax.Array, corner: jax.Array, side: jax.Array) -> jax.Array:
        for axis in (0, 1):
            image = _stretched(image, axis + 1, corner[axis], side[axis], new[axis], filter)
        return image

    return _like(jax.vmap(crop)(images, corners, sides), given)


@op(static_argnames=("brightness", "contrast", "saturation", "hue"))
def color_jitter(
    key: jax.Array,
    x: Like[R],
    brightness: Range = 0,
    contrast: Range = 0,
    saturation: Range = 0,
    hue: Range = 0,
) -> NDArray[R]:
    """Each image with its colours changed by factors of its own, applied in a random order.

    Each argument is a range `(low, high)`, or a number `d` for `1 ± d` (for the hue, `0 ± d`). Each
    change clips to the range from 0 to 1, so jitter before you normalise.

    Args:
        key: The source of the factors and of their order.
        x: `(C, H, W)` or `(N, C, H, W)`, RGB or grey: floats from 0 to 1, or uint8.
        brightness: Scales the distance from black.
        contrast: Scales the distance from the image's mean grey.
        saturation: Scales the distance from the pixel's own grey.
        hue: Turns the hue by this share of the colour wheel, from -0.5 to 0.5.

    >>> jnd.image.color_jitter(jax.random.key(0), jnd.ones((3, 4, 4)), 0.4, 0.4, 0.4, 0.1).shape
    (3, 4, 4)
    """
    y, given = _batch(x)
    count, channels = y.shape[:2]
    if channels not in (1, 3):
        hint = layout_hint(given.shape)
        raise ValueError(f"x must have 1 or 3 channels, got shape {given.shape}{hint}")
    blends = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
    ranges = [_range(name, value, centre=1, least=0) for name, value in blends.items()]
    ranges.append(_range("hue", hue, centre=0, least=-0.5, most=0.5))
    factor_key, order_key = jax.random.split(key)
    factors = _uniform(factor_key, count, ranges)[..., None, None, None]
    order = jax.random.uniform(order_key, (4, count, 1, 1, 1))
    active = np.array([i for i in range(3) if ranges[i] != (1, 1)], int)
    turns = ranges[3] != (0, 0) and channels == 3
    white = 255 if given.dtype == np.uint8 else 1

    def blended(y: jax.Array, is_due: jax.Array) -> jax.Array:
        """`y` after those of the first three changes that are due, in each image's order."""
        for which in jnp.asarray(active)[order[active].argsort(0)]:
            factor = jnp.take_along_axis(jnp.where(is_due, factors[:3], 1), which[None], 0)[0]
            grey: Any = y if channels == 1 else sum(w * y[:, i, None] for i, w in enumerate(_LUMA))
            base = jnp.select([which == 1, which == 2], [grey.mean((2, 3), keepdims=True), grey])
            y = (factor * y + (1 - factor) * base).clip(0, 1)
        return y

    is_before_hue = order[:3] < (order[3:] if turns else 1)
    y = blended(y / white, is_before_hue)
    if turns:
        y = blended(_hue_turned(y, factors[3]), ~is_before_hue)
    return _like(y * white, given)


@op(static_argnames=("degrees", "translate", "scale", "shear", "fill"))
def random_affine(
    key: jax.Array,
    x: Like[R],
    degrees: Range = 0,
    translate: Sequence[float] | None = None,
    scale: Sequence[float] | None = None,
    shear: Range | None = None,
    *,
    filter: str = "bilinear",
    fill: float = 0,
) -> NDArray[R]:
    """Each image sheared, turned and scaled about its centre and then moved, by its own amounts.

    Args:
        key: The same key moves any array of that height and width alike.
        x: `(C, H, W)` or `(N, C, H, W)`, of floats or uint8.
        degrees: The range of the clockwise angle, or a number `d` for `±d`.
        translate: The largest move `(across, down)`, as shares of the width and the height. A move
            is a whole number of pixels.
        scale: The range of the magnification.
        shear: The range in degrees of the shear along the rows, or a number `d` for `±d`. Two more
            numbers give that along the columns.
        filter: "bilinear"; or "nearest", which suits a mask of any dtype.
        fill: The value of what lies outside the image.

    >>> x = jnd.iota((1, 2, 2))
    >>> jnd.image.random_affine(jax.random.key(0), x, (90, 90), filter="nearest").tolist()
    [[[2.0, 0.0], [3.0, 1.0]]]
    """
    images, given = _batch(x, filter)
    height, width = images.shape[2:]
    reach = np.asarray((0, 0) if translate is None else translate, float)
    if reach.shape != (2,) or not ((reach >= 0) & (reach <= 1)).all():
        raise ValueError(f"translate must be two shares from 0 to 1, got translate={translate}")
    is_both = isinstance(shear, Sequence) and len(shear) == 4
    shears: Any = np.reshape(np.asarray(shear), (2, 2)).tolist() if is_both else (shear or 0, 0)
    ranges = [
        _range("degrees", degrees, centre=0),
        *(_range("shear", each, centre=0) for each in shears),
        _range("scale", scale or (1, 1), above=0),
        *((-most, most) for most in reach * (width, height)),
    ]
    across, down = np.meshgrid(*(np.arange(n, dtype="f") - (n - 1) / 2 for n in (width, height)))
    outside = np.asarray(fill, given.dtype).item()

    def moved(image: jax.Array, drawn: jax.Array) -> Any:
        angle, shear_x, shear_y = jnp.deg2rad(drawn[:3])
        # From each pixel of the result back to the source: undo the move, the turn, the shears.
        u, v = (across - drawn[4].round()) / drawn[3], (down - drawn[5].round()) / drawn[3]
        u, v = u * jnp.cos(angle) + v * jnp.sin(angle), v * jnp.cos(angle) - u * jnp.sin(angle)
        v += u * jnp.tan(shear_y)
        u += v * jnp.tan(shear_x)
        at, order = [v + (height - 1) / 2, u + (width - 1) / 2], int(filter == "bilinear")
        return jax.vmap(lambda plane: map_coordinates(plane, at, order, cval=outside))(image)

    return _like(jax.vmap(moved)(images, _uniform(key, len(images), ranges).T), given)


@op(static_argnames=("scale", "ratio", "value"), check=lambda p: check_probability("p", p))
def random_erasing(
    key: jax.Array,
    x: Like[R],
    p: float = 0.5,
    scale: Sequence[float] = (0.02, 0.33),
    ratio: Sequence[float] = (0.3, 3.3),
    value: float | Sequence[float] | str = 0,
) -> NDArray[R]:
    """Each image, with probability `p`, with a box of its own painted over.

    Args:
        key: The source of the boxes.
        x: `(C, H, W)` or `(N, C, H, W)`, of floats or uint8.
        p: The share of the images that lose a box.
        scale: The range of the box's share of the image's area.
        ratio: The range of its height over its width, whose logarithm is drawn uniformly. If ten
            draws do not fit, the image is left as it is.
        value: The paint: a number, one for each channel, or "random" for standard normal noise.

    >>> float(jnd.image.random_erasing(jax.random.key(0), jnd.ones((3, 16, 16)), p=1.0).min())
    0.0
    """
    images, given = _batch(x)
    shape = np.array([images.shape[2:]])
    size_key, corner_key, chance_key, noise_key = jax.random.split(key, 4)
    sides = _box_sides(size_key, images, scale, ratio)
    sides, _ = _first_fitting(sides, (sides < shape[None]).all(-1), np.zeros(2, int))
    sides *= jax.random.uniform(chance_key, (len(images), 1)) < p
    corners = jax.random.randint(corner_key, sides.shape, 0, shape - sides + 1)
    if isinstance(value, str):
        check_choice("value", value, ["random"])
        check_floating("x", given)
        paint = jax.random.normal(noise_key, images.shape, images.dtype)
    elif np.size(value) in (1, images.shape[1]):
        paint = jnp.asarray(value, images.dtype).reshape(1, -1, 1, 1)
    else:
        raise ValueError(f"value={value} does not fit the {images.shape[1]} channels of x")
    return _like(jnp.where(inside_boxes(images, corners, corners + sides), paint, images), given)


def _batch(x: ArrayLike, filter: str = "bilinear") -> tuple[jax.Array, jax.Array]:
    """`x` as NCHW, in floats if its values will be blended; and as it was given."""
    check_choice("filter", filter, ("bilinear", "nearest"))
    given = as_images(x)
    if 0 in given.shape[-2:]:
        raise ValueError(f"x has no pixels: its shape is {given.shape}")
    if filter != "nearest" and given.dtype != np.uint8:
        check_floating("x", given)
    images = given if filter == "nearest" else widened(given)
    return images if given.ndim == 4 else images[None], given


def _like(images: jax.Array, given: jax.Array) -> NDArray:
    """The inverse of `_batch`."""
    if given.dtype == np.uint8 and is_floating(images.dtype):
        images = images.round().clip(0, 255)
    return wrap((images if given.ndim == 4 else images[0]).astype(given.dtype))


def _range(
    name: str,
    value: Any,
    *,
    centre: float | None = None,
    least: float = -math.inf,
    above: float = -math.inf,
    most: float = math.inf,
) -> tuple[float, float]:
    """The argument `name` as `(low, high)`. With a `centre`, a number is a distance from it."""
    ends = value
    if centre is not None and np.ndim(value) == 0:
        ends = max(centre - value, least), centre + value
    if np.shape(ends) != (2,) or not (above < ends[0] and least <= ends[0] <= ends[1] <= most):
        bounds = {"above": above, "from": least, "to": most}
        limits = "".join(f" {word} {at}" for word, at in bounds.items() if math.isfinite(at))
        other = ", or a number that is not negative" * (centre is not None)
        raise ValueError(f"{name} must be a range (low, high){limits}{other}, got {name}={value}")
    return ends[0], ends[1]


def _uniform(key: jax.Array, count: int, ranges: Sequence[Sequence[float]]) -> jax.Array:
    """`count` draws from each range, as `(ranges, count)`."""
    low, high = np.array(ranges, np.float32).T[..., None]
    return jax.random.uniform(key, (len(ranges), count), np.float32, low, high)


def _box_sides(key: jax.Array, images: jax.Array, scale: Any, ratio: Any) -> jax.Array:
    """`(N, tries, 2)` whole sides of boxes, with the first over the second in the range `ratio`."""
    ranges = _range("scale", scale, least=0), np.log(_range("ratio", ratio, above=0)).tolist()
    share, log_ratio = _uniform(key, len(images) * _TRIES, ranges).reshape(2, len(images), _TRIES)
    area = share * math.prod(images.shape[2:])
    sides = jnp.sqrt(jnp.stack([area * jnp.exp(log_ratio), area / jnp.exp(log_ratio)], -1))
    return sides.round().astype(int)


def _first_fitting(sides: jax.Array, fits: jax.Array, otherwise: Any) -> tuple[jax.Array, Any]:
    """The first box of each image that fits, and whether it has one."""
    first = jnp.take_along_axis(sides, fits.argmax(1)[:, None, None], 1)[:, 0]
    found = fits.any(1, keepdims=True)
    return jnp.where(found, first, otherwise[None]), found


def inside_boxes(images: jax.Array, start: jax.Array, stop: jax.Array) -> jax.Array:
    """`(N, 1, H, W)` masks of the boxes between `(N, 2)` corners."""
    rows, columns = (
        (start[:, axis, None] <= at) & (at < stop[:, axis, None])
        for axis, at in enumerate(np.arange(n)[None] for n in images.shape[2:])
    )
    return rows[:, None, :, None] & columns[:, None, None, :]


def _stretched(
    image: jax.Array, axis: int, first: jax.Array, old: jax.Array, new: int, filter: str
) -> jax.Array:
    """The `old` pixels from `first` along an axis, resampled to `new`."""
    if filter == "nearest":
        return jnp.take(image, first + (2 * jnp.arange(new) + 1) * old // (2 * new), axis)
    centres = (jnp.arange(new)[:, None] + 0.5) * old / new
    pixels = jnp.arange(image.shape[axis])[None] - first
    # A triangle that widens with the reduction, which removes aliasing.
    weights = jnp.maximum(1 - jnp.abs(pixels + 0.5 - centres) / jnp.maximum(old / new, 1), 0)
    weights *= (pixels >= 0) & (pixels < old)
    weights = (weights / weights.sum(1, keepdims=True)).astype(image.dtype)
    return jnp.moveaxis(jnp.tensordot(image, weights, (axis, 1), precision="highest"), -1, axis)


def _hue_turned(rgb: jax.Array, turn: jax.Array) -> jax.Array:
    red, green, blue = jnp.split(rgb, 3, 1)
    value = rgb.max(1, keepdims=True)
    chroma = value - rgb.min(1, keepdims=True)
    # Not `value == red`: XLA may compute `rgb` twice, rounded differently, so that none is equal.
    offset = jnp.select(
        [red >= jnp.maximum(green, blue), green >= blue],
        [green - blue, blue - red + 2 * chroma],
        red - green + 4 * chroma,
    )
    sixths = offset / jnp.where(chroma == 0, 1, chroma) + 6 * turn
    k = (sixths + np.array([5, 3, 1], np.float32).reshape(1, 3, 1, 1)) % 6
    return value - chroma * jnp.minimum(k, 4 - k).clip(0, 1)
