import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd import nn

KEY = jnd.random.key(0)
X = np.random.default_rng(0).standard_normal((6, 4)).astype("f")


def block(key):
    return nn.Sequential(nn.Linear(4, 4, key=key), nn.BatchNorm1d(4), F.tanh, nn.Dropout(0.3))


@jax.jit
def results(model):
    def loss(model):
        y, model = nn.train(model, X, key=KEY)
        return (y * X).sum(), model

    (value, trained), grads = nn.value_and_grad(loss, has_aux=True)(model)
    return value, trained(X), nn.state_dict(trained), nn.state_dict(grads)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "compose",
    [
        nn.Scan,
        lambda blocks: nn.Remat(nn.Sequential(blocks)),
        lambda blocks: nn.Scan(
            list(map({id(b): nn.Remat(b) for b in blocks}.get, map(id, blocks)))
        ),
    ],
    ids=["scan", "remat", "scan of remat"],
)
def test_results_are_those_of_sequential(compose, shared):
    blocks = [block(KEY)] * 3 if shared else list(map(block, jnd.random.split(KEY, 3)))
    got, want = (
        results(nn.Sequential(nn.Dropout(0.1), make(blocks), nn.Dropout(0.1)))
        for make in (compose, nn.Sequential)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-4), got, want)


def test_the_transforms_are_really_used():
    def program(model):
        return str(jax.make_jaxpr(nn.value_and_grad(lambda m: m(X).sum()))(model))

    layers = [nn.Linear(4, 4, key=key) for key in jnd.random.split(KEY, 9)]
    assert program(nn.Scan(layers)).count("dot_general") == 3
    assert "remat" in program(nn.Remat(layers[0]))


def test_paths_pass_through_remat():
    model = nn.set_at(nn.Sequential(nn.Remat(block(KEY))), "0.3.p", 0.5)
    assert model[0].layer[3].p == 0.5
    with pytest.raises(ValueError, match=r"layer '0\.0' \(Linear\)"):
        model(X.T)


def test_scan_refuses_layers_that_differ():
    with pytest.raises(ValueError, match="differ only in their weights"):
        nn.Scan(nn.Linear(4, 4, key=KEY), nn.Linear(4, 5, key=KEY))
