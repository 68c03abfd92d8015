import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jnd.nn.functional as F
from jnd import nn
from jnd.training import TrainState, muon, transposed
from tests.support.reference import torch
from tests.training.runs import KEY, LABELS, ROWS, drawn, linear, mlp, run, start

ONE_BATCH = [(ROWS[:8], LABELS[:8])]


def test_a_plateau_lowers_the_logged_rate():
    optimizer = optax.chain(
        optax.inject_hyperparams(optax.sgd)(1e-9), optax.contrib.reduce_on_plateau(0.5, patience=2)
    )
    _, history = run(ONE_BATCH, start(linear, optimizer), epochs=5, log=["learning_rate"])
    np.testing.assert_allclose(history["learning_rate"], np.array([4, 4, 2, 2, 1]) * 1e-9 / 4)


def test_optimizers_that_refuse_the_loss_or_pass_it_on():
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01))
    plateau = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())
    for optimizer in (sam, optax.MultiSteps(plateau, 2)):
        losses = run(ONE_BATCH, start(linear, optimizer))[1]["loss"]
        assert losses[2] < losses[0]


def test_optimizers_that_differentiate_for_themselves():
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True)
    in_a_chain = optax.chain(optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)))
    for optimizer in (sam, in_a_chain, optax.contrib.sophia(0.01)):
        losses = run(ONE_BATCH, start(linear, optimizer))[1]["loss"]
        assert losses[2] < losses[0]


def tall_and_wide():
    return nn.Sequential(nn.Linear(16, 64, False, key=KEY), nn.Linear(64, 4, False, key=KEY))


@pytest.mark.parametrize("adjust", ["original", "match_rms_adamw"])
def test_muon_is_torchs(adjust):
    state = start(tall_and_wide, muon(0.02, adjust_lr_fn=adjust))
    before = [np.array(x) for x in jax.tree.leaves(state.model)]
    weights = [torch.tensor(x, requires_grad=True) for x in before]
    optimizer = torch.optim.Muon(weights, 0.02, adjust_lr_fn=adjust)
    x, target = torch.tensor(ROWS), torch.tensor(ROWS[:, :4])
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(x @ weights[0].T @ weights[1].T, target).backward()
        optimizer.step()
    state, _ = run([(ROWS, ROWS[:, :4])], state, loss=F.mse_loss)
    # The first gradient has rank 4, and torch's bfloat16 makes noise of its null space.
    ours, theirs = (
        np.array(state.model[1].weight) - before[1],
        weights[1].detach().numpy() - before[1],
    )
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)
    grad = np.random.default_rng(0).standard_normal((64, 16), "f")
    weight = torch.zeros(64, 16, requires_grad=True)
    weight.grad = torch.tensor(grad)
    torch.optim.Muon([weight], 0.02, adjust_lr_fn=adjust).step()
    step = state.optimizer.update(grad, state.optimizer.init(grad), 0 * grad)[0]
    assert np.linalg.norm(step - weight.detach().numpy()) < 0.05 * np.linalg.norm(step)


@pytest.mark.parametrize(
    "optimizer, text",
    [
        (optax.chain(optax.contrib.muon(optax.linear_schedule(0, 1, 9))), r"training\.muon"),
        (optax.chain(optax.adaptive_grad_clip(0.1), optax.sgd(1)), r"training\.transposed"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "a gradient for each sample"),
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), "a slow and a fast copy"),
        (optax.GradientTransformationExtraArgs(lambda _: (), lambda *_, more: ()), "step= of your"),
    ],
)
def test_optimizers_that_would_go_wrong_are_refused(optimizer, text):
    with pytest.raises((ValueError, TypeError), match=text):
        run(ONE_BATCH, start(linear, optimizer))


def test_the_same_are_taken_once_they_know_the_layout():
    axes = optax.contrib.MuonDimensionNumbers(1, 0)
    for optimizer in (
        transposed(optax.chain(optax.adaptive_grad_clip(0.1), optax.contrib.muon(0.1))),
        optax.contrib.muon(0.1, muon_weight_dimension_numbers=axes),
        optax.contrib.muon(0.1, consistent_rms=0.2),
    ):
        assert run(ONE_BATCH, start(tall_and_wide, optimizer), steps=0)[0].step == 0


def test_a_line_search():
    _, history = run(ONE_BATCH, start(linear, optax.lbfgs()), epochs=8)
    assert history["loss"] == sorted(history["loss"], reverse=True) and history["loss"][-1] < 0.05


def test_the_schedule_the_gradient_norm_and_the_throughput_are_logged():
    optimizer = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.3, 0, 3))
    state = start(linear, optimizer)
    _, history = run(ONE_BATCH, state, log=["learning_rate", "grad_norm", "throughput"])
    weights = [torch.tensor(np.array(x), requires_grad=True) for x in jax.tree.leaves(state.model)]
    x, labels = map(torch.tensor, ONE_BATCH[0])
    torch.nn.functional.cross_entropy(torch.nn.functional.linear(x, *weights), labels).backward()
    norm = torch.nn.utils.get_total_norm([w.grad for w in weights]).item()
    assert history["grad_norm"][0] == pytest.approx(norm, rel=1e-5)
    assert history["learning_rate"] == pytest.approx([0.3, 0.2, 0.1])
    assert len(history["throughput"]) == 3 and min(history["throughput"]) > 0
    with pytest.raises(ValueError, match="inject_hyperparams"):
        run(log=["learning_rate"])
    with pytest.raises(ValueError, match="log must be one of"):
        run(log=["lr"])


def test_labels_in_the_shape_of_the_model():
    def labelled(tree):
        labels = jax.tree.map(lambda p: "move" if p.ndim > 1 else "hold", tree)
        optimizer = optax.partition({"move": optax.sgd(0.1), "hold": optax.set_to_zero()}, labels)
        return TrainState.create(model, optimizer, key=KEY)

    model = drawn(mlp)
    with pytest.raises(ValueError, match=r"shape of nn\.parameters\(model\)"):
        labelled(model)
    state, _ = run(ONE_BATCH, labelled(nn.parameters(model)))
    np.testing.assert_array_equal(state.model[4].bias, model[4].bias)
    assert not np.allclose(state.model[4].weight, model[4].weight)


class Gain(nn.Layer):
    def __init__(self):
        self.weight = jnp.array([1 + 1j, 2 - 3j])

    def __call__(self, x):
        return abs(x * self.weight - 1j)


def test_complex_weights_follow_torch():
    weight = torch.tensor([1 + 1j, 2 - 3j], requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1, momentum=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        ((weight - 1j).abs() ** 2).mean().backward()
        optimizer.step()
    state, ones = TrainState.create(Gain(), optax.sgd(0.1, 0.5), key=KEY), np.ones((4, 2), "f")
    state, _ = run((ones, 0 * ones), state, loss=F.mse_loss, log=["grad_norm"])
    np.testing.assert_allclose(state.model.weight, weight.detach(), atol=1e-6)
