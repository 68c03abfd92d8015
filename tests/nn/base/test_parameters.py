import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jnd
import jnd.nn.functional as F
from jnd import nn

KEY = jnd.random.key(0)
X = np.random.default_rng(0).standard_normal((8, 2, 5, 5)).astype("f")
LABELS = np.arange(8) % 3


def network():
    features = nn.Sequential(nn.Conv2d(2, 4, 3, key=KEY), nn.BatchNorm2d(4), F.relu)
    head = nn.Sequential(nn.AvgPool2d(3), nn.Flatten(), nn.LayerNorm(4), nn.Linear(4, 3, key=KEY))
    return nn.Sequential({"features": features, "head": head})


@jax.jit
def step(model, x):
    def loss(model):
        logits, model = nn.train(model, x)
        return F.cross_entropy(logits, LABELS), (model, logits)

    tx, params = optax.adamw(0.1, weight_decay=1.0), nn.parameters(model)
    (value, (model, logits)), grads = nn.value_and_grad(loss, has_aux=True)(model)
    return nn.apply_updates(model, tx.update(grads, tx.init(params), params)[0]), value, logits


def changed(before, after):
    old = nn.state_dict(before)
    return {k for k, v in nn.state_dict(after).items() if not np.array_equal(v, old[k])}


def test_running_statistics_are_not_decayed():
    model = network()
    expected = nn.train(model, X)[1].features[1]
    np.testing.assert_allclose(
        step(model, X)[0].features[1].running_var, expected.running_var, 1e-5
    )


def test_a_frozen_part_does_not_change():
    model = nn.set_trainable(network(), False, "features", "head.3.bias")
    assert changed(model, step(model, X)[0]) == {"head.2.weight", "head.2.bias", "head.3.weight"}
    assert jax.tree.structure(nn.set_trainable(model, True)) == jax.tree.structure(network())


def test_frozen_weights_with_live_statistics():
    model = nn.set_trainable(network(), False, buffers=False)
    names = {key.rpartition(".")[2] for key in changed(model, step(model, X)[0])}
    assert names == {"running_mean", "running_var", "num_batches_tracked"}


def test_bfloat16_compute_keeps_float32_weights_and_statistics():
    exact, loss, _ = step(network(), X)
    model, half_loss, logits = step(network(), X.astype(jnp.bfloat16))
    assert (logits.dtype, half_loss.dtype) == (jnp.bfloat16, jnp.float32)
    assert {str(x.dtype) for x in jax.tree.leaves(model)} == {"float32"}
    np.testing.assert_allclose(half_loss, loss, rtol=0.03)
    np.testing.assert_allclose(model.features[1].running_var, exact.features[1].running_var, 0.01)


def test_several_models_at_once():
    pair = {"a": nn.PReLU(), "b": nn.BatchNorm1d(1), "count": jnp.array(1)}
    _, grads = nn.value_and_grad(lambda p: p["b"](p["a"](-jnd.ones((2, 1)))).sum())(pair)
    assert grads["count"] is None and grads["b"].running_mean is None
    np.testing.assert_allclose(nn.apply_updates(pair, grads)["a"].weight, [-1.75], 1e-4)


def test_set_at_and_get_at():
    model = network()
    edited = nn.set_at(model, "head.3", nn.Linear(4, 7, key=KEY))
    assert (edited(X).shape, model(X).shape) == ((8, 7), (8, 3))
    edited = nn.set_at(model, "features.1.running_mean", jnd.ones(4))
    assert nn.get_at(edited, "features.1.running_mean").tolist() == [1] * 4
    assert nn.parameters(edited).features[1].running_mean is None
    assert len(nn.set_at(model, "features.1", F.tanh).features) == 3
    with pytest.raises(AttributeError, match="Did you mean 'features'"):
        nn.set_at(model, "feature.0", nn.Identity())
    with pytest.raises(ValueError, match="at both"):
        nn.set_at(model, "head.0", model.features[0])
