"""What a loaded model does: aliases, inputs, training, refusals and limits."""

import json
import pickle
from io import BytesIO
from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest

import jnd
import jnd.nn.functional as F
from jnd import io, nn, training
from jnd.io._programs.aten.table import TABLE
from tests.io.helpers import saved, unzipped, zipped
from tests.io.programs.saving import (
    Call,
    arrays,
    assert_same_gradients,
    assert_same_outputs,
    reopen,
    run,
    save,
)
from tests.support.reference import assert_close, randn, torch

T = torch.nn


class Aliases(T.Module):
    def forward(self, x):
        y = x * 2
        row, before = y[1], y + 0
        y[:, 0] = 0
        y.t()[2].mul_(3)
        a, b = y[:, :2], y.narrow(1, 2, 2)
        a += b
        y.view(-1)[::5] = -1.0
        y.flatten().add_(1)
        y.t().reshape(-1).zero_()  # These two are copies.
        y.t().contiguous().zero_()
        (y.t() + 1).t().contiguous().relu_()
        y.contiguous().sub_(0.5)
        y[y > 2] = 2.0
        y.diagonal().copy_(x[0, :3])
        z = x.clone()
        z.unsqueeze_(0)
        z[0, 1:] += row
        return y, row, before, z


@pytest.mark.parametrize("form", ["export", "decomposed", "trace", "script"])
def test_writes_through_views(form):
    x = torch.tensor(randn(3, 4))
    assert_same_gradients(reopen(Aliases(), [x], form), Aliases(), x)


@pytest.mark.parametrize("seed", range(6))
def test_random_chains_of_views(seed):
    steps = [
        lambda v: v.transpose(0, -1),
        lambda v: v[..., 1:],
        lambda v: v.reshape(-1, v.shape[-1]),
        lambda v: v.unsqueeze(1),
        lambda v: v.contiguous(),
        lambda v: v[::2],
        lambda v: v.flatten(),
        lambda v: v.to(torch.float32),
    ]
    chosen = np.random.default_rng(seed).integers(len(steps), size=(3, 3))

    def function(x):
        views = [x + 1]
        for chain in chosen:
            view = views[0]
            for i in chain:
                view = steps[i](view)
            views.append(view.mul_(2))
        return tuple(views)

    x = torch.tensor(randn(4, 5, 6))
    assert_same_outputs(run(reopen(Call(function), [x], "trace"), x), function(x))


