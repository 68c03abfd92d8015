import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd._kernels import native
from jnd._kernels.packed import PackedWeight, packed
from tests.kernels.compare import assert_near, check, check_transforms, compiled, draws, normal
from tests.support.reference import torch

linear = torch.nn.functional.linear
natively = pytest.mark.parametrize("form", ["native"], indirect=True)


def drawn(seed):
    rng = np.random.default_rng(seed)
    rows = rng.choice([1, 2, 5, 6, 13, 16, 37, 70, 301])
    depth, outputs = rng.choice([1, 15, 32, 77, 576, 2210]), rng.choice([8, 17, 48, 130, 600])
    weight = normal(rng, outputs, depth) / np.float32(depth**0.5)
    return normal(rng, rows, depth), weight, normal(rng, outputs)


@draws(24)
def test_any_linear_layer(form, seed):
    check(form, F.linear, linear, *drawn(seed), has_native=min(drawn(seed)[1].shape) >= 8)


@draws(10)
def test_any_batch_of_matrices(form, seed):
    rng = np.random.default_rng(seed)
    (rows, depth, columns), batch = rng.choice([9, 16, 49, 70], 3), (2, 3)[: seed % 3]
    right = normal(rng, *batch * (seed % 2), depth, columns)
    check(form, jnd.matmul, torch.matmul, normal(rng, *batch, rows, depth), right)


@draws(8)
def test_any_einsum(form, seed):
    rng = np.random.default_rng(seed)
    length = dict(zip("bhijkl", rng.integers(8, 12, 6), strict=True))
    words = ["".join(rng.permutation([*word])) for word in ("bhikl", "bhjkl", "bhij")]
    spelt = "{},{}->{}".format(*(word.replace("h", "h" * (seed % 2)) for word in words))
    arrays = [normal(rng, *map(length.get, word)) for word in spelt.split("-")[0].split(",")]
    check(form, *(functools.partial(m.einsum, spelt) for m in (jnd, torch)), *arrays)


@natively
@pytest.mark.parametrize("spelt", ["ii,ij->j", "ik,lj->ij", "ik,kj", "i...,kj->ij...k"])
def test_an_einsum_that_is_no_plain_product(form, spelt):
    a, b = normal(np.random.default_rng(0), 2, 9, 9)
    assert_near(jnd.einsum(spelt, a, b), np.einsum(spelt, a, b))
    assert_near(jnd.einsum("ik,kj->ij", a[:, :1], b), a[:, :1] * b.sum(0))


@natively
@pytest.mark.parametrize("seed", range(16))
def test_any_packed_weight(form, seed):
    x, weight, bias = drawn(seed)
    dtype = (jnp.float32, jnp.bfloat16)[seed % 2]
    weight = np.tile(weight, (2, 2)).astype(dtype)
    x, bias = np.tile(x, 2).astype(dtype if seed % 4 == 1 else "f"), np.tile(bias, 2)
    stored, rows = packed(jnd.array(weight)), np.array([0, len(weight) - 1, 7])
    assert isinstance(stored, PackedWeight)
    np.testing.assert_array_equal(stored, weight)
    np.testing.assert_array_equal(F.embedding(rows, stored), weight[rows])
    got = compiled(F.linear, x, stored, bias, native=True)
    assert got.dtype == x.dtype
    assert_near(got, np.float64(x) @ np.float64(weight).T + bias, 1e-4 if seed % 4 != 1 else 5e-3)


def test_transforms(form):
    rng = np.random.default_rng(0)
    for rows in (2, 11):
        arrays = normal(rng, rows, 19), normal(rng, 9, 19) / 4, normal(rng, 9)
        check_transforms(form, F.linear, linear, *arrays)
    check_transforms(form, jnd.matmul, torch.matmul, *normal(rng, 2, 2, 9, 9) / 2)
    check(form, F.linear, linear, arrays[0][:0], arrays[1], has_native=False)


@natively
def test_infinities_nan_and_zeros_are_those_of_the_plain_sum(form):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 70, 96), normal(rng, 80, 96)
    x[1], weight[2], x[3, 4], x[5, 6], weight[7, 8] = 0, 0, np.inf, np.nan, -np.inf
    x[9], x[9, 10], weight[:, 10] = 0, np.finfo("f").max, 0.5
    with np.errstate(invalid="ignore"):
        want = np.einsum("ik,jk->ij", np.float64(x), np.float64(weight))
    for stored in (weight, packed(jnd.array(weight))):
        got = np.asarray(compiled(F.linear, x, stored, native=True))
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-3)
        np.testing.assert_array_equal(got == 0, want == 0)


@natively
def test_only_layers_at_the_default_precision_may_split(form):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 64, 512), normal(rng, 64, 512) / np.float32(512**0.5)

    def error(f):
        return np.abs(compiled(f, x, weight, native=True) - np.float64(x) @ weight.T).max()

    assert error(lambda x, w: F.linear(x, w).data) < 3e-5
    assert error(lambda x, w: jnd.matmul(x, w.T).data) < 4e-6
    with jax.default_matmul_precision("highest"):
        assert error(lambda x, w: F.linear(x, w).data) < 4e-6


@natively
@pytest.mark.parametrize("policy, products", [("dots_saveable", 3), ("nothing_saveable", 4)])
def test_checkpoint_policies_see_the_product(form, policy, products):
    rng = np.random.default_rng(0)

    def body(x, weight):
        return jnp.sin(F.linear(x, weight).data)

    f = jax.checkpoint(body, policy=getattr(jax.checkpoint_policies, policy))
    grad = jax.value_and_grad(lambda *args: f(*args).sum(), (0, 1))
    lowered = jax.jit(grad).lower(normal(rng, 20, 16), normal(rng, 24, 16))
    assert lowered.as_text("hlo").count('custom_call_target="jnd_kernel') == products
    assert " dot(" not in lowered.compile().as_text()


@natively
@pytest.mark.parametrize(
    "change, message",
    [
        ({"x": None, "z": 0}, "lacks the array x"),
        ({"more": 0}, "unread array more"),
        ({"more": "text"}, "setting that is unread by column_sums"),
        ({"x": np.int32}, "wrong dtype for x"),
    ],
)
def test_names_and_dtypes_are_checked(form, change, message):
    x = jnp.ones((4, 8))
    made = {0: x, "text": "text", np.int32: x.astype(int)}
    arguments = {k: made[v] for k, v in ({"x": 0} | change).items() if v is not None}
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        native.call("column_sums", {"y": x[0]}, **arguments)[0].block_until_ready()
