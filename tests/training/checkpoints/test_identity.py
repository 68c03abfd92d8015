"""Another run's checkpoints are never resumed, and a run's own always are."""

import functools
import itertools
import warnings

import jax
import numpy as np
import optax
import pytest

import jnd.nn.functional as F
from jnd.training import Checkpoints, make_step
from tests.training.runs import LABELS, ROWS, assert_same_run, in_batches, linear, run, start

STATE = start(linear)


def fit(folder, data=(ROWS, LABELS), state=STATE, **options):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return run(data, state, checkpoints=folder, **options)


class Samples:
    """Its rows have new noise each time."""

    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return len(ROWS)

    def take(self, indices):
        return ROWS[indices] + np.random.default_rng().random(16, "f"), self.labels[indices]


def shuffled(labels, epoch):
    order = np.random.default_rng().permutation(21)
    return [(ROWS[rows], labels[rows]) for rows in np.split(order, 3)]


def torch_loader(labels, rows=range(21)):
    torch = pytest.importorskip("torch")
    samples = torch.utils.data.TensorDataset(torch.tensor(ROWS), torch.tensor(labels))
    sampler = torch.utils.data.SubsetRandomSampler(rows)
    return torch.utils.data.DataLoader(samples, 8, sampler=sampler, drop_last=True)


def endless(labels):
    x = np.empty_like(ROWS)
    for n in itertools.count():
        x[:] = ROWS + n  # As a loader that refills its buffer.
        yield x, labels


KINDS = {
    "arrays": lambda labels: (ROWS, labels),
    "list": lambda labels: [(ROWS, labels)],
    "dataset": Samples,
    "function that shuffles": lambda labels: functools.partial(shuffled, labels),
    "torch loader": torch_loader,
    "iterator": endless,
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_data_resumes_and_other_data_does_not(kind, tmp_path):
    fit(tmp_path, KINDS[kind](LABELS), epochs=None, steps=4)
    with pytest.raises(ValueError, match=r"a run with other data\. Give each run a folder"):
        fit(tmp_path, KINDS[kind](LABELS[::-1].copy()), epochs=None, steps=6)
    assert fit(tmp_path, KINDS[kind](LABELS), epochs=None, steps=6)[0].step == 6


def test_folds_of_one_torch_dataset(tmp_path):
    fit(tmp_path, torch_loader(LABELS, range(18)), epochs=1)
    with pytest.raises(ValueError, match="other data"):
        fit(tmp_path, torch_loader(LABELS, range(3, 21)), epochs=2)


def penalised(a=1.0, b=2.0, weight=(1, 1, 1, 1)):
    weight = np.float32(weight)
    return lambda y, labels: a * F.cross_entropy(y, labels, weight) + b * (y * y).mean()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("saved"), loss=penalised(), epochs=1)
    return folder


def scaled(factor):
    return STATE.replace(model=jax.tree.map(lambda x: x * factor, STATE.model))


@pytest.mark.parametrize(
    "changes, text",
    [
        (lambda: {"state": start(linear, key=jax.random.key(1))}, "another key"),
        (lambda: {"state": scaled(1.001)}, "other starting weights"),
        (lambda: {"state": start(linear, optax.sgd(0.04, momentum=0.9))}, "learning rate"),
        (lambda: {"state": start(linear, optax.sgd(0.05, 0.9, nesterov=True))}, "optimiser"),
        (lambda: {"loss": penalised(2.0, 1.0)}, "loss"),
        (lambda: {"loss": penalised(weight=(1, 2, 1, 1))}, "loss"),
        (lambda: {"augment": lambda key, batch: (-batch[0], batch[1])}, "augmentation"),
    ],
)
def test_another_run_is_refused_whether_or_not_there_is_more_to_train(saved, changes, text):
    for epochs in (1, 2):
        with pytest.raises(ValueError, match=f"a run with .*{text}.*strict=False"):
            fit(saved, **{"loss": penalised(), "epochs": epochs} | changes())


def test_rounding_logs_and_a_mesh_make_no_other_run(saved):
    mesh = jax.make_mesh((1,), ("batch",))
    options = {"loss": penalised(), "epochs": 1}
    state, _ = fit(saved, state=scaled(1 + 2**-23), log=["grad_norm"], mesh=mesh, **options)
    assert_same_run((state, {}), (fit(None, **options)[0], {}), atol=0)


def test_a_compiled_step_of_the_users_is_compared_too(tmp_path):
    fit(tmp_path, in_batches()[:1], step=make_step(penalised()))
    with pytest.raises(ValueError, match="another optimiser"):
        fit(tmp_path, in_batches()[:1], step=make_step(penalised(b=3.0)))


def test_a_state_that_the_run_has_reached_goes_on_but_is_not_returned_untrained(tmp_path):
    first, _ = fit(tmp_path, epochs=1)
    with pytest.raises(ValueError, match="finished, so this state would not be trained on"):
        fit(tmp_path, state=first, epochs=1)
    for state, epochs in [(first, 2), (first, 3), (STATE, 4)]:
        got = fit(Checkpoints(tmp_path, keep=1), state=state, epochs=epochs)
    assert_same_run(got, fit(None, epochs=4), atol=0)


def test_a_run_may_be_told_to_go_on_at_another_rate(tmp_path):
    first, _ = fit(tmp_path, epochs=1)
    slower = optax.sgd(0.01, momentum=0.9)
    fit(Checkpoints(tmp_path, strict=False), state=start(linear, slower), epochs=2)
    got, _ = fit(tmp_path, state=start(linear, slower))
    expected, _ = fit(None, state=first.replace(optimizer=slower), epochs=2)
    assert_same_run((got, {}), (expected, {}), atol=0)
