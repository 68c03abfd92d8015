"""`MixtureOfExperts` against running every expert. tests/models holds it to transformers'."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnd
from jnd import nn

KEY = jnd.random.key(0)


def dense(layer, x):
    chances = jax.nn.softmax(x @ layer.gate.weight.data.T)
    weights = jnp.where(chances >= jnp.sort(chances)[:, -layer.k, None], chances, 0)
    gate, up = jnp.split(jnp.einsum("td,ehd->teh", x, layer.experts.gate_up_proj.data), 2, -1)
    each = jnp.einsum("teh,edh->ted", jax.nn.silu(gate) * up, layer.experts.down_proj.data)
    return jnp.einsum("te,ted->td", weights / weights.sum(1, keepdims=True), each)


@pytest.mark.parametrize("tokens, experts, k, skew", [(1, 8, 2, 0), (67, 5, 3, 0), (90, 6, 1, 9)])
def test_no_token_is_dropped_however_they_are_routed(tokens, experts, k, skew):
    layer = nn.MixtureOfExperts(4, 6, experts, k, key=KEY)
    x = np.random.default_rng(tokens).normal(skew, size=(tokens, 4)).astype("f")

    def scored(f):
        return jax.jit(jax.value_and_grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1)))(layer, x)

    got, want = scored(lambda layer, x: layer(x).data), scored(dense)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3), got, want)


def test_the_work_follows_k_and_not_the_number_of_experts():
    def rows_multiplied(experts):
        layer = jax.eval_shape(lambda: nn.MixtureOfExperts(4, 6, experts, key=KEY))
        steps = jax.make_jaxpr(lambda f, x: f(x))(layer, np.ones((1024, 4), "f")).eqns
        (loop,) = (step for step in steps if step.primitive.name == "scan")
        return np.prod(loop.outvars[0].aval.shape[:2])

    assert 2048 <= rows_multiplied(4) <= 3072 and 2048 <= rows_multiplied(128) <= 4096


def test_the_balancing_loss_leaves_out_padding():
    layer = nn.MixtureOfExperts(4, 6, 3, 1, balance=0.5, key=KEY)
    x = np.random.default_rng(0).normal(size=(1, 9, 4)).astype("f")
    chances = np.asarray(jax.nn.softmax(x[0, :6] @ np.asarray(layer.gate.weight).T))
    want = 0.5 * 3 * np.bincount(chances.argmax(1), minlength=3) / 6 @ chances.mean(0)
    losses = jax.jit(lambda: nn.train_with_losses(layer, x, np.arange(9)[None] < 6)[2])()
    assert losses["balance"].item() == pytest.approx(want, rel=1e-5)


def test_quantised_experts_stay_narrow():
    small = nn.quantize(nn.MixtureOfExperts(32, 32, 4, key=KEY), "experts", bits=8)
    x = np.random.default_rng(0).normal(size=(5, 32)).astype("f")
    assert small.experts.down_proj.nbytes < 4 * 32 * 32 * 1.1
    np.testing.assert_allclose(
        jax.jit(lambda f: f(x))(small), dense(nn.dequantize(small), x), atol=0.01
    )
