"""The path to cuDNN, as far as a machine without a GPU can follow it. No test here needs torch."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import jnd.nn.functional as F
from jnd import nn
from jnd._kernels import cudnn_attention, dispatch

LENGTH = 32
LEFT_PADDING = (np.arange(LENGTH) >= np.array([[0], [5]]))[:, None, None]


@pytest.fixture
def with_cudnn(monkeypatch):
    """JAX then lowers its calls of cuDNN, though they cannot be compiled."""
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn_attention, "_compiles", lambda *_: True)


@pytest.fixture
def imitated(monkeypatch):
    """A CPU then takes the GPU's form, with JAX's reference for cuDNN. It lists the calls."""
    calls, reference = [], jax.nn.dot_product_attention

    def attention(*arrays, implementation, **settings):
        calls.append(arrays[0].shape)
        return reference(*(x.astype("f") for x in arrays), **settings).astype(arrays[0].dtype)

    if jax.default_backend() == "cpu":
        monkeypatch.setattr(jax.nn, "dot_product_attention", attention)
        monkeypatch.setattr(cudnn_attention, "_compiles", lambda *_: True)
        monkeypatch.setattr(dispatch, "_on_cpu", dispatch._on_cuda)
        return calls
    return None


def attend(q, k, v, mask=None, **settings):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **settings).data


def with_gradients(f):
    def both(q, k, v):
        y, pull_back = jax.vjp(f, q, k, v)
        return y, *pull_back(q)

    return both


def operands(dtype=jnp.bfloat16, width=16, queries=LENGTH, batch=2):
    rng = np.random.default_rng(0)
    shapes = (batch, 4, queries, width), *[(batch, 2, LENGTH, width)] * 2
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def cudnn_calls(f, *arrays, platform="cuda"):
    text = jax.jit(f).trace(*arrays).lower(lowering_platforms=(platform,)).as_text()
    return sorted(re.findall(r"custom_call @\"?__cudnn\$fmha(\w+)", text))


def by_definition(q, k, v, mask=True, is_causal=False, scale=0.25):
    seen = mask & (np.tri(LENGTH, dtype=bool) | (not is_causal))
    powers = jnp.exp(q @ k.repeat(2, 1).mT * scale) * seen
    return powers / jnp.maximum(powers.sum(-1, keepdims=True), 1e-10) @ v.repeat(2, 1)


def assert_follows_the_definition(arrays, **settings):
    got = jax.jit(with_gradients(functools.partial(attend, **settings)))(*arrays)
    definition = with_gradients(functools.partial(by_definition, **settings))
    for a, b in zip(got, jax.jit(definition)(*map(np.float32, arrays)), strict=True):
        np.testing.assert_allclose(np.float32(a), b, atol=0.02 * np.abs(b).max())


@pytest.mark.parametrize(
    "settings",
    [
        {"is_causal": True},
        {"scale": 0.3, "mask": np.random.default_rng(0).random((4, LENGTH, LENGTH)) < 0.05},
        {"is_causal": True, "mask": LEFT_PADDING},  # Five queries see nothing.
    ],
)
def test_values_and_gradients(imitated, settings):
    assert_follows_the_definition(operands(), **settings)
    assert imitated is None or len(imitated) == 2


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_long_padding_mask_rides_in_the_keys(imitated, monkeypatch, dtype):
    monkeypatch.setattr(cudnn_attention, "_MOST_BIAS", 0)
    holes = LEFT_PADDING & (np.arange(LENGTH) % 7 != 0)
    assert_follows_the_definition(operands(dtype), mask=holes, is_causal=True)
    assert imitated is None or {shape[3] for shape in imitated} == {24}


def test_a_long_padding_mask_is_no_bias(with_cudnn):
    q = jax.ShapeDtypeStruct((2, 4, 2**15, 64), jnp.bfloat16)
    mask = jax.ShapeDtypeStruct((2, 1, 1, 2**15), bool)
    assert set(cudnn_calls(attend, q, q, q, mask)) == {"Softmax"}


def test_two_boolean_masks_are_fused(with_cudnn):
    layer = nn.MultiheadAttention(32, 2, batch_first=True, key=jax.random.key(0))
    masks = {"key_padding_mask": ~LEFT_PADDING[:, 0, 0], "attn_mask": ~np.tri(LENGTH, dtype=bool)}
    x = jnp.ones((2, LENGTH, 32), jnp.bfloat16)
    assert cudnn_calls(lambda x: layer(x, x, x, need_weights=False, **masks)[0], x)


@pytest.mark.parametrize("mask, name", [(None, "Softmax"), (LEFT_PADDING, "ScaleBiasSoftmax")])
def test_both_passes_are_fused_on_a_gpu_alone(with_cudnn, mask, name):
    f = with_gradients(functools.partial(attend, mask=mask, is_causal=True))
    assert set(cudnn_calls(f, *operands())) == {name, f"{name}Backward"}
    assert not cudnn_calls(f, *operands(), platform="tpu")
    assert (
        "__cudnn"
        not in jax.export.export(jax.jit(f), platforms=["cuda"])(*operands()).mlir_module()
    )


@pytest.mark.parametrize(
    "shape, settings",
    [
        ({"dtype": np.float32}, {}),
        ({"width": 12}, {}),
        ({"queries": 1}, {}),
        ({"queries": 16}, {"is_causal": True}),
        ({"queries": 17}, {"mask": LEFT_PADDING}),
        ({}, {"mask": np.zeros((LENGTH, LENGTH), "f")}),
    ],
)
def test_what_cudnn_cannot_take_goes_in_blocks(with_cudnn, shape, settings):
    assert not cudnn_calls(
        with_gradients(functools.partial(attend, **settings)), *operands(**shape)
    )


def test_transforms_that_cudnn_lacks_still_lower(with_cudnn, monkeypatch):
    q, k, v = operands()
    grad = jax.grad(lambda q: attend(q, k, v).sum())
    assert "SoftmaxBackward" not in cudnn_calls(lambda q: jax.jvp(grad, [q], [q])[1], q)
    assert not cudnn_calls(jax.vmap(grad), q[None])
    assert "SoftmaxBackward" not in cudnn_calls(
        jax.grad(lambda s: attend(q, k, v, scale=s).sum()), 0.5
    )
    monkeypatch.setenv("JND_CUDNN", "0")
    assert not cudnn_calls(grad, q)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="this machine may have cuDNN")
@pytest.mark.parametrize("capability, is_tried", [("7.5", False), ("8.0", True)])
def test_an_old_gpu_or_a_missing_library_falls_back(capability, is_tried, monkeypatch, caplog):
    gpu = types.SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    monkeypatch.setattr(cudnn_attention, "_compiles", cudnn_attention._compiles.__wrapped__)
    assert not cudnn_calls(lambda *arrays: attend(*arrays), *operands())
    assert ("cuDNN is not detected" in caplog.text) == is_tried


def test_a_long_layer_keeps_no_scores_for_its_gradient():
    x = jax.ShapeDtypeStruct((8, 12, 4096, 64), jnp.bfloat16)
    kept = jax.eval_shape(
        lambda *x: jax.vjp(functools.partial(attend, is_causal=True), *x)[1], x, x, x
    )
    assert sum(y.size * y.dtype.itemsize for y in jax.tree.leaves(kept)) < 200 << 20
