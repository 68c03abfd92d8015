"""The samplers by their distributions. tests/ops/test_public_ops.py compares them under `jit`."""

import jax
import numpy as np
import pytest
from scipy import stats

import jnd
from jnd import random

KEY = random.key(0)
N = 20000
# The keys are fixed, so a test that passes once always does.
UNLIKELY = 1e-3


def assert_frequencies(draws, probabilities):
    counts = np.bincount(np.ravel(draws), minlength=len(probabilities))
    expected = np.divide(probabilities, np.sum(probabilities)) * counts.sum()
    assert stats.chisquare(counts, expected).pvalue > UNLIKELY


def test_the_key_decides():
    first, second = random.split(KEY)
    assert jnd.array_equal(random.normal(first, N), random.normal(first, N))
    for other in (second, random.fold_in(first, 1), random.key(1)):
        assert abs(np.corrcoef(random.normal(first, N), random.normal(other, N))[0, 1]) < 0.03


def test_uniform():
    x = np.asarray(random.uniform(KEY, N, minval=-2, maxval=3))
    assert -2 <= x.min() < x.max() < 3
    assert stats.kstest(x, "uniform", (-2, 5)).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", [jnd.float32, jnd.bfloat16])
def test_normal(dtype):
    x = random.normal(KEY, N, dtype)
    assert x.dtype == dtype
    assert stats.kstest(np.asarray(x, np.float64), "norm").pvalue > UNLIKELY
    assert abs(x).max() > 3.5


def test_randint():
    assert_frequencies(random.randint(KEY, N, -2, 5) + 2, [1] * 7)
    assert_frequencies(random.randint(KEY, N, 0, 256, jnd.uint8), [1] * 256)


def test_permutation():
    order = np.asarray(random.permutation(KEY, N))
    assert sorted(order) == list(range(N))
    assert stats.spearmanr(order, range(N)).pvalue > UNLIKELY
    x = np.asarray(random.permutation(KEY, jnd.iota((2, 50)), axis=1))
    assert (x[1] - x[0] == 50).all()


def test_bernoulli():
    x = random.bernoulli(KEY, 0.3, N, scale=2.5)
    assert (x.dtype, np.unique(x).tolist()) == (jnd.float32, [0, 2.5])
    assert_frequencies(x > 0, [0.7, 0.3])
    assert random.bernoulli(KEY, [0.0, 1.0], (100, 2)).sum(0).tolist() == [0, 100]
    assert random.uniform_to_bernoulli([0.1, 0.5, 0.9], 0.5).tolist() == [1, 0, 0]


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (2, 2, 3)])
def test_orthonormal(shape):
    q = np.asarray(random.orthonormal(KEY, shape, scale=2)).reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svdvals(q), 2, atol=1e-5)


def test_orthonormal_has_no_favourite_direction():
    q = jax.vmap(lambda key: random.orthonormal(key, (3, 3)))(random.split(KEY, 2000))
    # A coordinate of a uniform point on the sphere is uniform.
    assert stats.kstest(np.asarray(q)[:, 0, 0], "uniform", (-1, 2)).pvalue > UNLIKELY
    assert_frequencies(np.linalg.det(q) > 0, [1, 1])


def test_categorical():
    weights = np.float32([[1, 5], [2, 5], [7, 0]])
    draws = np.asarray(random.categorical(KEY, jnd.log(weights), axis=0, num=N))
    assert draws.shape == (N, 2)
    assert_frequencies(draws[:, 0], [1, 2, 7])
    assert_frequencies(draws[:, 1], [5, 5])
    assert random.categorical(KEY, weights).shape == (3, 1)
