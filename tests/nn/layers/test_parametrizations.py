import pickle
import warnings

import jax
import pytest

import jnd
from jnd import nn
from tests.support.reference import assert_close, randn, torch

KEY = jax.random.key(0)
LAYERS = {"Linear": ((3, 4), (5, 3)), "ConvTranspose1d": ((3, 4, 2), (2, 3, 5))}


def both(norm, kind, older=False, **options):
    torch.manual_seed(0)
    utils, args = torch.nn.utils if older else torch.nn.utils.parametrizations, LAYERS[kind][0]
    with warnings.catch_warnings(action="ignore"):
        theirs = torch.nn.Sequential(
            getattr(utils, norm)(getattr(torch.nn, kind)(*args), **options)
        )
    options |= {"key": KEY} if norm == "spectral_norm" else {}
    ours = nn.Sequential(getattr(nn, norm)(getattr(nn, kind)(*args, key=KEY), **options))
    return nn.load_state_dict(ours, theirs.state_dict()), theirs


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    ("norm", "options"),
    [
        ("weight_norm", {}),
        ("weight_norm", {"dim": None}),
        ("weight_norm", {"name": "bias"}),
        ("spectral_norm", {"n_power_iterations": 2}),
        ("spectral_norm", {"name": "bias", "dim": 0}),
    ],
)
def test_training_is_torchs(norm, options, kind):
    (ours, theirs), x = both(norm, kind, **options), randn(*LAYERS[kind][1])
    with torch.no_grad():
        for p in theirs.parameters():  # So that the singular vectors have to move.
            p.add_(torch.tensor(randn(*p.shape)))
    ours = nn.load_state_dict(ours, theirs.state_dict())

    def loss(model):
        y, model = nn.train(model, x)
        return y.sin().sum(), model

    (value, ours), grads = jax.jit(nn.value_and_grad(loss, has_aux=True))(ours)
    (expected := theirs(torch.tensor(x)).sin().sum()).backward()
    assert_close(value, expected)
    assert list(nn.state_dict(ours)) == list(theirs.state_dict())
    for name, array in theirs.state_dict().items():
        assert_close(nn.get_at(ours, name), array, what=name)
    for name, p in theirs.named_parameters():
        assert_close(nn.state_dict(grads)[name], p.grad, what=name)
    assert_close(pickle.loads(pickle.dumps(ours))(x), theirs.eval()(torch.tensor(x)))
    assert_close(ours[0].weight, theirs[0].weight)


@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_the_older_keys_load(norm):
    (ours, theirs), x = both(norm, "Linear", older=True), randn(5, 3)
    assert_close(ours(x), theirs.eval()(torch.tensor(x)))


def test_a_frozen_weight_stays_frozen():
    layer = nn.set_trainable(nn.Linear(2, 2, key=KEY), False, "weight")
    for normed in (nn.weight_norm(layer), nn.spectral_norm(layer, key=KEY)):
        assert list(nn.state_dict(nn.parameters(normed))) == ["bias"]


def test_two_weights_of_one_layer_and_none():
    cell, x = nn.GRUCell(2, 2, key=KEY), jnd.ones((1, 2))
    normed = nn.weight_norm(nn.weight_norm(cell, "weight_hh"), "weight_ih")
    assert_close(normed(x), cell(x))
    with pytest.raises(ValueError, match="no plain array 'weight_ih'"):
        nn.weight_norm(normed, "weight_ih")
