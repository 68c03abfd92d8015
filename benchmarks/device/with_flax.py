"""Flax NNX in its own layouts, with cuDNN's attention where the GPU has it."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks import networks
from benchmarks.contenders import LEARNING_RATE, WEIGHT_DECAY
from benchmarks.contenders.with_flax import build
from benchmarks.device.work import HEAD_WIDTH, depth_of


def stepper(model, half, inputs, targets):
    if half:
        model.set_attributes(dtype=jnp.bfloat16)
    adamw = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    graph, state = nnx.split((model, nnx.Optimizer(model, adamw, wrt=nnx.Param)))
    leaves, tree = jax.tree.flatten(jax.tree.map(jnp.copy, state))
    batch = jax.device_put((inputs, targets))

    def loss(model, x, targets):
        logits = model(x).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(leaves, x, targets):
        model, optimizer = nnx.merge(graph, tree.unflatten(leaves))
        value, grads = nnx.value_and_grad(loss)(model, x, targets)
        optimizer.update(model, grads)
        return jax.tree.leaves(nnx.state((model, optimizer))), value

    def run():
        nonlocal leaves
        leaves, value = jax.block_until_ready(step(leaves, *batch))
        return value

    return run


def resnet(work, half):
    model = build(work.network, nnx.Rngs(0))
    return stepper(model, half, work.inputs.transpose(0, 2, 3, 1), work.targets)


def gpt(work, half):
    return stepper(GPT(work.network), half, work.inputs, work.targets)


def fixed(value):
    return lambda *_: jnp.asarray(value)


def linear(state, name):
    return build(networks.Linear(state[f"{name}.weight"], state[f"{name}.bias"]), nnx.Rngs(0))


def norm(state, name):
    weight, bias = state[f"{name}.weight"], state[f"{name}.bias"]
    weights = {"scale_init": fixed(weight), "bias_init": fixed(bias)}
    return nnx.LayerNorm(len(weight), epsilon=1e-5, **weights, rngs=nnx.Rngs(0))


def table(weight):
    return nnx.Embed(*weight.shape, embedding_init=fixed(weight), rngs=nnx.Rngs(0))


def attention(q, k, v):
    device = jax.local_devices()[0]
    is_ampere = "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
    form = "cudnn" if is_ampere and q.dtype == jnp.bfloat16 else "xla"
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=form)


class Block(nnx.Module):
    def __init__(self, state, at):
        self.ln_1, self.ln_2 = norm(state, f"{at}.ln_1"), norm(state, f"{at}.ln_2")
        self.qkv, self.out = linear(state, f"{at}.attn.c_attn"), linear(state, f"{at}.attn.c_proj")
        self.up, self.down = linear(state, f"{at}.mlp.c_fc"), linear(state, f"{at}.mlp.c_proj")

    def __call__(self, x):
        heads = self.qkv(self.ln_1(x)).reshape(*x.shape[:2], -1, HEAD_WIDTH)
        x += self.out(attention(*jnp.split(heads, 3, 2)).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.ln_2(x))))


class GPT(nnx.Module):
    def __init__(self, state):
        self.wte, self.wpe = table(state["wte.weight"]), table(state["wpe.weight"])
        blocks = [Block(state, f"h.{i}") for i in range(depth_of(state))]
        self.body = nnx.Sequential(*blocks, norm(state, "ln_f"))

    def __call__(self, ids):
        return self.wte.attend(self.body(self.wte(ids) + self.wpe(jnp.arange(ids.shape[1]))))
