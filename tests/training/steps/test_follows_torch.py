import jax
import numpy as np
import optax
import pytest

import jnd
from examples.train_cnn import reference_cnn
from jnd import nn
from jnd.training import TrainState, make_step
from tests.support.reference import assert_close, randn, torch


def torch_cnn():
    t = torch.nn
    first = [t.Conv2d(1, 32, 3, 1, 1), t.BatchNorm2d(32), t.ReLU()]
    second = [t.Conv2d(32, 64, 3, 1, 1), t.BatchNorm2d(64), t.ReLU(), t.MaxPool2d(2), t.Dropout(0)]
    head = [t.Flatten(), t.Linear(1600, 128), t.ReLU(), t.Linear(128, 10)]
    return t.Sequential(*first, *second, *head)


@pytest.fixture
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


# Adam blows up the rounding error in gradients near zero, so it is compared in float64.
@pytest.mark.parametrize(
    "ours, theirs, dtype, tol",
    [
        (optax.sgd(0.01, 0.9), lambda p: torch.optim.SGD(p, 0.01, 0.9), "float32", 2e-3),
        (optax.adamw(1e-3, weight_decay=0.01), torch.optim.AdamW, "float64", 1e-7),
    ],
    ids=["sgd", "adamw"],
    indirect=["dtype"],
)
def test_twenty_steps(ours, theirs, dtype, tol):
    torch.manual_seed(0)
    reference, key = torch_cnn().to(getattr(torch, dtype)), jnd.random.key(0)
    optimizer = theirs(reference.parameters())
    blank = jax.eval_shape(lambda: nn.set_at(reference_cnn(10, 10, 10, key=key), "7.p", 0.0))
    model = jax.tree.map(lambda x: x.update(dtype=dtype), blank)
    state = TrainState.create(nn.load_state_dict(model, reference.state_dict()), ours, key=key)
    step = make_step()
    for i in range(20):
        labels = np.random.default_rng(i).integers(10, size=16)
        x = (randn(16, 1, 10, 10, seed=i) + randn(10, 1, 10, 10)[labels]).astype(dtype)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(reference(torch.tensor(x)), torch.tensor(labels))
        loss.backward()
        optimizer.step()
        state, scores = step(state, (x, labels))
        assert_close(scores["loss"], loss, tol, f"step {i}")
    for name, value in nn.state_dict(state.model).items():
        assert_close(value, reference.state_dict()[name], tol, name)
