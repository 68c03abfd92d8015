"""Scores are those of all the data at once, whatever the batch size."""

import functools

import jax
import numpy as np
import optax
import pytest

import jnd
import jnd.nn.functional as F
from jnd import nn
from jnd.training import accuracy, evaluate, make_step, weighted_mean
from tests.support.reference import torch
from tests.training.runs import LABELS, ROWS, assert_same_run, in_batches, linear, run, start

RNG = np.random.default_rng(0)
LOGITS, WEIGHT = RNG.standard_normal((7, 3, 5), "f"), np.float32([1, 0.2, 6])
TOKENS = np.where(np.arange(5) < RNG.integers(6, size=(7, 1)), RNG.integers(3, size=(7, 5)), -100)
TOKENS[2] = -100
LOSSES = {
    "ignoring": lambda f, x, y, w: f.cross_entropy(x, y),
    "weighing": lambda f, x, y, w: f.cross_entropy(x, y, w, label_smoothing=0.1),
    "nll": lambda f, x, y, w: f.nll_loss(x, target=y.clip(0, 2), weight=w, ignore_index=0),
    "flat": lambda f, x, y, w: f.cross_entropy(x.mT.reshape(-1, 3), y.reshape(-1)),
    "sum of means": lambda f, x, y, w: (
        2 * f.cross_entropy(x, y) + f.cross_entropy(x[:, :, 0], y[:, 0], w) - (x**2).mean()
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_is_torchs_on_the_whole(name):
    expected = LOSSES[name](torch.nn.functional, *map(torch.tensor, (LOGITS, TOKENS, WEIGHT)))
    loss = functools.partial(LOSSES[name], F, w=WEIGHT)
    for size in (1, 3):
        scores = evaluate(nn.Identity(), (LOGITS, TOKENS), loss=loss, batch_size=size)
        assert scores["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_logs_and_training_scores_are_weighed_by_what_they_count():
    def objective(model, batch, ctx):
        logits, labels = batch
        logs = {
            "wrong": 100 * (1 - accuracy(logits, labels)),
            "masked": weighted_mean(logits[:, 0], labels == 1),
            "plain": logits.mean(),
        }
        return nn.CrossEntropyLoss(WEIGHT)(logits, labels), logs

    loss = torch.nn.functional.cross_entropy(*map(torch.tensor, (LOGITS, TOKENS, WEIGHT))).item()
    wrong = 100 * (LOGITS.argmax(1) != TOKENS)[TOKENS >= 0].mean()
    expected = [loss, wrong, LOGITS[:, 0][TOKENS == 1].mean(), LOGITS.mean()]
    data = LOGITS, TOKENS
    _, history = run(data, start(nn.Identity), objective=objective, batch_size=2, validation=data)
    np.testing.assert_allclose([v[0] for v in history.values()], expected * 2, atol=1e-5, rtol=1e-5)


IGNORED = ROWS[:8], np.full(8, -100)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_batch_with_no_counted_label_changes_nothing(accumulate):
    state, (first, second, _) = start(linear, optax.adamw(0.1)), in_batches()
    got = run([first, IGNORED, second], state, accumulate=accumulate)
    expected = run([first, second], state, accumulate=accumulate)
    assert_same_run((got[0].replace(step=6), got[1]), expected, atol=0)


def test_with_no_counted_label_at_all_the_score_is_nan_as_in_torch():
    state, scores = make_step()(start(linear), IGNORED)
    assert np.isnan(scores["loss"]) and np.isnan(evaluate(state.model, IGNORED)["loss"])
    np.testing.assert_array_equal(state.model.weight, start(linear).model.weight)


def test_the_other_terms_of_a_loss_still_learn_from_such_a_batch():
    def objective(model, batch, ctx):
        return F.cross_entropy(model(batch[0]), batch[1]) + (model.bias**2).sum()

    before = start(linear, optax.sgd(0.25))
    state, _ = run([IGNORED], before, objective=objective, epochs=1)
    np.testing.assert_allclose(state.model.bias, before.model.bias / 2, atol=1e-7)


def tokens_loss(x, y):
    return F.cross_entropy(x, y, WEIGHT)


INNER = {
    "jit": jax.jit(tokens_loss),
    "op": jnd.op(tokens_loss),
    "remat in a jit": jax.jit(jax.checkpoint(tokens_loss)),
    "ensemble": lambda x, y: jax.vmap(tokens_loss, (0, None))(jnd.stack([x, x]), y).mean(),
}


@pytest.mark.parametrize("name", INNER)
def test_labels_are_counted_inside_a_transform(name):
    expected = torch.nn.functional.cross_entropy(*map(torch.tensor, (LOGITS, TOKENS, WEIGHT)))
    INNER[name](LOGITS[:3], TOKENS[:3])  # What was compiled before must not be what is counted.
    for _ in range(2):
        got = evaluate(nn.Identity(), (LOGITS, TOKENS), loss=INNER[name], batch_size=3)
        assert got["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_compiled_loss_trains_as_the_plain_one_does():
    data = [*in_batches()[:1], IGNORED]
    loss = jax.jit(jax.checkpoint(F.cross_entropy))
    assert_same_run(run(data, start(linear), loss=loss), run(data, start(linear), metrics={}))


@pytest.mark.parametrize("each", [jax.vmap, lambda f: lambda *x: jax.lax.map(lambda x: f(*x), x)])
def test_means_in_a_loop_are_right_or_refused(each):
    def by_sample(x, y):
        return each(lambda x, y: F.cross_entropy(x.mT, y))(x, y).mean()

    def by_position(x, y):
        return each(F.cross_entropy)(jnd.moveaxis(x, 2, 0), y.mT).mean()

    def score(loss, labels):
        return evaluate(nn.Identity(), (LOGITS, labels), loss=loss, batch_size=4)["loss"]

    some = np.where(np.arange(5) == 0, 0, TOKENS)
    losses = torch.nn.functional.cross_entropy(*map(torch.tensor, (LOGITS, some)), reduction="none")
    expected = (losses.numpy().sum(1) / (some >= 0).sum(1)).mean()
    assert score(by_sample, some) == pytest.approx(expected, rel=1e-5)
    every = TOKENS.clip(0)
    expected = torch.nn.functional.cross_entropy(*map(torch.tensor, (LOGITS, every))).item()
    assert score(by_position, every) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match=r"inside a scan, vmap or cond.*weighted_mean"):
        score(by_position, some)


class OwnLoss(nn.Layer):
    def __init__(self):
        self.weight = jnd.ones((3, 2))

    def __call__(self, x):
        return x.mean() * self.weight.mean(), self.weight


def test_the_short_batch_of_outputs_that_have_no_batch_axis():
    options = {"loss": lambda y: y[0], "metrics": {"size": lambda y: y[1].sum()}, "batch_size": 3}
    data = (np.float32([0, 0, 0, 0, 100]),)
    assert evaluate(OwnLoss(), data, **options) == pytest.approx({"loss": 20, "size": 6})
    state = start().create(OwnLoss(), optax.sgd(0), key=jax.random.key(0))
    assert run(data, state, **options)[1]["loss"] == pytest.approx([20] * 3)


def test_batch_norm_sees_only_the_short_batchs_own_rows():
    state = start().create(nn.BatchNorm1d(16), optax.sgd(0), key=jax.random.key(0))
    theirs = torch.nn.BatchNorm1d(16)
    for x, _ in in_batches():
        theirs(torch.tensor(x))
    state, _ = run(lambda _: jnd.training.batches((ROWS, LABELS), 8), state, epochs=1)
    np.testing.assert_allclose(state.model.running_var, theirs.running_var, atol=1e-6)


def test_one_sample_that_batch_norm_refuses_joins_the_batch_before():
    def objective(model, batch, ctx):
        return model(batch[0], ctx).mean(), {"rows": len(batch[0]), "label": batch[1].mean()}

    state, history = run(objective=objective, batch_size=10, epochs=1)
    assert state.step == 2 and history["rows"] == pytest.approx([(10**2 + 11**2) / 21])
    assert history["label"] == pytest.approx([LABELS.mean()])
    assert run(state=start(linear), batch_size=10, epochs=1)[0].step == 3
    with pytest.raises(ValueError, match="drop a last batch of one"):
        run(in_batches(10))
    with pytest.raises(ValueError, match="more than one value"):
        run(batch_size=1)


def test_weighted_mean():
    values, weights = np.float32([[1, np.nan], [4, 7]]), np.float32([[2, 0], [1, 1]])
    assert weighted_mean(values, weights) == 13 / 4
    assert np.isnan(weighted_mean(values, 0))
    np.testing.assert_array_equal(jax.grad(weighted_mean)(values, weights), weights / 4)
    with pytest.raises(ValueError, match="must broadcast"):
        weighted_mean(values, np.ones(3))
