"""Faults are found before the first step if they can be, and NaN is never kept."""

import jax
import numpy as np
import optax
import pytest

import jnd
from jnd import nn
from jnd.training import Checkpoints, Every, TrainState
from tests.training.runs import KEY, LABELS, ROWS, in_batches, linear, run, start


def distance(output, target):
    """Its gradient is NaN at 0."""
    return ((output - target) ** 2).sum(1).sqrt().mean()


@pytest.mark.parametrize("epochs", [3, 4])
def test_an_update_that_leaves_nan_is_not_returned_and_evicts_nothing(epochs, tmp_path):
    state, saving = start(lambda: nn.Linear(16, 16, False, key=KEY)), Checkpoints(tmp_path, keep=1)
    for checkpoints in (None, saving):
        with pytest.raises(FloatingPointError, match=r"NaN or infinity in model\.weight") as caught:
            options = {"loss": distance, "epochs": epochs, "checkpoints": checkpoints}
            run(lambda epoch: [(ROWS * (epoch != 2),) * 2], state, **options)
        assert not hasattr(caught.value, "state")
    kept = saving.restore(state)
    assert kept.step == 2 and np.isfinite(kept.model.weight).all()


class Root(nn.Layer):
    def __call__(self, x):
        return x + (0 * x).sqrt()


class Log(nn.Layer):
    def __call__(self, x):
        return x.log()


@pytest.mark.parametrize(
    "culprit, options, text",
    [
        (Log, {}, r"first output that was not finite is that of layer '1.0.1' \(Log\)"),
        (Root, {"accumulate": 2}, r"update would leave NaN.*gradient of layer '1.1.1' \(Root\)"),
        (nn.Identity, {"loss": lambda y, _: y.log().mean()}, "it began in the loss"),
    ],
)
def test_the_layer_in_which_nan_begins_is_named(culprit, options, text):
    def build():
        blocks = [nn.Sequential(nn.Linear(4, 4, key=KEY), culprit()) for _ in range(2)]
        return nn.Sequential(linear(), nn.Scan(blocks))

    with pytest.raises(FloatingPointError, match=text) as caught:
        run(in_batches()[:1], start(build), **options)
    assert "in step 1 " in str(caught.value) and "learning rate" not in str(caught.value)


def test_without_jit_the_users_code_sees_values(tmp_path):
    seen = []

    def objective(model, batch, ctx):
        loss = model(batch).square().mean()
        seen.append((float(loss), "traced" in repr(loss)))
        return loss

    options = {"objective": objective, "epochs": 1, "checkpoints": tmp_path}
    with jax.disable_jit():
        _, history = run(ROWS[:8], start(linear), validation=ROWS[:8], **options)
    assert seen[1:] == [(history["loss"][0], False), (history["val_loss"][0], False)]


class Masked(nn.Layer):
    def __init__(self):
        self.linear, self.mask = linear(), nn.buffer(jnd.array([0, 0, 0, 0, -jnd.inf]))

    def __call__(self, x):
        return self.linear(x) + self.mask[None, :4]


def test_infinity_that_is_meant_and_nan_that_the_optimizer_handles():
    assert run(state=TrainState.create(Masked(), optax.sgd(0.1), key=KEY))[0].step == 9
    careful = optax.chain(optax.zero_nans(), optax.sgd(0.1))
    state = start(lambda: nn.Linear(16, 16, False, key=KEY), careful)
    assert run((0 * ROWS, 0 * ROWS), state, loss=distance)[0].step == 9


def last_is(label):
    return ROWS, np.array([-100, *LABELS[1:-1], label])


@pytest.mark.parametrize(
    "options, error, text",
    [
        ({"validation": (ROWS[:, :5], LABELS)}, ValueError, "Linear"),
        ({"validation": [(ROWS, LABELS[:, None])]}, ValueError, "target must have shape"),
        ({"validation": []}, ValueError, "no batches"),
        ({"validation": last_is(4)}, IndexError, "target 4 is out of range"),
        ({"data": last_is(-1)}, FloatingPointError, "target -1 is out of range"),
        ({"checkpoints": __file__}, FileExistsError, "test_health"),
    ],
)
def test_what_would_fail_later_fails_before_the_first_step(options, error, text):
    with pytest.raises(error, match=text):
        run(state=start(linear), callbacks=[Every(1, pytest.fail)], **options)


def test_a_bad_label_in_a_stream_is_named_under_an_objective_too():
    def objective(model, batch, ctx):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    for options in ({}, {"objective": objective}):
        with pytest.raises(FloatingPointError, match=r"step 2 .*target 7 is out of range"):
            run([last_is(0), last_is(7)], start(linear), **options)
