"""Each augmentation against its definition, with Pillow, SciPy, colorsys and NumPy."""

import colorsys
import itertools

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance

import jnd
from jnd import image

KEY = jnd.random.key(0)
RNG = np.random.default_rng(0)
PHOTO = RNG.random((3, 18, 24), "f")
POSITIONS = np.indices((18, 24), np.int32)


def many(x, count=400):
    return np.broadcast_to(x, (count, *x.shape))


def crop_boxes(count=400, shape=(18, 24), **options):
    """The top, left, bottom and right of each crop, read off an image of positions."""
    positions = many(np.indices(shape, np.int32), count)
    cut = np.asarray(image.random_resized_crop(KEY, positions, 48, filter="nearest", **options))
    return np.concatenate([cut.min((2, 3)), cut.max((2, 3)) + 1], 1)


def test_a_resized_crop_is_pillows_resize_of_the_box_that_the_mask_gets():
    crops = np.asarray(image.random_resized_crop(KEY, many(PHOTO, 12), (9, 14)))
    for crop, (top, left, bottom, right) in zip(crops, crop_boxes(12), strict=True):
        planes = map(Image.fromarray, PHOTO[:, top:bottom, left:right])
        expected = [plane.resize((14, 9), Image.Resampling.BILINEAR) for plane in planes]
        np.testing.assert_allclose(crop, expected, atol=1e-5)


def test_crops_fill_their_ranges_of_area_ratio_and_place():
    boxes = crop_boxes(shape=(48, 48), scale=(0.1, 0.4), ratio=(0.5, 2))
    height, width = (boxes[:, 2:] - boxes[:, :2]).T
    quartiles = [0, 0.25, 0.5, 0.75, 1]
    areas, ratios = height * width / 48**2, np.log2(width / height)
    np.testing.assert_allclose(np.quantile(areas, quartiles), np.linspace(0.1, 0.4, 5), atol=0.03)
    np.testing.assert_allclose(np.quantile(ratios, quartiles), np.linspace(-1, 1, 5), atol=0.17)
    assert (boxes[:, :2].min(), boxes[:, 2:].max()) == (0, 48)


def test_a_crop_that_never_fits_is_the_central_one():
    assert crop_boxes(1, (4, 40), scale=(0.9, 1)).tolist() == [[0, 17, 4, 22]]


def jittered(x, change, factor):
    if change == "hue":
        pixels = (colorsys.rgb_to_hsv(*rgb) for rgb in x.reshape(3, -1).T.astype(float))
        turned = [colorsys.hsv_to_rgb((h + factor) % 1, s, v) for h, s, v in pixels]
        return np.transpose(turned).reshape(x.shape)
    grey = np.tensordot([0.2989, 0.587, 0.114], x, 1)
    base = {"brightness": 0, "contrast": grey.mean(), "saturation": grey}[change]
    return (base + factor * (x - base)).clip(0, 1)


def test_jitter_applies_its_four_changes_in_every_order():
    factors, x = {"brightness": 1.5, "contrast": 1.6, "saturation": 1.7, "hue": -0.2}, PHOTO[:, :4]
    expected = []
    for order in itertools.permutations(factors):
        y = x
        for change in order:
            y = jittered(y, change, factors[change])
        expected.append(y)
    got = np.asarray(image.color_jitter(KEY, many(x), **{k: (v, v) for k, v in factors.items()}))
    matches = np.abs(got[:, None] - np.array(expected)).max((2, 3, 4)) < 1e-5
    assert matches.any(0).all() and matches.any(1).all()


@pytest.mark.parametrize(
    "change, enhancer",
    [
        ("brightness", ImageEnhance.Brightness),
        ("contrast", ImageEnhance.Contrast),
        ("saturation", ImageEnhance.Color),
    ],
)
def test_jitter_of_bytes_is_pillows(change, enhancer):
    pixels = (PHOTO * 255).astype(np.uint8)
    got = image.color_jitter(KEY, pixels, **{change: (1.3, 1.3)})
    expected = enhancer(Image.fromarray(pixels.transpose(1, 2, 0))).enhance(1.3)
    assert got.dtype == np.uint8
    np.testing.assert_allclose(np.asarray(got, int).transpose(1, 2, 0), expected, atol=1)


def test_a_number_is_a_range_around_no_change():
    factors = np.asarray(image.color_jitter(KEY, many(np.full((1, 1, 1), 0.5, "f")), 0.4)) / 0.5
    np.testing.assert_allclose([factors.min(), factors.max()], [0.6, 1.4], atol=0.02)
    np.testing.assert_array_equal(image.color_jitter(KEY, PHOTO), PHOTO)


@pytest.mark.parametrize("filter, order", [("bilinear", 1), ("nearest", 0)])
def test_affine_is_scipys(filter, order):
    from scipy import ndimage

    angle, across, down = np.deg2rad([25, 10, -15])
    turn = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    shears = np.array([[1, 0], [-np.tan(down), 1]]) @ [[1, -np.tan(across)], [0, 1]]
    back = np.linalg.inv(1.2 * (turn @ shears))[::-1, ::-1]  # SciPy has rows first.
    offset = (centre := np.array([8.5, 11.5])) - back @ centre
    options = {"order": order, "mode": "grid-constant", "cval": 0.5}
    expected = [ndimage.affine_transform(plane, back, offset, **options) for plane in PHOTO]
    got = image.random_affine(
        KEY, PHOTO, (25, 25), None, (1.2, 1.2), (10, 10, -15, -15), filter=filter, fill=0.5
    )
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_affine_moves_each_image_by_whole_pixels():
    moved = np.asarray(
        image.random_affine(KEY, many(POSITIONS.astype("f")), translate=(0.125, 0.1))
    )
    down, across = (moved[:, :, 9, 12] - [9, 12]).T
    assert (set(down), set(across)) == (set(range(-2, 3)), set(range(-3, 4)))


