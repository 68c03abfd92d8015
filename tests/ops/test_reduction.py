import jax
import numpy as np
import pytest

import jnd
from tests.ops.samples import assert_same, awkward

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TOTALS = ["sum", "prod", "mean", "var", "std", "all", "any", "count_nonzero"]
CHOICES = ["max", "min", "argmax", "argmin"]
RUNNING = ["cumulative_sum", "cumulative_prod"]


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "bool"])
@pytest.mark.parametrize(
    ("shape", "axis", "keepdims"),
    [((), None, False), ((9, 4), -1, True), ((3, 1, 2), (0, 1), False), ((0, 3), 0, False)],
)
def test_against_numpy(shape, axis, keepdims, dtype):
    x = awkward(shape, dtype)
    names = TOTALS + CHOICES[: 2 if isinstance(axis, tuple) else 4] * bool(x.size)

    def run(xp, x):
        results = {n: getattr(xp, n)(x, axis=axis, keepdims=keepdims) for n in names}
        return results | {n: getattr(xp, n)(x, axis=axis) for n in RUNNING if isinstance(axis, int)}

    ours = jax.jit(lambda x: run(jnd, x))(x)
    for name, theirs in run(np, x).items():
        assert_same(ours[name], theirs, name)


def test_nan_survives_in_large_arrays():
    x = np.ones((4, 5000), np.float32)
    x[1, 2500] = np.nan
    assert_same(jnd.max(x), np.max(x))
    assert_same(jnd.min(x, 1), np.min(x, 1))
    assert_same(jnd.argmax(x, 1), np.argmax(x, 1))
    assert_same(jnd.logsumexp(x, 1), np.log(np.exp(x).sum(1)))
    assert np.isnan(jnd.linalg.vector_norm(x, ord=jnd.inf))
    assert np.isnan(jnd.array(x).softmax(1)[1]).all()


def test_half_precision_is_summed_in_float32():
    x = jnd.full(3000, 100, jnd.float16)
    assert (x.mean().item(), x.var().item(), x.mean().dtype) == (100, 0, jnd.float16)
    assert jnd.cumulative_sum(jnd.ones(1024, jnd.bfloat16))[-1].item() == 1024


@pytest.mark.parametrize("f", [jnd.sum, jnd.prod, jnd.cumulative_sum, jnd.cumulative_prod])
def test_integer_totals_do_not_wrap(f):
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        f(jnd.array([2**30, 2**30, 5]))


def test_totals_at_the_limit_fit():
    assert jnd.sum([2**30, 2**30 - 1]).item() == 2**31 - 1
    assert jnd.sum([2**30, 2**30, -(2**30)]).item() == 2**30


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("max", "amax"), ("prod", "prod"), ("logsumexp", "logsumexp"), ("cumulative_prod", "cumprod")],
)
def test_gradients_at_ties_and_zeros(ours, theirs):
    from tests.support.reference import same_as_torch, torch

    x = np.float32([[2, 2, 1], [0, 3, 0], [0, 2, 5]])
    same_as_torch(getattr(jnd, ours), getattr(torch, theirs), x, 1)


def test_gradients_stay_finite():
    assert jnd.grad(jnd.std)(jnd.ones(3)).tolist() == [0, 0, 0]
    assert jnd.grad(jnd.linalg.vector_norm)(jnd.zeros(2)).tolist() == [0, 0]
    assert jnd.grad(jnd.logsumexp)(jnd.full(2, -jnd.inf)).tolist() == [0, 0]


def test_logsumexp_far_out():
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [-np.inf, 2]])
    assert_same(jnd.logsumexp(x, 1), np.logaddexp(x[:, 0], x[:, 1]))


def test_correction():
    x = np.float32([1, 2, 4])
    for correction in (1, 1.5, 3):
        assert_same(jnd.var(x, correction=correction), np.var(x, ddof=correction))


def test_whole_array_questions():
    assert jnd.is_valid({"a": jnd.ones(2), "key": jnd.random.key(0), "n": 3, "name": "x"})
    assert not jnd.is_valid([jnd.ones(2), (np.float32([0, np.inf]),)])
    assert jnd.array_equal([1, 2], [1.0, 2.0])
    assert not jnd.array_equal([1, 1], [1])
    assert jnd.allclose([1.0], [1.000001])
    assert not jnd.allclose([jnd.nan], [jnd.nan])
