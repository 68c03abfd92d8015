"""An index out of range gets out of a program of jnd's own, through every transform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jnd
import jnd.nn.functional as F
from jnd._core.faults import check_fault, first_fault
from jnd._core.programs import Program
from jnd.io._programs.aten import wide

TABLE = jnd.array([5, 6, 7])
GOOD, BAD = np.int32([[2, 0], [1, 1]]), np.int32([[2, 0], [9, 1]])


def watched(f, *args):
    result, fault = Program(lambda *args: (f(*args), first_fault()))(*args)
    check_fault(fault)
    return result


def read(i):
    return TABLE[i].data


@jax.custom_vjp
def with_rule(w, i):
    return w * read(i)


with_rule.defvjp(lambda w, i: (with_rule(w, i), None), lambda _, g: (g.sum(), None))


def scanned(i, w=1):
    return lax.scan(lambda c, j: (c + w * read(j).sum(), c), 0 * w, i, reverse=True)[0]


TRANSFORMED = {
    "jit": jax.jit(read),
    "vmap": jax.vmap(jax.vmap(read), 1),
    "vmap of another array": lambda i: jax.vmap(lambda w: w * read(i))(jnp.ones(3)),
    "scan": lambda i: lax.scan(lambda c, j: (c + read(j), c), jnp.zeros(2, int), i, reverse=True),
    "map in a vmap": jax.vmap(lambda i: lax.map(read, i)),
    "cond": lambda i: lax.cond(i[0, 0] > 0, read, lambda i: i, i),
    "while": lambda i: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + read(i[c[0]])), (0, jnp.zeros(2, int))
    ),
    "a while's test": lambda i: lax.while_loop(lambda n: n < read(i[1, 0]), lambda n: n + 1, 0),
    "a saved model's int64": lambda i: wide.call(lambda: read(i.astype(jnp.int64))),
    "custom rule": lambda i: with_rule(2.0, i),
    "grad of a scan": lambda i: jax.value_and_grad(lambda w: scanned(i, w))(2.0),
    "grad of a remat": lambda i: jax.value_and_grad(
        jax.checkpoint(lambda w: (w * F.one_hot(i, 3).data).sum())
    )(2.0),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transforms(name):
    f = TRANSFORMED[name]
    jax.tree.map(np.testing.assert_array_equal, watched(f, GOOD), jax.jit(f)(GOOD))
    with pytest.raises(IndexError, match=r"index 9 is out of range: it must be from .* to 2"):
        watched(f, BAD)


def test_what_does_not_run_is_no_fault():
    assert watched(lambda i: lax.cond(i < 3, read, lambda i: i, i), np.int32(9)) == 9

    def count(n):  # A lane that has ended goes on to read index 3.
        return lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, read(c[0])), (n - 1, 0))[1]

    assert watched(jax.vmap(count), np.int32([1, 3])).tolist() == [5, 7]


OPS = {
    "take": lambda i: jnd.take(TABLE, i),
    "gather": lambda i: jnd.gather(TABLE, 0, i[1]),
    "scatter": lambda i: jnd.scatter(TABLE, 0, i[1], 1),
    "at[].add": lambda i: TABLE.at[i].add(1),
    "dynamic_slice": lambda i: jnd.dynamic_slice(TABLE, [i[1, 0]], [1]),
    "unravel_index": lambda i: jnd.unravel_index(i, (3, 1)),
    "bincount": lambda i: jnd.bincount(i[1], length=3),
    "embedding": lambda i: F.embedding(i, jnd.ones((3, 2))).argmax(-1),
    "offsets": lambda i: F.embedding_bag(np.int32([0, 1]), jnd.ones((3, 2)), i[:, 0].at[0].set(0)),
    "accuracy": lambda i: jnd.training.accuracy(jnd.ones((2, 3)), i[1]),
}


@pytest.mark.parametrize("name", OPS)
def test_ops_whose_result_cannot_show_it(name):
    with pytest.raises(IndexError, match=" 9 is out of range"):
        watched(OPS[name], BAD)


@pytest.mark.parametrize("index", [np.int8(-100), np.uint8(200), np.uint32(2**32 - 1), -(2**30)])
def test_the_first_fault_is_named_with_its_value(index):
    with pytest.raises(IndexError, match=f"index {index} is out of range: it must be from -3"):
        watched(lambda i, j: (read(i), F.one_hot(j, 2)), np.asarray(index), 7)
