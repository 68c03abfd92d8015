"""`nms`, `roi_align` and `deform_conv2d` against simpler ops. torchvision is in tests/porting."""

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from tests.support.reference import assert_close, randn, torch


def greedy(boxes, scores, threshold):
    def overlap(a, b):
        both = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
        return both / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - both)

    kept = []
    for i in np.argsort(-scores, kind="stable"):
        if all(overlap(boxes[i], boxes[k]) <= threshold for k in kept):
            kept.append(i)
    return kept


@pytest.mark.parametrize("count", [0, 1, 40])
def test_nms(count):
    corners = randn(2, count, 2)
    boxes = np.concatenate([corners, corners + 1 + abs(randn(2, count, 2, seed=1))], -1)
    scores = randn(2, count).round(1)  # Ties, and scores below that of the padding.
    fixed = jax.jit(jax.vmap(lambda b, s: jnd.image.nms(b, s, 0.3, size=12)))(boxes, scores)
    for one, ranks, padded in zip(boxes, scores, fixed.tolist(), strict=True):
        expected = greedy(one, ranks, 0.3)
        assert jnd.image.nms(one, ranks, 0.3).tolist() == expected
        assert padded == (expected + [-1] * 12)[:12]


@pytest.mark.parametrize("ratio", [-1, 2])
def test_roi_align_of_whole_pixels_is_average_pooling(ratio):
    x = randn(2, 3, 6, 8)
    y = jnd.image.roi_align(x, [np.zeros((0, 4)), [[4, 0, 16, 8]]], (2, 3), 0.5, ratio, True)
    assert_close(y, torch.nn.functional.avg_pool2d(torch.tensor(x[1:, :, :4, 2:]), 2))


def test_deform_conv2d_by_whole_pixels_is_a_convolution():
    x, weight, bias = randn(2, 4, 7, 6), randn(6, 2, 3, 2), randn(6)
    down = np.tile(np.float32([1, 0]), 6)[:, None, None] * np.ones((2, 1, 3, 4), np.float32)
    y = F.deform_conv2d(x, down, weight, bias, (2, 1), 0, (1, 2), np.full((2, 6, 3, 4), 0.5, "f"))
    moved = torch.nn.functional.pad(torch.tensor(x)[:, :, 1:], (0, 0, 0, 1)) * 0.5
    settings = torch.tensor(weight), torch.tensor(bias), (2, 1), 0, (1, 2), 2
    assert_close(y, torch.nn.functional.conv2d(moved, *settings))


def test_mistakes():
    x = jnd.ones((1, 2, 4, 4))
    with pytest.raises(TypeError, match=r"nms: .*size="):
        jax.jit(lambda b: jnd.image.nms(b, b[:, 0], 0.5))(jnd.ones((3, 4)))
    with pytest.raises(ValueError, match=r"\(N, 4\)"):
        jnd.image.nms(jnd.ones((4, 3)), jnd.ones(4), 0.5)
    with pytest.raises(ValueError, match="index first"):
        jnd.image.roi_align(x, jnd.ones((3, 4)), 2)
    with pytest.raises(IndexError, match="image 1 is out of range"):
        jnd.image.roi_align(x, jnd.ones((3, 5)), 2)
    with pytest.raises(ValueError, match="offset must have"):
        F.deform_conv2d(x, jnd.ones((1, 3, 4, 4)), jnd.ones((1, 2, 1, 1)))
