"""What the networks compile to on each platform."""

import functools
import re

import jax
import numpy as np
import pytest

import jnd.nn.functional as F
from benchmarks import networks
from benchmarks.contenders.with_jnd import build
from jnd import nn


@functools.cache
def network(name):
    """The model, its input's shape, and its number of convolutions."""
    model = jax.eval_shape(lambda: build(getattr(networks, name)()))
    convs = sum(isinstance(layer, nn.Conv2d) for _, layer in nn.named_layers(model))
    return model, (8, 1, 28, 28) if name == "reference_cnn" else (8, 3, 64, 64), convs


def gradients(model, x):
    def loss(model):
        logits, _ = nn.train(model, x, key=jax.random.key(0))
        return F.cross_entropy(logits, np.arange(8))

    return nn.value_and_grad(loss)(model)


@pytest.mark.parametrize(
    "name, training",
    [("reference_cnn", True), ("resnet18", True), ("resnet18", False), ("mobilenet_v2", False)],
)
def test_accelerators_get_xlas_own_operations(name, training):
    model, shape, convs = network(name)
    leaves, tree = jax.tree.flatten(model if training else jax.eval_shape(nn.freeze, model))

    @jax.jit
    def run(leaves, x):
        model = tree.unflatten(leaves)
        return jax.tree.leaves(gradients(model, x) if training else model(x))

    for platform in ("cuda", "tpu"):
        exported = jax.export.export(run, platforms=[platform])
        text = exported(leaves, jax.ShapeDtypeStruct(shape, "f")).mlir_module()
        forward = len(re.findall(r"call @conv2d", text))
        assert forward >= convs and "stablehlo.convolution" in text
        # The CPU forms are made of stacks, loops, unfused calls and NHWC transposes.
        assert not re.search(r"inlineable|dims = \[0, 2, 3, 1\]|stablehlo\.concatenate.*f32", text)
        assert ("select_and_scatter" in text) == training


def test_no_transpose_is_left_between_layers_on_a_cpu():
    key = jax.random.key(0)

    class Block(nn.Layer):
        def __init__(self):
            self.wide = nn.Conv2d(16, 32, 3, padding=1, key=key)
            self.norm = nn.BatchNorm2d(32)
            self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32, key=key)
            self.drop = nn.Dropout(0.2)
            self.narrow = nn.Conv2d(32, 10, 1, key=key)

        def __call__(self, x, ctx=None):
            x = F.relu(self.norm(self.wide(x), ctx))
            x = x + F.silu(self.depthwise(x)) * F.adaptive_avg_pool2d(x, 1).sigmoid()
            x = self.narrow(F.avg_pool2d(self.drop(F.max_pool2d(x, 2), ctx), 2))
            return F.adaptive_avg_pool2d(x, 1).flatten(1)

    arguments = jax.eval_shape(Block), jax.ShapeDtypeStruct((8, 16, 20, 20), "f")
    text = jax.jit(gradients).lower(*arguments).compile().as_text()
    assert "f32[8,20,20,32]" in text
    assert not re.search(
        r"f32\[8,(32,20,20|32,10,10|32,5,5|10,5,5)\]\S* (copy|fusion|transpose)", text
    )
