"""Sharding, on a model and in loops that it was not made for. test_sharding.py runs these tests."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jnd
import jnd.nn.functional as F
from jnd import nn, training
from tests.training.runs import KEY, OPTIMIZER, assert_same_run, run, start

pytestmark = pytest.mark.slow
GRID = jax.make_mesh((2, jax.device_count() // 2), ("data", "expert"))
SPLIT = {"mesh": GRID, "fsdp": True, "rules": {"experts": P("expert")}}
IDS = np.random.default_rng(0).integers(24, size=(16, 5))
DATA = IDS, IDS[:, 0]


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


class Mixture(nn.Layer):
    """A recurrent mixture of experts, with weights in a loop, a branch and a custom gradient."""

    def __init__(self):
        self.table = nn.Embedding(24, 16, key=KEY)
        self.rnn = nn.LSTM(16, 16, batch_first=True, key=KEY)
        self.router = nn.spectral_norm(nn.Linear(16, 4, key=KEY), key=KEY)
        self.experts = jnd.zeros((4, 16, 16))
        self.mix = nn.weight_norm(nn.Linear(16, 16, key=KEY))
        self.unused = nn.Linear(3, 5, key=KEY)

    def __call__(self, ids, ctx=None):
        h = self.rnn(self.table(ids), ctx=ctx)[0][:, -1]
        gates, chosen = jax.lax.top_k(F.softmax(self.router(h, ctx), -1).data, 2)
        experts = reversed_gradient(self.experts.data)
        y = jnp.einsum("nk,nkij,nj->ni", gates, experts[chosen], h.data)
        y = jax.lax.cond(y.mean() > -9, lambda y: self.mix(y).data, lambda y: y, y)
        return jnd.asarray(y) @ self.table.weight.T


def penalised(model, batch, ctx):
    decay = sum((x**2).sum() for x in jax.tree.leaves(nn.parameters(model)))
    return F.cross_entropy(model(batch[0], ctx), batch[1]) + 0.01 * decay


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_mixture_of_experts_matches_one_device(accumulate, gathered_in_groups):
    state = start(Mixture, optax.chain(optax.clip_by_global_norm(0.1), OPTIMIZER))
    options = {"objective": penalised, "accumulate": accumulate, "validation": DATA}
    got = run(DATA, state, **options, **SPLIT)
    assert_same_run(got, run(DATA, state, **options))
    assert got[0].model.experts.data.sharding.spec[0] == "expert"


@jax.jit
def sharpness_aware(state, batch):
    """A step that takes its gradient uphill of the weights."""

    def loss(model):
        return F.cross_entropy(model(batch[0]), batch[1])

    uphill = jax.tree.map(lambda g: 0.1 * g, nn.value_and_grad(loss)(state.model)[1])
    value, grads = nn.value_and_grad(loss)(nn.apply_updates(state.model, uphill))
    updates, opt_state = state.optimizer.update(grads, state.opt_state)
    model = nn.apply_updates(state.model, updates)
    return state.replace(model=model, opt_state=opt_state, step=state.step + 1), {"loss": value}


def test_a_step_of_the_users_own_matches_one_device_and_keeps_its_shards():
    state = start(Mixture)
    got = run(DATA, state, step=sharpness_aware, **SPLIT)
    assert_same_run(got, run(DATA, state, step=sharpness_aware))
    want = training.shard(state.model, **SPLIT)
    for a, b in zip(*map(jax.tree.leaves, (got[0].model, want)), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
