"""What the networks compile to on each platform."""

import functools
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from benchmarks import networks
from benchmarks.contenders.with_jnd import build
from jnd import nn
from jnd._kernels import dispatch, native

SOURCES = "".join(path.read_text() for path in Path(native.__file__).parent.glob("*.cc"))


@functools.cache
def network(name):
    """The model, and its input's shape."""
    model = jax.eval_shape(lambda: build(getattr(networks, name)()))
    return model, (8, 1, 28, 28) if name == "reference_cnn" else (8, 3, 64, 64)


def gradients(model, x):
    def loss(model):
        logits, _ = nn.train(model, x, key=jax.random.key(0))
        return F.cross_entropy(logits, np.arange(8))

    return nn.value_and_grad(loss)(model)


@pytest.mark.parametrize(
    "name, training",
    [("reference_cnn", True), ("resnet18", True), ("resnet18", False), ("mobilenet_v2", False)],
)
def test_accelerators_get_xlas_own_operations(name, training, monkeypatch):
    model, shape = network(name)
    leaves, tree = jax.tree.flatten(model if training else jax.eval_shape(nn.freeze, model))

    @jax.jit
    def run(leaves, x):
        model = tree.unflatten(leaves)
        return jax.tree.leaves(gradients(model, x) if training else model(x))

    def refuse(*_):
        raise AssertionError("a CPU form was traced")

    monkeypatch.setattr(dispatch, "_on_cpu", refuse)
    traced = run.trace(leaves, jax.ShapeDtypeStruct(shape, "f"))
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.convolution" in text and "jnd_kernel" not in text
        # The CPU forms are made of stacks, slices and transposes to channels-last.
        assert not re.search(r"dims = \[0, 2, 3, 1\]|stablehlo\.concatenate.*f32", text)
        assert ("select_and_scatter" in text) == training


def mixed(x, weight, cell):
    """An op of every native kind that has a gradient."""
    y = F.group_norm(F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), weight), 2)
    y = F.interpolate(F.max_pool2d(y, 2), scale_factor=2, mode="bilinear")
    y = F.rotary_embedding(y, np.arange(16), np.float32([1, 0.1, 0.01]))
    y = F.layer_norm(F.scaled_dot_product_attention(y, y, y, is_causal=True), 16)
    y = jnd.sort(F.gelu(F.grid_sample(y, y[:, :2].permute(0, 2, 3, 1) / 4))).cumsum(-1) / 16
    y = F.embedding_bag(np.arange(16).reshape(8, 2) // 2, cell(y[0])[0][0])
    return F.pdist(F.linear(y, weight.reshape(-1, 8), weight.ravel()[:18])).data.mean()


def decoded(x):
    """A token that is written to a cache, and attends to it."""
    token, at = x[:, :, :1], np.array([3])
    return nn.KVCache(2, 4, 16, 16).write(token, token, at).attend(token, at).data


def narrow(x):
    """A product with a quantised weight, of values that 8 bits hold, and its gradient."""
    layer = nn.quantize(nn.Linear(16, 16, key=jax.random.key(0)), bits=4)
    return jax.value_and_grad(lambda x: (layer(x) ** 2).sum().data)(jax.numpy.sign(x))


def dropped(x):
    return nn.train(nn.Dropout(0.5), x, key=jax.random.key(0))[0].data


def arguments():
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((2, 4, 16, 16), "f"), rng.standard_normal((4, 4, 3, 3), "f")
    return x, weight, nn.LSTM(16, 8, key=jax.random.key(0))


@pytest.mark.parametrize("form", ["native"], indirect=True)
def test_an_export_holds_no_native_call_and_gives_the_same(form):
    x, weight, cell = arguments()
    trained = jax.value_and_grad(lambda x, weight: mixed(x, weight, cell), (0, 1))
    f = jax.jit(lambda x, weight: (trained(x, weight), decoded(x), narrow(x), dropped(x)))
    names = set(re.findall(r'jnd_kernel.*kernel = "(\w+)"', f.lower(x, weight).as_text()))
    assert names == set(re.findall(r"JND_KERNEL\((\w+)", SOURCES))
    exported = jax.export.export(f, platforms=["cpu", "cuda", "tpu"])(x, weight)
    assert "@jnd_kernel" not in exported.mlir_module()
    for a, b in zip(*map(jax.tree.leaves, (exported.call(x, weight), f(x, weight))), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())


@pytest.mark.parametrize("form", ["native"], indirect=True)
def test_kernels_run_without_jit_and_under_scan_remat_and_checks(form):
    x, weight, cell = arguments()

    def f(x):
        return mixed(x, weight, cell)

    def looped(x):
        return jax.lax.map(jax.checkpoint(f), x[None])[0]

    want = jax.jit(jax.grad(f))(x)
    for got in (jax.jit(jax.grad(looped))(x), jnd.checked(jax.grad(f))(x)):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())
    with jax.disable_jit():
        assert F.conv2d(np.ones((1, 3, 3), "f"), np.ones((1, 1, 3, 3), "f")).item() == 9


@pytest.mark.parametrize("form", ["native"], indirect=True)
def test_derivatives_agree_with_each_other_under_vmap(form):
    x, weight, cell = arguments()

    def f(x):
        return mixed(x, weight, cell)

    grads = jax.jit(jax.vmap(jax.grad(f)))(np.stack([x, x + 1]))
    forward = jax.jit(lambda x: jax.jvp(f, [x], [x])[1])(x + 1)
    np.testing.assert_allclose((grads[1] * (x + 1)).sum(), forward, atol=1e-3)


def test_a_small_program_never_asks_for_the_library(monkeypatch):
    monkeypatch.setattr(native.build, "load", lambda: pytest.fail("it was built"))
    jax.jit(mixed).lower(*arguments())


def test_a_machine_with_an_accelerator_never_asks_for_it(monkeypatch):
    monkeypatch.setattr(native.build, "load", lambda: pytest.fail("it was built"))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not native.suits(10**12, np.ones(1, "f"))
