"""A schedule-free run gives the model that optax says to evaluate, wherever it gives one."""

import jax
import numpy as np
import optax
import pytest
from optax.contrib import schedule_free_adamw, schedule_free_eval_params

import jnd.nn.functional as F
from jnd import nn
from jnd.training import Checkpoints, KeepBest, evaluate
from tests.training.runs import LABELS, ROWS, linear, run, start

FREE, DATA = schedule_free_adamw(0.1, warmup_steps=2), [(ROWS, LABELS)]
BY_RANK = {1: optax.sgd(0.1), 2: FREE}
# Each optimiser, and where in its state the schedule-free part is.
OPTIMIZERS = {
    "alone": (FREE, lambda state: state),
    "chained": (optax.chain(optax.clip(0.1), FREE), lambda state: state[1]),
    "for a part": (
        optax.partition(BY_RANK, lambda tree: jax.tree.map(lambda x: x.ndim, tree)),
        lambda state: state.inner_states[2].inner_state,
    ),
}


@jax.jit
def optax_step(state, batch):
    loss, grads = nn.value_and_grad(lambda m: F.cross_entropy(m(batch[0]), batch[1]))(state.model)
    updates, opt_state = state.optimizer.update(grads, state.opt_state, state.model)
    model = optax.apply_updates(state.model, updates)
    return state.replace(model=model, opt_state=opt_state, step=state.step + 1), {"loss": loss}


def by_optax(name, steps):
    state = start(linear, OPTIMIZERS[name][0])
    for _ in range(steps):
        state, _ = optax_step(state, DATA[0])
    inner = OPTIMIZERS[name][1](state.opt_state)
    return schedule_free_eval_params(inner._replace(z=inner.z.weight), state.model.weight)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_is_returned_at_the_evaluation_point_and_trains_on(name):
    state = start(linear, OPTIMIZERS[name][0])
    for steps in (4, 8):
        state, _ = run(DATA, state, epochs=4)
        np.testing.assert_allclose(state.model.weight, by_optax(name, steps), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"step": optax_step}])
def test_it_is_validated_and_kept_there(options, tmp_path):
    best, before = KeepBest(), start(linear, FREE)
    options = options | {"validation": DATA, "callbacks": [best], "checkpoints": tmp_path}
    _, history = run(DATA, before, epochs=4, **options)
    np.testing.assert_allclose(best.model.weight, by_optax("alone", 4), atol=1e-5)
    assert history["val_loss"][-1] == pytest.approx(evaluate(best.model, DATA)["loss"])
    saved = Checkpoints(tmp_path).restore(before)
    weight = schedule_free_eval_params(saved.opt_state, saved.model).weight
    np.testing.assert_allclose(weight, best.model.weight, atol=1e-6)
