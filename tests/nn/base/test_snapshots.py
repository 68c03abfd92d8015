"""A model built after its settings changed gets a program of its own."""

import argparse
import collections
import copy
import dataclasses
import functools
import pickle
import types

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd import nn

run = jax.jit(lambda model: model(jnd.ones(())))
GAIN = 1.0


class Scale(nn.Layer):
    def __init__(self, setting, read):
        self.setting, self.read = setting, read

    def __call__(self, x):
        return x * self.read(self.setting)


@dataclasses.dataclass
class Config:
    gain: float = 1.0


class Plain:
    gain = 1.0

    def get(self):
        return self.gain


class Slotted:
    __slots__ = ("gain",)


class Attributes(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


def gain(config):
    return config.gain


RECORDS = [
    Config,
    types.SimpleNamespace,
    argparse.Namespace,
    dataclasses.make_dataclass("Made", []),
]
# How a layer may hold a config, and how it then reads the gain.
HOLDERS = {
    "itself": (lambda c: c, gain),
    "in a list": (lambda c: [c], lambda held: held[0].gain),
    "in a record": (lambda c: types.SimpleNamespace(inner=c), lambda held: held.inner.gain),
    "in a closure": (lambda c: lambda: c.gain, lambda f: f()),
    "in a partial": (lambda c: functools.partial(gain, c), lambda f: f()),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("make", [*RECORDS, Plain, Slotted, Attributes, lambda: type("C", (), {})])
def test_a_sweep_over_one_config(make, holder):
    config, (hold, read), results = make(), HOLDERS[holder], []
    for config.gain in (1.0, 3.0, 1.0):
        results.append(run(Scale(hold(config), read)).item())
    assert results == [1, 3, 1]


def test_a_sweep_over_variables_and_containers():
    global GAIN
    ordered, plain, array, captured = collections.OrderedDict(), Plain(), np.ones(1), {}
    for local in (2.0, 3.0):
        GAIN = ordered["gain"] = plain.gain = array[0] = captured["gain"] = local
        models = [
            Scale(ordered, lambda held: held["gain"]),
            Scale(plain.get, lambda f: f()),
            Scale(None, lambda _: local),  # noqa: B023
            Scale(None, lambda _: GAIN),  # noqa: B023
            Scale(None, lambda _: array[0]),
            Scale(None, lambda _: captured["gain"]),
        ]
        assert [run(model).item() for model in models] == [local] * len(models)


@pytest.mark.parametrize("make", RECORDS)
def test_a_model_keeps_the_record_that_it_was_built_with(make):
    config = make()
    models = [Scale(config, gain) for config.gain in (2.0, 5.0)]
    assert [model(1) for model in models] == [run(model).item() for model in models] == [2, 5]


def test_like_models_still_share_a_program():
    traces, looped = [], Plain()
    looped.itself = looped

    def build():
        steps = lambda x: x, lambda x: F.relu(x)
        return nn.Sequential(Scale(Config(2.0), gain), Scale(looped, gain), *steps)

    counted = jax.jit(lambda model: traces.append(1) or model(jnd.ones(())))
    assert [counted(build()).item() for _ in range(3)] == [2, 2, 2] and traces == [1]
    model = Scale(Config(float("nan")), gain)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.replace()):
        assert jax.tree.structure(twin) == jax.tree.structure(model)


def test_the_caches_of_einops_are_no_settings():
    rearrange = pytest.importorskip("einops").rearrange

    def build():
        return nn.Sequential(lambda x: rearrange(x, "-> 1 1"))

    run(first := build())
    assert jax.tree.structure(first) == jax.tree.structure(build())


@pytest.mark.parametrize("length", [1, 5000])
def test_a_list_is_a_setting_wherever_its_reader_is_installed(length):
    source = "def scaled(x):\n    terms = []\n    terms.append(x * gains[-1])\n    return terms[0]"
    scope = {"__name__": "mine", "gains": [1.0] * length}
    exec(compile(source, "lib/site-packages/mine.py", "exec"), scope)
    for scope["gains"][-1] in (2.0, 3.0):
        assert run(nn.Sequential(scope["scaled"])).item() == scope["gains"][-1]
