import numpy as np
import pytest
from PIL import Image

import jnd
from jnd import image
from tests.ops.samples import assert_same

KEY = jnd.random.key(0)


def pillow_resize(x, size, filter):
    return np.stack([Image.fromarray(channel).resize(size[::-1], filter) for channel in x])


@pytest.mark.parametrize("filter", list(Image.Resampling), ids=lambda filter: filter.name)
@pytest.mark.parametrize(
    ("old", "new"),
    [((37, 50), (9, 20)), ((6, 14), (15, 49)), ((1, 9), (3, 1)), ((420, 4), (30, 7))],
)
def test_resize_is_pillows(filter, old, new):
    pixels = np.random.default_rng(0).integers(0, 256, (2, *old), np.uint8)
    assert_same(image.resize(pixels, new, filter), pillow_resize(pixels, new, filter), tol=0)
    floats = pixels / np.float32(255)
    ours = image.resize(floats[None], new, filter.name.lower())
    assert_same(ours, pillow_resize(floats, new, filter)[None])


def test_resize_keeps_a_nan_local():
    x = jnd.ones((1, 16, 16), jnd.bfloat16).at[0, 0, 0].set(jnd.nan)
    y = image.resize(x, (8, 8))
    assert (y.dtype, jnd.isnan(y).sum().item()) == (jnd.bfloat16, 1)


def test_center_crop():
    x = np.arange(2 * 7 * 9, dtype=np.int32).reshape(2, 7, 9)
    # Margins of 3 and 5: halves round to the even neighbour.
    assert_same(image.center_crop(x, 4), x[:, 2:6, 2:6])
    assert_same(image.center_crop(x[None], (7, 1)), x[None, :, :, 4:5])


def test_normalize():
    x = np.random.default_rng(0).random((2, 3, 2, 3), np.float32)
    mean, std = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    assert_same(image.imagenet_normalize(x), (x - mean) / std)
    assert_same(image.normalize(x[0], 0.5, [1, 2, 4]), (x[0] - 0.5) / [[[1]], [[2]], [[4]]])


def test_random_crop_draws_every_window_evenly():
    picture = np.arange(1, 13, dtype=np.int32).reshape(2, 2, 3)
    crops = np.asarray(image.random_crop(KEY, np.stack([picture] * 3000), 3, padding=1))
    padded = np.pad(picture, [(0, 0), (1, 1), (1, 1)])
    windows = [padded[:, i : i + 3, j : j + 3] for i in range(2) for j in range(3)]
    counts = [(crops == window).all((1, 2, 3)).sum() for window in windows]
    assert sum(counts) == 3000
    np.testing.assert_allclose(counts, 500, atol=70)


@pytest.mark.parametrize("axis", [-1, -2])
def test_random_flip_decides_for_each_image(axis):
    picture = np.arange(8, dtype=np.uint8).reshape(2, 2, 2)
    y = np.asarray(image.random_flip(KEY, np.stack([picture] * 3000), 0.3, axis))
    kept, flipped = ((y == p).all((1, 2, 3)) for p in (picture, np.flip(picture, axis)))
    assert (kept | flipped).all()
    assert flipped.mean() == pytest.approx(0.3, abs=0.03)
