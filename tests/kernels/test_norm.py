import numpy as np
import pytest

import jnd.nn.functional as F
from tests.kernels.compare import check, check_transforms, draws, normal
from tests.support.reference import torch

NORMS = {
    "batch": lambda f, x, w, b: f.batch_norm(x, None, None, w, b, training=True),
    "group": lambda f, x, w, b: f.group_norm(x, 3, w, b),
    "instance": lambda f, x, w, b: f.instance_norm(x, weight=w, bias=b),
    "layer": lambda f, x, w, b: f.layer_norm(x, tuple(w.shape), w, b),
    "rms": lambda f, x, w, b: f.rms_norm(x, tuple(w.shape), w, 1e-5) + b,
}


def case(name, rng, shape, mean=0.0):
    def ours(*arrays):
        y = NORMS[name](F, *arrays)
        return y[0] if name == "batch" else y

    def theirs(*arrays):
        return NORMS[name](torch.nn.functional, *arrays)

    each = shape[2:] if name in ("layer", "rms") else shape[1:2]
    return ours, theirs, normal(rng, *shape) + mean, normal(rng, *each), normal(rng, *each)


@draws(15)
def test_any_norm(form, seed):
    rng = np.random.default_rng(seed)
    lengths = [(9,), (5, 7), (2, 4, 4), (4099,)][rng.integers(4)]
    shape = (rng.integers(1, 9), 3 * rng.integers(1, 5), *lengths)
    check(form, *case(list(NORMS)[seed % 5], rng, shape, mean=100.0 * (seed % 2)), tolerance=3e-4)


@pytest.mark.parametrize("name", ["batch", "group", "layer"])
def test_a_nan_stays_in_its_own_set(form, name):
    ours, theirs, x, *rest = case(name, np.random.default_rng(0), (3, 6, 11))
    x[1, 2, 10] = np.nan
    check(form, ours, theirs, x, *rest, gradients=False)


@pytest.mark.parametrize("name", ["group", "layer"])
def test_an_empty_batch(form, name):
    check(
        form, *case(name, np.random.default_rng(0), (0, 6, 11)), has_native=False, gradients=False
    )


@pytest.mark.parametrize("name", ["batch", "group", "layer"])
def test_transforms(form, name):
    check_transforms(form, *case(name, np.random.default_rng(0), (3, 6, 11)))


def test_batch_norm_of_a_matrix_with_a_large_mean(form):
    rng = np.random.default_rng(0)
    arrays = 100 + normal(rng, 37, 11), normal(rng, 11), normal(rng, 11)
    check(
        form,
        lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True)[0],
        lambda x, *affine: torch.nn.functional.batch_norm(x, None, None, *affine, training=True),
        *arrays,
        has_native=False,
    )
