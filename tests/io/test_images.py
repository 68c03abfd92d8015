import json
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps

from jnd import io
from tests.io.helpers import assert_same, load, written
from tests.support.shared import shared

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 9), dtype=np.uint8)


def hwc(path, mode="RGB"):
    return np.moveaxis(np.asarray(io.load_image(path, mode)), 0, 2)


def encoded(pixels, format, **options):
    return BytesIO(written(Image.fromarray(pixels).save, format, **options))


def png_reference(path):
    """RGBA from the independent decoder where there is any, and else from Pillow's raw pixels."""
    deep = path.stem.endswith("16")
    twin = path.stem.replace("basi", "basn")  # The same picture, not interlaced.
    if (values := path.with_name("rgba_json") / f"{twin}.json").exists():
        return np.reshape(json.loads(values.read_text()), (32, 32, 4)) / (65535 if deep else 255)
    with Image.open(path) as image:
        if image.mode == "I;16":
            return np.dstack([np.asarray(image) / 65535] * 3 + [np.ones(image.size[::-1])])
        return np.asarray(image.convert("RGBA")) / 255


def test_pngsuite():
    paths = sorted(shared("data/pngsuite").glob("*.png"))
    assert len(paths) == 161
    for path in paths:
        ours, grey = hwc(path, "RGBA"), "0g" in path.stem
        twin = path.with_name("rgba_json") / f"{path.stem.replace('basi', 'basn')}.json"
        is_reference_cut = path.stem.endswith("16") and not (grey or twin.exists())
        atol = 1 / 255 if is_reference_cut else 1e-7
        np.testing.assert_allclose(ours, png_reference(path), atol=atol, err_msg=path.name)
        np.testing.assert_array_equal(hwc(path), ours[..., :3])
        if grey:
            np.testing.assert_array_equal(hwc(path, "L"), ours[..., :1])


def test_bmp_suite_shows_one_picture():
    folder = shared("data/bmp")
    data = (folder / "rgb24.bmp").read_bytes()
    rows = np.frombuffer(data, np.uint8, offset=54).reshape(64, 384)
    expected = rows[::-1, :381].reshape(64, 127, 3)[..., ::-1] / 255
    for path in folder.glob("*.bmp"):
        if path.stem == "rgb32bf":
            with pytest.raises(io.LoadError, match=r"rgb32bf\.bmp: .*bitfields"):
                io.load_image(path)
        elif path.stem.startswith("rgb"):
            atol = 8 / 255 if "16" in path.stem else 1e-7
            np.testing.assert_allclose(hwc(path), expected, atol=atol, err_msg=path.name)
        else:
            with Image.open(path) as image:
                colours = np.reshape(image.getpalette() or [], (-1, 3)) / 255
                indices = np.asarray(image)
            wanted = colours[indices] if colours.size else np.dstack([indices / indices.max()] * 3)
            np.testing.assert_allclose(hwc(path), wanted, atol=1e-7, err_msg=path.name)


def test_jpegs_and_photos():
    for path in shared("data/jpeg/mozilla").glob("*.jpg"):
        assert np.abs(hwc(path) - hwc(path.with_suffix(".png"))).max() < 4 / 255, path.name
    for path in [shared("data/jpeg/cmyk.jpg"), *shared("data/photos").iterdir()]:
        with Image.open(path) as image:
            np.testing.assert_allclose(hwc(path), np.asarray(image.convert("RGB")) / 255, atol=1e-7)
    assert (hwc(shared("data/jpeg/cmyk.jpg"), "RGBA")[..., 3] == 1).all()


def test_exif_portraits_are_upright():
    upright = hwc(shared("data/exif/Portrait_1.jpg"), "L")
    for orientation in range(2, 9):
        path = shared(f"data/exif/Portrait_{orientation}.jpg")
        assert np.abs(hwc(path, "L") - upright).mean() < 0.01
        assert io.inspect(path)[""].shape == (3, *upright.shape[:2])


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation_in_other_formats(orientation, format):
    (exif := Image.Exif())[0x0112] = orientation
    file = encoded(np.moveaxis(PIXELS[:3], 0, 2), format, exif=exif)
    expected = np.moveaxis(np.asarray(ImageOps.exif_transpose(Image.open(file))), 2, 0)
    assert_same(load(file.getvalue()), expected / np.float32(255))
    assert io.inspect(BytesIO(file.getvalue()))[""].shape == expected.shape


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey(format):
    grey = np.array([[0, 300, 65535]], np.uint16)
    assert_same(io.load_image(encoded(grey, format), "L"), grey[None] / np.float32(65535))


