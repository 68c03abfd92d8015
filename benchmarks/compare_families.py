"""The twelve families, forward and with gradients: jnd against torch and the inference runtimes."""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jnd
import jnd.nn.functional as F
from benchmarks.contenders import with_runtimes, with_torch
from benchmarks.families import FAMILIES, Steps
from benchmarks.measure import interleaved
from jnd import nn
from jnd.nn.functional._recurrent import CellWeights, recurrence


def jnd_steps(weight, training):
    def lstm(x, weights):
        return recurrence("lstm", x, None, [CellWeights(*weights)])[0]

    return Steps(F, lambda xs, axis: jnd.concat(xs, axis=axis), lstm, weight, training)


def torch_steps(weight, training):
    def lstm(x, weights):
        start = x.new_zeros(1, x.shape[1], weights[1].shape[1])
        return torch.lstm(x, (start, start), weights, True, 1, 0.0, training, False, False)[0]

    return Steps(torch.nn.functional, torch.cat, lstm, weight, training)


def in_turn(weights):
    remaining = iter(weights)
    return lambda *_: next(remaining)


def drawn(family, training):
    """An input, and the weights that the network asks for."""
    rng, weights = np.random.default_rng(0), []

    def weight(mean, std, *shape):
        weights.append(np.float32(mean + std * rng.standard_normal(shape)))
        return torch.tensor(weights[-1])

    x = rng.standard_normal(family.shape, np.float32)
    family.network(torch_steps(weight, training), torch.tensor(x))
    return x, weights


class TorchNetwork(torch.nn.Module):
    def __init__(self, family, weights, training=False):
        super().__init__()
        self.family, self.weights = family, torch.nn.ParameterList(weights)
        self.train(training).requires_grad_(training)

    def forward(self, x):
        return self.family.network(torch_steps(in_turn(self.weights), self.training), x)


class Network(nn.Layer):
    def __init__(self, family, weights, training):
        self.network, self.weights, self.training = family.network, weights, training

    def __call__(self, x):
        return self.network(jnd_steps(in_turn(self.weights), self.training), jnd.asarray(x)).data


def jnd_form(family, x, weights, training, dtype):
    def loss(model, x):
        return (nn.train(model, x)[0].astype("float32") ** 2).mean()

    x, *weights = (jnp.asarray(each, dtype) for each in (x, *weights))
    f, model = (
        jax.jit(jax.grad(loss) if training else Network.__call__),
        Network(family, weights, training),
    )
    return lambda: jax.block_until_ready(f(model, x))


def torch_form(family, x, weights, training, dtype, channels_last):
    def placed(array):
        formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
        layout = formats.get(array.ndim, torch.contiguous_format)
        return torch.tensor(array).to(
            with_torch.DEVICE, getattr(torch, dtype), memory_format=layout
        )

    model, given = TorchNetwork(family, map(placed, weights), training), placed(x)
    if not training:
        return torch.no_grad()(lambda: [model(given).cpu()])
    return lambda: [
        g.cpu() for g in torch.autograd.grad((model(given).float() ** 2).mean(), [*model.weights])
    ]


def forms(family, training, dtype, libraries):
    x, weights = drawn(family, training)
    found = {"jnd": jnd_form(family, x, weights, training, dtype)}
    if "torch" in libraries:
        found["torch"] = torch_form(family, x, weights, training, dtype, False)
        if any(w.ndim > 3 for w in weights):
            found["torch channels-last"] = torch_form(family, x, weights, training, dtype, True)
    if "runtimes" in libraries and not training and dtype == "float32":
        found |= with_runtimes.forms(TorchNetwork(family, map(torch.tensor, weights)), x)
    return found


def check_agreement(title, dtype, contenders):
    results = {
        name: np.concatenate([np.float32(jnd.asarray(y)).ravel() for y in jax.tree.leaves(f())])
        for name, f in contenders.items()
    }
    ours = results.pop("jnd")
    # An accelerator multiplies in less than float32 by default.
    tolerance = 5e-3 if jax.default_backend() == "cpu" else 5e-2
    if dtype != "float32":  # Each rounds at other steps, and a ReLU that tips changes a gradient.
        tolerance = 0.3
    for name, theirs in results.items():
        if not (error := jnp.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) < tolerance:
            raise AssertionError(f"{title}: jnd and {name} differ by {error:.2g}")


def run(tuned, names, dtype, libraries, rounds):
    """Each contender's times, by the family's title and the kind of pass."""
    if tuned:
        jnd.tune_cpu()
    warnings.simplefilter("ignore")
    times = {}
    for family in map(FAMILIES.get, names):
        print(family.title, file=sys.stderr)
        for kind in ("forward", "gradient"):
            contenders = forms(family, kind == "gradient", dtype, libraries)
            check_agreement(family.title, dtype, contenders)
            times[family.title, kind] = interleaved(contenders, rounds, seconds=0.2)
    return times
