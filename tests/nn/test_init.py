import jax
import numpy as np
import pytest

import jnd
from jnd import nn
from tests.support.reference import assert_close, torch

KEY, WIDE, KERNEL = jax.random.key(0), (40, 800), (60, 20, 5, 5)
RANDOM = {
    "uniform": (WIDE, -1.0, 3.0),
    "normal": (WIDE, 1.0, 2.0),
    "trunc_normal": (WIDE, 0.5, 2.0, -1.0, 2.0),
    "xavier_uniform": (KERNEL, 2.0),
    "xavier_normal": (WIDE,),
    "kaiming_uniform": (WIDE, 5**0.5),
    "kaiming_normal": (KERNEL, 0, "fan_out", "tanh"),
    "orthogonal": (KERNEL, 2.0),
    "sparse": (WIDE, 0.31, 0.5),
}
FIXED = {"constant": ((2,), 0.3), "ones": ((2,),), "zeros": ((2,),), "eye": ((2, 3),)}
FIXED |= {"dirac": ((6, 2, 3, 4), 2)}


def theirs(name, shape, *args):
    torch.manual_seed(0)
    return getattr(torch.nn.init, f"{name}_")(torch.empty(shape), *args).numpy()


@pytest.mark.parametrize("name", RANDOM)
def test_the_distribution_is_torchs(name):
    ours, expected = getattr(nn.init, name)(KEY, *RANDOM[name]), theirs(name, *RANDOM[name])
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
    quantiles = [np.quantile(x, np.linspace(0.05, 0.95, 7)) for x in (ours, expected)]
    np.testing.assert_allclose(*quantiles, atol=0.06 * expected.std())
    if name == "sparse":
        assert_close((ours == 0).sum(0), (expected == 0).sum(0))
    half = jax.eval_shape(lambda: getattr(nn.init, name)(KEY, *RANDOM[name], dtype=jnd.bfloat16))
    assert half.dtype == jnd.bfloat16


@pytest.mark.parametrize("name", FIXED)
def test_the_values_are_torchs(name):
    assert_close(getattr(nn.init, name)(*FIXED[name]), theirs(name, *FIXED[name]))


def test_gains_and_mistakes():
    assert {*RANDOM, *FIXED, "calculate_gain"} == set(nn.init.__all__)
    for name in ("conv_transpose2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"):
        assert nn.init.calculate_gain(name) == pytest.approx(torch.nn.init.calculate_gain(name))
    with pytest.raises(ValueError, match="to have fans"):
        nn.init.kaiming_normal(KEY, (3,))
    with pytest.raises(AttributeError, match=r"nn\.init\.normal takes a shape"):
        nn.init.normal_  # noqa: B018
