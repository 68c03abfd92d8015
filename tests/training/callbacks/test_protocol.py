import jax
import numpy as np
import pytest

from jnd.training import Callback, Every
from tests.training.runs import assert_same_run, linear, run, start


class Diary(Callback):
    every = 2

    def __init__(self):
        self.seen = []

    def on_start(self, run):
        self.seen.append(("start", run.step, run.names))

    def on_step(self, run):
        self.seen.append(("step", run.step, run.epoch))
        if run.step == 4:
            run.stop()

    def on_scores(self, run):
        self.seen.append(("scores", run.step, run.scores["loss"] == run.history["loss"][-1]))

    def on_end(self, run):
        self.seen.append(("end", int(run.state.step)))


def test_the_calls_and_their_order():
    state, history = run(callbacks=[diary := Diary()])
    assert diary.seen == [
        ("start", 0, ["loss", "accuracy"]),
        ("step", 2, 1),
        ("scores", 3, True),
        ("step", 4, 2),
        ("scores", 4, True),
        ("end", 4),
    ]
    assert_same_run((state, history), run(steps=4), atol=0)


def test_every_gives_states_that_can_be_kept():
    kept = []
    run(callbacks=[Every(4, kept.append)])
    assert [int(state.step) for state in kept] == [4, 8]
    assert_same_run((kept[0], {}), (run(steps=4)[0], {}), atol=0)


def test_a_callback_may_change_the_state():
    class Clip(Callback):
        def on_step(self, run):
            model = jax.tree.map(lambda x: x.clip(-0.01, 0.01), run.state.model)
            run.state = run.state.replace(model=model)

    state, _ = run(state=start(linear), callbacks=[Clip()])
    assert np.abs(state.model.weight).max() == np.float32(0.01)


def test_mistakes(tmp_path):
    class Hoarder(Callback):
        def on_start(self, run):
            self.memory["model"] = run.state.model

    with pytest.raises(TypeError, match=r"training\.Every\(steps, function\)"):
        run(callbacks=[print])
    with pytest.raises(TypeError, match=r"Hoarder\.memory\['model'\] cannot be saved"):
        run(callbacks=[Every(1, pytest.fail), Hoarder()], checkpoints=tmp_path)
    with pytest.raises(ValueError, match="steps=0"):
        Every(0, print)
