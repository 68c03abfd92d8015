"""Each function in `everyday.py` against its namesake: eagerly, under `jit` and under `vmap`."""

import functools
import operator

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

import jnd
from tests.ops import everyday
from tests.ops.everyday import N, X
from tests.ops.samples import assert_same
from tests.support.transforms import check_transforms


def each(calls):
    return pytest.mark.parametrize(("name", "args", "kwargs"), calls, ids=[c[0] for c in calls])


def leaves(result):
    many = isinstance(result, list | tuple)
    return [x for part in result for x in leaves(part)] if many else [result]


def compare(module, name, args, kwargs, expected, traced=True):
    f = operator.attrgetter(name)(module)
    for ours, theirs in zip(leaves(f(*args, **kwargs)), leaves(expected), strict=True):
        assert_same(ours, theirs, name, tol=1e-4)
    if traced:
        check_transforms(f, *args, **kwargs)


@each(everyday.NUMPY + everyday.NUMPY_EAGER)
def test_as_numpy(name, args, kwargs):
    traced = name not in [c[0] for c in everyday.NUMPY_EAGER]
    compare(jnd, name, args, kwargs, operator.attrgetter(name)(np)(*args, **kwargs), traced)


@each(everyday.SCIPY)
def test_as_scipy(name, args, kwargs):
    compare(jnd.special, name, args, kwargs, getattr(scipy.special, name)(*args, **kwargs))


@each(everyday.TORCH)
def test_as_torch(name, args, kwargs):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in args]
    compare(jnd, name, args, kwargs, operator.attrgetter(name)(torch)(*tensors, **kwargs))


@each(everyday.LAX)
def test_as_lax(name, args, kwargs):
    compare(jnd, name, args, kwargs, getattr(jax.lax, name)(*args, **kwargs))


@pytest.mark.parametrize("name", everyday.SAMPLERS)
def test_sampler(name):
    parameters, theirs, settings = everyday.SAMPLERS[name]
    keys = jax.random.split(jax.random.key(0))
    draws = jax.jit(jax.vmap(lambda key: getattr(jnd.random, name)(key, *parameters, (2000,))))(
        keys
    )
    assert isinstance(draws, jnd.NDArray)
    values = np.asarray(draws).reshape(4000, -1)[:, 0]
    points = np.unique(values)[::-1][:: max(len(np.unique(values)) // 20, 1)]
    expected = getattr(scipy.stats, theirs)(*settings).cdf(points + (name == "rademacher"))
    np.testing.assert_allclose((values[:, None] <= points).mean(0), expected, atol=0.03)


def test_other_names_are_the_same_functions():
    for name in jnd.__all__:
        f = getattr(jnd, name)
        if callable(f) and getattr(f, "__name__", name) != name and hasattr(np, name):
            theirs = getattr(np, name), getattr(np, f.__name__)
            args = [[N, N]] if name == "concatenate" else [N] * getattr(theirs[0], "nin", 1)
            with np.errstate(all="ignore"):
                np.testing.assert_array_equal(*(g(*args) for g in theirs), name)


def test_put_along_axis():
    np.put_along_axis(expected := X.copy(), N[:, :1], 9, 1)
    compare(jnd, "put_along_axis", (X, N[:, :1], 9, 1), {}, expected)


def test_a_given_size_works_under_jit():
    assert jax.jit(functools.partial(jnd.bincount, length=4))(N[0]).tolist() == [1, 1, 2, 0]
    assert jax.jit(functools.partial(jnd.unique, size=4, fill_value=9))(N).tolist() == [0, 1, 2, 9]
    assert jax.jit(functools.partial(jnd.flatnonzero, size=2))(N).tolist() == [0, 2]


def test_a_block_out_of_range_is_never_moved_in_silence():
    read = jax.jit(lambda x, i: jnd.dynamic_slice_in_dim(x, i, 2))
    write = jax.jit(lambda x, i: jnd.dynamic_update_slice_in_dim(x, x[:2] + 1, i, 0))
    for start in (2, -1, -4):
        assert jnd.isnan(read(X, start)).all() and jnd.isnan(write(X, start)).sum() == 8
        assert write(N, start).tolist() == N.tolist()
        for f in (read.__wrapped__, write.__wrapped__, jnd.checked(read), jnd.checked(write)):
            with pytest.raises(IndexError, match="out of range"):
                f(X, start)


def test_quantiles_of_awkward_values():
    assert jnd.median([1.0, jnd.inf, jnd.inf]) == jnd.inf == jnd.median([jnd.inf, jnd.inf])
    assert jnd.isnan(jnd.median(jnd.zeros(0))) and jnd.isnan(jnd.nanmedian([jnd.nan]))
    assert jnd.median(jnd.array([60_000, 60_000], jnd.float16)) == 60_000
    assert jnd.grad(jnd.median)(jnd.array([5.0, 1.0, 2.0])).tolist() == [0, 0, 1]


KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: jnd.quantile(X, 50), "q must be from 0 to 1"),
        (lambda: jnd.percentile(X, 150), "q must be from 0 to 100"),
        (lambda: jnd.bincount([1, -1]), "values from 0"),
        (lambda: jnd.bincount([5], length=3), "values from 0 to 2"),
        (lambda: jax.jit(jnd.bincount)(N[0]), "pass length="),
        (lambda: jax.jit(jnd.unique)(N), "size="),
        (lambda: jnd.histogram([jnd.nan]), "finite range="),
        (lambda: jnd.histogram(X, [2, 1]), "edges that rise"),
        (lambda: jnd.nanargmax([jnd.nan]), "nothing but NaN"),
        (lambda: jnd.split(X, 2), "array_split"),
        (lambda: jnd.gather(X, 0, N + 1), "3 is out of range"),
        (lambda: jnd.gather(X[:1], 1, N), "larger than x"),
        (lambda: jnd.masked_fill(N, N > 0, 0.5), "cannot be stored exactly"),
        (lambda: jnd.masked_fill(X, N, 0), "booleans"),
        (lambda: jnd.unravel_index(6, (2, 3)), "out of range"),
        (lambda: jax.jit(lambda i: jnd.array(X)[i : i + 1])(0), "dynamic_slice_in_dim"),
        (lambda: jnd.random.gamma(KEY, -1.0), "a must be above 0"),
        (lambda: jnd.random.choice(KEY, 2, 2, False, [1, 0]), "too few values"),
    ],
)
def test_mistakes(call, cause):
    with pytest.raises((ValueError, TypeError, IndexError), match=cause):
        call()