class Sizes(T.Module):
    def forward(self, x):
        y = x.reshape(x.shape[0] * 2, x.shape[1] // 2)[1:]
        return y + torch.arange(x.shape[1] // 2), y.sum(0) / x.shape[0]


@pytest.mark.parametrize("form", ["export", "trace", "script"])
def test_sizes_stay_static(form):
    shapes = {"dynamic_shapes": [{0: torch.export.Dim("n"), 1: 2 * torch.export.Dim("m")}]}
    model = reopen(Sizes(), [torch.ones(4, 6)], form, **shapes if form == "export" else {})
    x = torch.tensor(randn(3, 10))
    assert_same_outputs(run(model, x), Sizes()(x))


def test_a_dynamic_export_lists_what_does_not_fit():
    n = torch.export.Dim("n", max=8)
    shapes = {"args": ({0: n}, {0: n}, {0: 2 * torch.export.Dim("m")})}
    add = Call(lambda a, b, c: a + b + c.sum())
    model = reopen(add, [torch.ones(4) for _ in "abc"], "export", dynamic_shapes=shapes)
    with pytest.raises(ValueError, match=r"at most 8.*must be 9, to agree.*multiple of 2"):
        model(jnd.ones(9), jnd.ones(3), jnd.ones(5))


def test_the_guards_of_an_export_hold():
    pick = Call(lambda x: x + 1 if x.shape[0] % 3 == 0 or x.shape[0] & 8 else x - 1)
    shapes = {"args": ({0: torch.export.Dim.AUTO},)}
    model = reopen(pick, [torch.ones(4)], "export", dynamic_shapes=shapes)
    assert model(jnd.ones(5)).tolist() == [0] * 5
    with pytest.raises(ValueError, match="% 3"):
        model(jnd.ones(6))
    with pytest.raises(ValueError, match="& 8"):
        model(jnd.ones(10))


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


class Containers(T.Module):
    def forward(self, x, more: dict[str, torch.Tensor], scale: int = 2):
        return {"sum": x + more["y"] * scale, "x": x}, Pair(x.min(), x.max())


@pytest.mark.parametrize("form", ["export", "script"])
def test_keywords_and_containers(form):
    x, more = torch.ones(2), {"y": torch.arange(2.0)}
    model = reopen(Containers(), [x], form, kwargs={"more": more, "scale": 2})
    named, pair = run(model, more=more, x=x)
    assert named["sum"].tolist() == [1, 3]
    assert isinstance(pair.high, jnd.NDArray)
    with pytest.raises(TypeError, match=r"\(x, more, scale\)"):
        model(x, more, size=3)
    if form == "export":
        with pytest.raises(ValueError, match="fixed the input scale at 2"):
            model(*arrays((x, more)), scale=3)


def classifier():
    torch.manual_seed(0)
    return T.Sequential(T.Linear(3, 4), T.BatchNorm1d(4), T.ReLU(), T.Linear(4, 2))


@pytest.fixture(scope="module")
def exported():
    return save(classifier().eval(), [torch.ones(4, 3)], "export")


def test_a_static_export_refuses_other_inputs(exported):
    model = io.load_model(BytesIO(exported))
    with pytest.raises(ValueError, match=r"shape \(5, 3\).*\(4, 3\).*dynamic_shapes"):
        model(jnd.ones((5, 3)))
    with pytest.raises(TypeError, match=r"uint8.*float32"):
        model(jnd.ones((4, 3), jnd.uint8))
    x = randn(2, 4, 3)
    assert_close(jax.vmap(model)(x)[1], classifier().eval()(torch.tensor(x[1])))


def test_a_new_head(exported):
    model, head = io.load_model(BytesIO(exported)), nn.Linear(4, 7, key=jax.random.key(0))
    x = torch.tensor(randn(4, 3))
    assert_close(nn.set_at(model, "3", head)(arrays(x)), head(arrays(classifier().eval()[:3](x))))


@pytest.mark.parametrize("form", ["export", "script", "frozen trace"])
def test_it_is_an_ordinary_layer(form, tmp_path):
    data, x = save(classifier().eval(), [torch.ones(4, 3)], form), randn(4, 3)
    model, again = io.load_model(BytesIO(data)), io.load_model(BytesIO(data))
    assert jax.tree.structure(model) == jax.tree.structure(again)
    assert jax.tree.structure(model) == jax.tree.structure(pickle.loads(pickle.dumps(model)))
    labels = np.int32([0, 1, 1, 0])
    state = training.TrainState.create(model, optax.sgd(0.1), key=jax.random.key(0))
    tuned = training.fit(state, (x, labels), epochs=5, batch_size=4, progress=False)[0].model
    assert F.cross_entropy(tuned(x), labels) < F.cross_entropy(model(x), labels)
    io.save(tmp_path / "tuned.safetensors", tuned)
    assert_close(io.load(tmp_path / "tuned.safetensors", like=again)(x), tuned(x), 0)


@pytest.mark.parametrize("form", ["export", "decomposed", "trace", "script"])
def test_training_mode_updates_statistics(form):
    x = torch.tensor(randn(4, 3))
    model = reopen(classifier(), [x], form)
    module = classifier()
    module.load_state_dict({k: torch.tensor(np.array(v)) for k, v in nn.state_dict(model).items()})
    y, trained = jax.jit(nn.train)(model, arrays(x))
    assert_close(y, module(x))
    for key, value in module.state_dict().items():
        assert_close(nn.state_dict(trained)[key], value, what=key)
    y, _ = nn.train(nn.set_trainable(trained, False, "1"), arrays(x))
    assert_close(y, module.eval()(x))


@pytest.mark.parametrize("form", ["export", "decomposed", "trace"])
def test_dropout_saved_in_training_mode_needs_a_key(form):
    model = reopen(T.Dropout(0.75), [torch.ones(400)], form)
    y, _ = nn.train(model, jnd.ones(400), key=jax.random.key(0))
    assert set(y.tolist()) == {0, 4}
    assert 60 < np.count_nonzero(y) < 140
    with pytest.raises(ValueError, match="saved in training mode"):
        model(jnd.ones(400))


class Tied(T.Module):
    def __init__(self):
        super().__init__()
        self.body = T.Sequential(T.Embedding(5, 3))
        self.head = T.Linear(3, 5, bias=False)
        self.head.weight = self.body[0].weight

    def forward(self, x):
        with torch.no_grad():
            scale = self.head.weight.abs().mean()
        return self.head(self.body(x)) * scale + self.head.weight.detach().sum()


@pytest.mark.parametrize("form", ["export", "script"])
def test_tied_weights_are_one_leaf(form):
    module, x = Tied(), torch.tensor([1, 4])
    model = reopen(module, [x], form)
    assert len(jax.tree.leaves(model)) == 1
    assert list(nn.state_dict(model)) == list(module.state_dict())
    assert_same_gradients(model, module, x)
    other = Tied()
    assert_close(nn.load_state_dict(model, other.state_dict())(arrays(x)), other(x))


class Branch(T.Module):
    def forward(self, x):
        if not bool(x.sum() > 0):
            return -x
        return x * 2


def test_control_flow_on_values_runs_eagerly_and_is_refused_under_jit():
    model = reopen(Branch(), [], "script")
    assert [model(jnd.array([n])).item() for n in (1.0, -3.0)] == [2, 3]
    with pytest.raises(ValueError, match=r"control flow.*traced"):
        jax.jit(model)(jnd.ones(1))


def test_torch_cond_runs_under_jit():
    branch = Call(lambda x: torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: -x, (x,)))
    model = reopen(branch, [torch.ones(1)], "export")
    assert [jax.jit(model)(jnd.array([n])).item() for n in (1.0, -3.0)] == [2, 3]


@pytest.mark.parametrize("form", ["export", "trace"])
def test_unsupported_ops_are_all_listed_and_can_be_registered(form):
    def function(x):
        return torch.special.airy_ai(x), torch.special.bessel_j0(x)

    x = torch.tensor([0.1, 0.2, 0.9])
    data = save(Call(function), [x], form)
    with pytest.raises(io.UnsupportedOps, match=r"airy_ai.*bessel_j0.*register_op") as refusal:
        io.load_model(BytesIO(data))
    assert refusal.value.ops == ("aten::special_airy_ai", "aten::special_bessel_j0")
    try:
        io.register_op("special_bessel_j0", lambda x: 1 - x**2 / 4 + x**4 / 64 - x**6 / 2304)
        io.register_op("torch.ops.aten.special_airy_ai.default")(lambda x: x * 0)
        assert_close(run(io.load_model(BytesIO(data)), x)[1], function(x)[1])
    finally:
        del TABLE["aten::special_bessel_j0"], TABLE["aten::special_airy_ai"]


class Airy(T.Module):
    def forward(self, x):
        return torch.special.airy_ai(x)


class Seldom(T.Module):
    def __init__(self):
        super().__init__()
        self.rare = Airy()

    def forward(self, x):
        return self.rare(x) if x.dim() > 1 else x + 1


def test_an_op_in_a_branch_is_refused_only_when_it_is_reached():
    model = reopen(Seldom(), [], "script")
    assert model(jnd.ones(1)).item() == 2
    with pytest.raises(io.UnsupportedOps, match="airy_ai"):
        model(jnd.ones((1, 1)))
    with pytest.raises(io.UnsupportedOps, match="airy_ai"):
        reopen(T.Sequential(T.ReLU(), Airy()), [], "script")
    branch = Call(lambda x: torch.cond(x.sum() < 0, Airy(), lambda x: x + 1, (x,)))
    assert reopen(branch, [torch.ones(1)], "export")(jnd.ones(1)).item() == 2


def with_code(*lines):
    """A scripted module whose `forward(self, x)` has been given this body."""
    records = unzipped(save(T.Identity(), [], "script"))
    (name,) = (name for name in records if name.endswith(".py"))
    head = records[name].decode().partition("  def forward")[0]
    body = "".join(f"    {line}\n" for line in lines)
    records[name] = f"{head}  def forward(self, x: Tensor):\n{body}"
    return BytesIO(zipped(records))


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["import os"], "not TorchScript"),
        (["return __import__('os')"], "not TorchScript"),
        (["return x.__class__"], "does not have"),
        (["return 'a'.upper()"], "does not define"),
        (["while True:", "  pass"], r"Limits\(steps="),
        (["return torch.mul([0], 100000000000)"], r"Limits\(steps="),
        (["return (self).forward(x)"], r"Limits\(depth="),
    ],
)
def test_code_is_interpreted_within_limits(lines, cause):
    with pytest.raises(io.LoadError, match=cause):
        io.load_model(with_code(*lines), limits=io.Limits(steps=10_000))(jnd.ones(1))


def test_damaged_files_and_checkpoints_are_refused(exported):
    records = unzipped(exported)
    (graph,) = (name for name in records if name.endswith("models/model.json"))
    weight = next(name for name in records if name.endswith("weight_0"))
    future = json.loads(records[graph]) | {"schema_version": {"major": 99}}
    for data, cause in [
        (exported[:-100], "cut off"),
        (zipped(records | {graph: b"{}"}), "damaged"),
        (zipped(records | {graph: json.dumps(future)}), "version 99"),
        (zipped(records | {weight: b"1234"}), "reach past"),
        (saved({"w": np.ones(2)}, "pt"), "io.load"),
    ]:
        with pytest.raises(io.LoadError, match=cause):
            io.load_model(BytesIO(data))
