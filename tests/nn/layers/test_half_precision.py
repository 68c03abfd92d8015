"""With float32 weights and bfloat16 input, every layer's gradients are near float32's."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnd
from jnd import nn

KEY = jax.random.key(0)
ROWS, STEPS = (4096, 8), (64, 64, 8)
SPATIAL = {1: (32, 8, 128), 2: (16, 8, 16, 16), 3: (8, 8, 8, 8, 8)}


class Own(nn.Layer):
    """What a user writes, a sample at a time."""

    def __init__(self):
        self.gain, self.shift, self.token = jnd.ones(8), jnd.zeros(8), jnd.ones(8)

    def __call__(self, x):
        gain, shift, token = (p.astype(x.dtype) for p in (self.gain, self.shift, self.token))
        return jax.vmap(lambda row: jnd.cat([token, row * gain + shift]))(x)


# A layer's arguments, the shape of its input, and how many times it takes that input.
CASES = {
    "Own": ((), ROWS, 1),
    "Linear": ((8, 8), ROWS, 1),
    "Bilinear": ((8, 8, 4), ROWS, 2),
    "GatedMLP": ((8, 16), ROWS, 1),
    # With every expert chosen, no rounding can change the choice.
    "MixtureOfExperts": ((8, 16, 2, 2), ROWS, 1),
    "PReLU": ((8,), SPATIAL[2], 1),
    "GroupNorm": ((2, 8), SPATIAL[2], 1),
    "LayerNorm": ((8,), ROWS, 1),
    "RMSNorm": ((8,), ROWS, 1),
    **{f"Conv{n}d": ((8, 8, 3), shape, 1) for n, shape in SPATIAL.items()},
    **{f"ConvTranspose{n}d": ((8, 8, 2, 2), shape, 1) for n, shape in SPATIAL.items()},
    **{f"BatchNorm{n}d": ((8,), shape, 1) for n, shape in SPATIAL.items()},
    **{f"InstanceNorm{n}d": ((8, 1e-5, 0.1, True), shape, 1) for n, shape in SPATIAL.items()},
    **dict.fromkeys(["RNNCell", "GRUCell", "LSTMCell"], ((8, 8), ROWS, 1)),
    **dict.fromkeys(["RNN", "GRU"], ((8, 8), STEPS, 1)),
    "LSTM": ((8, 8, 1, True, False, 0.0, False, 4), (1024, 4, 8), 1),  # With a projection.
    "MultiheadAttention": ((8, 2, 0.0, True, True), (4, 1024, 8), 3),  # With `bias_k`.
    "GroupedQueryAttention": ((8, 2, 1), STEPS, 1),
    "TransformerEncoderLayer": ((8, 2, 16, 0.0), STEPS, 1),
    "TransformerDecoderLayer": ((8, 2, 16, 0.0), STEPS, 2),
    "Transformer": ((8, 2, 1, 1, 16, 0.0), STEPS, 2),
    "Embedding": ((3, 8), ROWS, 1),
    "EmbeddingBag": ((3, 8), ROWS, 1),
    "LinearCrossEntropyLoss": ((8, 3), ROWS, 1),
}


def test_every_layer_that_draws_weights_has_a_case():
    classes = {name: cls for name in nn.__all__ if inspect.isclass(cls := getattr(nn, name))}
    drawn = {name for name, cls in classes.items() if "key" in inspect.signature(cls).parameters}
    assert drawn <= CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    args, shape, count = CASES[name]
    cls = Own if name == "Own" else getattr(nn, name)
    key = {"key": KEY} if "key" in inspect.signature(cls).parameters else {}
    rng = np.random.default_rng(0)
    layer = jax.tree.map(
        lambda p: jnp.asarray(rng.uniform(-0.3, 0.5, p.shape), p.dtype),
        jax.eval_shape(lambda: cls(*args, **key)),
    )
    x = jnd.array(rng.normal(0.5, 1, shape), jnd.bfloat16)

    def loss(layer, x):
        if name.startswith("Embedding"):  # A table computes in its own dtype.
            layer, x = jax.tree.map(lambda p: p.astype(x.dtype), layer), (x > 0).astype(int)
        labels = [(x[:, 0] > 0).astype(int)] * name.endswith("Loss")
        y = jax.tree.leaves(nn.train(layer, *[x] * count, *labels)[0])[0]
        return ((y.astype(jnp.float32) - 1) ** 2).mean()

    gradients = jax.jit(lambda layer, x: nn.state_dict(nn.value_and_grad(loss)(layer, x)[1]))
    got, want = gradients(layer, x), gradients(layer, x.astype(jnd.float32))
    floor = max(np.abs(grad).max() for grad in want.values()) / 100  # Some gradients cancel.
    for key in want:
        assert np.abs(got[key] - want[key]).max() < 0.03 * max(np.abs(want[key]).max(), floor), key
