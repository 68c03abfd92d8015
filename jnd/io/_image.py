"""Loading and saving images."""

from io import BytesIO
from typing import IO

import jax
import numpy as np

from jnd._core.array import ArrayLike, Rank3, wrap
from jnd._core.dtypes import is_floating
from jnd._core.errors import as_int, check_choice
from jnd._ops.image import as_batch
from jnd.io._base.atomic import writing
from jnd.io._base.byte_reader import File, name_to_write, open_source
from jnd.io._base.errors import LoadError
from jnd.io._base.lazy_array import Host
from jnd.io._base.leaf_names import on_host
from jnd.io._base.limits import DEFAULT_LIMITS, Limits
from jnd.io._formats import pillow_images
from jnd.io._formats.wrong_files import refuse_impostor


def load_image(path: File, mode: str = "RGB", *, limits: Limits = DEFAULT_LIMITS) -> Rank3:
    """Read an image as CHW float32 from 0 to 1, turned upright as its EXIF data says.

    Args:
        path: A path or a binary file, in any format that Pillow decodes.
        mode: `"RGB"`, `"L"` (grey) or `"RGBA"`. Without `A`, alpha is dropped, not blended. Or
            `"P"`, for a mask: its palette's indices or its grey levels, as `(1, H, W)` int32.
        limits: `limits.pixels` is the largest image that is decoded.

    Raises:
        LoadError: The file is not an image, or cannot be decoded.

    >>> io.save_image("grey.png", np.full((1, 2, 5), 0.2))
    >>> io.load_image("grey.png").shape
    (3, 2, 5)
    """
    check_choice("mode", mode, pillow_images.MODES)
    return wrap(jax.device_put(decode(path, mode, None, limits), may_alias=True))


def save_image(
    path: File,
    image: ArrayLike,
    *,
    format: str | None = None,
    columns: int = 8,
    padding: int = 2,
    quality: int = 95,
) -> None:
    """Write an image with 8 bits a channel, or a batch of them as a grid. The write is atomic.

    Args:
        path: A path or a binary file.
        image: HW, CHW or NCHW, with 1, 3 or 4 channels. Floats from 0 to 1 are rounded to the
            nearest level, and others are an error. uint8 is written as it is.
        format: An extension such as `"png"`, in place of the one that the name has.
        columns: Images in each row of a grid.
        padding: Black pixels between and around the images of a grid.
        quality: For lossy formats such as JPEG, from 0 to 100.

    >>> io.save_image("grid.png", np.ones((6, 3, 10, 10)), columns=3)
    >>> io.load_image("grid.png").shape
    (3, 26, 38)
    """
    if (name := pillow_format(name_to_write(path, format))) is None:
        raise ValueError(
            f"cannot tell an image format from {format or path!r}: end the name with an extension "
            'such as .png or .jpg, or pass format="png"'
        )
    with writing(path) as file:
        write(file, on_host(image), name, columns, padding, quality)


def decode(path: File, mode: str, size: tuple[int, ...] | None, limits: Limits) -> Host:
    """The pixels of an image file as a CHW NumPy array."""
    with open_source(path, limits) as source:
        refuse_impostor(source)
        if image := pillow_images.read(source, mode, size):
            return image.read()
        head = source.peek(0, 16)
        raise LoadError(
            f"it is cut off, or not an image that Pillow knows: it starts with {head!r}"
        )


def pillow_format(name: str) -> str | None:
    """Pillow's name for the format that it writes to a file with this lower-case name."""
    from PIL import Image

    found = Image.registered_extensions().get("." + name.rpartition(".")[2])
    return found if found in Image.SAVE and "." in name else None


def write(
    file: IO[bytes], image: Host, format: str, columns: int = 8, padding: int = 2, quality: int = 95
) -> None:
    """Encode an image or a batch in the format that Pillow calls `format`."""
    from PIL import Image

    columns, padding = as_int("columns", columns, 1), as_int("padding", padding, 0)
    pixels = np.moveaxis(_grid(_levels(as_batch("image", image)), columns, padding), 0, 2)
    picture = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    encoded = BytesIO()
    try:
        # TIFF refuses the option unless it is compressed as JPEG.
        picture.save(encoded, format, **({} if format == "TIFF" else {"quality": quality}))
    except OSError as error:
        raise ValueError(f"{error}: save it as .png") from error
    file.write(encoded.getbuffer())


def _levels(image: Host) -> Host:
    if image.dtype == np.uint8:
        return image
    if image.dtype != np.bool_ and not is_floating(image.dtype):
        raise TypeError(f"image must hold floats from 0 to 1, or uint8, got {image.dtype}")
    levels = np.floor(image.astype(np.promote_types(image.dtype, np.float32)) * 255 + 0.5)
    low, high = levels.min(), levels.max()
    if np.isnan(low):
        raise ValueError("image holds NaN, which has no colour")
    if low < 0 or high > 255:
        raise ValueError(
            f"image has values from {low / 255:.3g} to {high / 255:.3g}, but floats must be from 0 "
            "to 1: scale it first, or pass image.clip(0, 1)"
        )
    return np.asarray(levels, np.uint8)


def _grid(batch: Host, columns: int, padding: int) -> Host:
    count, channels, height, width = batch.shape
    if count == 1:
        return batch.reshape(batch.shape[1:])
    columns = min(columns, count)
    rows, down, across = -(-count // columns), height + padding, width + padding
    grid = np.zeros((channels, rows * down + padding, columns * across + padding), np.uint8)
    for i, image in enumerate(batch):
        top, left = i // columns * down + padding, i % columns * across + padding
        grid[:, top : top + height, left : left + width] = image
    return grid
