import jax
import numpy as np
import pytest

import jnd
from jnd.training import batches
from tests.training.runs import LABELS, ROWS, start


@pytest.mark.parametrize("length, size", [(10, 4), (8, 4), (3, 5), (1, 1), (9, 8)])
def test_each_sample_comes_once_in_batches_of_one_shape(length, size):
    data = (jnd.arange(length), {"double": 2 * np.arange(length)})
    epoch = list(batches(data, size, key=jnd.random.key(0)))
    assert {batch.arrays[0].shape for batch in epoch} == {(min(size, length),)}
    assert sorted(x for b in epoch for x in b.arrays[0][: b.count]) == list(range(length))
    assert all((b.arrays[1]["double"] == 2 * b.arrays[0]).all() for b in epoch)


def test_batches_unpack_at_their_true_size():
    data = np.arange(10), np.arange(20).reshape(10, 2)
    assert [(x.tolist(), y.shape) for x, y in batches(data, 4)][-1] == ([8, 9], (2, 2))
    total = jax.jit(lambda batch: batch[0].sum() + len(batch))
    assert [total(batch) for batch in batches(data, 5)] == [12, 37]
    with pytest.raises(TypeError, match="Unpack it before the call"):
        total(next(batches(data, 4)))


def test_a_scan_over_stacked_batches_is_the_loop_over_them():
    step, epoch = jnd.training.make_step(), list(batches((ROWS, LABELS), 8))
    stacked = jax.tree.map(lambda *each: np.stack(each), *epoch)
    got, _ = jax.lax.scan(step, start(), stacked)
    want = start()
    for batch in epoch:
        want, _ = step(want, tuple(batch))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, want)


def test_a_dict_comes_as_a_dict_in_its_order():
    last = list(batches({"z": np.arange(10), "a": jnd.arange(10)}, 4))[-1]
    assert [(name, x.tolist()) for name, x in last.items()] == [("z", [8, 9]), ("a", [8, 9])]
    assert list(jax.jit(lambda batch: batch)(last)) == ["z", "a"]


def test_the_key_decides_the_order():
    def order(key):
        return next(batches((np.arange(50),), 50, key=key)).arrays[0].tolist()

    assert order(None) == list(range(50))
    assert order(None) != order(jnd.random.key(0)) != order(jnd.random.key(1))
    assert order(jnd.random.key(0)) == order(jnd.random.key(0))


@pytest.mark.parametrize(
    "data, size, error, text",
    [
        ((np.zeros(3), np.zeros(4)), 2, ValueError, "one row a sample"),
        ((np.zeros(0),), 2, ValueError, "no samples"),
        ((np.zeros(3),), 0, ValueError, "batch_size=0"),
        (np.zeros(3), 2, TypeError, "tuple such as"),
        ((np.array([2**40]),), 1, OverflowError, "jax_enable_x64"),
    ],
)
def test_bad_data(data, size, error, text):
    with pytest.raises(error, match=text):
        batches(data, size)
