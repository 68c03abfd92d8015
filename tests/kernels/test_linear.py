import jax.numpy as jnp
import numpy as np

import jnd.nn.functional as F
from tests.kernels.compare import check, check_transforms, draws, normal
from tests.support.reference import torch

linear = torch.nn.functional.linear


@draws(10)
def test_few_rows(form, seed):
    rng = np.random.default_rng(seed)
    rows, depth, outputs = (
        rng.integers(1, 9),
        rng.choice([1, 15, 64, 77, 576]),
        rng.integers(1, 300),
    )
    x, weight = normal(rng, rows, depth), normal(rng, outputs, depth)
    check(form, F.linear, linear, x, weight)
    check(form, F.linear, linear, x, weight.astype(jnp.bfloat16), gradients=False)


@draws(6)
def test_many_rows(form, seed):
    rng = np.random.default_rng(seed)
    x = normal(rng, 3, rng.integers(3, 100), 5)
    check(form, F.linear, linear, x, normal(rng, rng.choice([1, 7, 130, 257]), 5))


def test_transforms_of_many_rows(form):
    rng = np.random.default_rng(0)
    check_transforms(form, F.linear, linear, normal(rng, 11, 5), normal(rng, 7, 5) / 4)


def test_transforms_nan_and_no_rows(form):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 2, 19), normal(rng, 7, 19) / 4
    check_transforms(form, F.linear, linear, x, weight)
    weight[3, 0] = np.nan
    check(form, F.linear, linear, x, weight)
    check(form, F.linear, linear, x[:0], weight, has_native=False)