def test_pixels_with_no_known_white_are_refused():
    with pytest.raises(io.LoadError, match="over 16 bits"):
        io.load_image(encoded(np.array([[70_000]], np.int32), "TIFF"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_pillows_own_limit_gives_way_to_ours(format, monkeypatch):
    seen = []

    class Watched(BytesIO):
        def read(self, *size):
            seen.append(Image.MAX_IMAGE_PIXELS)
            return super().read(*size)

    file = Watched(encoded(PIXELS[0], format).getvalue())
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5)
    assert io.load_image(file).shape == (3, 6, 9)
    assert set(seen) == {5}  # Other threads of the program rely on it meanwhile.


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}])
@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK"])
def test_tiff_files_on_disk(mode, options, tmp_path):
    picture = Image.fromarray(np.moveaxis(PIXELS[:3], 0, 2)).convert(mode)
    picture.save(tmp_path / "x.tif", **options)
    np.testing.assert_allclose(
        hwc(tmp_path / "x.tif"), np.asarray(picture.convert("RGB")) / np.float32(255)
    )


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_png_round_trip_is_exact(mode, tmp_path):
    levels = np.resize(np.arange(256, dtype=np.uint8), (len(mode), 16, 17))
    floats = levels / np.float32(255)
    for image in (levels, floats, floats - 0.0019, floats + 0.0019, floats.astype(np.float16)):
        io.save_image(path := tmp_path / "x.PNG", image)
        assert_same(io.load_image(path, mode), floats)
    with Image.open(path) as picture:
        assert picture.mode == mode


@pytest.mark.parametrize("format", ["jpg", "bmp", "tif", "webp", "gif"])
def test_other_formats_are_written(format):
    file = BytesIO(written(io.save_image, np.full((8, 8), 0.4), format=format))
    np.testing.assert_allclose(io.load_image(file), np.full((3, 8, 8), 0.4), atol=0.01)


def test_grid():
    file = BytesIO(written(io.save_image, PIXELS[:3, None], format="png", columns=2, padding=1))
    expected = np.zeros((15, 21), np.uint8)
    expected[1:7, 1:10], expected[1:7, 11:20], expected[8:14, 1:10] = PIXELS[:3]
    np.testing.assert_array_equal(Image.open(file), expected)


@pytest.mark.parametrize(
    ("name", "image", "error", "cause"),
    [
        ("x.png", np.zeros((5, 5, 3)), ValueError, "channels-last"),
        ("x.png", np.array([[-1.0, 2.0]]), ValueError, r"from -1 to 2.*clip\(0, 1\)"),
        ("x.png", np.zeros((9, 5, 5)), ValueError, "add the channel axis"),
        ("x.png", np.zeros(5), ValueError, "rank 2 or 3 or 4"),
        ("x.png", np.full((2, 2), np.nan), ValueError, "NaN"),
        ("x.png", np.zeros((2, 2), np.int32), TypeError, "uint8"),
        ("x.jpg", np.zeros((4, 2, 2)), ValueError, "RGBA"),
        ("x.txt", np.zeros((2, 2)), ValueError, "format="),
    ],
)
def test_bad_images_write_nothing(name, image, error, cause, tmp_path):
    with pytest.raises(error, match=cause):
        io.save_image(tmp_path / name, image)
    assert not list(tmp_path.iterdir())


def test_bad_mode():
    with pytest.raises(ValueError, match="'RGB', 'L', 'RGBA'"):
        io.load_image("x.png", "CMYK")


@pytest.mark.parametrize("name", ["p.png", "p.gif", "p.bmp", "p.tiff", "l.png", "deep.png"])
def test_a_mask_gives_its_class_numbers(tmp_path, name):
    numbers = np.array([[0, 1, 2], [255, 3, 1]], np.uint16 if "deep" in name else np.uint8)
    numbers[0, 0] = 40_000 if "deep" in name else 0
    mask = Image.fromarray(numbers)
    if name.startswith("p"):
        mask.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    mask.save(tmp_path / name, optimize=False)
    got = io.load_image(tmp_path / name, mode="P")
    np.testing.assert_array_equal(got, numbers[None].astype(np.int32), strict=True)


def test_a_mask_of_few_bits_is_not_scaled_and_one_of_colours_is_refused():
    for bits in (1, 2, 4):
        got = io.load_image(shared(f"data/pngsuite/basn0g0{bits}.png"), mode="P")
        assert (got.min(), got.max()) in [(0, 2**bits - 1), (0, 14)]  # The last has 15 levels.
    with pytest.raises(io.LoadError, match="is RGB, and its colours have no class numbers"):
        io.load_image(shared("data/pngsuite/basn2c08.png"), mode="P")
