import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from tests.support.reference import randn, torch

KEY = jnd.random.key(0)


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_dropout_rate_scale_and_independence(p):
    y = np.asarray(F.dropout(jnd.ones((20, 10, 50, 51)), p, key=KEY))
    dropped = y == 0
    assert abs(dropped.mean() - p) < 4 * np.sqrt(p * (1 - p) / y.size)
    np.testing.assert_allclose(y[~dropped], 1 / (1 - p), rtol=1e-4)
    for axis in range(4):
        assert abs(np.corrcoef(dropped.ravel(), np.roll(dropped, 1, axis).ravel())[0, 1]) < 0.01


@pytest.mark.parametrize(
    "f, shape, shared",
    [
        (F.dropout1d, (40, 50, 3), 1),
        (F.dropout1d, (2000, 3), 1),
        (F.dropout2d, (40, 50, 3, 2), 2),
        (F.dropout3d, (2000, 2, 3, 2), 3),
        (F.feature_alpha_dropout, (40, 50, 3, 2), 2),
    ],
)
def test_channels_are_dropped_whole(f, shape, shared):
    y = np.asarray(f(jnd.ones(shape), 0.3, True, key=KEY)).reshape(2000, -1)
    assert y.shape[1] == np.prod(shape[-shared:])
    assert (y == y[:, :1]).all()
    assert abs((y == y.min()).mean() - 0.3) < 0.04


def test_alpha_dropout_gives_torchs_two_values():
    ours = F.alpha_dropout(jnd.ones(200), 0.3, True, key=KEY)
    theirs = torch.nn.functional.alpha_dropout(torch.ones(200), 0.3, True)
    np.testing.assert_allclose(np.unique(np.asarray(ours)), theirs.unique(), rtol=1e-5)


def test_dropout_at_its_limits():
    x = randn(4, 3)
    np.testing.assert_array_equal(F.dropout(x, 0.0, key=KEY), x)
    np.testing.assert_array_equal(F.dropout(x, training=False), x)
    assert not np.any(F.dropout(x, 1.0, key=KEY))
    assert F.dropout(x[:0], key=KEY).shape == (0, 3)


def test_the_gradient_goes_through_the_same_mask():
    grad = jax.grad(lambda x: F.dropout(x, key=KEY).data.sum())(np.ones((5, 7), "f"))
    np.testing.assert_array_equal(grad, F.dropout(np.ones((5, 7), "f"), key=KEY))


@pytest.mark.parametrize("dims", [2, 3])
def test_fractional_pool_is_torchs_for_the_same_offsets(dims):
    name, x = f"fractional_max_pool{dims}d", randn(2, 3, *(9, 8, 7)[:dims])
    offsets = np.moveaxis(np.array(jax.random.uniform(KEY, (dims, 2, 3, 1)))[..., 0], 0, -1)
    # For two axes torch reads the width's offset first.
    offsets = torch.tensor(offsets[..., ::-1].copy() if dims == 2 else offsets)
    ours = getattr(F, name)(x, 2, output_ratio=0.6, return_indices=True, key=KEY)
    theirs = getattr(torch.nn.functional, name)(
        torch.tensor(x), 2, None, (0.6,) * dims, True, offsets
    )
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(np.asarray(got), want)
    # torch's own samples pass offsets that are negative.
    given = (2, None, (0.6,) * dims, False)
    np.testing.assert_array_equal(
        np.asarray(getattr(F, name)(x, *given, -offsets)),
        getattr(torch.nn.functional, name)(torch.tensor(x), *given, -offsets),
    )


def test_gumbel_softmax_draws_each_class_as_often_as_its_probability():
    logits = np.tile(np.log(np.float32([[0.7], [0.2], [0.1]])), (1, 5000))
    draws = np.asarray(F.gumbel_softmax(logits, 0.5, hard=True, dim=0, key=KEY))
    assert set(draws.ravel()) == {0, 1} and (draws.sum(0) == 1).all()
    np.testing.assert_allclose(draws.mean(1), [0.7, 0.2, 0.1], atol=0.02)


@pytest.mark.parametrize("hard", [False, True])
def test_gumbel_softmax_has_the_gradient_of_the_soft_draw(hard):
    x, weights = randn(4, 3), randn(4, 3, seed=1)
    grad = jax.grad(lambda x: (F.gumbel_softmax(x, 0.7, hard, key=KEY) * weights).data.sum())(x)
    noisy = torch.tensor(x + np.array(jax.random.gumbel(KEY, x.shape)), requires_grad=True)
    ((noisy / 0.7).softmax(-1) * torch.tensor(weights)).sum().backward()
    np.testing.assert_allclose(grad, noisy.grad, atol=1e-6)
