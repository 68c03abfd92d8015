import jax
import numpy as np
import optax
import pytest

import jnd
import jnd.nn.functional as F
from jnd import nn
from jnd.training import TrainState, accuracy, evaluate, fit, make_step

KEY = jnd.random.key(0)
X = np.random.default_rng(0).standard_normal((21, 4)).astype("f")
LABELS = X[:, :3].argmax(1)
MODEL = nn.Linear(4, 3, key=KEY)


def start(model=MODEL, rate=0.5):
    return TrainState.create(model, optax.sgd(rate), key=KEY)


def numpy_scores(model):
    logits = X @ np.asarray(model.weight).T + np.asarray(model.bias)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(X)), LABELS]
    return {"loss": losses.mean(), "accuracy": (logits.argmax(1) == LABELS).mean()}


def test_a_short_last_batch_skews_nothing():
    expected = pytest.approx(numpy_scores(MODEL), rel=1e-5)
    assert evaluate(MODEL, (X, LABELS), batch_size=8) == expected
    _, history = fit(start(rate=0), (X, LABELS), batch_size=8, progress=False)
    assert {name: values[0] for name, values in history.items()} == expected


def test_a_short_batch_trains_on_its_own_rows_alone():
    last = list(jnd.training.batches((X, LABELS), 8))[-1]
    padded, exact = (make_step()(start(), b)[0] for b in (last, (X[16:], LABELS[16:])))
    np.testing.assert_allclose(padded.model.weight, exact.model.weight, atol=1e-6)


def test_it_learns_reports_and_compiles_once_for_each_size(capsys, caplog):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.05), MODEL)
    before = start(model, rate=0.2)
    with jax.log_compiles():
        state, history = fit(before, (X, LABELS), epochs=9, batch_size=8, validation=(X, LABELS))
        again, _ = fit(before, (X, LABELS), epochs=9, batch_size=8, progress=False)
    assert caplog.text.count("Compiling jit(train_step)") == 2  # The short batch has its own.
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert len(history["loss"]) == 9 and history["val_accuracy"][-1] > 0.85
    assert int(state.step) == int(state.model[0].num_batches_tracked) == 27
    assert "epoch 9/9" in capsys.readouterr().err
    jax.tree.map(np.testing.assert_array_equal, again, state)


def test_the_step_donates_its_state_but_not_the_model_it_came_from():
    state = start()
    make_step()(state, (X, LABELS))
    assert state.model.weight.data.is_deleted()
    assert not MODEL.weight.data.is_deleted()


def test_the_step_compiled_ahead_of_time_takes_the_same_arguments():
    for batch in ((X, LABELS), next(jnd.training.batches((X, LABELS), 21))):
        state = start()
        _, scores = make_step().lower(state, batch).compile()(state, batch)
        assert scores == pytest.approx(numpy_scores(MODEL), rel=1e-5)


def test_regression_with_a_metric():
    options = {"loss": F.mse_loss, "metrics": {"l1": F.l1_loss}, "progress": False}
    _, history = fit(start(), (X, X[:, :3]), epochs=30, **options)
    assert list(history) == ["loss", "l1"] and history["l1"][-1] < 0.05


def test_divergence_stops_the_run_with_its_cause():
    with pytest.raises(FloatingPointError, match=r"step \d+ of epoch \d.*learning rate"):
        fit(start(rate=1e9), (X, X[:, :3]), loss=F.mse_loss, epochs=9, progress=False)
    with pytest.raises(FloatingPointError, match=r"NaN in step 1 of epoch 1.*data holds NaN"):
        fit(start(), (X * np.nan, LABELS), progress=False)
    with pytest.raises(FloatingPointError, match="target 3 is out of range"):
        fit(start(), (X, LABELS + 1), progress=False)
    with pytest.raises(IndexError, match="target 3 is out of range"):
        evaluate(MODEL, (X, LABELS + 1))


def test_accuracy():
    logits = np.float32([[0, 1], [1, 0], [0, 1]])
    assert accuracy(logits, [1, 1, -100]) == 0.5
    assert accuracy(logits, logits) == 1
    with pytest.raises(ValueError, match="do not fit"):
        accuracy(logits, [[1], [1], [0]])


def test_mistakes():
    with pytest.raises(TypeError, match=r"TrainState\.create"):
        fit(MODEL, (X, LABELS))
    with pytest.raises(TypeError, match=r"optax\.adamw\(1e-3\)"):
        TrainState.create(MODEL, optax.adamw, key=KEY)
    with pytest.raises(ValueError, match="loss must be a scalar"):
        fit(start(), (X, X[:, :3]), loss=lambda y, t: y - t, progress=False)
