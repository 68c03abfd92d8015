import re

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F

IMAGES, FILTERS = np.zeros((2, 3, 6, 6), "f"), np.zeros((4, 3, 3, 3), "f")
ROWS, THREE = np.zeros((2, 3), "f"), np.ones(3, "f")


def bad(text, f, *args, error=ValueError, **kwargs):
    return pytest.param(f, args, kwargs, error, text, id=f"{f.__name__}: {text}")


@pytest.mark.parametrize(
    "f, args, kwargs, error, text",
    [
        bad("stride=0", F.conv2d, IMAGES, FILTERS, stride=0),
        bad("padding='SAME'", F.conv2d, IMAGES, FILTERS, padding="SAME"),
        bad("stride=2", F.conv2d, IMAGES, FILTERS, stride=2, padding="same"),
        bad("dilation=(1, 1, 1)", F.conv2d, IMAGES, FILTERS, dilation=(1, 1, 1)),
        bad("groups=3", F.conv2d, IMAGES, FILTERS, groups=3),
        bad("bias must have shape (4,), got (3,)", F.conv2d, IMAGES, FILTERS, THREE),
        bad("weight must have rank 4", F.conv2d, IMAGES, FILTERS[0]),
        bad("does not fit", F.conv2d, IMAGES, FILTERS, dilation=3),
        bad("output_padding=1", F.conv_transpose2d, IMAGES, FILTERS[:3], output_padding=1),
        bad("padding=2", F.max_pool2d, IMAGES, 3, padding=2),
        bad("kernel_size=(7, 7)", F.avg_pool2d, IMAGES, 7),
        bad("output_size=(-1, -1)", F.adaptive_avg_pool2d, IMAGES, -1),
        bad("more than one value", F.batch_norm, ROWS[:1], THREE, THREE, training=True),
        bad("running_mean and running_var", F.batch_norm, ROWS, None, None),
        bad("num_groups=2", F.group_norm, IMAGES, 2),
        bad("normalized_shape=(2,)", F.layer_norm, ROWS, 2),
        bad("key=None", F.dropout, ROWS),
        bad("p=-0.1", F.dropout2d, IMAGES, -0.1, False),
        bad("mode='cubic'", F.interpolate, IMAGES, 3, mode="cubic"),
        bad("mode='bilinear' needs input of rank 4", F.interpolate, IMAGES[0], 3, mode="bilinear"),
        bad("size=3 and scale_factor=2", F.interpolate, IMAGES, 3, 2),
        bad("align_corners=True", F.interpolate, IMAGES, 3, align_corners=True),
        bad("pad=(6, 0)", F.pad, IMAGES, (6, 0), "reflect"),
        bad("pad=(1, 1, 1)", F.pad, IMAGES, (1, 1, 1)),
        bad("300", F.pad, IMAGES.astype("uint8"), (1, 1), value=300, error=OverflowError),
        bad("upscale_factor=2", F.pixel_shuffle, IMAGES, 2),
        bad("padding_mode='wrap'", F.grid_sample, IMAGES, IMAGES[..., :2], padding_mode="wrap"),
        bad("reduction='avg'", F.cross_entropy, ROWS, [0, 1], reduction="avg"),
        bad("target must have shape (2,)", F.cross_entropy, ROWS, [[0], [1]]),
        bad("integer dtype", F.cross_entropy, ROWS, [0.0, 1.0], error=TypeError),
        bad("target -1 is out of range", F.nll_loss, ROWS, [0, -1], error=IndexError),
        bad("every prediction with every target", F.mse_loss, THREE[:, None], THREE),
        bad("For logits", F.binary_cross_entropy, 2 * THREE, THREE),
        bad("index -1 is out of range", F.embedding, [-1], ROWS, error=IndexError),
        bad("index 3 is out of range", F.one_hot, [3], 3, error=IndexError),
        bad("index 4", F.max_unpool1d, ROWS[:, :2], [[0, 4], [1, 2]], 2, error=IndexError),
        bad("dropout_key", F.scaled_dot_product_attention, ROWS, ROWS, ROWS, dropout_p=0.5),
        bad("booleans", F.scaled_dot_product_attention, *[ROWS] * 3, [[1, 0]], error=TypeError),
    ],
)
def test_an_error_names_the_op_and_the_argument(f, args, kwargs, error, text):
    with pytest.raises(error, match=f"(?s)^{f.__name__}: .*{re.escape(text)}"):
        f(*args, **kwargs)


@pytest.mark.parametrize("index", [3, -1])
@pytest.mark.parametrize(
    "f",
    [
        lambda i: F.cross_entropy(ROWS, i),
        lambda i: F.nll_loss(ROWS, i, THREE, reduction="sum"),
        lambda i: F.multi_margin_loss(ROWS, i),
        lambda i: F.embedding(i, ROWS.T),
        lambda i: F.embedding_bag(i[None], ROWS.T),
        lambda i: F.max_unpool1d(ROWS[:, :1], i[:, None], 3),
        lambda i: F.ctc_loss(ROWS, i, 2, 2),
    ],
)
def test_a_traced_index_out_of_range_gives_nan_or_a_checked_error(f, index):
    f = jax.jit(f)
    assert not np.isnan(f(np.array([1, 2]))).any()
    assert np.isnan(f(np.array([1, index]))).any()
    with pytest.raises(IndexError, match=f"{index} is out of range"):
        jnd.checked(f)(np.array([1, index]))


def test_broadcasting_a_target_warns():
    with pytest.warns(UserWarning, match=r"shape \(3,\), is broadcast"):
        assert F.l1_loss(ROWS, THREE) == 1
