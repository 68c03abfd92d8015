import numpy as np
import pytest

from jnd import io
from jnd.training import EarlyStopping, Every, KeepBest, evaluate
from tests.training.runs import LABELS, ROWS, linear, run, start

SCORES = [5, 4, 4.5, 3.9, 4, np.nan, 3.9, 1, 2]


def scripted(callback, count=0, **options):
    """A run whose state counts its epochs, and whose score follows `SCORES`."""

    def step(count, batch):
        return count + 1, {"score": SCORES[count]}

    return run([(ROWS,)], count, step=step, epochs=len(SCORES), callbacks=[callback], **options)


@pytest.mark.parametrize(
    "options, epochs",
    [
        ({"patience": 1}, 3),
        ({"patience": 3}, 7),
        ({"patience": 4}, 9),
        ({"patience": 3, "min_delta": 0.2}, 5),
        ({"patience": 3, "mode": "max"}, 4),
    ],
)
def test_early_stopping_counts_entries_without_improvement(options, epochs):
    assert scripted(EarlyStopping("score", **{"mode": "min"} | options))[0] == epochs


def test_a_stopped_run_stays_stopped_unless_it_gets_more_patience(tmp_path):
    scripted(EarlyStopping("score", 1, mode="min"), checkpoints=tmp_path)
    with pytest.warns(UserWarning, match="nothing is trained"):
        assert scripted(EarlyStopping("score", 1, mode="min"), checkpoints=tmp_path)[0] == 3
    assert scripted(EarlyStopping("score", 3, mode="min"), checkpoints=tmp_path)[0] == 7


def test_the_best_of_any_state_and_a_callback_used_twice():
    best = KeepBest("score", mode="min")
    scripted(best)
    assert (best.score, best.step, best.model) == (1, 8, 8)
    scripted(best, steps=3)
    assert (best.score, best.step, best.model) == (4, 2, 2)


def test_the_file_goes_back_to_the_checkpoints_best(tmp_path):
    best = KeepBest("score", tmp_path / "best.safetensors", mode="min")
    scripted(best, steps=3, checkpoints=tmp_path)
    best.path.unlink()
    with pytest.warns(UserWarning, match="nothing is trained"):
        scripted(best, steps=3, checkpoints=tmp_path)
    assert io.load(best.path, like=np.int32(0)) == 2


def test_the_best_model_is_kept_and_written(tmp_path):
    held_out, best = (ROWS, (LABELS + 1) % 4), KeepBest(path=tmp_path / "new/best.safetensors")
    _, history = run(epochs=6, validation=held_out, callbacks=[best])
    assert best.score == min(history["val_loss"]) < history["val_loss"][-1]
    for model in (best.model, io.load(best.path, like=start().model)):
        assert evaluate(model, held_out, batch_size=8)["loss"] == best.score
    assert list(best.path.parent.iterdir()) == [best.path]


GOOD, WRONG = (ROWS, LABELS), (ROWS, (LABELS + 1) % 4)


@pytest.mark.parametrize("is_new", [False, True])
def test_training_on_keeps_the_best_until_it_is_beaten(is_new, tmp_path):
    best = KeepBest(path=tmp_path / "best.safetensors")
    state, first = run(GOOD, start(linear), validation=GOOD, callbacks=[best])
    kept = best.path.read_bytes()
    best = KeepBest(path=best.path) if is_new else best
    state, second = run(WRONG, state, epochs=2, batch_size=2, validation=GOOD, callbacks=[best])
    assert best.score == pytest.approx(min(first["val_loss"])) and best.step == 9
    assert best.score < min(second["val_loss"]) and best.path.read_bytes() == kept
    # On other validation data, the old score says nothing.
    _, third = run(WRONG, state, epochs=1, validation=WRONG, callbacks=[best])
    assert [best.score] == third["val_loss"] and list(tmp_path.iterdir()) == [best.path]
    np.testing.assert_array_equal(io.load(best.path)["bias"], best.model.bias)


def test_a_new_run_keeps_the_file_of_the_last(tmp_path):
    best = KeepBest("score", tmp_path / "best.safetensors", mode="min")
    scripted(best)
    scripted(best, steps=3)
    assert {path.name: io.load(path, like=np.int32(0)) for path in tmp_path.iterdir()} == {
        "best.safetensors": 2,
        "best.1.safetensors": 8,
    }


def test_a_state_that_counts_no_steps_is_known_when_it_is_trained_on():
    best = KeepBest("score", mode="min")
    scripted(best, scripted(best, steps=4)[0], steps=1)
    assert (best.score, best.model) == (pytest.approx(3.9), 4)


@pytest.mark.parametrize(
    "make, text",
    [
        (lambda _: EarlyStopping("acuracy", mode="max"), "no score 'acuracy', only loss, accuracy"),
        (lambda _: KeepBest("val_loss"), "needs validation="),
        (lambda _: KeepBest("val_bleu"), 'mode="min" or mode="max"'),
        (lambda folder: KeepBest("loss", folder / "best.model"), "safetensors"),
    ],
)
def test_mistakes_are_found_before_the_first_step(make, text, tmp_path):
    with pytest.raises(ValueError, match=text):
        run(callbacks=[Every(1, pytest.fail), make(tmp_path)])
