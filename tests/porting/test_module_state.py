"""What a live module carries from call to call is kept, or the module is refused."""

import copy
import gc
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from jnd import nn, porting
from tests.io.programs.test_state import Diary, in_torch, scanned, streamed
from tests.porting.modules import Net
from tests.support.reference import assert_close, randn, torch

T = torch.nn
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CHUNKS, ZEROS = randn(4, 2, 3), torch.zeros(2, 3)


class Queue(T.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(3, 2))
        self.register_buffer("at", torch.tensor(0))

    def forward(self, x):
        self.rows[self.at % 3] = x.mean(0)
        self.at.data.add_(1)
        return torch.cdist(x, self.rows)


def test_a_ring_buffer_and_distances_need_no_fallback():
    chunks, module = randn(5, 30, 2), Queue()  # From 26 rows, torch.cdist takes another way.
    model = porting.from_torch(module, chunks[0, :4])
    assert_close(scanned(model, chunks), in_torch(module, chunks), 1e-3)


class Average(T.Module):
    def __init__(self, stale=False):
        super().__init__()
        self.register_buffer("mean", torch.ones(2))
        self.stale = stale

    def forward(self, x):
        old = self.mean.data
        self.mean.data = 0.9 * old + x
        return x + (old if self.stale else self.mean)


def test_an_assignment_to_data_is_kept_or_refused():
    chunks, module = randn(3, 2), Average()
    assert_close(scanned(porting.from_torch(module, chunks[0]), chunks), in_torch(module, chunks))
    with pytest.raises(ValueError, match="still uses the old values"):
        porting.from_torch(Average(stale=True), chunks[0], dynamic="none")


