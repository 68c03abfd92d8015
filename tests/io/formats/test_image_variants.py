"""Each kind of PNG, BMP and JPEG, made here. `test_images.py` has the public suites of them."""

import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps

from jnd import io
from tests.io.helpers import written

rng = np.random.default_rng(0)
PICTURE = Image.fromarray(rng.integers(0, 256, (4, 6, 3), np.uint8)).resize((24, 16))
# The channels of each of PNG's colour types: grey, RGB, palette, grey with alpha, and RGBA.
CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
DEPTHS = {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}


def hwc(data, mode="RGB"):
    return np.moveaxis(np.asarray(io.load_image(BytesIO(data), mode)), 0, 2)


def png(samples, colour_type, depth, **chunks):
    """A PNG as its specification lays it out, since Pillow writes only some depths."""
    height, width, _ = samples.shape
    bits = (samples[..., None] >> np.arange(depth)[::-1]) & 1
    rows = np.packbits(bits.reshape(height, -1).astype(np.uint8), 1)
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(np.pad(rows, ((0, 0), (1, 0))).tobytes())
    data = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **chunks, "IDAT": pixels, "IEND": b""}.items():
        named = name.encode() + body
        data += struct.pack(">I", len(body)) + named + struct.pack(">I", zlib.crc32(named))
    return data


@pytest.mark.parametrize(("kind", "depth"), [(k, d) for k in DEPTHS for d in DEPTHS[k]])
def test_png_with_transparency(kind, depth):
    samples = np.random.default_rng([kind, depth]).integers(0, 2**depth, (5, 7, CHANNELS[kind]))
    values, chunks = samples / (2**depth - 1), {}
    if kind == 3:
        palette = np.random.default_rng(1).integers(0, 256, (2**depth, 4), np.uint8)
        chunks = {"PLTE": palette[:, :3].tobytes(), "tRNS": palette[:, 3].tobytes()}
        values = palette[samples[..., 0]] / 255
    elif kind in (0, 2):
        chunks = {"tRNS": samples[0, 0].astype(">u2").tobytes()}
        values = np.dstack([values, (samples != samples[0, 0]).any(2)])
    expected = values if values.shape[2] == 4 else values[..., [0, 0, 0, 1]]
    ours = hwc(png(samples, kind, depth, **chunks), "RGBA")
    np.testing.assert_allclose(ours, expected, atol=1e-7)


DEEP = rng.integers(0, 2**16, (5, 7, 3))


def tiff(order, compressed, planar=False):
    """`DEEP` as a TIFF of one strip, which is to be turned upside down."""
    data = DEEP.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if compressed else data
    tags = {256: 7, 257: 5, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 134, 274: 4}
    tags |= {277: 3, 279: len(data), 284: 1 + planar}
    entries = [struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items()]
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    return head + b"".join(entries) + bytes(4) + data


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (png(DEEP, 2, 16), DEEP / 65535),
        (b"P6 7 5 4095\n" + (DEEP >> 4).astype(">u2").tobytes(), (DEEP >> 4) / 4095),
        *((tiff(order, packed), DEEP[::-1] / 65535) for order in "<>" for packed in (False, True)),
    ],
    ids=range(6),
)
def test_deep_colour_keeps_its_bits(data, expected):
    np.testing.assert_allclose(hwc(data), expected, atol=1e-7)
    np.testing.assert_allclose(hwc(data, "L")[..., 0], expected @ [0.299, 0.587, 0.114], atol=1e-6)
    assert (hwc(data, "RGBA")[..., 3] == 1).all()


def test_deep_colour_that_pillow_cannot_give_is_refused():
    codestream = bytearray(written(PICTURE.save, "JPEG2000", no_jp2=True))
    assert hwc(codestream).shape == (16, 24, 3)
    codestream[42:51:3] = [11] * 3  # One less than the depth of each channel.
    for data in (tiff("<", True, planar=True), b"P3 1 1 999 1 2 3", codestream):
        with pytest.raises(io.LoadError, match=r"over 8 bits.*16-bit PNG"):
            hwc(data)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB"])
def test_bmp(mode):
    picture = PICTURE.convert(mode)
    expected = np.asarray(picture.convert("RGB")) / 255
    np.testing.assert_allclose(hwc(written(picture.save, "BMP")), expected, atol=1e-7)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpeg(mode, progressive):
    picture = PICTURE.convert(mode)
    data = written(picture.save, "JPEG", quality=100, subsampling=0, progressive=progressive)
    np.testing.assert_allclose(hwc(data), np.asarray(picture.convert("RGB")) / 255, atol=5 / 255)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_jpeg_is_turned_upright(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = written(PICTURE.save, "JPEG", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(BytesIO(data)))) / 255
    np.testing.assert_allclose(hwc(data), expected, atol=1e-7)


def test_broken_exif_data_is_passed_over():
    plain, broken = (written(PICTURE.save, "PNG", exif=exif) for exif in (b"", b"no TIFF header"))
    np.testing.assert_array_equal(hwc(broken), hwc(plain))
