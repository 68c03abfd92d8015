import functools

import jax
import numpy as np
import optax
import pytest

import jnd.nn.functional as F
from jnd import nn
from jnd.training import make_step, weighted_mean
from tests.training.runs import KEY, LABELS, ROWS, assert_same_run, linear, run, start


def test_parts_give_the_whole_batchs_gradient_even_for_a_loss_that_weighs_and_ignores():
    loss = functools.partial(F.cross_entropy, weight=np.float32([1, 2, 5, 9]), ignore_index=1)
    assert_same_run(*(run(state=start(linear), loss=loss, accumulate=n) for n in (4, 1)))


@pytest.mark.parametrize("rows", [9, 11, 15])
def test_a_short_batch_that_does_not_divide_into_the_parts(rows):
    data = ROWS[:rows], LABELS[:rows]
    assert_same_run(*(run(data, start(linear), batch_size=16, accumulate=n) for n in (4, 1)))


def test_batch_norm_sees_each_part_in_turn():
    state = start(lambda: nn.BatchNorm1d(16))
    mean = np.asarray(state.model.running_mean).copy()
    state, _ = make_step(accumulate=2)(state, (ROWS[:8], LABELS[:8]))
    for part in (ROWS[0:8:2], ROWS[1:8:2]):
        mean = 0.9 * mean + 0.1 * part.mean(0)
    np.testing.assert_allclose(state.model.running_mean, mean, atol=1e-6)
    assert (int(state.step), int(state.model.num_batches_tracked)) == (1, 2)


def test_each_part_has_a_dropout_mask_of_its_own():
    metrics = {"differ": lambda y: (y[0] != y[1]).astype("float32").mean()}
    step = make_step(lambda y: y.mean(), metrics, accumulate=2)
    _, scores = step(start(lambda: nn.Dropout(0.5)), (np.ones((2, 400), "f"),))
    assert 0.4 < scores["differ"] < 0.6


def test_it_saves_memory():
    state = start(lambda: nn.Sequential(*(f for _ in range(6) for f in (linear_16(), nn.Tanh()))))
    batch = np.zeros((4096, 16), "f"), np.zeros(4096, "i")
    steps = (make_step(accumulate=n).lower(state, batch).compile() for n in (1, 8))
    whole, in_parts = (step.memory_analysis().temp_size_in_bytes for step in steps)
    assert in_parts < 0.6 * whole


def linear_16():
    return nn.Linear(16, 16, key=KEY)


def test_optax_can_accumulate_across_steps_instead():
    halves = [(ROWS[i : i + 4], LABELS[i : i + 4]) for i in (0, 4)]
    across, _ = run(halves, start(linear, optax.MultiSteps(optax.sgd(0.1), 2)))
    whole, _ = run([(ROWS[:8], LABELS[:8])], start(linear, optax.sgd(0.1)))
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-6), across.model, whole.model
    )


def test_mistakes():
    with pytest.raises(ValueError, match="8 samples does not divide into accumulate=3 parts"):
        run(accumulate=3)
    with pytest.raises(ValueError, match="accumulate=0"):
        run(accumulate=0)
    state = start(lambda: nn.Sequential(lambda x: x.mean(0)))
    with pytest.raises(ValueError, match="one row a sample"):
        run(state=state, loss=lambda y, _: y.sum(), accumulate=2)


def of_the_objective(model, batch, ctx):
    y = model(batch[0], ctx)
    return F.cross_entropy(y, batch[1], ignore_index=1) + 0.5 * (y**2).mean()


@pytest.mark.parametrize(
    "options, passes",
    [
        ({"metrics": {"top": lambda y, _: y.max()}}, 1),
        ({"loss": nn.CrossEntropyLoss(np.float32([1, 2, 5, 9]))}, 1),
        ({"objective": of_the_objective}, 1),
        ({"loss": lambda y, labels: F.cross_entropy(y - y.mean(0), labels)}, 2),
        ({"loss": functools.partial(F.cross_entropy, reduction="sum")}, 2),
    ],
)
def test_a_mean_takes_one_forward_pass_and_any_loss_gets_the_whole_gradient(options, passes):
    def model():
        return nn.Sequential(linear(), nn.Tanh())

    batch, step = (ROWS[:16], LABELS[:16]), make_step(accumulate=4, **options)
    text = step.lower(start(model), batch).compile().as_text()
    assert text.count(" tanh(") == passes
    assert_same_run(step(start(model), batch), make_step(**options)(start(model), batch))


def test_a_count_that_depends_on_the_model_is_still_right():
    def objective(model, batch, ctx):
        y = model(batch[0], ctx)
        return weighted_mean(y**2, y > 0)

    runs = (run(state=start(linear), objective=objective, accumulate=n) for n in (4, 1))
    assert_same_run(*runs)
