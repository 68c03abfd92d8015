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


OVERFLOWING = {
    "add": lambda x: x + x,
    "subtract": lambda x: -x - x,
    "multiply": lambda x: x * 3,
    "pow": lambda x: x**2,
    "pow of arrays": lambda x: x ** jnd.array(2),
    "square": jnd.square,
    "shift": lambda x: x << 1,
    "sum": jnd.sum,
    "prod": jnd.prod,
    "running sum": jnd.cumulative_sum,
    "matmul": lambda x: x @ x,
    "einsum": lambda x: jnd.einsum("i,i", x, x),
    "at[].add": lambda x: x.at[0].add(x[1]),
    "gradient of another input": lambda x: jnd.grad(lambda w: (w * (x + x)).sum())(1.0),
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_checked_catches_integers_that_wrap(name):
    f = jax.jit(OVERFLOWING[name])
    small, large = jnd.array([30_000, 7]), jnd.array([2**31 - 1, 2**31 - 1])
    assert jnd.array_equal(jnd.checked(f)(small), f(small))
    with pytest.raises(OverflowError, match=r"does not fit in int32.*jax_enable_x64"):
        jnd.checked(f)(large)


def test_checked_knows_the_exact_limits():
    add = jnd.checked(jnd.add)
    assert add(jnd.array(2**31 - 2), 1) == 2**31 - 1
    assert add(jnd.array(254, jnd.uint8), 1) == 255
    for x in (jnd.array(2**31 - 1), jnd.array(255, jnd.uint8)):
        with pytest.raises(OverflowError, match=f"add: the result does not fit in {x.dtype}"):
            add(x, 1)
    with pytest.raises(OverflowError, match="negative"):
        jnd.checked(jnd.negative)(jnd.array(-128, jnd.int8))
