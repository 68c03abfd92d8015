import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd import nn
from jnd.training import accuracy, batches, evaluate, make_step
from tests.training.runs import KEY, LABELS, ROWS, assert_same_run, linear, run, start


def classify(model, batch, ctx):
    x, labels = batch
    logits = model(x, ctx)
    return F.cross_entropy(logits, labels), {"accuracy": accuracy(logits, labels)}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_objective_gives_the_run_of_the_same_loss(accumulate):
    options = {"data": (ROWS[:16], LABELS[:16]), "validation": (ROWS, LABELS), "epochs": 2}
    options["accumulate"] = accumulate
    assert_same_run(run(objective=classify, **options), run(**options))


def test_parts_give_the_whole_batchs_gradient_for_a_sum_of_different_means():
    def two_heads(model, batch, ctx):
        logits = model(batch[0])
        first = F.cross_entropy(logits, batch[1], np.float32([1, 2, 5, 9]), ignore_index=1)
        second = F.cross_entropy(-logits, batch[1], ignore_index=2)
        return first + 0.3 * second - 0.1 * abs(logits).mean() + (model.weight**2).sum()

    assert_same_run(*(run(state=start(linear), objective=two_heads, accumulate=n) for n in (4, 1)))


def test_keys_differ_by_call_and_by_batch_and_validation_repeats_its_own():
    def noisy(model, batch, ctx):
        first, second = (jax.random.uniform(ctx.key()) for _ in range(2))
        return first + 0 * model(batch[0], ctx).sum(), {
            "second": second,
            "is_training": ctx.training,
        }

    state, history = run(state=start(linear), objective=noisy, validation=(ROWS[:8],))
    assert len({*history["loss"], *history["second"]}) == 6
    assert (history["is_training"], history["val_is_training"]) == ([1] * 3, [0] * 3)
    score = functools.partial(evaluate, state.model, objective=noisy, batch_size=8)
    assert history["val_loss"] == [score((ROWS[:8],))["loss"]] * 3
    others = score((ROWS[:16],)), score((ROWS[:8],), key=jax.random.key(1))
    assert all(other["loss"] != history["val_loss"][0] for other in others)


Pair = collections.namedtuple("Pair", "x labels")
NESTED = {"z": {"y": ROWS, "b": LABELS}, "a": Pair(ROWS, LABELS)}


def in_order(model, batch, ctx):
    assert type(batch) is dict and (list(batch), list(batch["z"])) == (["z", "a"], ["y", "b"])
    assert isinstance(batch["a"].x, jnd.NDArray)
    x, labels = batch["z"].values()
    return F.cross_entropy(model(x), labels), {"z": 1.0, "a": 2.0}


@pytest.mark.parametrize("data", [NESTED, collections.UserDict(NESTED), list(batches(NESTED, 8))])
def test_dicts_keep_their_order(data):
    options = {"accumulate": 2, "augment": same, "validation": data}
    _, history = run(data, start(linear), objective=in_order, **options)
    assert list(history) == ["loss", "z", "a", "val_loss", "val_z", "val_a"]


def same(key, batch):
    return batch


def test_the_step_by_hand_takes_a_dict_and_the_same_arguments():
    _, scores = make_step(objective=in_order, log=["grad_norm"])(start(linear), NESTED)
    assert list(scores) == ["loss", "z", "a", "grad_norm"]


def test_a_bare_array_and_a_batch_whose_arrays_differ_in_length():
    model = start(linear).model
    expected = pytest.approx(float(model(ROWS).mean()), abs=1e-6)
    assert evaluate(model, ROWS, objective=lambda m, x, _: m(x).mean())["loss"] == expected
    graph = {"scale": 2.0, "nodes": ROWS, "edges": np.arange(3)}
    score = evaluate(
        model, [graph], objective=lambda m, g, _: m(g["nodes"]).mean() * g["scale"] / 2
    )
    assert score["loss"] == expected


def test_an_objective_may_take_gradients_and_use_inner_transforms():
    def penalty(model, batch, ctx):
        grads = jax.grad(lambda x: model(x, ctx.inference()).data.sum())(batch[0].data)
        return (grads**2).sum(1).mean() + 0 * nn.Remat(model)(batch[0], ctx).sum()

    state = start(linear)
    expected = float((state.model.weight.sum(0) ** 2).sum())
    _, history = run(state=state, objective=penalty, validation=(ROWS,), steps=1)
    assert history["loss"] == [pytest.approx(expected, rel=1e-5)]
    assert history["val_loss"][0] < expected


def test_augmentation_is_compiled_has_a_key_for_each_step_and_spares_validation():
    traces = []

    def shifted(key, batch):
        traces.append(batch[0].shape)
        return (batch[0] + jax.random.uniform(key),)

    zeros, state = (np.zeros((8, 2), "f"),), start(nn.Identity)
    _, history = run(zeros, state, loss=jnd.mean, augment=shifted, validation=zeros)
    assert len(set(history["loss"])) == 3 and history["val_loss"] == [0, 0, 0]
    assert traces == [(8, 2)]


def test_mixup_in_the_step():
    _, history = run(augment=lambda key, batch: jnd.image.mixup(key, *batch, 4), epochs=1)
    assert list(history) == ["loss", "accuracy"] and history["loss"] != run(epochs=1)[1]["loss"]


def keys_in_a_scan(model, batch, ctx):
    return jax.lax.map(lambda _: jax.random.uniform(ctx.key()), jnp.arange(2)).sum()


@pytest.mark.parametrize(
    "options, error, text",
    [
        ({"objective": classify, "loss": F.mse_loss}, TypeError, "takes the place of loss="),
        ({"objective": lambda m, b, c: (m(b[0]).sum(), 1.0)}, TypeError, "a dict of scalars"),
        ({"objective": lambda m, b, c: (1.0, {"y": m(b[0])})}, ValueError, "y must be a scalar"),
        ({"objective": keys_in_a_scan, "validation": (ROWS,)}, RuntimeError, "keys would repeat"),
        ({"augment": lambda key, batch: batch[0]}, TypeError, "must return the whole batch"),
        ({"data": {"x": ROWS}}, TypeError, "need an objective="),
        ({"key": KEY}, TypeError, "key= goes with step="),
    ],
)
def test_mistakes(options, error, text):
    with pytest.raises(error, match=text):
        run(state=start(linear), **options)
