"""Half-precision weights are trained through float32 masters."""

import copy

import jax
import numpy as np
import optax
import pytest
from flax import serialization

import jnd
from jnd import io, nn
from jnd.training import Callback, TrainState, make_step
from tests.training.runs import KEY, assert_same_run, run

DATA = (np.full((4, 3), 0.5, "f"),)


class Scale(nn.Layer):
    def __init__(self, dtype="bfloat16"):
        self.weight = jnd.ones(3, dtype)

    def __call__(self, x):
        return x * self.weight


def loss(y):
    return y.mean()


def start(model=None, **options):
    return TrainState.create(model or Scale(), optax.adam(1e-4), key=KEY, **options)


def fit(state, epochs=30, **options):
    return run(DATA, state, loss=loss, epochs=epochs, **options)


def exact(steps):
    """The weight after each step. With a constant gradient, Adam's step is its learning rate."""
    return list(1 - 1e-4 * np.arange(1, steps + 1))


@pytest.mark.parametrize("dtype, parts", [("bfloat16", 1), ("float16", 1), ("bfloat16", 2)])
def test_small_updates_add_up_in_the_model_and_its_average(dtype, parts):
    state, _ = fit(start(Scale(dtype), ema=0.5), accumulate=parts)
    weights, average = exact(30), 1
    for weight in weights:
        average = (average + weight) / 2
    expected = np.full(3, weights[-1]).astype(jax.numpy.dtype(dtype))
    assert state.model.weight.dtype == dtype and expected[0] < 1
    np.testing.assert_array_equal(state.model.weight, expected)
    np.testing.assert_allclose(state.ema.weight, average, atol=2e-6)
    assert state.opt_state[0].nu.weight.dtype == "float32"


def test_a_scan_over_make_step_and_frozen_weights():
    model = nn.set_trainable(nn.Sequential(Scale(), Scale()), False, "1")
    step = make_step(loss)
    state, _ = jax.lax.scan(lambda state, _: step(state, DATA), start(model), length=30)
    frozen, trained = sorted(jax.tree.leaves(state)[:2], key=lambda x: x.dtype.itemsize)
    np.testing.assert_allclose(trained, exact(30)[-1], atol=2e-6)
    assert frozen.dtype == "bfloat16" and (frozen == 1).all()


def test_the_masters_outlive_every_way_of_keeping_a_state(tmp_path):
    whole, (half, _) = fit(start(), 4), fit(start(), 2, checkpoints=tmp_path / "run")
    assert_same_run(fit(start(), 4, checkpoints=tmp_path / "run"), whole, atol=0)
    with pytest.raises(ValueError, match="masters is kept for bfloat16 there"):
        fit(start(Scale("float32")), 4, checkpoints=tmp_path / "run")
    io.save(tmp_path / "state.safetensors", half)
    for kept in [
        io.load(tmp_path / "state.safetensors", like=start()),
        serialization.from_bytes(start(), serialization.to_bytes(half)),
        copy.deepcopy(half),
        half.replace(model=half.model),
    ]:
        assert kept.model.weight.dtype == "bfloat16"
        assert_same_run((fit(kept, 2)[0], {}), (whole[0], {}), atol=0)
    assert jax.eval_shape(start).model.weight.dtype == "bfloat16"


def test_a_callback_that_changes_one_weight_leaves_the_others_masters():
    class Prune(Callback):
        def on_step(self, run):
            model = (state := run.state).model
            run.state = state.replace(model=model.replace(weight=model.weight.at[0].set(0)))

    state, _ = fit(start(), callbacks=[Prune()])
    np.testing.assert_allclose(jax.tree.leaves(state)[0], [0, *exact(30)[-1:] * 2], atol=2e-6)
