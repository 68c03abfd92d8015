"""Runs that count steps, and steps that the user has written."""

import itertools

import jax
import numpy as np
import pytest

from jnd.training import make_step
from tests.training.runs import KEY, LABELS, ROWS, assert_same_run, in_batches, linear, run, start


def by_steps(data=(ROWS, LABELS), state=None, **options):
    return run(data, state or start(linear), epochs=None, **options)


def test_steps_take_as_many_epochs_as_they_need(capsys):
    state, history = by_steps(steps=9, progress=True)
    assert_same_run((state, history), run(state=start(linear)), atol=0)
    assert history.steps == [3, 6, 9] and "9/9" in capsys.readouterr().err
    assert by_steps(state=state, steps=2)[0].step == 11
    assert run(state=start(linear), epochs=1, steps=9)[0].step == 3
    assert by_steps(steps=0)[1] == {}


def test_validation_every_so_many_steps():
    _, history = by_steps(steps=10, validate_every=4, validation=(ROWS, LABELS))
    assert history.steps == [4, 8, 10] and len(history["val_loss"]) == 3
    assert history["val_loss"][1] == by_steps(steps=8, validation=(ROWS, LABELS))[1]["val_loss"][-1]
    assert history.plot().axes[0].lines[0].get_xdata().tolist() == [4, 8, 10]


def test_an_endless_iterator_makes_entries_and_loses_no_batch():
    drawn = itertools.count()
    _, history = by_steps((in_batches()[0] for _ in drawn), steps=1005)
    assert history.steps == [1000, 1005] and next(drawn) == 1005


def test_an_iterator_that_runs_out():
    with pytest.raises(ValueError, match="ran out after 3 of 5 steps") as caught:
        by_steps(iter(in_batches()), steps=5)
    assert caught.value.state.step == run(iter(in_batches()), epochs=1, steps=5)[0].step == 3
    with pytest.raises(ValueError, match="only once"):
        by_steps(steps=5, validation=iter(in_batches()))
    _, history = by_steps(steps=3, validation=iter(in_batches()))
    assert history == by_steps(steps=3, validation=in_batches())[1]


def test_fit_drives_a_step_from_make_step_as_it_does_its_own():
    assert_same_run(*(run(validation=(ROWS, LABELS), step=step) for step in (make_step(), None)))


def test_a_step_with_no_logs_is_still_validated():
    options = {"validation": (ROWS,), "objective": lambda count, batch, ctx: count}
    assert run(state=0, step=lambda s, _: (s + 1, {}), **options)[1] == {"val_loss": [3, 6, 9]}


def test_the_key_decides_the_order_for_any_state():
    def order(key):
        seen = []
        run(np.arange(9), {}, step=lambda s, x: (seen.extend(x) or s, {}), epochs=2, key=key)
        return seen

    assert sorted(order(KEY)[:9]) == list(range(9)) and order(KEY)[:9] != order(KEY)[9:]
    assert order(None) == order(KEY) != order(jax.random.key(1))


@pytest.mark.parametrize(
    "options, error, text",
    [
        ({"step": 100}, TypeError, "pass steps="),
        ({"step": lambda s, b: s}, TypeError, "must return the next state and a dict"),
        ({"step": lambda s, b: (s, {"x": b[0]})}, ValueError, "'x' must be a scalar"),
        ({"step": lambda s, b: (s, {"d_loss": np.nan})}, FloatingPointError, "NaN in step 1"),
        ({"step": lambda s, b: (s * np.inf, {})}, FloatingPointError, "left NaN or infinity"),
        ({"state": {"name": "run"}}, TypeError, "name is a str"),
        ({"accumulate": 2}, TypeError, "up to your own"),
        ({"validation": (ROWS, LABELS)}, TypeError, "needs a state that has a `model`"),
    ],
)
def test_mistakes_in_a_step_of_the_users(options, error, text):
    with pytest.raises(error, match=text):
        run(**{"state": 1.0, "step": lambda s, b: (s, {})} | options)
