"""Colour images with over 8 bits a sample, which Pillow cuts to 8.

Its decoders give whole samples, of which the last step keeps the high byte. Told that the byte
order is the other one, that step keeps the low byte. So decoding twice gives both.
"""

import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError
from jnd.io._base.lazy_array import Host

if TYPE_CHECKING:
    from PIL.Image import Image

TIFF_BITS, _TIFF_PLANAR = 258, 284
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_HEADER_BYTES = 2**16
# What comes before the depth: in a JPEG 2000 codestream, and in AV1's configuration.
_JPEG2000 = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)
_AVIF = re.compile(rb"av1C\x81.(.)", re.DOTALL)


def is_deep(image: "Image", source: Source) -> bool:
    """Whether the file has more bits than the image that Pillow would make of it."""
    if image.mode.startswith(("I", "F")):
        return False
    if image.format == "TIFF":
        return bool(np.max(getattr(image, "tag_v2", {}).get(TIFF_BITS, 1)) > 8)
    if image.format == "JPEG2000":
        found = _JPEG2000.search(source.peek(0, _HEADER_BYTES))
        return found is not None and found[1][0] & 0x7F >= 8
    if image.format == "AVIF":
        return any(flags[0] & 0x40 for flags in _AVIF.findall(source.peek(0, _HEADER_BYTES)))
    if image.format == "PPM":
        return _white(image) > 255
    if image.format == "SGI":
        return source.peek(3, 1) == b"\2"
    return image.format == "PNG" and ";16" in _layout(image)


def read(opened: Callable[[], Any], decode: Callable[["Image"], None], mode: str) -> Host:
    """HWC float32 in `mode`, from the image that each call of `opened` gives."""

    def decoded(layout: str) -> Host:
        twin = opened()
        twin.tile = [_with_layout(tile, layout) for tile in twin.tile]
        decode(twin)
        return np.asarray(twin).astype(np.uint16)

    layout = _layout(image := opened())
    is_planar = getattr(image, "tag_v2", {}).get(_TIFF_PLANAR) == 2
    if layout == "LA;16B":  # Its four bytes pass for the four channels of another image.
        grey, alpha = (decoded("RGBA").astype(np.uint8).view(">u2")[..., i] for i in (0, 1))
        samples = np.stack([grey, grey, grey, alpha], axis=-1)
    elif re.fullmatch("RGB[AX]?;16[BLN]", layout) and not is_planar:
        samples = decoded(layout) << 8 | decoded(layout[:-1] + _OTHER_ORDER[layout[-1]])
    else:
        raise LoadError(
            f"it has over 8 bits a sample, which Pillow would cut to 8 in this kind of "
            f"{image.format}. Convert it to a 16-bit PNG, or decode it with imagecodecs"
        )
    pixels: Host = samples / np.float32(_white(image))
    if mode == "L":
        return pixels[..., :3] @ _LUMA
    if mode == "RGBA" and pixels.shape[2] == 3:
        opaque = (samples != image.info.get("transparency", -1)).any(axis=2, keepdims=True)
        return np.concatenate([pixels, opaque], axis=2)
    return pixels[..., : len(mode)]


def _layout(image: Any) -> str:
    """Pillow's "raw mode": how the samples lie in what the decoder gives."""
    tile = image.tile[0]
    if tile.codec_name == "ppm":
        return f"{image.mode};16B"
    first = tile.args[0] if isinstance(tile.args, tuple) else tile.args
    return first if isinstance(first, str) else ""


def _with_layout(tile: Any, layout: str) -> Any:
    if tile.codec_name == "ppm":
        return tile._replace(codec_name="raw", args=layout)
    return tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)


def _white(image: Any) -> int:
    """The largest sample. A PPM file states its own."""
    if image.format != "PPM":
        return 65535
    settings = image.tile[0].args
    return int(settings[1]) if isinstance(settings, tuple) else 255
