import jax
import numpy as np
import optax
from flax import nnx

import jnd
import jnd.nn.functional as F
from jnd import nn

KEY = jnd.random.key(0)
X = np.random.default_rng(0).standard_normal((8, 4)).astype("f")
LABELS = np.arange(8) % 3


def test_an_nnx_step_is_a_jnd_step():
    model = nn.Sequential(nn.Linear(4, 3, key=KEY), nn.BatchNorm1d(3))
    module = nn.to_nnx(model)
    assert len(jax.tree.leaves(nnx.state(module, nnx.Param))) == 4
    assert len(jax.tree.leaves(nnx.state(module, nnx.BatchStat))) == 3
    optimizer = nnx.Optimizer(module, optax.sgd(1.0), wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer):
        optimizer.update(module, nnx.grad(lambda m: F.cross_entropy(m(X), LABELS))(module))

    def loss(model):
        logits, model = nn.train(model, X)
        return F.cross_entropy(logits, LABELS), model

    step(module, optimizer)
    (_, model), grads = jax.jit(nn.value_and_grad(loss, has_aux=True))(model)
    model = nn.apply_updates(model, jax.tree.map(lambda g: -g, grads))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), module.to_layer(), model)
    module.eval()
    np.testing.assert_allclose(module(X), model(X), atol=1e-5)


def test_dropout_follows_the_mode_and_advances_its_key():
    module = nn.to_nnx(nn.Dropout(0.5), key=KEY)
    assert isinstance(module(X), jax.Array)
    assert not np.array_equal(module(X), module(X))
    module.eval()
    np.testing.assert_array_equal(module(X), X)