def test_erasing_paints_one_box_in_a_share_of_the_images():
    ones = many(np.ones((2, 40, 40), "f"))
    got = np.asarray(image.random_erasing(KEY, ones, 0.75, (0.1, 0.3), (1, 2), (2.0, 3.0)))
    painted = got[:, 0] == 2
    np.testing.assert_array_equal(got[:, 1], np.where(painted, 3, 1))
    painted = painted[painted.any((1, 2))]
    height, width = painted.any(2).sum(1), painted.any(1).sum(1)
    assert len(painted) == pytest.approx(300, abs=30)
    np.testing.assert_array_equal(painted.sum((1, 2)), height * width)
    np.testing.assert_allclose(np.quantile(height * width / 1600, [0, 1]), [0.1, 0.3], atol=0.02)
    np.testing.assert_allclose(np.quantile(height / width, [0, 1]), [1, 2], atol=0.12)


def test_erasing_with_noise_or_with_no_box_that_fits():
    got = np.asarray(image.random_erasing(KEY, many(np.full((1, 9, 9), 9.0)), 1, value="random"))
    assert (got[got != 9].mean(), got[got != 9].std()) == pytest.approx((0, 1), abs=0.06)
    np.testing.assert_array_equal(image.random_erasing(KEY, PHOTO, 1, scale=(1, 1)), PHOTO)


BATCH, LABELS = RNG.random((3, 2, 12, 16), "f"), np.array([2, 0, 3])


def test_mixup_blends_samples_and_labels_by_one_share():
    x, target = image.mixup(KEY, BATCH, LABELS, 4)
    share, one_hot = float(target[0, 2]), np.eye(4, dtype="f")[LABELS]
    assert 0 < share < 1
    np.testing.assert_allclose(x, share * BATCH + (1 - share) * BATCH[[2, 0, 1]], atol=1e-6)
    np.testing.assert_allclose(target, share * one_hot + (1 - share) * one_hot[[2, 0, 1]])
    np.testing.assert_array_equal(image.mixup(KEY, BATCH, one_hot)[1], target)


def test_the_share_follows_the_beta_distribution():
    from scipy import stats

    draw = jax.vmap(lambda key: image.mixup(key, BATCH[:, 0, 0], LABELS, 4, alpha=0.4)[1][0, 2])
    assert stats.kstest(np.asarray(draw(jax.random.split(KEY, 500))), "beta", (0.4, 0.4))[1] > 0.01


def test_cutmix_labels_are_the_shares_of_the_area():
    mix = jax.vmap(lambda key: image.cutmix(key, BATCH, LABELS, 4))
    x, target = map(np.asarray, mix(jax.random.split(KEY, 50)))
    pasted = x[:, 0, 0] != BATCH[0, 0]
    np.testing.assert_array_equal(x, np.where(pasted[:, None, None], BATCH[[2, 0, 1]], BATCH))
    np.testing.assert_array_equal(pasted.sum((1, 2)), pasted.any(1).sum(1) * pasted.any(2).sum(1))
    np.testing.assert_allclose(target[:, 0, 3], pasted.mean((1, 2)), atol=1e-6)
    np.testing.assert_allclose(target.sum(2), 1, atol=1e-6)
    assert len(set(pasted.sum((1, 2)))) > 15


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda: image.random_resized_crop(KEY, PHOTO, 4, (1, 0.5)), ValueError, "scale must be"),
        (lambda: image.random_resized_crop(KEY, POSITIONS, 4), TypeError, "floating"),
        (lambda: image.color_jitter(KEY, PHOTO.T), ValueError, "channels come last"),
        (lambda: image.color_jitter(KEY, PHOTO, hue=0.6), ValueError, "hue must be.*to 0.5"),
        (lambda: image.color_jitter(KEY, PHOTO, -1), ValueError, "not negative"),
        (lambda: image.random_affine(KEY, PHOTO, 0, (4, 4)), ValueError, "shares from 0 to 1"),
        (lambda: image.random_affine(KEY, np.uint8(PHOTO), fill=-100), OverflowError, "-100"),
        (lambda: image.random_erasing(KEY, PHOTO, 2.0), ValueError, "p must be"),
        (lambda: image.random_erasing(KEY, PHOTO, value=(1, 2)), ValueError, "3 channels"),
        (lambda: image.mixup(KEY, BATCH, LABELS), ValueError, "need num_classes"),
        (lambda: image.mixup(KEY, BATCH, LABELS, 3), IndexError, "label 3 is out of range"),
        (lambda: image.mixup(KEY, BATCH, LABELS[:2], 4), ValueError, r"labels must be \(N,\)"),
        (lambda: image.cutmix(KEY, BATCH, LABELS, 4, 0), ValueError, "alpha"),
    ],
)
def test_mistakes(call, error, text):
    with pytest.raises(error, match=text):
        call()
