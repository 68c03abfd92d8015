"""Signed arithmetic gives NumPy's 64-bit answer, or raises."""

import jax
import numpy as np
import pytest

import jnd

OPS = {
    "add": lambda xp, x: x + x,
    "midpoint": lambda xp, x: (x[0] + x[1]) // 2,
    "subtract": lambda xp, x: -x - x,
    "multiply": lambda xp, x: x * 1_000_003 % 997,
    "reflected": lambda xp, x: 3 * x,
    "pow": lambda xp, x: x**2,
    "pow of arrays": lambda xp, x: x ** xp.asarray(2),
    "square": lambda xp, x: xp.square(x),
    "shift": lambda xp, x: x << 2,
    "lcm": lambda xp, x: xp.lcm(x, x - 1),
    "sum": lambda xp, x: x.sum(),
    "prod": lambda xp, x: x.prod(),
    "cumsum": lambda xp, x: xp.cumsum(x),
    "diff": lambda xp, x: xp.diff(x * xp.asarray([1, -1])),
    "ptp": lambda xp, x: xp.ptp(x * xp.asarray([1, -1])),
    "matmul": lambda xp, x: x @ x,
    "outer": lambda xp, x: xp.outer(x, x),
    "kron": lambda xp, x: xp.kron(x, x),
    "einsum": lambda xp, x: xp.einsum("i,i", x, x),
    "matrix_power": lambda xp, x: xp.linalg.matrix_power(xp.diag(x), 2),
}


@pytest.mark.parametrize("name", OPS)
def test_eager_arithmetic_is_right_or_raises(name):
    f, small = OPS[name], np.array([2000, 7])
    np.testing.assert_array_equal(f(jnd, jnd.asarray(small)), f(np, small))
    with pytest.raises(OverflowError, match=r"does not fit in int32.*jax_enable_x64"):
        f(jnd, jnd.asarray([1_700_000_000, 1_700_000_100]))


def test_updates_and_the_least_integer():
    with pytest.raises(OverflowError, match=r"at\[\].add"):
        jnd.array([2**30]).at[np.zeros(2, int)].add(2**29)
    with pytest.raises(OverflowError, match="abs"):
        abs(jnd.array(-128, jnd.int8))


def test_products_near_the_limit():
    rng = np.random.default_rng(0)
    for a in rng.integers(2, 2**16, 20).tolist():
        b = (2**31 - 1) // a
        assert (jnd.array(a) * b).item() == a * b
        with pytest.raises(OverflowError):
            jnd.array(a) * (b + 1)


def test_unsigned_integers_wrap_as_in_numpy():
    x = np.uint32([4_000_000_000, 5])
    np.testing.assert_array_equal(jnd.asarray(x) * 2_654_435_761, x * np.uint32(2_654_435_761))


@pytest.mark.parametrize("transform", [jax.jit, lambda f: lambda x: jax.vmap(f)(x[None])[0]])
def test_a_compiled_sum_of_narrow_integers_is_right_or_raises(transform):
    total = transform(jnd.sum)
    assert total(np.full(70_000, 30_000, np.int16)) == 2_100_000_000
    with pytest.raises(
        (OverflowError, ValueError, jax.errors.JaxRuntimeError), match="does not fit"
    ):
        total(np.full(70_000, 32_000, np.int16)).block_until_ready()
