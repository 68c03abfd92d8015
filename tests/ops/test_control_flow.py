"""Loops and branches over both kinds of array, against Python's own."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jnd
from jnd import nn

X = np.float32([[1, -2], [3, 4], [-9, 1]])
KINDS = list(itertools.product([jnd.asarray, jnp.asarray], repeat=2))


@pytest.mark.parametrize("first, later", KINDS)
def test_a_carry_keeps_its_kind(first, later):
    @jax.jit
    def loops(x):
        start = {"sum": first(jnp.zeros(2))}
        scanned, ys = jnd.scan(lambda c, row: ({"sum": later(row + c["sum"])}, 2 * row), start, x)
        counted = jnd.fori_loop(
            0, jnd.array(3), lambda i, c: {"sum": later(x[i] + c["sum"])}, start
        )
        doubled = jnd.while_loop(lambda c: later(c.sum() < 50), lambda c: later(2 * c), first(x[1]))
        return scanned["sum"], counted["sum"], doubled, ys

    *results, ys = loops(jnd.array(X))
    assert {type(y) for y in results} == {type(first(X))}
    np.testing.assert_array_equal(results, [X.sum(0), X.sum(0), 8 * X[1]])
    np.testing.assert_array_equal(ys, 2 * X)


@pytest.mark.parametrize("first, second", KINDS)
def test_branches_may_differ_in_kind(first, second):
    def f(x):
        return jnd.cond(x.sum() > 0, lambda x: first(3 * x), lambda x: second(-x), x)

    y = jax.jit(jax.vmap(f))(jnd.array(X))
    assert isinstance(y, jnd.NDArray) == (jnd.asarray in (first, second))
    np.testing.assert_array_equal(y, np.where(X.sum(1, keepdims=True) > 0, 3 * X, -X))
    assert jnd.grad(lambda x: f(x).sum())(jnd.array(X[1])).tolist() == [3, 3]


def test_a_model_may_be_carried():
    xs = jnd.array(np.stack([X, 2 * X]))
    norm, _ = jnd.scan(
        lambda norm, x: nn.train(norm, x)[::-1], nn.BatchNorm1d(2, momentum=None), xs
    )
    np.testing.assert_allclose(norm.running_mean, 1.5 * X.mean(0), rtol=1e-6)
    with pytest.raises(TypeError, match="the carry and an output"):
        jnd.scan(lambda total, x: total, 0, xs)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: lax.while_loop(lambda c: c.sum() < 9, lambda c: c + 1, x),
        lambda x: lax.scan(lambda c, row: (row + c, None), jnp.zeros(2), x),
    ],
)
def test_in_a_layer_the_error_of_a_loop_names_the_fix(f):
    with pytest.raises(TypeError, match=r"`x\.data`, or use jnd\.scan"):
        nn.Sequential(f)(jnd.array(X))


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="this JAX tries to convert the array")
@pytest.mark.parametrize("f", [jax.nn.sigmoid, lambda x: lax.top_k(x, 1), jax.grad(jnd.sum)])
def test_what_takes_only_bare_arrays_names_the_fix(f):
    with pytest.raises(ValueError, match=r"`x\.data`"):
        f(jnd.array(X))


def test_numpy_reads_the_shape_of_a_traced_array():
    def sizes(x):
        return np.ndim(x), np.shape(x), np.size(x, 1)

    assert jax.jit(sizes)(jnd.array(X)) == sizes(X)


@pytest.mark.parametrize("order", "CF")
def test_the_methods_take_numpys_order(order):
    x = jnd.array(X)
    np.testing.assert_array_equal(jnp.reshape(x, (2, 3), order), X.reshape(2, 3, order=order))
    np.testing.assert_array_equal([x.ravel(order), x.flatten(order=order)], [X.ravel(order)] * 2)
