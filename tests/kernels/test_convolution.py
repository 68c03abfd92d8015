import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnd.nn.functional as F
from tests.kernels.compare import assert_near, check, check_transforms, compiled, draws, normal
from tests.support.reference import torch

TF = torch.nn.functional


def pair(name, **settings):
    return [functools.partial(getattr(module, name), **settings) for module in (F, TF)]


def drawn(seed, transposed=False):
    """A convolution of any rank, geometry and grouping."""
    rng, dims = np.random.default_rng(seed), (2, 1, 2, 3)[seed % 4]

    def each(*choices):
        return tuple(rng.choice(choices, dims).tolist())

    size = each(1, 2, 3) if dims == 3 else each(1, 1, 2, 3, 3, 4, 5, 7)
    stride, dilation, padding = (
        each(1, 1, 2, 2, 3),
        each(1, 1, 1, 2, 9 // dims),
        each(0, 0, 1, 2, 4),
    )
    groups = int(rng.choice([1, 1, 1, 2, 5, 19]))
    inputs, outputs = rng.choice([1, 1, 2, 4, 9] if groups > 2 else [1, 3, 8, 17, 40, 70], 2)
    if seed % 7 == 6:
        groups, inputs, outputs = 1, *rng.choice([33, 131, 310], 2)
    more = each(*{1: (0, 1, 9, 60, 700), 2: (0, 1, 5, 14, 37), 3: (0, 1, 4, 9)}[dims])
    more = more if seed % 7 < 6 else tuple(min(n, 5) for n in more)
    lengths = [
        max(1, (k - 1) * d + 1 - 2 * p) + n
        for k, d, p, n in zip(size, dilation, padding, more, strict=True)
    ]
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    shape = (groups * outputs, inputs)
    if transposed:
        lengths = [2 * p + 1 + n // 2 for p, n in zip(padding, more, strict=True)]
        limits = map(max, stride, dilation)
        settings["output_padding"] = tuple(int(rng.integers(limit)) for limit in limits)
        shape = (groups * inputs, outputs)
    x = normal(rng, rng.choice([1, 2, 5]), groups * inputs, *lengths)
    functions = pair(f"conv{'_transpose' * transposed}{dims}d", **settings)
    return *functions, x, normal(rng, *shape, *size), normal(rng, groups * outputs)


@draws(28)
def test_any_convolution(form, seed):
    check(form, *drawn(seed))


@draws(14)
def test_any_transposed_convolution(form, seed):
    check(form, *drawn(seed, transposed=True))


@pytest.mark.parametrize("inputs, size, stride", [(300, 1, 1), (37, 3, 2)])
def test_a_result_of_whole_vectors_and_one_position(form, inputs, size, stride):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 1, inputs, 7 * stride, 7 * stride), normal(rng, 34, inputs, size, size)
    check(form, *pair("conv2d", stride=stride, padding=size // 2), x, weight, normal(rng, 34))


@draws(12)
def test_any_depthwise_convolution_of_images(form, seed):
    rng, channels = np.random.default_rng(seed), 1 + seed % 5
    size, stride = (int(rng.choice([3, 5, 7])), int(rng.integers(1, 8))), 1 + seed % 2
    padding = rng.integers(4, size=2).tolist()
    lengths = [
        max(1, k - 2 * p) + rng.choice([0, 5, 13, 40]) for k, p in zip(size, padding, strict=True)
    ]
    arrays = (
        normal(rng, 2, channels, *lengths),
        normal(rng, channels, 1, *size),
        normal(rng, channels),
    )
    check(form, *pair("conv2d", stride=stride, padding=padding, groups=channels), *arrays)


@draws(8)
def test_any_pointwise_convolution(form, seed):
    rng = np.random.default_rng(seed)
    groups, (inputs, outputs) = 1 + seed % 2, rng.choice([1, 7, 50, 301], 2)
    x = normal(rng, 1 + seed % 3, groups * inputs, rng.choice([97, 196, 512, 777, 2100]))
    arrays = x, normal(rng, groups * outputs, inputs, 1), normal(rng, groups * outputs)
    check(form, *pair("conv1d", groups=groups), *arrays)


@pytest.mark.parametrize("form", ["native"], indirect=True)
@pytest.mark.parametrize(
    "shape, outputs, size, padding",
    [
        ((3, 33, 26, 21), 37, (3, 3), 1),
        ((1, 200, 7, 7), 170, (3, 3), 1),
        ((5, 190, 18, 15), 200, (3, 3), (0, 2)),
        ((1, 32, 5, 700), 32, (3, 3), 0),
        ((2, 30, 5, 12, 11), 44, (3, 3, 3), 1),
        ((2, 70, 4, 8, 8), 64, (2, 3, 3), 1),
    ],
)
def test_shapes_that_winograd_takes(form, shape, outputs, size, padding):
    rng = np.random.default_rng(0)
    ours, theirs = pair(f"conv{len(size)}d", padding=padding)
    arrays = normal(rng, *shape), normal(rng, outputs, shape[1], *size)
    check(form, ours, theirs, *arrays)
    with jax.default_matmul_precision("highest"):
        check(form, ours, theirs, *arrays, tolerance=5e-6)


def uneven(kind, rng, x, weight):
    """Changes the arrays so that some windows are far smaller than their neighbours."""
    if kind == "hole":
        x[..., 7:18, 6:19] = 0
    elif kind == "small hole":
        x[..., 9:12, 10:13] = 0
    elif kind == "no data":
        x[0, 3, ..., 13, 13], x[1, :, ..., 5, 6], x[1, 0, ..., 15:, 10:] = -9999, -1e9, -9999
    elif kind == "sparse":
        x *= rng.random(x.shape[2:]) < 0.05
    elif kind == "any scale":
        x *= np.exp(4 * normal(rng, *x.shape[2:]))
    elif kind == "causal filters":
        weight[..., 2, :] = weight[..., 1, 1:] = 0
        x[..., 13, 13] = -9999
    elif kind == "one filter reads one channel":
        weight[5, 1:], x[:, 0, ..., 4:11, 3:9] = 0, 0
    elif kind == "identity":
        weight[:] = torch.nn.init.dirac_(torch.empty(weight.shape))
        x *= x > 0


@pytest.mark.parametrize("form", ["native"], indirect=True)
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d", "conv3d"])
def test_the_error_of_an_output_is_small_beside_its_own_window(form, name):
    rng, more = np.random.default_rng(0), (3,) * (name == "conv3d")
    ours, theirs = pair(name, padding=1)
    f = jax.jit(ours)
    kinds = "hole, small hole, no data, sparse, any scale, causal filters, identity"
    for kind in [*kinds.split(", "), "one filter reads one channel"]:
        x, weight = normal(rng, 2, 33, *more, 26, 23), normal(rng, 33, 33, *more, 3, 3)
        uneven(kind, rng, x, weight)
        doubles = [torch.tensor(each).double() for each in (x, weight)]
        window = theirs(*(each.abs() for each in doubles)).numpy()
        error = abs(np.asarray(f(x, weight)) - theirs(*doubles).numpy())
        # Where the window is all zeros, this allows no error at all. A lone filter is held only
        # to a looser bound, since one small result may be chance.
        assert (error <= (1e-3 if "one" in kind else 1e-4) * window).all(), kind


@pytest.mark.parametrize("form", ["native"], indirect=True)
def test_an_outlier_under_a_mask_does_not_reach_the_gradient_of_the_weights(form):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 3, 33, 26, 26), normal(rng, 37, 33, 3, 3)
    mask = np.ones((26, 26), "f")
    x[:, 4, 13, 13], mask[12:15, 12:15] = -1e9, 0

    def masked(conv, mask):
        return lambda weight, x: conv(x, weight, padding=1) * mask

    check(form, masked(F.conv2d, mask), masked(TF.conv2d, torch.tensor(mask)), weight, x)


@pytest.mark.parametrize(
    "groups, outputs, stride", [(1, 32, 1), (1, 20, 2), (1, 3, 1), (32, 32, 1), (8, 16, 2)]
)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("form", ["native", "portable"], indirect=True)
def test_a_nan_or_an_infinity_reaches_only_its_windows(form, groups, outputs, stride, value):
    rng = np.random.default_rng(0)
    x = normal(rng, 2, 32, 15, 17)
    x[0, 1, 0, 0] = x[1, 20, 6, 16] = value
    weight = normal(rng, outputs, 32 // groups, 3, 3)
    check(form, *pair("conv2d", stride=stride, padding=1, groups=groups), x, weight)


@pytest.mark.parametrize(
    "name, shapes, settings",
    [
        ("conv2d", [(2, 5, 7, 6), (9, 5, 3, 2), (9,)], {"stride": (2, 1), "padding": 1}),
        ("conv1d", [(2, 6, 11), (6, 1, 3), (6,)], {"groups": 6, "dilation": 2}),
        ("conv_transpose2d", [(2, 4, 3, 5), (4, 3, 2, 2), (6,)], {"stride": 2, "groups": 2}),
    ],
)
def test_transforms(form, name, shapes, settings):
    rng = np.random.default_rng(0)
    check_transforms(form, *pair(name, **settings), *(normal(rng, *s) / 2 for s in shapes))


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_an_empty_batch(form, name):
    arrays = np.ones((0, 4, 5, 5), "f"), np.ones((4, 2, 3, 3), "f")
    check(form, *pair(name, groups=2, stride=2), *arrays, has_native=False)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("form", ["native", "portable"], indirect=True)
def test_half_precision_is_summed_in_float32(form, dtype):
    x, weight = jnp.ones((40, 4, 10, 10), dtype), jnp.ones((4, 1, 3, 3), dtype)
    gradient = compiled(
        jax.grad(lambda w: F.conv2d(x, w, groups=4).data.sum()), weight, native=None
    )
    assert gradient.dtype == dtype
    assert_near(gradient, np.full(weight.shape, 40.0 * 8 * 8))


@pytest.mark.parametrize("form", ["native"], indirect=True)
def test_every_run_gives_the_same_bits(form):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 8, 32, 40, 40), normal(rng, 32, 32, 3, 3)
    f = jax.jit(
        jax.grad(lambda *a: (F.conv2d(F.conv2d(*a), a[1], stride=2).data ** 2).sum(), (0, 1))
    )
    first = f(x, weight)
    for _ in range(10):
        jax.tree.map(np.testing.assert_array_equal, f(x, weight), first)
