"""The places where ports from torch to JAX commonly go wrong without an error."""

import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from tests.support.reference import assert_close, randn, same_as_torch, torch

IMAGE, SCORES = randn(2, 2, 6, 6), randn(3, 4)
PITFALLS = {
    "even padding at stride 2": ("conv2d", IMAGE, randn(3, 2, 3, 3), None, 2, 1),
    "depthwise groups": ("conv2d", IMAGE, randn(2, 1, 3, 3), None, 1, 1, 1, 2),
    "a transposed kernel's orientation": (
        "conv_transpose2d",
        IMAGE,
        randn(2, 3, 3, 3),
        None,
        2,
        1,
        1,
    ),
    "adaptive windows that do not divide": ("adaptive_avg_pool2d", IMAGE, 4),
    "padding counts in the divisor, overhang does not": ("avg_pool2d", IMAGE, 3, 2, 1, True),
    "max pooling pads both sides": ("max_pool2d", -abs(IMAGE), 3, 2, 1),
    "aligned corners": ("interpolate", IMAGE, (9, 8), None, "bilinear", True),
    "no antialiasing by default": ("interpolate", IMAGE, (2, 3), None, "bilinear"),
    "the exact GELU by default": ("gelu", 3 * SCORES),
    "an ignored label is no index": ("cross_entropy", SCORES, np.array([1, -100, 3])),
}


@pytest.mark.parametrize("pitfall", PITFALLS)
def test_pitfall(pitfall):
    name, *args = PITFALLS[pitfall]
    same_as_torch(getattr(F, name), getattr(torch.nn.functional, name), *args, tol=2e-5)


def test_batch_norm_uses_the_batch_and_keeps_an_unbiased_variance():
    running = np.float32([10, -4, 0, 1]), np.float32([4, 9, 1, 2])
    theirs = list(map(torch.tensor, running))
    output = torch.nn.functional.batch_norm(torch.tensor(SCORES), *theirs, training=True)
    ours = F.batch_norm(SCORES, *running, training=True)
    for got, want in zip(ours, [output, *theirs], strict=True):
        assert_close(got, want, 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: F.cross_entropy(SCORES, np.array([0, 4, 1])), IndexError, "out of range"),
        (lambda: F.embedding(np.array([0, 3]), SCORES), IndexError, "out of range"),
        (lambda: jnd.add(np.array([2**35]), 1), OverflowError, "jax_enable_x64"),
    ],
)
def test_what_jax_lets_pass_is_an_error(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