def test_tensors_and_numbers_in_attributes_are_kept():
    def function(m, x):
        m.total, m.calls = m.total + x.sum(0), m.calls + 1
        return m.total * (m.calls // 4)

    model = porting.from_torch(module := Net(function, total=torch.zeros(3), calls=0), ZEROS)
    assert_close(scanned(model, CHUNKS), in_torch(module, CHUNKS))
    with pytest.raises(ValueError, match=r"nn\.run"):
        model(CHUNKS[0])


def test_other_state_is_scripted():
    with pytest.warns(UserWarning, match="(?s)scripted.*drop the writes"):
        model = porting.from_torch(module := Diary(), chunk := randn(2))
    assert_close(streamed(model, [chunk] * 3)[0], in_torch(module, [chunk] * 3))


class WarmingUp(T.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        if self.training:
            self.steps += 1
            if self.steps > 2:
                return x * 2
        return x + self.steps


def test_a_training_mode_that_only_a_script_can_hold():
    with pytest.warns(UserWarning, match="scripted"):
        model = porting.from_torch(module := WarmingUp(), ZEROS)
    outputs, model = streamed(model, CHUNKS, step=nn.train)
    assert_close(outputs, in_torch(module, CHUNKS))
    assert_close(model(CHUNKS[0]), module.eval()(torch.tensor(CHUNKS[0])))


def test_state_that_only_training_writes():
    def function(m, x):
        if m.training:
            m.mean, m.heat = x.mean(0).detach(), m.heat * 0.5
            m.shift.add_(1)
        return (x - m.mean) * m.heat + m.shift

    module = Net(function, mean=torch.zeros(3), heat=1, shift=torch.zeros(()))
    outputs, model = streamed(porting.from_torch(module, ZEROS), CHUNKS, step=nn.train)
    assert_close(outputs, in_torch(module, CHUNKS))
    assert_close(model(CHUNKS[0]), module.eval()(torch.tensor(CHUNKS[0])))


def first_call(value):
    def function(m, x):
        if m.kept is None:
            m.kept = value(m, x)
        return x + m.kept

    return Net(function, kept=None)


@pytest.mark.parametrize(
    "value", [lambda m, x: x.mean(0), lambda m, x: torch.rand(3), lambda m, x: x.size(0)]
)
def test_state_that_the_first_call_sets_needs_that_call(value):
    with pytest.raises(ValueError, match=r"'kept'.*call the module once"):
        porting.from_torch(module := first_call(value), ZEROS)
    module(torch.ones(5, 3))
    assert_close(porting.from_torch(module, ZEROS)(CHUNKS[0]), module(torch.tensor(CHUNKS[0])))


def test_state_that_training_alone_cannot_keep_stops_only_training():
    def function(m, x):
        if m.training:
            m.mean = x.mean(0)
        return x if m.training or m.mean is None else x - m.mean

    model = porting.from_torch(Net(function, mean=None), ZEROS)
    assert_close(model(CHUNKS[0]), CHUNKS[0])
    with pytest.raises(ValueError, match="writes to 'mean'"):
        nn.train(model, CHUNKS[0])


def test_records_caches_and_masks_are_no_state():
    def function(m, x):
        m.seen, m.calls = x * 2, m.calls + 1
        m.fc.weight.data *= torch.tensor([1, 0, 1])
        return m.cached(m.fc(m.seen))

    module = Net(function, calls=0, cached=first_call(lambda m, x: m.fc.bias * 2))
    model = porting.from_torch(module, ZEROS)
    assert_close(np.stack([model(x) for x in CHUNKS]), in_torch(module, CHUNKS))


class Caching(T.Module):
    def __init__(self):
        super().__init__()
        self.ramp = torch.zeros(0)

    def forward(self, x):
        if self.ramp.numel() != x.size(1):
            self.ramp = torch.arange(x.size(1))
        return x * self.ramp if x.sum() != 0 else x


def test_a_script_may_forget_a_cache_too():
    with pytest.warns(UserWarning, match="scripted"):
        model = porting.from_torch(module := Caching(), ZEROS)
    assert_close(model(CHUNKS[0]), module(torch.tensor(CHUNKS[0])))


def test_converting_leaves_the_module_as_it_was():
    module = Net(lambda m, x: m.table(x) + m.found, table=T.Embedding(3, 3, max_norm=0.1))
    module.table.register_forward_hook(lambda _, __, y: setattr(module, "found", y * 2))
    before, ids = copy.deepcopy(module.state_dict()), torch.tensor([0, 2])
    model = porting.from_torch(module, ids)
    assert all(map(torch.equal, before.values(), module.state_dict().values()))
    assert not hasattr(module, "found")
    assert_close(model(ids.numpy()[::-1]), module(ids.flip(0)))


class Merging(T.Linear):
    def train(self, mode=True):
        self.weight.data += self.training - mode
        return super().train(mode)


def test_a_change_of_mode_that_changes_the_weights():
    before = (module := Merging(3, 3)).weight.clone()
    model = porting.from_torch(module, ZEROS)
    assert torch.equal(module.weight, before)
    assert_close(model(CHUNKS[0]), module.eval()(torch.tensor(CHUNKS[0])))
    with pytest.raises(ValueError, match="changes its weights"):
        nn.train(model, CHUNKS[0])


GENERATOR, CALLS, OUTSIDE = np.random.default_rng(0), [], Net(lambda m, x: OUTSIDE.fc(x))


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Net(lambda m, x: x * np.random.rand()), "draws"),
        (Net(lambda m, x: x * (random.random() < 1)), "draws"),
        (Net(lambda m, x: x * (GENERATOR.random() < 1)), "draws"),
        (Net(lambda m, x: x + np.random.default_rng().random()), "call to call"),
        (Net(lambda m, x: x + next(m.steps), steps=iter(range(99))), "call to call"),
        (Net(lambda m, x: m.past.append(x) or x * (len(m.past) // 9), past=deque()), "'past'"),
        (Net(lambda m, x: setattr(m.at, "n", m.at.n + 1) or x, at=SimpleNamespace(n=0)), "'at'"),
        (Net(lambda m, x: CALLS.append(0) or x + len(CALLS)), "call to call"),
        (OUTSIDE, "original's 'fc"),
    ],
)
def test_draws_and_state_that_cannot_be_kept_are_refused(module, cause):
    gc.unfreeze()  # Generators are found through the collector, from which conftest.py hides them.
    with pytest.raises(ValueError, match=cause):
        porting.from_torch(module, ZEROS)
