"""Each native kernel against XLA's own operations in float32, in every dtype. It needs no torch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd._kernels import dispatch, native
from jnd.nn.functional._recurrent import CellWeights, recurrence

MASK = np.random.default_rng(0).random((70, 101)) < 0.8


def recurrent(kind):
    return lambda x, *weights: recurrence(kind, x, None, [CellWeights(*weights)])[0]


# An op, the shape of its input, and those of its weights.
CASES = {
    "linear": (F.linear, (3, 23, 77), (50, 77), (50,)),
    "linear of few rows": (F.linear, (3, 77), (50, 77), (50,)),
    "deep linear": (F.linear, (70, 2500), (40, 2500)),
    "conv": (lambda *a: F.conv2d(*a, 2, 1), (2, 35, 21, 19), (37, 35, 3, 3), (37,)),
    "winograd": (lambda *a: F.conv2d(*a, padding=1), (2, 40, 18, 15), (37, 40, 3, 3)),
    "pointwise": (F.conv1d, (2, 33, 301), (50, 33, 1), (50,)),
    "depthwise": (lambda *a: F.conv2d(*a, groups=6, padding=2), (2, 6, 17, 20), (6, 1, 5, 5)),
    "transposed": (lambda *a: F.conv_transpose2d(*a, 2, 1), (2, 34, 7, 9), (34, 20, 4, 4), (20,)),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, MASK, enable_gqa=True),
        *((2, 4, 70, 40), (2, 2, 101, 40), (2, 2, 101, 33)),
    ),
    "one query": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, MASK[:1], enable_gqa=True),
        *((2, 6, 1, 20), (2, 1, 101, 20), (2, 1, 101, 20)),
    ),
    "layer norm": (lambda x, *a: F.layer_norm(x, 77, *a), (70, 77), (77,), (77,)),
    "group norm": (lambda x, *a: F.group_norm(x, 2, *a), (3, 6, 7, 9), (6,), (6,)),
    "max pool": (lambda x: F.max_pool2d(x, 2), (2, 3, 20, 23)),
    "resize": (lambda x: F.interpolate(x, (13, 40), mode="bilinear"), (2, 3, 9, 11)),
    "long max pool": (lambda x: F.max_pool2d(x, (9, 12), 5, 3, ceil_mode=True), (2, 3, 20, 23)),
    "long mean pool": (lambda x: F.avg_pool1d(x, 70, 33, 20), (2, 11, 150)),
    "adaptive max": (lambda x: F.adaptive_max_pool2d(x, (3, 7)), (2, 3, 20, 23)),
    "adaptive mean": (lambda x: F.adaptive_avg_pool2d(x, (3, 7)), (2, 3, 20, 23)),
    "grid sample": (lambda x, grid: F.grid_sample(x, grid * 8), (2, 7, 9, 11), (2, 5, 7, 2)),
    "border": (lambda x: F.pad(x, (2, 5, 0, 3), "reflect"), (2, 3, 9, 21)),
    "bags": (lambda x: F.embedding_bag(MASK.cumsum(1) % 9, x), (9, 21)),
    "sort": (lambda x: jnd.sort(x, 1, descending=True), (3, 70, 2)),
    "topk": (lambda x: jnd.topk(x, 3)[0], (3, 200)),
    "cumsum": (lambda x: jnd.cumsum(x, 0), (70, 9)),
    "gelu": (F.gelu, (7, 77)),
    "lstm": (recurrent("lstm"), (5, 17, 9), (160, 9), (160, 40), (160,), (160,)),
    "wide gru": (recurrent("gru"), (3, 1, 9), (810, 9), (810, 270), (810,), (810,)),
}


def lowered(f, arrays):
    def both(arrays):
        y, pull = jax.vjp(lambda *each: f(*map(jnd.asarray, each)).data, *arrays)
        cotangent = np.random.default_rng(1).integers(-8, 9, y.shape) / 8
        return y, *pull(cotangent.astype(y.dtype))

    return jax.jit(both).lower(arrays)


@pytest.mark.parametrize("form", ["native"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(form, name, monkeypatch):
    (f, first, *shapes), rng = CASES[name], np.random.default_rng(0)
    arrays = [
        rng.standard_normal(first),
        *(rng.standard_normal(s) / np.prod(s[1:]) ** 0.5 for s in shapes),
    ]
    # Every dtype holds these exactly, and they have no ties that a max pool would tell apart.
    arrays = [np.round(x * 64).clip(-255, 255).astype("f") / 64 for x in arrays]
    with monkeypatch.context() as patch, jax.default_matmul_precision("highest"):
        patch.setattr(dispatch, "_on_cpu", lambda _, kernel, xs: kernel.plain(*xs))
        want = lowered(f, arrays).compile()(arrays)
    # The dtype of the input, that of the weights, and the error as a share of the largest value.
    for own, stored, tolerance in [
        ("float32", "float32", 1e-4),
        ("bfloat16", "bfloat16", 2e-2),
        ("bfloat16", "float32", 2e-2),
        ("float16", "float16", 3e-3),
    ]:
        given = [jnp.asarray(x, stored if i else own) for i, x in enumerate(arrays)]
        program = lowered(f, given)
        assert "@jnd_kernel" in program.as_text()
        for got, wanted, like in zip(
            program.compile()(given), want, [given[0], *given], strict=True
        ):
            assert got.dtype == like.dtype
            error = np.abs(np.float32(got) - wanted).max() / np.abs(wanted).max()
            assert error < tolerance, (own, stored, got.shape)


@pytest.mark.parametrize("form", ["native"], indirect=True)
@pytest.mark.parametrize("name", ["linear", "conv", "layer norm", "max pool"])
def test_half_precision_is_not_cast_around_a_call(form, name):
    f, *shapes = CASES[name]
    given = [jnp.ones(shapes[0], "bfloat16"), *map(jnp.ones, shapes[1:])]
    assert not re.search("convert", jax.jit(lambda *xs: f(*xs)).lower(*given).as_text())


@pytest.mark.parametrize("form", ["native"], indirect=True)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_conversions_give_numpys_bits(form, dtype):
    def through(x, dtype):
        return np.asarray(
            native.call(
                "column_sums", {"y": native.shaped(x.shape, dtype)}, x=jnp.asarray(x)[None]
            )[0]
        )

    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        wide = every.astype("f")
        normal = ~(np.abs(wide) < 2.0**-126)  # XLA takes smaller floats for zero.
        np.testing.assert_array_equal(through(every[normal], jnp.float32), wide[normal])
        nudged = np.concatenate(
            [wide[normal], (wide[:-1] / 2 + wide[1:] / 2)[normal[1:] & normal[:-1]]]
        )
        nudged = np.concatenate([nudged, nudged * np.float32(1 + 2**-20)])
        np.testing.assert_array_equal(
            np.float32(through(nudged, dtype)), np.float32(nudged.astype(dtype))
        )
