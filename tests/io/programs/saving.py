"""Saving a torch module in each form, and comparing what jnd makes of the file with it."""

import warnings
from io import BytesIO

import jax
import numpy as np

from jnd import io, nn
from tests.support.reference import assert_close, torch

EXPORTS = ["export", "decomposed"]
SCRIPTS = ["trace", "script", "frozen trace", "frozen script"]
FORMS = EXPORTS + SCRIPTS


class Call(torch.nn.Module):
    """A function as a module, for the forms that do not read its source."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def save(module, args, form, **options):
    """The bytes of a module saved in one of `FORMS`."""
    file = BytesIO()
    args = jax.tree.map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, tuple(args))
    with warnings.catch_warnings(action="ignore"):
        if form in EXPORTS:
            program = torch.export.export(module, args, **options)
            torch.export.save(program if form == "export" else program.run_decompositions(), file)
        else:
            trace = form.endswith("trace")
            options = {"check_trace": False, "strict": False}
            script = torch.jit.trace(module, args, **options) if trace else torch.jit.script(module)
            torch.jit.save(torch.jit.freeze(script) if "frozen" in form else script, file)
    return file.getvalue()


def reopen(module, args, form, **options):
    return io.load_model(BytesIO(save(module, args, form, **options)))


def arrays(tree):
    return jax.tree.map(lambda x: x.detach().numpy().copy() if hasattr(x, "numpy") else x, tree)


def flat(tree):
    """The tensors of a result, which may be one of torch's own kinds of tuple."""
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in flat(item)]
    return jax.tree.leaves(tree)


def run(model, *args, **kwargs):
    """Call a model under jit, with its weights traced."""
    return jax.jit(lambda m, a, k: m(*a, **k))(model, arrays(args), arrays(kwargs))


def assert_same_outputs(ours, theirs, tol=1e-4):
    for a, b in zip(flat(ours), flat(theirs), strict=True):
        assert_close(a, b, tol)


def assert_same_gradients(model, module, x, tol=1e-3):
    """Compare the output, and the gradients of the input and of the weights that torch names."""
    x = x.clone().requires_grad_(x.is_floating_point())
    module.zero_grad()
    expected = flat(module(x))
    sum(y.sin().sum() for y in expected).backward()

    def loss(both):
        outputs = flat(nn.run(*both)[0])
        return sum(jax.numpy.sin(y).sum() for y in outputs), outputs

    step = jax.jit(nn.value_and_grad(loss, has_aux=True))
    (_, outputs), (weights, input) = step((model, arrays(x)))
    assert_same_outputs(outputs, expected, tol)
    if x.grad is not None:
        assert_close(input, x.grad, tol)
    weights = nn.state_dict(weights)
    if not any(key.startswith("CONSTANTS") for key in weights):
        for key, weight in module.named_parameters():
            scale = max(1, np.abs(weight.grad.numpy()).max())
            assert_close(weights[key] / scale, weight.grad / scale, tol, key)
