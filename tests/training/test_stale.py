"""A sweep over a global gives each run its own value."""

import jax
import numpy as np
import optax
import pytest

import jnd.nn.functional as F
from jnd import nn, training
from tests.training.runs import KEY

X = np.float32([[1], [2]])


class Knob:
    value = 1.0


class Gain(nn.Layer):
    def __init__(self):
        self.weight = np.ones(1, "f")

    def __call__(self, x):
        return x * self.weight


class KnobGain(Gain):
    def __call__(self, x):
        return x * self.weight * Knob.value


def mean(y):
    return y.mean()


def knob_mean(y):
    return Knob.value * y.mean()


def knob_objective(model, batch, ctx):
    return knob_mean(model(batch[0]))


def knob_augment(key, batch):
    return (Knob.value * batch[0],)


SGD, KNOB_SGD = optax.sgd(1.0), optax.sgd(lambda _: Knob.value)
OWN_STEP = training.make_step(mean)
# In each, a step takes `1.5 * Knob.value` off the weight.
RUNS = {
    "loss": (Gain, SGD, {"loss": knob_mean}),
    "objective": (Gain, SGD, {"objective": knob_objective}),
    "model": (KnobGain, SGD, {"loss": mean}),
    "augment": (Gain, SGD, {"loss": mean, "augment": knob_augment}),
    "schedule": (Gain, KNOB_SGD, {"loss": mean}),
    "augment for a step": (Gain, SGD, {"step": OWN_STEP, "augment": knob_augment}),
}


def trained(name, **options):
    model, optimizer, own = RUNS[name]
    state = training.TrainState.create(model(), optimizer, key=KEY)
    return training.fit(state, (X,), progress=False, **own, **options)[0].model.weight.item()


@pytest.mark.parametrize("name", RUNS)
def test_fit(name, monkeypatch):
    for value in (2.0, 4.0):
        monkeypatch.setattr(Knob, "value", value)
        assert trained(name) == 1 - 1.5 * value


@pytest.mark.parametrize("name", RUNS)
def test_a_callback_may_change_it_between_steps(name, monkeypatch):
    monkeypatch.setattr(Knob, "value", 2.0)
    double = training.Every(1, lambda _: setattr(Knob, "value", 4.0))
    assert trained(name, epochs=2, callbacks=[double]) == 1 - 1.5 * (2 + 4)


def test_evaluate_predict_make_step_and_a_sharded_model(monkeypatch):
    def build():
        return nn.Linear(1, int(Knob.value), key=KEY)

    model, mesh = KnobGain(), jax.make_mesh((1,), ("batch",))
    for value in (2.0, 4.0):
        monkeypatch.setattr(Knob, "value", value)
        np.testing.assert_array_equal(training.predict(model, X), X * value)
        scores = training.evaluate(model, (X,), loss=mean, metrics={"twice": knob_mean})
        assert scores == {"loss": 1.5 * value, "twice": 1.5 * value**2}
        state = training.TrainState.create(Gain(), SGD, key=KEY)
        assert training.make_step(knob_mean)(state, (X,))[1]["loss"] == 1.5 * value
        assert training.shard(build, mesh).weight.shape == (value, 1)


def test_a_rebound_teacher():
    def distil(model, batch, ctx):
        return F.l1_loss(model(batch), teacher(batch))

    for weight in (2, 5):
        teacher = Gain().replace(weight=np.full(1, weight, "f"))
        assert training.evaluate(Gain(), X, objective=distil)["loss"] == 1.5 * (weight - 1)
