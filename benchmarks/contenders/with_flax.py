"""Flax NNX in its own NHWC layout, under plain `jax.jit`, which costs less than `nnx.jit`."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks import networks
from benchmarks.contenders import LEARNING_RATE, WEIGHT_DECAY


class Residual(nnx.Module):
    def __init__(self, main, shortcut):
        self.main, self.shortcut = main, shortcut

    def __call__(self, x):
        return self.main(x) + self.shortcut(x)


def build(layer, rngs):
    def fixed(value):
        return lambda *_: jnp.asarray(value)

    match layer:
        case []:
            return lambda x: x
        case list():
            return nnx.Sequential(*(build(each, rngs) for each in layer))
        case networks.Conv():
            inputs, outputs, size, stride, padding, _, groups, biased = layer.arguments
            return nnx.Conv(
                *(inputs, outputs, (size, size), stride),
                padding=padding,
                feature_group_count=groups,
                use_bias=biased,
                kernel_init=fixed(layer.weight.transpose(2, 3, 1, 0)),
                bias_init=fixed(layer.bias),
                rngs=rngs,
            )
        case networks.Linear(weight, bias, flattened):
            if flattened:
                weight = weight.reshape(-1, *flattened).transpose(0, 2, 3, 1).reshape(weight.shape)
            weights = {"kernel_init": fixed(weight.T), "bias_init": fixed(bias)}
            return nnx.Linear(*weight.shape[::-1], **weights, rngs=rngs)
        case networks.Norm(weight, bias):
            weights = {"scale_init": fixed(weight), "bias_init": fixed(bias)}
            return nnx.BatchNorm(len(weight), momentum=0.9, **weights, rngs=rngs)
        case networks.MaxPool(size, stride, padding):
            return lambda x: nnx.max_pool(x, (size,) * 2, (stride,) * 2, [(padding, padding)] * 2)
        case networks.Dropout(rate):
            return nnx.Dropout(rate, rngs=rngs)
        case networks.Residual():
            return Residual(*(build(each, rngs) for each in layer))
        case "mean":
            return lambda x: x.mean((1, 2))
        case "flatten":
            return lambda x: x.reshape(len(x), -1)
    return getattr(jax.nn, layer)


def inference(layers, x):
    model, x = build(layers, nnx.Rngs(0)), jnp.asarray(x.transpose(0, 2, 3, 1))
    model.eval()
    graph, state = nnx.split(model)
    leaves, tree = jax.tree.flatten(state)
    forward = jax.jit(lambda leaves, x: nnx.merge(graph, tree.unflatten(leaves))(x))
    return {"flax": lambda: forward(leaves, x).block_until_ready()}


def training(layers, x, labels):
    model = build(layers, nnx.Rngs(0))
    adamw = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    graph, state = nnx.split((model, nnx.Optimizer(model, adamw, wrt=nnx.Param)))
    leaves, tree = jax.tree.flatten(jax.tree.map(jnp.copy, state))
    batch = jax.device_put((x.transpose(0, 2, 3, 1), labels))

    def loss(model, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(leaves, x, labels):
        model, optimizer = nnx.merge(graph, tree.unflatten(leaves))
        value, grads = nnx.value_and_grad(loss)(model, x, labels)
        optimizer.update(model, grads)
        return jax.tree.leaves(nnx.state((model, optimizer))), value

    def run():
        nonlocal leaves
        leaves, value = jax.block_until_ready(step(leaves, *batch))
        return value

    return {"flax": run}
