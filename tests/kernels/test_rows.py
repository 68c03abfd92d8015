"""Sorting and running sums against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnd

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-30, -1e-30, 3e38, 1, 1, -2]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("length", [1, 31, 300])
def test_nan_is_the_largest_and_ties_keep_their_order(form, dtype, length):
    rng = np.random.default_rng(length)
    x = np.where(
        rng.random((5, length)) < 0.5, rng.choice(SPECIAL, (5, length)), rng.normal(size=length)
    ).astype(dtype)
    wide = x.astype("f")
    falling = length - 1 - np.argsort(wide[:, ::-1], kind="stable")[:, ::-1]
    np.testing.assert_array_equal(jnd.argsort(x), np.argsort(wide, kind="stable"))
    np.testing.assert_array_equal(jnd.argsort(x.T, 0, descending=True), falling.T)
    for k in {0, 1, min(length, 7), length}:
        np.testing.assert_array_equal(jnd.topk(x, k).indices, falling[:, :k])
    for each in (x, np.where(np.isnan(wide), 0, wide).astype(dtype), np.full_like(x, np.nan)):
        np.testing.assert_array_equal(jnd.argmax(each, 1), each.astype("f").argmax(1))
        np.testing.assert_array_equal(jnd.argmin(each, -1), each.astype("f").argmin(1))


@pytest.mark.parametrize("k", [1, 5, 16, 17, 70])
def test_the_first_few_of_a_long_row(form, k):
    rng = np.random.default_rng(k)
    x = np.float32([rng.normal(size=1001), rng.integers(9, size=1001), np.arange(1001), [0] * 1001])
    for largest, keys in [(True, -x), (False, x)]:
        wanted = np.argsort(keys, kind="stable")[:, :k]
        np.testing.assert_array_equal(jnd.topk(x, k, largest=largest).indices, wanted)


def test_running_sums_under_transforms(form):
    x = np.random.default_rng(0).standard_normal((3, 40, 7), "f")
    np.testing.assert_allclose(jax.vmap(lambda x: jnd.cumsum(x, 0))(x), x.cumsum(1), atol=1e-5)
    gradient = jax.grad(lambda y: (jnd.cumsum(y, 1) * x).sum().data)(x)
    np.testing.assert_allclose(gradient, x[:, ::-1].cumsum(1)[:, ::-1], atol=1e-5)
