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


def jnd_function(family, training):
    def forward(weights, x):
        return family.network(jnd_steps(in_turn(weights), training), jnd.asarray(x)).data

    return jax.jit(jax.grad(lambda *args: (forward(*args) ** 2).mean()) if training else forward)


def torch_form(family, x, weights, training, channels_last):
    def placed(array):
        formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
        layout = formats.get(array.ndim, torch.contiguous_format)
        return torch.tensor(array).to(with_torch.DEVICE, memory_format=layout)

    model, given = TorchNetwork(family, map(placed, weights), training), placed(x)
    if not training:
        return torch.no_grad()(lambda: [model(given).cpu()])
    return lambda: [
        g.cpu() for g in torch.autograd.grad((model(given) ** 2).mean(), [*model.weights])
    ]


def forms(family, training, libraries):
    x, weights = drawn(family, training)
    f, arguments = jnd_function(family, training), jax.device_put((weights, x))
    found = {"jnd": lambda: jax.block_until_ready(f(*arguments))}
    if "torch" in libraries:
        found["torch"] = torch_form(family, x, weights, training, False)
        if any(w.ndim > 3 for w in weights):
            found["torch channels-last"] = torch_form(family, x, weights, training, True)
    if "runtimes" in libraries and not training:
        found |= with_runtimes.forms(TorchNetwork(family, map(torch.tensor, weights)), x)
    return found


def check_agreement(title, contenders):
    results = {
        name: np.concatenate(
            [np.ravel(y) for y in jax.tree.leaves(f(), lambda y: hasattr(y, "shape"))]
        )
        for name, f in contenders.items()
    }
    ours = results.pop("jnd")
    # An accelerator multiplies in less than float32 by default.
    tolerance = 5e-3 if jax.default_backend() == "cpu" else 5e-2
    for name, theirs in results.items():
        if not (error := jnp.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) < tolerance:
            raise AssertionError(f"{title}: jnd and {name} differ by {error:.2g}")


def run(tuned, names, libraries, rounds):
    """Each contender's times, by the family's title and the kind of pass."""
    if tuned:
        jnd.tune_cpu()
    warnings.simplefilter("ignore")
    times = {}
    for family in map(FAMILIES.get, names):
        print(family.title, file=sys.stderr)
        for kind in ("forward", "gradient"):
            contenders = forms(family, kind == "gradient", libraries)
            check_agreement(family.title, contenders)
            times[family.title, kind] = interleaved(contenders, rounds, seconds=0.2)
    return times
