"""Two runs that use every feature of `fit` between them, for tests that disturb or spread a run."""

import jax
import numpy as np
import optax

import jnd
import jnd.nn.functional as F
from jnd import nn, training
from tests.training.runs import KEY, LABELS, ROWS, drawn, linear, mlp

OPTIMIZER = optax.chain(
    optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0.01, 20), momentum=0.9),
    optax.contrib.reduce_on_plateau(0.5, patience=2),
)
SGD = optax.sgd(0.05, momentum=0.5)
DATA = {"x": ROWS, "labels": np.where(np.arange(21) % 4, LABELS, -100)}


def objective(model, batch, ctx):
    logits = model(batch["x"] + 0.1 * jnd.random.normal(ctx.key(), batch["x"].shape), ctx)
    logs = {"accuracy": training.accuracy(logits, batch["labels"])}
    return F.cross_entropy(logits, batch["labels"]), logs


def augment(key, batch):
    erased = jnd.image.random_erasing(key, batch["x"].reshape(-1, 1, 4, 4))
    return batch | {"x": erased.reshape(-1, 16)}


def endless(epoch=0):
    rng = np.random.default_rng(epoch)
    while True:
        rows = rng.integers(21, size=8)
        yield {name: x[rows] for name, x in DATA.items()}


class Counter(training.Callback):
    """Remembers an array and a list, and calls `disturb(where, step)` half-way through its work."""

    def __init__(self, disturb):
        self.disturb = disturb

    def on_step(self, run):
        self.memory["total"] = self.memory.get("total", np.zeros(2)) + run.scores["loss"]
        self.disturb("step", run.step)

    def on_scores(self, run):
        self.memory.setdefault("entries", []).append(run.step)
        self.disturb("scores", run.step)


def with_objective(folder, disturb=lambda *_: None, data=DATA, key=KEY, **options):
    """All that the run leaves, and its history."""
    state = training.TrainState.create(drawn(mlp), OPTIMIZER, key=key, ema=0.8)
    options = {"objective": objective, "augment": augment, "validation": DATA} | options
    return _run(state, data, folder, disturb, log=["grad_norm", "learning_rate"], **options)


@jax.jit
def two_optimizers(state, batch):
    """Each of two models learns the other's output."""
    key, noise_key = jax.random.split(state["key"])
    x = batch["x"] + 0.1 * jax.random.normal(noise_key, batch["x"].shape)
    new, logs = {"key": key}, {}
    for own, other, name in [("a", "b", "loss"), ("b", "a", "other_loss")]:
        (model, opt_state), target = state[own], state[other][0](x)
        logs[name], grads = nn.value_and_grad(lambda m, t: F.mse_loss(m(x), t))(model, target)
        updates, opt_state = SGD.update(grads, opt_state)
        new[own] = nn.apply_updates(model, updates), opt_state
    return new, logs


def gap(state, batch, ctx):
    return F.mse_loss(state["a"][0](batch["x"]), state["b"][0](batch["x"]))


def with_own_step(folder, disturb=lambda *_: None, data=DATA, **options):
    """All that the run leaves, and its history."""
    models = {"a": drawn(linear), "b": linear()}
    state = {name: (m, SGD.init(m)) for name, m in models.items()} | {"key": KEY}
    options = {"step": two_optimizers, "augment": augment, "objective": gap} | options
    return _run(state, data, folder, disturb, validation=DATA, **options)


def _run(state, data, folder, disturb, **options):
    counter, best = Counter(disturb), training.KeepBest()
    state, history = training.fit(
        state,
        data,
        **{"steps": 11, "validate_every": 4, "batch_size": 8, "progress": False} | options,
        callbacks=[training.CSVLogger(folder / "log.csv", every=3), best, counter],
        checkpoints=training.Checkpoints(folder, every=2),
    )
    log = np.genfromtxt(folder / "log.csv", delimiter=",", skip_header=1, filling_values=0)
    left = state, best.model, best.step, counter.memory, log, history.steps
    return jax.tree.map(_numbers, left), history


def _numbers(x):
    is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(x) if is_key else x
