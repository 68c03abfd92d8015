"""An index out of range stops a run, whether or not it makes anything NaN."""

import numpy as np
import optax
import pytest

import jnd
import jnd.nn.functional as F
from jnd import nn, training
from tests.training.runs import KEY, assert_same_run, run

GOOD, BAD = np.int32([0, 1, 2, 3]), np.int32([0, 1, 4, 3])


class Lookup(nn.Layer):
    def __init__(self):
        self.table, self.gain = jnd.arange(4), jnd.ones(())

    def __call__(self, pair):
        ids, total = pair
        return ids, total + self.gain * (self.table[ids] > 1)


def model_with(layer):
    return nn.Sequential(lambda ids: (ids, jnd.zeros(ids.shape)), layer, lambda pair: pair[1])


MODELS = {
    "plain": lambda: model_with(Lookup()),
    "Scan": lambda: model_with(nn.Scan(Lookup(), Lookup())),
    "Remat": lambda: model_with(nn.Remat(Lookup())),
}
MESSAGE = "index 4 is out of range: it must be from -4 to 3"


@pytest.mark.parametrize("name, parts", [("plain", 2), ("Scan", 1), ("Remat", 1)])
def test_fit_saves_the_state_from_before_and_goes_on_once_the_data_is_mended(name, parts, tmp_path):
    def fit(third, **options):
        data = [(ids, np.zeros(4, "f")) for ids in (GOOD, GOOD, third, GOOD)]
        return run(data, state, loss=F.mse_loss, accumulate=parts, epochs=1, **options)

    state = training.TrainState.create(MODELS[name](), optax.sgd(0.1), key=KEY)
    with pytest.raises(IndexError, match=f"step 3 of epoch 1, {MESSAGE}") as caught:
        fit(BAD, checkpoints=tmp_path)
    assert_same_run((caught.value.state, {}), (fit(GOOD, steps=2)[0], {}), atol=0)
    assert_same_run(fit(GOOD, checkpoints=tmp_path), fit(GOOD), atol=0)


def test_evaluate_predict_and_make_step():
    model, data = MODELS["Scan"](), (np.r_[GOOD, BAD, GOOD], np.zeros(12, "f"))
    with pytest.raises(IndexError, match=MESSAGE):
        training.evaluate(model, data, loss=F.mse_loss, batch_size=4)
    with pytest.raises(IndexError, match=MESSAGE):
        training.predict(model, data, batch_size=4)
    state = training.TrainState.create(model, optax.sgd(0.1), key=KEY)
    assert np.isnan(training.make_step(F.mse_loss)(state, data)[1]["loss"])


def test_augmentation_for_a_step_of_the_users():
    def augment(key, batch):
        return F.one_hot(batch, 4)

    with pytest.raises(IndexError, match="index 4 is out of range") as caught:
        run([GOOD, BAD], 0, step=lambda count, batch: (count + 1, {}), augment=augment)
    assert caught.value.state == 1
