import jax
import numpy as np
import optax
import pytest

import jnd
import jnd.nn.functional as F
from jnd import nn

# NNX uses JAX's private names, so it may not import on a JAX that is newer than itself.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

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


class Theirs(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        layers = [nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)]
        self.layers = getattr(nnx, "List", list)(layers)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.layers[1](self.layers[0](x)))


def test_from_nnx_trains_as_the_module_does(tmp_path):
    module, x = Theirs(0), jnd.iota((4, 3))
    layer, keys = nn.from_nnx(module), jax.random.split(jax.random.key(0))
    (first, trained), (second, _) = (jax.jit(nn.train)(layer, x, key=key) for key in keys)
    assert 0 < (first == 0).sum() < 32 and not jnd.array_equal(first == 0, second == 0)
    module(x.data)
    module.eval()
    np.testing.assert_allclose(trained(x), module(x.data), atol=1e-5)
    grads = nn.state_dict(nn.value_and_grad(lambda m: m(x).sum())(trained)[1])
    expected = nnx.to_flat_state(nnx.grad(lambda m: m(x.data).sum())(module))
    assert list(grads) == [".".join(map(str, path)) for path, _ in expected]
    for ours, (_, variable) in zip(grads.values(), expected, strict=True):
        np.testing.assert_allclose(ours, variable[...], atol=1e-4)
    jnd.io.save(tmp_path / "m.pt", trained)
    loaded = jnd.io.load(tmp_path / "m.pt", like=nn.from_nnx(Theirs(1)))
    np.testing.assert_array_equal(loaded(x), trained(x))
