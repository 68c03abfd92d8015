import pickle

import jax
import numpy as np
import pytest

import jnd
from tests.ops.samples import assert_same

MASK = np.array([[1, 0, 0, 1], [1, 1, 1, 1], [0, 0, 1, 0]], bool)
CLEAN = np.float32([[9, 2, 2, -9], [1, 2, 3, 4], [-1, 5, 7, 3]])
DATA = np.where(MASK, np.float32([np.nan, np.inf, np.nan, -np.inf]), CLEAN)
OURS, THEIRS = jnd.Masked(DATA, MASK), np.ma.array(CLEAN, mask=MASK)


@pytest.mark.parametrize("name", ["sum", "mean", "var", "min", "max", "argmax", "argmin", "count"])
@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (1, True)])
def test_reductions(name, axis, keepdims):
    def reduce(m):
        return getattr(m, name)(axis=axis, keepdims=keepdims)

    expected = np.ma.filled(reduce(THEIRS), 0 if name == "sum" else np.nan)
    assert_same(jax.jit(reduce)(OURS), expected)


def test_softmax():
    weights = np.exp(THEIRS)
    assert_same(OURS.softmax(), (weights / weights.sum(1, keepdims=True)).filled(0))


@pytest.mark.parametrize(
    "f",
    [
        lambda m: m[1:, ::-2],
        lambda m: m[[2, 0]].reshape(4, 2).T,
        lambda m: (1 - m * 2).copy(),
        lambda m: -abs(m) / m[0],
        lambda m: np.ones((2, 1, 4), np.float32) + m**2,
        lambda m: m > 2,
    ],
)
def test_the_mask_follows(f):
    ours, theirs = f(OURS), f(THEIRS)
    assert_same(ours.mask, theirs.mask)
    assert_same(ours.filled(1), theirs.filled(1))


def test_what_is_hidden_reaches_no_gradient():
    def loss(data, weight):
        m = weight * jnd.Masked(data, MASK) ** 2 / weight[::-1]
        rows = m.sum(1) + m.mean(1) + m.var(1) + m.min(1) + m.max(1) + m.softmax()[:, 1]
        return rows[0] + rows[2]

    gradient = jax.jit(jnd.grad(loss, (0, 1)))
    weight = jnd.array([1.0, 2.0, 3.0, 4.0])
    dirty, clean = gradient(DATA, weight), gradient(CLEAN, weight)
    assert jnd.is_valid(dirty)
    assert not dirty[0][MASK].any()
    assert dirty[0][~MASK].all()
    jax.tree.map(np.testing.assert_array_equal, dirty, clean)


def test_integers_and_visible_extremes():
    m = jnd.Masked(np.uint8([7, 0, 200, 200]), [True, False, False, False])
    assert [f().item() for f in (m.min, m.max, m.sum, m.argmin, m.argmax)] == [0, 200, 400, 1, 2]
    assert jnd.Masked([1.0, -jnd.inf], [True, False]).argmax().item() == 1


def test_it_is_a_pytree():
    from flax import serialization

    assert_same(jax.vmap(jnd.Masked.count)(OURS), THEIRS.count(1))
    restored = serialization.from_bytes(OURS, serialization.to_bytes(OURS))
    for copy in (jnd.copy(OURS), pickle.loads(pickle.dumps(OURS)), restored):
        assert_same(copy.mask, MASK)
        assert_same(copy.data, DATA)


def test_reductions_take_torchs_keywords():
    m = jnd.Masked([[1.0, 9.0], [3.0, 5.0]], [[False, True], [False, False]])
    assert m.mean(dim=1, keepdim=True).tolist() == [[1], [4]]
