import functools

import numpy as np

import jnd
import jnd.nn.functional as F
from tests.kernels.compare import check, check_transforms, draws, normal
from tests.support.reference import torch


def pair(**settings):
    return [functools.partial(m.interpolate, **settings) for m in (F, torch.nn.functional)]


@draws(8)
def test_any_resize(form, seed):
    rng = np.random.default_rng(seed)
    mode, dims = [("bilinear", 2), ("linear", 1), ("bicubic", 2), ("trilinear", 3)][seed % 4]
    x, size = normal(rng, 2, 3, *rng.integers(2, 20, dims) * 2), rng.integers(20, size=dims) * 2 + 1
    antialias = dims == 2 and seed % 8 > 3
    check(form, *pair(size=size.tolist(), mode=mode, antialias=antialias), x)


def test_transforms_nan_and_an_empty_batch(form):
    functions, x = pair(size=(9, 11), mode="bilinear"), normal(np.random.default_rng(0), 2, 3, 4, 5)
    check_transforms(form, *functions, x)
    x[0, 1, 2, 2] = np.nan
    check(form, *functions, x)
    check(form, *functions, x[:0], has_native=False)


@draws(12)
def test_any_border(form, seed):
    rng, mode = np.random.default_rng(seed), ("edge", "reflect", "symmetric", "wrap")[seed % 4]
    x = normal(rng, *rng.choice([1, 2, 5, 19], 1 + seed % 3))
    widths = (rng.integers(7, size=(x.ndim, 2)) * rng.integers(2, size=(x.ndim, 1))).tolist()
    places = np.pad(np.arange(x.size).reshape(x.shape), widths, mode)
    check(form, lambda x: jnd.pad(x, widths, mode=mode), lambda x: x.flatten()[places], x)
