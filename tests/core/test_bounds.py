import jax
import numpy as np
import pytest

import jnd

X = jnd.array([1.0, 2.0, 3.0])


def pick(x, i):
    return x[i]


TRANSFORMED = {
    "jit": jax.jit(lambda x, i: x[i].sum()),
    "vmap": jax.vmap(pick, (None, 0)),
    "scan": lambda x, i: jax.lax.scan(lambda total, j: (total + x[j], None), jnd.zeros(()), i)[0],
    "grad": jax.jit(jnd.grad(lambda x, i: x[i].sum())),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_checked_raises_and_otherwise_changes_nothing(name):
    f, good, bad = TRANSFORMED[name], np.int32([0, -1]), np.int32([0, 7])
    np.testing.assert_array_equal(jnd.checked(f)(X, good), f(X, good))
    with pytest.raises(IndexError, match="index 7 is out of range: it must be from -3 to 2"):
        jnd.checked(f)(X, bad)
    f(X, bad)  # The checks stay inside `checked`.


def test_checked_covers_integer_results():
    with pytest.raises(IndexError, match="index 3"):
        jnd.checked(jax.jit(pick))(jnd.arange(3), 3)


def test_checked_must_be_outermost():
    with pytest.raises(TypeError, match="outermost"):
        jax.jit(jnd.checked(pick))(X, 1)
