import jax
import numpy as np
import pytest

import jnd
from tests.ops.samples import assert_same, awkward


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "uint8", "bool"])
@pytest.mark.parametrize(("shape", "axis"), [((4, 40), -1), ((7, 1), 0), ((2, 0), 1)])
def test_order_with_ties_and_nan(shape, axis, dtype):
    x = awkward(shape, dtype)
    ranks = np.unique(x, return_inverse=True)[1].reshape(shape)
    k = (shape[axis] + 1) // 2

    @jax.jit
    def run(x):
        return [
            (
                jnd.sort(x, axis, descending=d),
                jnd.argsort(x, axis, descending=d),
                *jnd.topk(x, k, axis, d),
            )
            for d in (False, True)
        ]

    for sign, results in zip((1, -1), run(x), strict=True):
        order = np.argsort(sign * ranks, axis, stable=True)
        values = np.take_along_axis(x, order, axis)
        expected = values, order, values.take(range(k), axis), order.take(range(k), axis)
        for ours, theirs in zip(results, expected, strict=True):
            assert_same(ours, theirs)


def test_sets_and_searches():
    x, y = awkward((3, 5), "int32"), awkward((6,), "int32")
    for name in ("unique_all", "unique_counts", "unique_inverse"):
        ours, theirs = getattr(jnd, name)(x), getattr(np, name)(x)
        for field in theirs._fields:
            assert_same(getattr(ours, field), getattr(np.unique_all(x), field), name)
    assert_same(jnd.unique_values(x), np.unique(x))
    assert_same(jnd.stack(jnd.nonzero(x)), np.nonzero(x))
    assert_same(jnd.isin(x, y, invert=True), np.isin(x, y, invert=True))
    order = np.argsort(y)
    assert_same(jnd.searchsorted(y, x, "right", order), np.searchsorted(y, x, "right", order))
