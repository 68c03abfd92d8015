import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnd
from jnd import nn
from jnd.training import batches, evaluate, make_step
from tests.training.runs import LABELS, ROWS, assert_same_run, in_batches, linear, run, start


@pytest.fixture(scope="module")
def by_hand():
    state, step, losses = start(linear), make_step(), []
    for _ in range(3):
        total = 0
        for batch in in_batches():
            state, scores = step(state, batch)
            total += float(scores["loss"]) * len(batch[0])
        losses.append(total / len(ROWS))
    return state, {"loss": losses}


class Reusing:
    """Has no length, and writes every batch into the same memory."""

    def __iter__(self):
        x, labels = ROWS[:8].copy(), LABELS[:8].copy()
        for batch in in_batches():
            n = len(batch[0])
            x[:n], labels[:n] = batch
            yield x[:n], labels[:n]


def torch_loader():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.tensor(ROWS), torch.tensor(LABELS))
    return torch.utils.data.DataLoader(dataset, batch_size=8)


SOURCES = {
    "list": in_batches,
    "jax": lambda: [list(map(jnp.asarray, batch)) for batch in in_batches()],
    "reusing": Reusing,
    "function": lambda: lambda epoch: batches((ROWS, LABELS), 8),
    "torch": torch_loader,
}


@pytest.mark.parametrize("source", SOURCES)
def test_any_iterable_with_a_short_last_batch(source, by_hand):
    data = SOURCES[source]()
    state, history = run(data, start(linear), validation=data, progress=True)
    assert_same_run((state, {"loss": history["loss"]}), by_hand)
    expected = evaluate(state.model, (ROWS, LABELS))["loss"]
    assert history["val_loss"][-1] == pytest.approx(expected, rel=1e-5)


def test_batches_of_different_sizes_and_several_inputs():
    model = nn.Sequential(lambda pair: pair[0] + pair[1], start(linear).model)
    data = [[[ROWS[a:b], 0 * ROWS[a:b]], LABELS[a:b]] for a, b in [(0, 3), (3, 15), (15, 21)]]
    assert evaluate(model, data) == pytest.approx(evaluate(model[1], (ROWS, LABELS)), rel=1e-5)


def test_a_function_is_told_the_epoch_and_is_read_in_the_background():
    seen = []

    def data(epoch):
        seen.append((epoch, threading.current_thread() is threading.main_thread()))
        yield from in_batches()

    run(data, start(linear))
    assert seen == [(0, False), (1, False), (2, False)]


def test_an_iterator_serves_one_epoch_only():
    assert int(run(iter(in_batches()), start(linear), epochs=1)[0].step) == 3
    with pytest.raises(ValueError, match="only once, but there are 3 epochs"):
        run(iter(in_batches()))
    with pytest.raises(ValueError, match="only once"):
        run(validation=iter(in_batches()))
    spent = iter(in_batches())
    with pytest.raises(ValueError, match="gave no batches"):
        run(lambda epoch: spent, start(linear))


@pytest.mark.parametrize(
    "data, error, text",
    [
        ([ROWS, LABELS], TypeError, "must be a tuple such as"),
        ([{"x": ROWS}], TypeError, "target in an entry"),
        ([{"x": ROWS, "label": ["a"] * 21}], TypeError, "'label' holds strings"),
        ([{"x": ROWS, "label": [None] * 21}], TypeError, "the entry 'label': expected numbers"),
        (lambda epoch: iter([{"x": ROWS[0], "label": 1}]), TypeError, "one sample where a batch"),
        ([(ROWS, LABELS[:3])], ValueError, "one row a sample"),
        ([(ROWS[:0], LABELS[:0])], ValueError, "no samples"),
        ([(ROWS, LABELS + 2**40)], OverflowError, "jax_enable_x64"),
        (lambda epoch: (1 / 0 for _ in "x"), ZeroDivisionError, "division"),
        (np.zeros(3), TypeError, "tuple such as"),
    ],
)
def test_bad_batches(data, error, text):
    with pytest.raises(error, match=text):
        run(data)


def test_a_batch_on_the_device_stays_there(by_hand):
    kinds = set()

    def step(state, batch):
        kinds.update(isinstance(x, jax.Array) for x in batch)
        return make_step()(state, batch)

    on_device = [(jnd.array(x), jnp.asarray(labels)) for x, labels in in_batches()]
    state, history = run(on_device, start(linear), step=step)
    assert kinds == {True}
    assert_same_run((state, {"loss": history["loss"]}), by_hand)
