import jax
import numpy as np
import pytest

import jnd
from jnd import nn
from tests.support.layers import twins
from tests.support.reference import assert_close, randn, torch

KEY = jnd.random.key(0)
X = randn(6, 3)


class Calls(nn.Layer):
    """A batch norm and a dropout, put to use by `how`."""

    def __init__(self, how, norm=None):
        self.how = how
        self.norm = norm or nn.BatchNorm1d(3)
        self.drop = nn.Dropout(0.5)

    def __call__(self, x, ctx=None):
        return self.how(self, x, ctx)


def test_training_leaves_the_model_as_it_was():
    norm = nn.BatchNorm1d(3)
    _, trained = nn.train(norm, X)
    assert not np.any(norm.running_mean)
    assert_close(trained.running_mean, X.mean(0) / 10)


def test_a_layer_called_twice_updates_twice():
    ours, theirs = twins("BatchNorm1d", 3)
    _, model = nn.train(Calls(lambda m, x, ctx: m.norm(m.norm(x, ctx), ctx), ours), X)
    theirs(theirs(torch.tensor(X)))
    for key, value in nn.state_dict(model.norm).items():
        assert_close(value, theirs.state_dict()[key])


def test_each_draw_has_its_own_key_and_jit_changes_nothing():
    model = Calls(lambda m, x, ctx: (m.drop(x, ctx), m.drop(x, ctx)))
    (a, b), _ = nn.train(model, np.ones(200, "f"), key=KEY)
    assert 0.3 < np.mean(np.asarray(a) != np.asarray(b)) < 0.7
    (again, _), _ = jax.jit(nn.train)(model, np.ones(200, "f"), key=KEY)
    np.testing.assert_array_equal(again, a)


@pytest.mark.parametrize("name", ["norm", "drop"])
def test_a_forgotten_context(name):
    model = Calls(lambda m, x, ctx: getattr(m, name)(x))
    with pytest.raises(RuntimeError, match=rf"'{name}'.*without ctx.*ctx\.inference\(\)"):
        nn.train(model, X, key=KEY)
    assert model(X).shape == X.shape


def test_inference_on_purpose():
    model = Calls(lambda m, x, ctx: m.drop(m.norm(x, ctx.inference()), ctx.inference()))
    y, trained = nn.train(model, X)
    assert_close(y, model.norm(X))
    assert int(trained.norm.num_batches_tracked) == 0


@pytest.mark.parametrize("name", ["norm", "drop"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x, ctx: jax.lax.scan(lambda x, _: (f(x, ctx), None), jnd.array(x), length=2),
        lambda f, x, ctx: jax.vmap(lambda x: f(x, ctx))(x[None]),
        lambda f, x, ctx: jax.checkpoint(lambda x: f(x, ctx))(x),
        lambda f, x, ctx: jax.checkpoint(f)(x, ctx),
        lambda f, x, ctx: jax.jit(lambda x: f(x, ctx))(x),
    ],
)
def test_a_context_cannot_enter_a_transform(transform, name):
    model = Calls(lambda m, x, ctx: transform(getattr(m, name), x, ctx))
    with pytest.raises(RuntimeError, match=r"nn\.Scan or nn\.Remat"):
        nn.train(model, X, key=KEY)


def test_other_mistakes():
    with pytest.raises(ValueError, match="key=key"):
        nn.train(nn.Dropout(), X)
    with pytest.raises(TypeError, match=r"ctx must be the nn\.Context"):
        nn.Dropout()(X, True)
    with pytest.raises(ValueError, match="not part of the model"):
        nn.train(Calls(lambda m, x, ctx: m.norm.replace(eps=0.1)(x, ctx)), X)
    with pytest.raises(ValueError, match="'weight' is not a buffer"):
        nn.train(Calls(lambda m, x, ctx: ctx.update(m.norm, weight=x[0])), X)
    with pytest.raises(ValueError, match=r"running_mean has shape \(3,\), got \(6, 3\)"):
        nn.train(Calls(lambda m, x, ctx: ctx.update(m.norm, running_mean=x)), X)
    escaped, _ = nn.train(Calls(lambda m, x, ctx: ctx), X, key=KEY)
    with pytest.raises(RuntimeError, match="spent"):
        escaped.key()
