"""Decoding images with Pillow, and mending what it gets wrong."""

import struct
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError, parsing
from jnd.io._base.lazy_array import Host, Stored, allocate
from jnd.io._base.limits import DEFLATE_MAX_RATIO, check_limit
from jnd.io._formats import deep_colour

if TYPE_CHECKING:
    from PIL.Image import Image

MODES = ("RGB", "L", "RGBA", "P")

_ORIENTATION = 0x0112
_TIFF_WIDTH, _TIFF_HEIGHT = 256, 257
# What Pillow raises for EXIF data that it cannot read, or cannot write back.
_EXIF_ERRORS = (SyntaxError, TypeError, ValueError, struct.error)
_PNG_BIT_DEPTH = 24
# Pillow runs Ghostscript on the first, and only recognises the others.
_NOT_DECODED = ("EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")


def read(source: Source, mode: str, size: tuple[int, ...] | None = None) -> Stored | None:
    """An image as upright CHW float32, fitted to `size` if given. None if it is not an image.

    The mode "P" gives the stored numbers of a mask instead, as int32.
    """
    with parsing("the image"):
        image = _open(source)
        if image is None:
            return None
        count = image.width * image.height
        check_limit(source.limits, "pixels", count, "its count of pixels is")
        if image.format == "PNG":
            source.check_range(0, count // 8 // DEFLATE_MAX_RATIO, "an image of its size")
        # Pillow has already turned the size of a TIFF.
        turned = image.format != "TIFF" and _orientation(image) >= 5
    shape = (len(mode), *(size or (image.size if turned else image.size[::-1])))

    def fetch() -> Host:
        with parsing("the image"):
            if mode == "P":
                return _class_numbers(image, size, source)
            if deep_colour.is_deep(image, source):
                pixels = deep_colour.read(lambda: _open(source), _decode_upright, mode)
            else:
                pixels = _colours(image, mode, source)
        return _to_unit_range(_fitted(pixels, size) if size else pixels)

    return Stored(shape, np.dtype(np.int32 if mode == "P" else np.float32), fetch, is_image=True)


def _open(source: Source) -> "Image | None":
    """The image, from the first of Pillow's plugins that takes it.

    `Image.open` would hide why a plugin refused the file, and would hold it to Pillow's global
    limit on pixels, where each call of jnd's has a limit of its own.
    """
    from PIL import Image

    head, refusal = source.peek(0, 16), None
    for register in (Image.preinit, Image.init):
        register()
        for name, (factory, accept) in list(Image.OPEN.items()):
            try:
                verdict = name not in _NOT_DECODED and (accept is None or accept(head))
                if isinstance(verdict, str):
                    raise LoadError(verdict)
                if verdict:
                    source.file.seek(0)
                    return factory(source.file, "")
            except (SyntaxError, IndexError, TypeError, struct.error) as error:
                if accept and len(head) == 16:
                    refusal = refusal or f"the {name} image is cut off or damaged: {error}"
    if refusal:
        raise LoadError(refusal)
    return None


def _decode_upright(image: "Image") -> None:
    from PIL import Image, ImageOps, TiffImagePlugin

    if isinstance(image, TiffImagePlugin.TiffImageFile):
        # Given memory to decode into, this plugin does not apply Pillow's global limit.
        image.im = Image.new(image.mode, (image.tag_v2[_TIFF_WIDTH], image.tag_v2[_TIFF_HEIGHT])).im
    image.load()
    with suppress(*_EXIF_ERRORS):
        ImageOps.exif_transpose(image, in_place=True)


def _orientation(image: "Image") -> int:
    from PIL.Image import Image

    try:
        value = Image.getexif(image).get(_ORIENTATION)  # PNG's own method would decode the pixels.
    except _EXIF_ERRORS:
        return 1  # Viewers too show an image with broken EXIF data as it is stored.
    return int(value) if value and value in range(2, 9) else 1


def _colours(image: "Image", mode: str, source: Source) -> Host:
    """HWC pixels in `mode`: uint8, or uint16 or float32 for deep grey."""
    _decode_upright(image)
    clear = image.info.get("transparency")
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255.
        grey = _deep_grey(np.asarray(image))
        if getattr(image, "tag_v2", {}).get(deep_colour.TIFF_BITS) == (12,):
            grey = grey / np.float32(4095)
        planes = [grey] * min(len(mode), 3)
        if mode == "RGBA":
            planes.append(np.where(grey == clear, 0, _white(grey)).astype(grey.dtype))
        return np.stack(planes, axis=-1)
    if image.format == "PNG" and image.mode in ("L", "RGB") and clear is not None:
        # Pillow scales the pixels to 8 bits, but not the value that marks them as transparent.
        scaled = np.asarray(clear) * 255 // (2 ** source.peek(_PNG_BIT_DEPTH, 1)[0] - 1)
        image.info["transparency"] = tuple(scaled.tolist()) if scaled.ndim else int(scaled)
    if image.mode == "1" and clear:  # Older releases of Pillow leave it as 1.
        image.info["transparency"] = 255
    if image.mode in ("P", "PA", "LAB"):
        image = image.convert("RGB" if image.mode == "LAB" else "RGBA")
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _class_numbers(image: "Image", size: tuple[int, ...] | None, source: Source) -> Host:
    """The palette's indices, or the grey levels, as `(1, H, W)`. No two are ever blended."""
    from PIL import Image, ImageOps

    if image.mode not in ("P", "PA", "L", "LA", "1") and not image.mode.startswith("I"):
        raise LoadError(
            f'mode="P" needs a palette or a grey image, but this one is {image.mode}, and its '
            "colours have no class numbers. Load it as RGB, and map each colour to its class"
        )
    if deep_colour.is_deep(image, source):
        raise LoadError(f"Pillow would cut the levels of this {image.format} to 8 bits: use a PNG")
    _decode_upright(image)
    is_grey_png = image.format == "PNG" and image.mode == "L"
    if size:
        image = ImageOps.fit(image, (size[1], size[0]), Image.Resampling.NEAREST)
    numbers = np.atleast_3d(np.asarray(image))[None, :, :, 0].astype(np.int32)
    # Pillow scales the levels of a PNG with 2 or 4 bits to 8.
    return (
        numbers // (255 // (2 ** source.peek(_PNG_BIT_DEPTH, 1)[0] - 1)) if is_grey_png else numbers
    )


def _deep_grey(grey: Host) -> Host:
    if grey.dtype.kind == "f":
        return grey
    if grey.min() < 0 or grey.max() > 65535:
        raise LoadError("its pixels are signed or have over 16 bits, so white has no known value")
    return grey.astype(np.uint16)


def _white(pixels: Host) -> int:
    return 1 if pixels.dtype.kind == "f" else int(np.iinfo(pixels.dtype).max)


def _fitted(pixels: Host, size: tuple[int, ...]) -> Host:
    """The pixels scaled until they cover `size`, and cropped around the centre."""
    from PIL import Image, ImageOps

    def fit(plane: Host) -> Host:
        image = Image.fromarray(np.ascontiguousarray(plane))
        return np.asarray(ImageOps.fit(image, (size[1], size[0]), Image.Resampling.BILINEAR))

    if pixels.shape[:2] == size:
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return fit(pixels)
    return np.stack([fit(plane) for plane in np.moveaxis(pixels, 2, 0)], axis=-1)


def _to_unit_range(pixels: Host) -> Host:
    planes = np.moveaxis(pixels, 2, 0)
    out = allocate(planes.shape, np.dtype(np.float32))
    np.divide(planes, np.float32(_white(pixels)), out=out)
    return out
