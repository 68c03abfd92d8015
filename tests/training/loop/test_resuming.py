"""However a run is ended, it goes on as if undisturbed."""

import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from jnd import nn
from jnd.training import Checkpoints, Every
from tests.training import research
from tests.training.runs import assert_same_run, in_batches, killed, linear, run, start

RUNS = {
    "objective": research.with_objective,
    "endless": lambda *args, **options: research.with_objective(
        *args, data=research.endless(), **options
    ),
    "own step": research.with_own_step,
}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return {name: f(tmp_path_factory.mktemp("run")) for name, f in RUNS.items()}


@pytest.fixture(autouse=True)
def python_handles_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def at(where, step, f):
    return lambda *now: f() if now == (where, step) else None


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    "name, number",
    [("objective", 9), ("own step", int(signal.SIGTERM)), ("own step", int(signal.SIGHUP))],
)
def test_a_killed_run(name, number, tmp_path, undisturbed):
    killed(number, __file__, name, tmp_path, number)
    saved = max(int(path.name) for path in tmp_path.iterdir() if path.name.isdigit())
    assert saved in (6, 8) if number == signal.SIGKILL else saved == 9
    assert_same_run(RUNS[name](tmp_path), undisturbed[name], atol=0)


@pytest.mark.filterwarnings("ignore:.*nothing is trained")
@pytest.mark.parametrize("name", RUNS)
def test_ctrl_c_and_errors_in_callbacks_one_after_another(name, tmp_path, undisturbed):
    for where, step, f, error in [
        ("step", 3, ctrl_c, KeyboardInterrupt),
        ("scores", 4, lambda: 1 / 0, ZeroDivisionError),
        ("step", 8, ctrl_c, KeyboardInterrupt),
        ("scores", 11, ctrl_c, KeyboardInterrupt),
    ]:
        with pytest.raises(error) as caught:
            RUNS[name](tmp_path, at(where, step, f))
        assert f"resumes from step {step}," in caught.value.__notes__[-1]
    assert_same_run(RUNS[name](tmp_path), undisturbed[name], atol=0)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_taken_further_is_the_longer_run(name, tmp_path, undisturbed):
    for steps in (3, 5):
        RUNS[name](tmp_path, steps=steps)
    assert_same_run(RUNS[name](tmp_path), undisturbed[name], atol=0)
    with pytest.raises(ValueError, match="already past steps=5"):
        RUNS[name](tmp_path, steps=5)


def test_with_no_folder_the_interrupt_has_the_state():
    callback = Every(5, lambda _: ctrl_c())
    with pytest.raises(KeyboardInterrupt) as caught:
        run(state=start(linear), callbacks=[callback])
    assert "sys.last_value.state" in caught.value.__notes__[0]
    state, history = run(state=start(linear), steps=5)
    assert_same_run((caught.value.state, {}), (state, {}), atol=0)
    assert caught.value.history["loss"] == history["loss"][:1]
    # A pool of processes sends its errors back as pickles, and an optimiser has none.
    assert pickle.loads(pickle.dumps(caught.value)).history == caught.value.history


def test_ctrl_c_does_not_wait_for_a_loader_that_hangs(tmp_path):
    release, trained = threading.Event(), threading.Event()

    def data(epoch):
        yield from in_batches()[:2]
        trained.wait(60)
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)
        release.wait(60)
        raise AssertionError("fit waited for the loader")

    with pytest.raises(KeyboardInterrupt):
        run(
            data, start(linear), checkpoints=tmp_path, callbacks=[Every(2, lambda _: trained.set())]
        )
    release.set()
    assert Checkpoints(tmp_path).restore(start(linear)).step == 2


def test_a_signal_in_a_step_waits_for_its_end_unless_it_is_repeated(tmp_path):
    def step(presses):
        def count(state, batch):
            for _ in range(presses if state == 3 else 0):
                ctrl_c()
            return state + 1, {}

        return count

    with pytest.raises(KeyboardInterrupt):
        run(state=0, step=step(1), checkpoints=tmp_path / "once")
    assert Checkpoints(tmp_path / "once").restore(0) == 4
    with pytest.raises(KeyboardInterrupt) as caught:
        run(state=0, step=step(2))
    assert caught.value.state == 3


@pytest.mark.parametrize("kind", [signal.SIGTERM, signal.SIGHUP])
def test_the_users_own_handler_is_still_called(kind):
    seen = []
    before = signal.signal(kind, lambda number, frame: seen.append(number))
    try:
        term = Every(4, lambda _: signal.raise_signal(kind))
        assert run(state=start(linear), callbacks=[term])[0].step == 9
    finally:
        signal.signal(kind, before)
    assert seen == [kind] * 2


@pytest.mark.parametrize("fault", [OSError, FloatingPointError])
def test_a_loader_that_fails_or_gives_nan_saves_first(fault, tmp_path):
    def faulty(epoch):
        for i, (x, labels) in enumerate(in_batches() * 3):
            if i == 4 and fault is OSError:
                raise OSError("the disk is gone")
            yield x * (np.nan if i == 4 else 1), labels

    with pytest.raises(fault):
        run(faulty, epochs=1, checkpoints=tmp_path)
    assert Checkpoints(tmp_path).restore(start()).step == 4
    mended = run(in_batches() * 3, epochs=1, checkpoints=tmp_path)
    assert_same_run(mended, run(in_batches() * 3, epochs=1), atol=0)


def test_a_failure_in_validation_saves_the_epoch(tmp_path):
    def held_out(epoch):
        yield in_batches()[0]
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="disk"):
        run(validation=held_out, checkpoints=tmp_path)
    assert Checkpoints(tmp_path).restore(start()).step == 3
    resumed = run(validation=in_batches(), checkpoints=tmp_path)
    assert_same_run(resumed, run(validation=in_batches()), atol=0)


def test_an_rbg_key(tmp_path):
    state = start(lambda: nn.Sequential(linear(), nn.Dropout()), key=jax.random.key(0, impl="rbg"))
    run(state=state, epochs=1, checkpoints=tmp_path)
    resumed = run(state=state, checkpoints=tmp_path)
    assert_same_run(resumed, run(state=state), atol=0)
    assert jax.random.key_impl(resumed[0].key) == "rbg"


if __name__ == "__main__":
    name, folder, number = sys.argv[1:]
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    RUNS[name](Path(folder), at("step", 9, lambda: os.kill(os.getpid(), int(number))))
