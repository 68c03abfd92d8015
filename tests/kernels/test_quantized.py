"""Products with quantised weights, against NumPy's with the weights that they stand for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnd.nn.functional as F
from jnd import nn
from jnd._kernels.quantized import quantized


def in_8_bits(x):
    blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    top = np.abs(blocks).max(-1, keepdims=True)
    return (np.round(blocks * (127 / top)) * (top / 127)).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows, inputs, outputs", [(1, 64, 32), (3, 7, 5), (141, 100, 300)])
def test_values_and_gradients(form, bits, rows, inputs, outputs):
    rng = np.random.default_rng(rows)
    x, dy, w = (
        rng.standard_normal(s, "f") for s in [(rows, inputs), (rows, outputs), (outputs, inputs)]
    )
    # The largest codes against the largest bytes, which an integer sum must hold.
    x[0], w[0], w[1, 1:], w[1, 0] = -3, -2, 5, -5
    weight = quantized(jnp.asarray(w), bits)
    wide = np.asarray(weight, np.float64)

    def both(x, weight):
        y, pull = jax.vjp(lambda x: F.linear(x, weight).data, x)
        return y, pull(dy)[0]

    y, dx = jax.jit(both)(x, weight)
    np.testing.assert_allclose(y, (in_8_bits(x) if form == "native" else x) @ wide.T, 1e-4, 1e-3)
    np.testing.assert_allclose(dx, dy @ wide, 1e-4, 1e-3)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(F.linear(x, weight), x @ wide.T, 1e-4, 1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_epilogue_zeros_and_nan(form, dtype):
    model = nn.quantize(nn.GatedMLP(40, 50, bias=True, key=jax.random.key(0)), bits=4)
    x = np.random.default_rng(0).standard_normal((6, 40), "f")
    x[1], x[2, 35], x[3, 0] = 0, np.nan, np.inf
    got = np.asarray(jax.jit(lambda model, x: model(x))(model, jnp.asarray(x, dtype)), "f")
    assert not np.isfinite(got[2:4]).any()
    np.testing.assert_allclose(got[[0, 1, 4, 5]], nn.dequantize(model)(x[[0, 1, 4, 5]]), atol=0.01)


def test_one_layer_is_wide_at_a_time_in_both_passes(form):
    def model():
        layers = [nn.Linear(512, 512, key=key) for key in jax.random.split(jax.random.key(0), 12)]
        return nn.quantize(
            nn.Sequential(*(x for each in layers for x in (each, nn.Tanh()))), bits=4
        )

    gradient = jax.jit(jax.grad(lambda x, model: model(x).sum().data))
    program = gradient.lower(jnp.ones((4, 512)), jax.eval_shape(model)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 3.5 * 512 * 512 * 4
