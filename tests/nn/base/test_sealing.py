"""Whatever a layer holds is trained and saved, or the user is told."""

import collections
import dataclasses
import pickle
import types
import typing

import jax
import numpy as np
import pytest

import jnd
from jnd import io, nn

KEYS = jax.random.split(jax.random.key(0), 2)


class Holder(nn.Layer):
    def __init__(self, part):
        self.part = part


@dataclasses.dataclass
class Heads:
    first: nn.Layer
    gain: float = 2.0

    def scaled(self, x):
        return self.first(x) * self.gain


class Pair(typing.NamedTuple):
    first: nn.Layer
    name: str = "pair"


class Plain:
    def __init__(self, first):
        self.first = first

    def __call__(self, x):
        return self.first(x)


CONTAINERS = {
    "dataclass": (Heads, lambda part, x: part.scaled(x) / 2),
    "namespace": (lambda m: types.SimpleNamespace(first=m), lambda part, x: part.first(x)),
    "named tuple": (Pair, lambda part, x: part[0](x) * len(tuple(part)) / 2),
    "object": (Plain, lambda part, x: part(x)),
    "deque": (lambda m: collections.deque([m]), lambda part, x: part[0](x)),
    "nested": (lambda m: {"a": [Heads(m)]}, lambda part, x: part["a"][0].first(x)),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_layers_in_any_container_are_trained_and_saved(kind, tmp_path):
    hold, use = CONTAINERS[kind]
    model, other = (Holder(hold(nn.Linear(2, 1, key=key))) for key in KEYS)
    step = jax.jit(nn.value_and_grad(lambda m: use(m.part, jnd.array([3.0, 4.0])).sum()))
    value, grads = step(model)
    assert [g.tolist() for g in jax.tree.leaves(grads)] == [[[3, 4]], [1]]
    io.save(tmp_path / "m.safetensors", model)
    assert step(io.load(tmp_path / "m.safetensors", like=other))[0] == value
    assert step(pickle.loads(pickle.dumps(model)))[0] == value


def test_torch_tensors_are_parameters_and_buffers():
    torch = pytest.importorskip("torch")
    model = Holder([torch.nn.Parameter(torch.ones(2).bfloat16()), torch.arange(2)])
    assert list(nn.state_dict(model)) == ["part.0", "part.1"]
    assert [x.dtype for x in jax.tree.leaves(nn.parameters(model))] == [jnd.bfloat16]
    with pytest.raises(TypeError, match=r"never be trained.*from_torch"):
        Holder(torch.nn.Linear(1, 1))


def test_what_cannot_be_a_child_is_named():
    layer = nn.Linear(1, 1, key=KEYS[0])
    with pytest.raises(TypeError, match="is a set that holds"):
        Holder({layer})
    with pytest.raises(ValueError, match="part refers to a Linear"):
        Holder(Heads(layer).scaled)

    class Helped(nn.Layer):
        def __init__(self):
            self.weight, self.helper = jnd.ones(1), Plain(self)

    with pytest.raises(ValueError, match="helper refers to a Helped"):
        Helped()
    for hold in (Plain, Heads, lambda x: types.SimpleNamespace(inner=[x])):
        with pytest.raises(TypeError, match="never be trained or saved"):
            Holder(hold(jnd.ones(2)))
        assert not nn.state_dict(Holder([hold(np.ones(2)), hold(jnd.arange(2))]))


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "m.npz"])
@pytest.mark.parametrize("wrapped", [lambda model: model, lambda model: {"model": model}])
def test_every_kind_of_array_survives_a_file(name, wrapped, tmp_path):
    def build(n):
        keys = (
            jax.random.key(n),
            jax.random.split(jax.random.key(n, impl="rbg")),
            jax.random.PRNGKey(n),
        )
        arrays = jnd.array(n * 1j), jnd.array([n > 0]), jnd.zeros((0, 2)), np.uint16([n])
        return Holder({1: [*keys, *arrays, None], "marked": nn.buffer(jax.random.key(n + 5))})

    io.save(tmp_path / name, wrapped(build(1)))
    loaded = io.load(tmp_path / name, like=wrapped(build(0)))
    loaded = loaded["model"] if isinstance(loaded, dict) else loaded
    assert jax.tree.structure(loaded) == jax.tree.structure(build(1))
    for ours, wanted in zip(*map(jax.tree.leaves, (loaded, build(1))), strict=True):
        assert ours.dtype == wanted.dtype and (ours == wanted).all()


def test_parameter_containers():
    model = Holder([nn.ParameterList([jnd.ones(1)]), nn.ParameterDict({"b": jnd.ones(2)})])
    assert list(nn.state_dict(nn.parameters(model))) == ["part.0.0", "part.1.b"]
    assert model.part[1]["b"].shape == (2,) and len(model.part[0]) == 1
