import jax
import numpy as np
import pytest

import jnd
from tests.ops.samples import assert_same

A = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
X = jnd.array(A)
S = np.s_
INDICES = [
    *(S[-1], S[1, -3, 3], S[..., 2], S[:, None, ::-2], S[5:9], S[()], S[True], S[[]]),
    *(S[[1, 0], :, [3, -4]], S[:, [[0], [2]], [1, 2]], S[A > 20], S[A[..., 0] > 9, 3]),
    *(S[:, [True, False, True]], S[np.int64(1), np.uint8([2, 0])]),
]


@pytest.mark.parametrize("index", INDICES, ids=range(len(INDICES)))
def test_reads_and_writes_as_numpy(index):
    assert_same(X[index], A[index])
    expected = A.copy()
    expected[index] = -1
    assert_same(X.at[index].set(-1), expected)
    assert_same(X, A)


@pytest.mark.parametrize(
    ("method", "ufunc"),
    [
        ("add", np.add),
        ("subtract", np.subtract),
        ("multiply", np.multiply),
        ("min", np.minimum),
        ("max", np.maximum),
    ],
)
def test_updates_accumulate(method, ufunc):
    x, index, values = np.float32([1, 5, 3]), [1, 1, -1], np.float32([2, 7, 4])
    ours = getattr(jnd.array(x).at[jnd.array(index)], method)(values)
    ufunc.at(x, index, values)
    assert_same(ours, x)


@pytest.mark.parametrize(
    "index",
    [
        S[2],
        S[-3],
        S[..., 4],
        S[None, 0, 3],
        S[[0, 2]],
        S[A[..., 0] > 9, 4],
        S[0, 0, 0, 0],
        S[2**40],
        S[[True]],
        S[:, jnd.array([-4])],
    ],
    ids=range(10),
)
def test_a_concrete_index_out_of_range_raises(index):
    for use in (lambda x: x[index], lambda x: x.at[index].add(1)):
        for run in (use, jax.jit(use)):
            with pytest.raises(IndexError):
                run(X)


V = jnd.array([1.0, 2.0, 3.0])
BY_INDEX = {
    "getitem": lambda i: V[i],
    "column": lambda i: X[0, i, 1:],
    "set": lambda i: V.at[i].set(9),
    "add": lambda i: V.at[i].add(9),
    "take": lambda i: jnd.take(V, i),
    "take_along_axis": lambda i: jnd.take_along_axis(V, [i]),
    "take_flat": lambda i: jnd.take_flat(V, i),
    "put_flat": lambda i: jnd.put_flat(V, i, 9),
    "batch_elem": lambda i: jnd.batch_elem(V, i),
    "swap": lambda i: jnd.swap(V, 0, i),
    "copy_into": lambda i: jnd.copy_into(V, jnd.zeros(1), (i,)),
    "Masked": lambda i: jnd.Masked(V, False)[i].filled(0),
}


@pytest.mark.parametrize("name", BY_INDEX)
def test_nothing_is_clamped(name):
    f = BY_INDEX[name]
    jitted = jax.jit(f)
    assert_same(jitted(2), f(2))
    for bad in (3, -4):
        assert np.isnan(jitted(bad)).all()
        with pytest.raises(IndexError):
            f(bad)
        with pytest.raises(IndexError):
            jax.jit(lambda: f(bad))()  # noqa: B023
    with pytest.raises(IndexError, match="3 is out of range"):
        jnd.checked(jitted)(3)


def test_only_the_elements_out_of_range_are_nan():
    assert_same(
        jax.jit(lambda i: V[i])(np.int32([0, 3, -1, -4])), np.float32([1, np.nan, 3, np.nan])
    )
    assert np.isnan(jax.jit(lambda i: V[i])(np.uint32(2**32 - 1)))
    assert jax.jit(lambda i: jnd.iota(300)[i])(np.int8(-1)).item() == 299


def test_a_traced_mask_takes_one_value():
    assert jax.jit(lambda x: x.at[x > 1].multiply(10))(V).tolist() == [1, 20, 30]


def test_stored_values_must_fit():
    x = jnd.zeros(2, jnd.uint8)
    assert x.at[0].set(2.0).at[1].set(jnd.array(255)).tolist() == [2, 255]
    with pytest.raises(TypeError, match="cannot be stored exactly in uint8"):
        x.at[0].set(0.5)
    with pytest.raises(OverflowError, match="256 does not fit in uint8"):
        x.at[0].set(256)
    with pytest.raises(TypeError, match="cannot be stored exactly"):
        jax.jit(x.at[0].set)(np.float32(1))


def test_elements():
    assert jnd.take_flat(X, 13).item() == 13
    assert jnd.put_flat(X, 0, jnd.take_flat(X, -1))[0, 0, 0].item() == 23
    assert_same(jnd.batch_elem(A[:1], 7), A[0])
    assert_same(jnd.swap(X, 0, -1, axis=1), A[:, ::-1])
    expected = A.copy()
    expected[1:, 1:3, 2:] = 0
    assert_same(jnd.copy_into(X, jnd.zeros((1, 2, 2)), (1, 1, 2)), expected)
    assert [row.tolist() for row in X] == A.tolist()
