"""Seeded draws of arguments, compared with torch in values and gradients."""

import os
import random

import numpy as np
import pytest

import jnd.nn.functional as F
from tests.support.reference import randn, same_as_torch, torch

SEEDS = range(int(os.environ.get("JND_TEST_DRAWS", "6")))
pytestmark = [
    pytest.mark.parametrize("seed", SEEDS),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


def check(name, *args, **kwargs):
    """Where torch finds the input too small for the kernel, jnd must too."""
    ours, theirs = getattr(F, name), getattr(torch.nn.functional, name)
    try:
        same_as_torch(ours, theirs, *args, **kwargs)
    except RuntimeError as error:
        if "greater than actual input size" not in str(error):
            raise
        with pytest.raises(ValueError, match="does not fit"):
            ours(*args, **kwargs)


class Draw(random.Random):
    def ints(self, count, low, high):
        return tuple(self.randint(low, high) for _ in range(count))

    def flag(self):
        return self.random() < 0.5

    def images(self, dims, channels=None, low=1):
        batch = self.choice([1, 2, 3])
        return randn(batch, channels or self.randint(1, 3), *self.ints(dims, low, 12 - 2 * dims))

    def awkward(self, x):
        """Ties throughout, and now and then NaN and both infinities."""
        x = x.round()
        for value in self.choice([[], [np.nan, np.inf, -np.inf] * 3, [-np.inf] * x.size]):
            x.flat[self.randrange(x.size)] = value
        return x


def test_conv(seed):
    draw, dims = Draw(seed), seed % 3 + 1
    groups = draw.choice([1, 1, 2, 3])
    inputs, outputs = draw.choice([1, 2, 9]), draw.randint(1, 3) * groups
    weight = randn(outputs, inputs, *draw.ints(dims, 1, 3)) / 3
    settings = (draw.ints(dims, 1, 3), draw.ints(dims, 0, 3), draw.ints(dims, 1, 2), groups)
    check(f"conv{dims}d", draw.images(dims, inputs * groups), weight, randn(outputs), *settings)


def test_conv_transpose(seed):
    draw, dims = Draw(seed), seed % 3 + 1
    groups, stride = draw.randint(1, 2), draw.ints(dims, 1, 3)
    weight, extra = (
        randn(2 * groups, 3, *draw.ints(dims, 1, 4)),
        [draw.randrange(s) for s in stride],
    )
    settings = (stride, draw.ints(dims, 0, 2), extra, groups, draw.ints(dims, 1, 2))
    x = draw.images(dims, 2 * groups, low=5)
    check(f"conv_transpose{dims}d", x, weight, randn(3 * groups), *settings)


@pytest.mark.parametrize("indices", [False, True])
def test_max_pool(seed, indices):
    draw, dims = Draw(seed), seed % 3 + 1
    kernel = draw.ints(dims, 1, 3)
    padding, dilation = [draw.randint(0, k // 2) for k in kernel], draw.ints(dims, 1, 2)
    settings = (kernel, draw.ints(dims, 1, 3), padding, dilation, draw.flag(), indices)
    channels = 17 if seed % 2 else None  # Wide images take another way back.
    check(f"max_pool{dims}d", draw.awkward(draw.images(dims, channels, low=5)), *settings)


def test_avg_pool(seed):
    draw, dims = Draw(seed), seed % 3 + 1
    kernel = draw.ints(dims, 1, 5)
    padding = [draw.randint(0, k // 2) for k in kernel]
    settings = (kernel, draw.ints(dims, 1, 4), padding, draw.flag(), draw.flag())
    check(f"avg_pool{dims}d", draw.awkward(draw.images(dims, low=5)), *settings)


@pytest.mark.parametrize("kind, more", [("avg", ()), ("max", (True,))])
def test_adaptive_pool(seed, kind, more):
    draw, dims = Draw(seed), seed % 3 + 1
    x = draw.awkward(draw.images(dims))
    check(f"adaptive_{kind}_pool{dims}d", x, draw.ints(dims, 1, 7), *more)


def test_max_unpool_with_overlapping_windows(seed):
    x = torch.tensor(Draw(seed).images(2, low=4))
    pooled = torch.nn.functional.max_pool2d(x, 3, 2, 1, return_indices=True)
    check("max_unpool2d", *(t.numpy() for t in pooled), 3, 2, 1, tuple(x.shape))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "area", "linear", "bicubic", "aa"])
def test_interpolate(seed, mode):
    draw, dims, options = Draw(f"{seed}{mode}"), seed % 3 + 1, {}
    if mode in ("linear", "bicubic", "aa"):
        options["align_corners"] = draw.flag()
        dims = dims if mode == "linear" else 2
    if mode == "aa":
        mode = draw.choice(["bilinear", "bicubic", "lanczos"])
        options = {"antialias": True, "align_corners": mode != "lanczos" and draw.flag()}
    elif mode == "linear":
        mode = ["linear", "bilinear", "trilinear"][dims - 1]
    if draw.flag():
        # Antialiasing to a width of 1, torch repeats the first row.
        options["size"] = draw.ints(dims, 2 if "antialias" in options else 1, 14)
    else:
        options["scale_factor"] = [draw.choice([0.4, 0.6, 1.0, 1.3, 2.0, 2.7]) for _ in range(dims)]
        options["recompute_scale_factor"] = draw.flag()
    check("interpolate", draw.images(dims, low=5), mode=mode, **options)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(seed, padding):
    draw, mode = Draw(f"{seed}{padding}"), ["bilinear", "nearest", "bicubic"][seed % 3]
    dims = 2 if mode == "bicubic" else draw.randint(2, 3)
    x = draw.images(dims)
    grid = 1.5 * randn(len(x), *draw.ints(dims, 1, 4), dims)
    check("grid_sample", x, grid, mode, padding, draw.flag())


def test_affine_grid(seed):
    draw, dims = Draw(seed), seed % 2 + 2
    check("affine_grid", randn(2, dims, dims + 1), (2, 1, *draw.ints(dims, 1, 4)), draw.flag())


def test_pad(seed):
    draw, mode = Draw(seed), ["constant", "reflect", "replicate", "circular"][seed % 4]
    check("pad", draw.images(2, low=6), draw.ints(4, -2, 3), mode)


def test_fold(seed):
    draw = Draw(seed)
    settings = [draw.ints(2, low, high) for low, high in [(1, 3), (1, 2), (0, 2), (1, 3)]]
    x = draw.images(2, low=5)
    columns = torch.nn.functional.unfold(torch.tensor(x), *settings).numpy()
    check("fold", columns, x.shape[2:], *settings)


def test_cross_entropy(seed):
    draw, rng = Draw(seed), np.random.default_rng(seed)
    x = 30 * draw.images(seed % 3, channels=4)
    ignored = draw.choice([-100, 2, 255])
    labels = rng.choice([0, 1, 2, 3, ignored], x.shape[:1] + x.shape[2:])
    options = {"ignore_index": ignored, "label_smoothing": draw.choice([0.0, 0.3])}
    options["reduction"] = draw.choice(["mean", "mean", "sum", "none"])
    weight = rng.uniform(0.5, 2, 4).astype("f")
    same_as_torch(
        lambda x, t: F.cross_entropy(x, t, weight, **options),
        lambda x, t: torch.nn.functional.cross_entropy(x, t, torch.tensor(weight), **options),
        *(x, labels),
    )


def test_batch_norm_far_from_zero(seed):
    x = Draw(seed).images(seed % 4, channels=3, low=2) + 100
    x = np.concatenate([x, x + 1, x - 2])

    def theirs(x, weight, bias):
        mean, var = torch.zeros(3), torch.ones(3)
        return torch.nn.functional.batch_norm(x, mean, var, weight, bias, True, 0.3), mean, var

    def ours(x, weight, bias):
        return F.batch_norm(x, np.zeros(3), np.ones(3), weight, bias, True, 0.3)

    same_as_torch(ours, theirs, x, randn(3), randn(3, seed=1), tol=2e-3)


def test_attention_with_rows_that_see_nothing(seed):
    draw = Draw(seed)
    queries, keys = draw.ints(2, 1, 5)
    mask = np.random.default_rng(seed).random((2, 1, queries, keys)) < 0.4
    if draw.flag():
        mask = np.where(mask, randn(*mask.shape), -np.inf).astype("f")
    q, k, v = randn(2, 4, queries, 3), randn(2, 2, keys, 3), randn(2, 2, keys, 5)
    check("scaled_dot_product_attention", q, k, v, mask, enable_gqa=True)
