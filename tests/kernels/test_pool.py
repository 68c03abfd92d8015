import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from tests.kernels.compare import check, check_transforms, draws, normal
from tests.support.reference import torch


def pair(name, *args, **settings):
    return (
        lambda x: getattr(F, name)(x, *args, **settings),
        lambda x: getattr(torch.nn.functional, name)(x, *args, **settings),
    )


@draws(18)
def test_any_pool(form, seed):
    rng, dims = np.random.default_rng(seed), 1 + seed % 3
    size, stride = (rng.integers(1, 4, dims).tolist() for _ in range(2))
    padding = [int(rng.integers(k // 2 + 1)) for k in size]
    x = normal(rng, 2, 3, *rng.integers(5, (3000, 70, 12)[dims - 1], dims))
    name, settings = "avg", {"ceil_mode": bool(rng.integers(2))}
    if seed % 2 == 0:
        name, x = "max", x.round()  # Rounding makes ties.
        settings["dilation"] = rng.integers(1, 3, dims).tolist()
    check(form, *pair(f"{name}_pool{dims}d", size, stride, padding, **settings), x)


@pytest.mark.parametrize("form", ["native", "portable"], indirect=True)
@pytest.mark.parametrize("size", [3, 7])
def test_nan_wins_and_padding_loses_even_to_minus_infinity(form, size):
    x = normal(np.random.default_rng(0), 2, 2, 13, 19)
    x[0, 0], x[1, 1, 4, 4:6] = -np.inf, np.nan
    check(form, *pair("max_pool2d", size, 2, 1), x)


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_transforms_and_an_empty_batch(form, name):
    check_transforms(form, *pair(name, 3, 2, 1), normal(np.random.default_rng(0), 2, 3, 7, 6))
    check(form, *pair(name, 2), np.ones((0, 3, 4, 4), "f"), has_native=False)


@pytest.mark.parametrize("form", ["native", "portable"], indirect=True)
@pytest.mark.parametrize("seed", range(6))
def test_large_windows_choose_torchs_winner_among_ties_and_nan(form, seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(3, size=(2, 3, *rng.integers(20, 40, 2))).astype("f")
    x[rng.random(x.shape) < 0.004], x[0, 0] = np.nan, -np.inf
    size, stride, padding = (
        tuple(map(int, rng.integers(*r, 2))) for r in ((6, 15), (4, 9), (0, 3))
    )
    for ours, theirs in [
        pair("max_pool2d", size, stride, padding),
        pair("adaptive_max_pool2d", stride),
    ]:
        given = torch.tensor(x, requires_grad=True)
        want = theirs(given)
        want.sum().backward()
        got, pull = jax.vjp(ours, x)
        np.testing.assert_array_equal(got, want.detach())
        np.testing.assert_array_equal(pull(jnd.ones(got.shape))[0], given.grad)
