"""`ctx.add_loss` and `ctx.step`, from a layer to the optimiser."""

import jax
import numpy as np
import optax
import pytest

import jnd.nn.functional as F
from jnd import nn
from jnd.training import evaluate
from tests.support.reference import torch
from tests.training.runs import KEY, LABELS, ROWS, linear, run, start

DATA = ROWS[:8], LABELS[:8]


class Penalised(nn.Layer):
    def __init__(self, key):
        self.linear = nn.Linear(16, 16, key=key)

    def __call__(self, x, ctx=None):
        y = self.linear(x).tanh()
        if ctx is not None:
            ctx.add_loss("size", (y**2).mean() * (1 + ctx.step))
        return y


def in_torch(state):
    """The weights and the last term after two steps."""
    weights = [torch.tensor(np.array(x), requires_grad=True) for x in jax.tree.leaves(state.model)]
    optimizer = torch.optim.SGD(weights, 0.1)
    for step in range(2):
        x, size = torch.tensor(DATA[0]), 0
        for weight, bias in zip(weights[::2], weights[1::2], strict=True):
            x = (x @ weight.T + bias).tanh()
            size = size + (x**2).mean() * (1 + step)
        loss = torch.nn.functional.cross_entropy(x, torch.tensor(DATA[1])) + size
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return weights, loss.item(), size.item()


@pytest.mark.parametrize(
    "compose, options",
    [
        (nn.Sequential, {}),
        (lambda blocks: nn.Scan(list(map(nn.Remat, blocks))), {"accumulate": 2}),
        (nn.Scan, {"accumulate": 4, "loss": lambda *each: F.cross_entropy(*each)}),
        (nn.Scan, {"objective": lambda m, b, ctx: F.cross_entropy(m(b[0], ctx=ctx), b[1])}),
    ],
)
def test_the_terms_are_trained_and_logged(compose, options):
    first = start(lambda: compose([Penalised(KEY), Penalised(KEY)]), optax.sgd(0.1))
    state, history = run(DATA, first, epochs=2, validation=DATA, **options)
    weights, loss, size = in_torch(first)
    for got, want in zip(jax.tree.leaves(state.model), weights, strict=True):
        np.testing.assert_allclose(got, want.detach(), atol=2e-5)
    assert (history["loss"][-1], history["size"][-1]) == pytest.approx((loss, size), rel=1e-4)
    assert "val_size" not in history


def test_a_loop_of_ones_own_reads_the_terms():
    model = nn.Scan([Penalised(KEY)] * 2)
    _, _, losses = jax.jit(nn.train_with_losses)(model, ROWS, step=2)
    once = np.asarray(model[0](ROWS))
    expected = 3 * ((once**2).mean() + (np.asarray(model[0](once)) ** 2).mean())
    assert losses["size"].item() == pytest.approx(expected, rel=1e-4)


def test_validation_knows_the_step_and_evaluate_is_told_it():
    def objective(model, batch, ctx):
        return model(batch[0]).mean(), {"step": ctx.step}

    state, history = run(DATA, start(linear), objective=objective, validation=DATA)
    assert (history["step"], history["val_step"]) == ([0, 1, 2], [1, 2, 3])
    assert evaluate(state.model, DATA, objective=objective, step=state.step)["step"] == 3
    with pytest.raises(RuntimeError, match=r"ctx\.step is not known.*step=n"):
        evaluate(state.model, DATA, objective=objective)


def test_a_value_passed_through_a_buffer_keeps_its_gradient_but_a_running_mean_has_none():
    class Noting(nn.Layer):
        def __init__(self):
            self.norm, self.total = nn.BatchNorm1d(16), nn.buffer(0.0)

        def __call__(self, x, ctx):
            self.norm(x, ctx)
            ctx.update(self, total=x.sum())
            return ctx.current(self).total + ctx.current(self).norm.running_mean.sum()

    np.testing.assert_array_equal(jax.grad(lambda x: nn.train(Noting(), x)[0].data)(ROWS), 1)


@pytest.mark.parametrize(
    "name, value, text",
    [("loss", 1.0, "the name must be"), ("a", ROWS, "a real scalar"), ("log", 1.0, "already")],
)
def test_mistakes(name, value, text):
    def objective(model, batch, ctx):
        ctx.add_loss(name, value)
        return 0.0, {"log": 0.0}

    with pytest.raises(ValueError, match=text):
        run(DATA, start(linear), objective=objective)
