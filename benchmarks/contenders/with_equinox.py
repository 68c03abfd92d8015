"""Equinox, under plain `jax.jit`, which costs less than `filter_jit`."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from benchmarks import networks
from benchmarks.contenders import LEARNING_RATE, WEIGHT_DECAY

KEY = jax.random.key(0)


class Residual(eqx.nn.StatefulLayer):
    main: eqx.nn.Sequential
    shortcut: eqx.nn.Sequential

    def __call__(self, x, state, *, key=None):
        y, state = self.main(x, state, key=key)
        z, state = self.shortcut(x, state, key=key)
        return y + z, state


def build(layer):
    match layer:
        case list():
            return eqx.nn.Sequential(list(map(build, layer)))
        case networks.Conv():
            return filled(eqx.nn.Conv2d(*layer.arguments, key=KEY), layer)
        case networks.Linear():
            return filled(eqx.nn.Linear(*layer.weight.shape[::-1], key=KEY), layer)
        case networks.Norm():
            return filled(eqx.nn.BatchNorm(len(layer.weight), "batch", mode="batch"), layer)
        case networks.MaxPool():
            return eqx.nn.MaxPool2d(*layer)
        case networks.Dropout(rate):
            return eqx.nn.Dropout(rate)
        case networks.Residual():
            return Residual(*map(build, layer))
        case "mean":
            return eqx.nn.Lambda(lambda x: x.mean((1, 2)))
    return eqx.nn.Lambda(jnp.ravel if layer == "flatten" else getattr(jax.nn, layer))


def filled(module, layer):
    module = eqx.tree_at(lambda m: m.weight, module, jnp.asarray(layer.weight))
    if layer.bias is None:
        return module
    return eqx.tree_at(lambda m: m.bias, module, jnp.asarray(layer.bias).reshape(module.bias.shape))


def batched(model, state, x, key):
    def one(x, key):
        return model(x, state, key=key)

    return jax.vmap(one, out_axes=(0, None), axis_name="batch")(x, jax.random.split(key, len(x)))


def inference(layers, x):
    model, state = eqx.nn.make_with_state(build)(layers)
    params, static = eqx.partition(eqx.nn.inference_mode(model), eqx.is_array)
    leaves, tree = jax.tree.flatten((params, state, jnp.asarray(x)))

    @jax.jit
    def forward(leaves):
        params, state, x = tree.unflatten(leaves)
        return batched(eqx.combine(params, static), state, x, KEY)[0]

    return {"equinox": lambda: forward(leaves).block_until_ready()}


def training(layers, x, labels):
    model, state = eqx.nn.make_with_state(build)(layers)
    params, static = eqx.partition(model, eqx.is_array)
    adamw = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    everything = (params, state, adamw.init(params), KEY)
    leaves, tree = jax.tree.flatten(jax.tree.map(lambda x: jnp.array(x, x.dtype), everything))
    batch = jax.device_put((x, labels))

    def loss(params, state, x, labels, key):
        logits, state = batched(eqx.combine(params, static), state, x, key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state

    @functools.partial(jax.jit, donate_argnums=0)
    def step(leaves, x, labels):
        params, state, opt_state, key = tree.unflatten(leaves)
        key, own = jax.random.split(key)
        (value, state), grads = jax.value_and_grad(loss, has_aux=True)(
            params, state, x, labels, own
        )
        updates, opt_state = adamw.update(grads, opt_state, params)
        return jax.tree.leaves((eqx.apply_updates(params, updates), state, opt_state, key)), value

    def run():
        nonlocal leaves
        leaves, value = jax.block_until_ready(step(leaves, *batch))
        return value

    return {"equinox": run}
