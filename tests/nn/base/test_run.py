import jax
import numpy as np
import pytest

import jnd
from jnd import nn


class Delay(nn.Layer):
    """Gives its previous input."""

    def __init__(self):
        self.last = nn.buffer(jnd.zeros((1, 2)))

    def __call__(self, x, ctx=None):
        ctx.update(self, last=x)
        return self.last


@pytest.mark.parametrize("prepare", [lambda m: m, lambda m: nn.set_trainable(m, False)])
def test_state_is_kept_and_training_is_off(prepare):
    model = nn.Sequential(Delay(), nn.Dropout(0.9), nn.BatchNorm1d(2, eps=1e-9), Delay())
    xs = jnd.iota((4, 1, 2)) + 1
    model, ys = jax.lax.scan(lambda model, x: nn.run(model, x)[::-1], prepare(model), xs)
    np.testing.assert_allclose(ys[:, 0], [[0, 0], [0, 0], [1, 2], [3, 4]])
    assert model[2].num_batches_tracked == 0


@pytest.mark.parametrize(
    "compose", [nn.Scan, lambda m: nn.Remat(nn.Sequential(m)), lambda m: nn.freeze(nn.Scan(m))]
)
def test_state_is_kept_through_wrappers(compose):
    model = compose([nn.Sequential(Delay(), nn.Dropout(0.9)) for _ in range(2)])
    for x in jnd.iota((3, 1, 2)) + 1:
        y, model = jax.jit(nn.run)(model, x)
    assert y.tolist() == [[1, 2]]


def test_an_update_is_never_dropped():
    with pytest.raises(RuntimeError, match=r"nn\.run"):
        Delay()(jnd.ones((1, 2)), nn.Context.inference())

    class Inner(nn.Sequential):
        def __call__(self, x, ctx=None):
            return jax.jit(self[0].__call__)(x, ctx)

    with pytest.raises(RuntimeError, match="cannot enter an inner"):
        nn.run(Inner(Delay()), jnd.ones((1, 2)))
