import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd import nn

LAYERS = [nn.Linear(3, 3, key=key) for key in jax.random.split(jax.random.key(0), 3)]
X = jnd.iota((2, 3))


@pytest.mark.parametrize("compose", [nn.Sequential, nn.Scan, lambda m: nn.Remat(nn.Sequential(m))])
def test_outputs_and_gradients_under_jit(compose):
    model = nn.Sequential(compose(LAYERS), nn.Identity())
    y, seen, grads = jax.jit(lambda m: nn.capture_grad(jnd.sum, m, X, at="0.*"))(model)
    hidden, gradient = np.asarray(X), np.ones((2, 3))
    for i, layer in enumerate(LAYERS):
        hidden = hidden @ np.asarray(layer.weight).T + np.asarray(layer.bias)
        np.testing.assert_allclose(seen[f"0.{i}"], hidden, atol=1e-5)
        np.testing.assert_allclose(grads[f"0.{2 - i}"], gradient, atol=1e-5)
        gradient = gradient @ np.asarray(LAYERS[2 - i].weight)
    np.testing.assert_allclose(y, hidden, atol=1e-5)


def test_a_layer_that_runs_twice_and_one_that_trains():
    _, seen = nn.capture(nn.Sequential(LAYERS[0], LAYERS[0]), X, at=["1"])
    np.testing.assert_array_equal(seen["1"], [LAYERS[0](X), LAYERS[0](LAYERS[0](X))])

    class Watched(nn.Sequential):
        def __call__(self, x, ctx=None):
            return nn.capture(self[0], x, ctx, at="0")[1]["0"]

    y, trained = nn.train(Watched(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU())), X)
    assert y.min() < 0 and nn.get_at(trained, "0.0.num_batches_tracked") == 1


def test_what_cannot_be_captured_is_named():
    class Mapped(nn.Sequential):
        def __call__(self, x):
            return jax.vmap(lambda row: self[0](row))(x)

    with pytest.raises(ValueError, match=r"\['0', '1'\] were not called, or only inside"):
        nn.capture(Mapped(LAYERS[:2]), X, at="*")
    with pytest.raises(ValueError, match="'1' is not a layer"):
        nn.capture(nn.Sequential(LAYERS[0], F.relu), X, at="1")
