import numpy as np
import optax
import pytest
from sklearn.metrics import f1_score, roc_auc_score

import jnd
from jnd import nn
from jnd.training import accuracy, evaluate, make_step, over_all, weighted_mean
from jnd.training._steps import over_all as module
from tests.training.data.test_samples import Bag, texts
from tests.training.runs import run, start

RNG = np.random.default_rng(0)
LOGITS, LABELS = RNG.standard_normal((40, 2), "f"), (RNG.random(40) < 0.2).astype(int)
F1 = f1_score(LABELS, LOGITS.argmax(1))


def f1(logits, labels):
    guess = logits.argmax(1)
    return 2 * (guess * labels).sum() / jnd.maximum(guess.sum() + labels.sum(), 1)


def test_the_function_is_called_once_with_numpy_arrays():
    calls = []

    def auc(logits, labels):
        calls.append((type(logits), len(logits)))
        return roc_auc_score(labels, logits[:, 1])

    got = evaluate(nn.Identity(), (LOGITS, LABELS), metrics={"auc": over_all(auc)}, batch_size=8)
    assert got["auc"] == roc_auc_score(LABELS, LOGITS[:, 1]) and calls == [(np.ndarray, 40)]


def test_ragged_labels_come_in_the_order_of_the_data():
    rows = [{"input_ids": (ids := row["input_ids"]), "labels": np.mod(ids, 3)} for row in texts(8)]
    seen = []
    metrics = {"kept": over_all(lambda *arrays: seen.extend(arrays) or 0)}
    evaluate(Bag(each=True), rows, metrics=metrics, batch_size=4)
    assert [y[y != -100].tolist() for y in seen[1]] == [row["labels"].tolist() for row in rows]
    assert seen[0].shape == (*seen[1].shape, 3)


@pytest.mark.parametrize(
    "metric, is_mean",
    [
        (f1, False),
        (lambda x, y: ((x[:, 0] - y) ** 2).mean().sqrt(), False),
        (lambda x, y: ((x[:, 0] > 0) * y).sum() / (x[:, 0] > 0).sum(), False),
        (lambda x, y: x.log().max(), False),
        (lambda x, y: 100 * (1 - accuracy(x, y)), True),
        (lambda x, y: weighted_mean(x[:, 0], y), True),
        (lambda x, y: x.log().mean(), True),
    ],
)
def test_which_metrics_are_means(metric, is_mean):
    assert module.is_mean(metric, (LOGITS, LABELS), has_padding=False) == is_mean


def fixed_run(**options):
    metrics = {"found": f1, "asked": over_all(lambda x, y: f1_score(y, x.argmax(1)))}
    return run((LOGITS, LABELS), start(nn.Identity, optax.identity()), metrics=metrics, **options)[
        1
    ]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_metric_that_is_no_mean_is_not_averaged(accumulate):
    history = fixed_run(validation=(LOGITS, LABELS), accumulate=accumulate, epochs=2)
    for name in ("found", "asked", "val_found", "val_asked"):
        assert history[name] == pytest.approx([F1, F1])


def test_a_score_that_cannot_be_had_is_nan_or_an_error(tmp_path, monkeypatch):
    fixed_run(steps=2, checkpoints=tmp_path)
    assert fixed_run(steps=10, checkpoints=tmp_path)["asked"] == pytest.approx(
        [np.nan, F1], nan_ok=True
    )
    monkeypatch.setattr(module, "_MOST_BYTES", 100)
    with pytest.warns(UserWarning, match="training score is NaN"):
        assert np.isnan(fixed_run(epochs=1)["found"])
    with pytest.raises(ValueError, match=r"'f1' needs all outputs.*over_all"):
        evaluate(nn.Identity(), (LOGITS, LABELS), metrics={"f1": f1}, batch_size=8)
    with pytest.raises(TypeError, match="for fit and evaluate"):
        make_step(metrics={"f1": over_all(f1)})
