"""Creation, shapes, structure and products, against NumPy."""

import jax
import numpy as np
import pytest

import jnd
from tests.ops.samples import assert_same, awkward


def dilated(x, n):
    y = np.zeros((*x.shape[:-2], *(max(L + (L - 1) * n, 0) for L in x.shape[-2:])), x.dtype)
    y[..., :: n + 1, :: n + 1] = x
    return y


# Each takes an array of rank 3.
PAIRS = {
    "reshape": (lambda x: x.reshape(x.shape[::-1]), lambda x: x.reshape(x.shape[::-1])),
    "flatten": (lambda x: x.flatten(1), lambda x: x.reshape(len(x), x.shape[1] * x.shape[2])),
    "permute": (lambda x: x.permute(-1, 0, 1), lambda x: x.transpose(2, 0, 1)),
    "transpose": (lambda x: x.transpose(0, 1).T.mT, lambda x: x.swapaxes(0, 1).T.mT),
    "expand": (
        lambda x: x[:, None].expand(2, -1, 3, -1, -1),
        lambda x: np.stack([np.stack([x] * 3, 1)] * 2),
    ),
    "squeeze": (lambda x: x.unsqueeze(-1).squeeze(), np.squeeze),
    "expand_dims": (lambda x: jnd.expand_dims(x, (0, -1)), lambda x: x[None, ..., None]),
    "shrink": (lambda x: x.shrink(None, (-1, -1), (1, 1)), lambda x: x[..., 1:2]),
    "exact": (lambda x: x.shrink(None, None, (1, 1), exact=True), lambda x: x[..., 1:1]),
    "pad": (
        lambda x: x.pad((0, 1), (2, 0), (1, 1), value=1),
        lambda x: np.pad(x, [(0, 1), (2, 0), (1, 1)], constant_values=1),
    ),
    "dilate": (lambda x: x.dilate(2), lambda x: dilated(x, 2)),
    "kernel_rot": (jnd.kernel_rot, lambda x: x[..., ::-1, ::-1]),
    "tile": (lambda x: x.tile((2, 3)), lambda x: np.tile(x, (2, 3))),
    "repeat": (
        lambda x: jnd.repeat(x[..., :2], [0, 3], -1),
        lambda x: np.repeat(x[..., :2], [0, 3], -1),
    ),
    "roll": (lambda x: x.roll((1, -4), (0, 2)), lambda x: np.roll(x, (1, -4), (0, 2))),
    "unstack": (lambda x: jnd.stack(x.unstack(-1), 1), lambda x: x.mT),
    "concat": (
        lambda x: jnd.concat([x, x.triu(1)], -1),
        lambda x: np.concat([x, np.triu(x, 1)], -1),
    ),
}


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 3, 4), "float32"), ((1, 1, 2), "bool"), ((2, 0, 3), "uint8"), ((3, 1, 2), "complex64")],
)
def test_against_numpy(shape, dtype):
    x = awkward(shape, dtype)
    results = jax.jit(lambda x: {name: f(x) for name, (f, _) in PAIRS.items()})(jnd.array(x))
    for name, (_, f) in PAIRS.items():
        assert_same(results[name], f(x), name)


def test_squeeze_to_drops_the_leftmost():
    x = jnd.zeros((1, 2, 1, 3, 1))
    assert [x.squeeze_to(r).shape for r in (5, 3, 2, 1)] == [x.shape, (2, 3, 1), (2, 3), (6,)]


def test_products():
    rng = np.random.default_rng(0)
    a, b = rng.random((2, 3, 4), np.float32), rng.random((4, 3), np.float32)
    assert_same(jnd.array(a) @ b, a @ b)
    assert_same(jnd.matvec(a, b[:, 0]), a @ b[:, 0])
    assert_same(jnd.outer(a, b), np.multiply.outer(a, b))
    assert_same(jnd.contract(a, b, 1, -1), np.einsum("ijk,lj->ikl", a, b))
    assert_same(jnd.einsum("ijk,kj->i", a, b), np.einsum("ijk,kj->i", a, b))
    assert_same(jnd.sum_masked(a, (True, False, True)), a.sum((0, 2), keepdims=True))


def test_linear_algebra_reads_one_triangle_and_reports_failure():
    x = np.float32([[4, 99], [1, 3]])
    assert_same(jnd.linalg.cholesky(x), np.linalg.cholesky(x))
    assert_same(jnd.linalg.eigvalsh(x), np.linalg.eigvalsh(x))
    assert jnd.linalg.matrix_rank(np.diag(np.float32([1e-3, 1e-5, 0])), rtol=1e-3).item() == 2
    for f in (jnd.linalg.cholesky, jnd.linalg.inv, lambda x: jnd.linalg.solve(x, [1.0, 2.0])):
        with pytest.raises(np.linalg.LinAlgError):
            f(jnd.ones((2, 2)))
