"""Comparison of a layer with torch's in one line: outputs, gradients and buffers."""

import inspect

import jax
import numpy as np

from jnd import nn
from tests.support.reference import assert_close, randn, torch


def twins(name, *args, **kwargs):
    """jnd's layer of this name and torch's, with the same arguments and weights."""
    torch.manual_seed(0)
    as_torch = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in kwargs.items()}
    theirs = getattr(torch.nn, name)(*args, **as_torch)
    with torch.no_grad():
        for value in [*theirs.parameters(), *theirs.buffers()]:
            if value.is_floating_point():
                value += torch.rand_like(value) / 4
    cls = getattr(nn, name)
    key = {"key": jax.random.key(0)} if "key" in inspect.signature(cls).parameters else {}
    # Abstract weights, since drawing real ones costs a compilation for each shape.
    blank = jax.eval_shape(lambda: cls(*args, **kwargs, **key))
    return nn.load_state_dict(blank, theirs.state_dict()), theirs


def same_layer(pair, *inputs, training=True, tol=2e-4, **kwargs):
    """Call both layers once, and compare outputs, parameter gradients and the state afterwards."""
    ours, theirs = pair
    tensors, named = jax.tree.map(
        lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, (inputs, kwargs)
    )
    expected = jax.tree.leaves(theirs.train(training)(*tensors, **named))
    live = [i for i, out in enumerate(expected) if out.requires_grad]
    cotangents = [randn(*expected[i].shape, seed=i + 1) for i in live]

    def loss(layer):
        if training:
            output, layer = nn.train(layer, *inputs, **kwargs)
        else:
            output = layer(*inputs, **kwargs)
        outs = jax.tree.leaves(output)
        total = sum(((outs[i] * c).sum() for i, c in zip(live, cotangents, strict=True)), 0.0)
        return total, (outs, layer)

    (_, (outs, after)), grads = jax.jit(nn.value_and_grad(loss, has_aux=True))(ours)
    for out, want in zip(outs, expected, strict=True):
        assert_close(out, want, tol, "output")
    assert list(nn.state_dict(after)) == list(theirs.state_dict())
    for key, value in nn.state_dict(after).items():
        assert_close(value, theirs.state_dict()[key], tol, key)
    if live:
        torch.autograd.backward([expected[i] for i in live], list(map(torch.tensor, cotangents)))
    assert list(nn.state_dict(grads)) == [key for key, _ in theirs.named_parameters()]
    for key, grad in nn.state_dict(grads).items():
        assert_close(grad, theirs.get_parameter(key).grad, tol, f"gradient of {key}")
