"""Each CPU form against the plain one, under every kind of derivative."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jnd._kernels import conv, dense, norm, pool, winograd
from jnd._kernels.sparse import sparse_einsum
from jnd._kernels.window import Window


@pytest.fixture(autouse=True)
def small_jobs_take_the_cpu_forms(monkeypatch):
    monkeypatch.setattr(winograd, "_MIN_WIDTH", 1)
    monkeypatch.setattr(winograd, "_MIN_WORK", 0)
    monkeypatch.setattr(dense, "_LITTLE_WORK", 0)


def window(size, stride=1, padding=0, dilation=1, dims=2):
    return Window(
        (size,) * dims, (stride,) * dims, ((padding, padding),) * dims, (dilation,) * dims
    )


def convolution(x, outputs, window, groups=1):
    shapes = [x, (outputs, x[1] // groups, *window.size), (outputs,)]
    forms = (conv.conv, conv.plain_conv)
    return *(lambda *arrays, f=f: f(*arrays, window, groups) for f in forms), shapes


def max_pool(x, window):
    return *(lambda x, f=f: f(x, window) for f in (pool.max_pool, pool.plain_max_pool)), [x]


def batch_norm(x):
    forms = (norm.batch_norm, norm.plain_batch_norm)
    return *(lambda *arrays, f=f: f(*arrays, 1e-5) for f in forms), [x, x[1:2], x[1:2]]


CASES = {
    "pointwise": convolution((2, 16, 6, 7), 4, window(1, 2)),
    "depthwise": convolution((2, 3, 7, 6), 6, window(3, 2, 1), groups=3),
    "depthwise, stride 1": convolution((2, 3, 7, 6), 3, window(3, 1, 1), groups=3),
    "strided, dilated depthwise": convolution((1, 3, 9), 3, window(3, 3, 5, 2, dims=1), groups=3),
    "dilated patches": convolution((2, 16, 9, 8), 32, window(3, 2, 1, 2)),
    "dilated depthwise": convolution((2, 3, 9), 3, window(3, 1, 2, 2, dims=1), groups=3),
    "narrow": convolution((2, 3, 9, 8), 4, window(5, 2, 2)),
    "few channels": convolution((2, 3, 10, 11), 64, window(4, 2, 2)),
    "grouped": convolution((2, 4, 6, 7), 6, window(3), groups=2),
    "patches": convolution((3, 16, 9, 8), 32, window(3, 2, 1)),
    "few patches": convolution((1, 16, 4, 5), 96, window(3, 1, 1)),
    "stride past the window": convolution((2, 16, 9, 8), 4, window(2, 3)),
    "large window": convolution((2, 16, 7, 6), 4, window(5, 1, 2)),
    "patches in pieces": convolution((6, 16, 65, 64), 2, window(4, 1, 1)),
    "patches 3d": convolution((2, 16, 4, 4, 5), 3, window(2, 2, 1, dims=3)),
    "winograd": convolution((4, 16, 11, 13), 17, window(3, 1, 1)),
    "winograd, unpadded": convolution((32, 16, 6, 5), 128, window(3)),
    "winograd, padded by 3": convolution((9, 16, 4, 3), 16, window(3, 1, 3)),
    "pool": max_pool((2, 3, 7, 6), window(2, 2)),
    "overlapping pool": max_pool((2, 3, 7, 6), window(3, 2, 1)),
    "wide overlapping pool": max_pool((2, 16, 7, 6), window(3, 2, 1)),
    "pool with gaps": max_pool((2, 3, 8, 9), window(2, 3, 1)),
    "batch norm": batch_norm((3, 4, 5, 2)),
}


def derivatives(f, arrays, tangents):
    def scalar(*arrays):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(f(*arrays)))

    grad = jax.grad(scalar, range(len(arrays)))
    both = [jnp.stack(pair) for pair in zip(arrays, tangents, strict=True)]
    return jax.jvp(f, arrays, tangents), jax.jvp(grad, arrays, tangents), jax.vmap(grad)(*both)


@pytest.mark.parametrize("name", CASES)
def test_a_form_is_the_plain_one(name):
    fast, plain, shapes = CASES[name]
    rng = np.random.default_rng(0)
    arrays, tangents = ([rng.standard_normal(s, "f") / 4 for s in shapes] for _ in range(2))
    got, want = (jax.jit(derivatives, static_argnums=0)(f, arrays, tangents) for f in (fast, plain))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4 * max(1, np.abs(b).max()))


@pytest.mark.parametrize("seed", range(int(os.environ.get("JND_TEST_DRAWS", "6"))))
def test_any_geometry_gives_the_plain_convolution(seed):
    rng, dims = np.random.default_rng(seed), (2, 2, 1, 2, 3, 2)[seed % 6]

    def each(low, high):
        return tuple(rng.integers(low, high + 1, dims).tolist())

    size, stride, dilation = each(1, 3), each(1, 3), each(1, 2)
    inputs, outputs = rng.choice([16, 20]), rng.choice([3, 16, 40, 130])
    groups = 1
    if seed % 6 == 1:  # Winograd's.
        size, stride, dilation, outputs = (3, 3), (1, 1), (1, 1), 17
    elif seed % 6 in (2, 3):
        groups, outputs, stride = inputs, inputs * rng.integers(1, 3), each(2, 3)
    geometry = Window(size, stride, tuple(zip(each(0, 3), each(0, 3), strict=True)), dilation)
    fast, plain, shapes = convolution((9, inputs, *each(5, 9)), outputs, geometry, int(groups))
    arrays = [rng.standard_normal(shape, "f") for shape in shapes]

    def both(f):
        y, pull = jax.vjp(f, *arrays)
        return y, *pull(jnp.sin(jnp.arange(y.size)).reshape(y.shape))

    for a, b in zip(*(jax.jit(both, static_argnums=0)(f) for f in (fast, plain)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())


@pytest.mark.parametrize("name", ["depthwise", "depthwise, stride 1", "patches", "few channels"])
def test_an_infinity_at_the_border_stays_infinite(name):
    fast, plain, shapes = CASES[name]
    x, weight, bias = (np.ones(shape, "f") for shape in shapes)
    x[..., 0, 0], x[..., -1, -1] = np.inf, -np.inf
    want = plain(x, weight, bias)
    assert np.isinf(want).any() and not np.isnan(want).any()
    np.testing.assert_array_equal(jax.jit(fast)(x, weight, bias), want)


@pytest.mark.parametrize("subscripts", ["aih,nhwc->aniwc", "bjw,bnjhc->nwhc", "vw,wnc->nvc"])
@pytest.mark.parametrize("seed", range(3))
def test_a_sparse_product_is_the_dense_one(subscripts, seed):
    rng = np.random.default_rng(seed)
    lengths = {axis: rng.integers(1, 5) for axis in "abcihjnvw"}
    axes = subscripts.partition("->")[0].split(",")
    matrix, x = (rng.standard_normal([lengths[a] for a in each], "f") for each in axes)
    matrix *= rng.random(matrix.shape) < 0.4
    got, pull = jax.vjp(lambda x: sparse_einsum(subscripts, matrix, x), x)
    want, plain_pull = jax.vjp(lambda x: jnp.einsum(subscripts, matrix, x), x)
    np.testing.assert_allclose(got, want, atol=1e-5)
    np.testing.assert_allclose(pull(want)[0], plain_pull(want)[0], atol=1e-4)
