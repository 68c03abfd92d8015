"""Each network op works under `jit` and `vmap`, and on an empty batch where torch's does."""

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd._ops import activation
from tests.support.reference import randn, torch
from tests.support.transforms import check_transforms

KEY = jnd.random.key(0)
SPATIAL = {1: randn(2, 4, 6), 2: randn(2, 4, 4, 6), 3: randn(2, 4, 4, 4, 4)}
IMAGES, ROWS, OTHER = SPATIAL[2], randn(2, 4), randn(2, 4, seed=1)
POSITIVE, LABELS = 1 / (1 + np.exp(ROWS)), np.array([1, 3])
TWO_ARRAYS = """l1_loss mse_loss smooth_l1_loss huber_loss poisson_nll_loss soft_margin_loss
    hinge_embedding_loss binary_cross_entropy_with_logits multilabel_soft_margin_loss
    cosine_similarity pairwise_distance kl_div"""

CASES = {
    **dict.fromkeys(TWO_ARRAYS.split(), (ROWS, POSITIVE)),
    **dict.fromkeys(["cross_entropy", "nll_loss", "multi_margin_loss"], (ROWS, LABELS)),
    **dict.fromkeys(["pixel_shuffle", "pixel_unshuffle", "channel_shuffle"], (IMAGES, 2)),
    **dict.fromkeys(["unfold", "group_norm", "local_response_norm"], (IMAGES, 2)),
    "deform_conv2d": (randn(2, 4, 3, 3), randn(2, 8, 2, 2), randn(3, 4, 2, 2)),
    **dict.fromkeys(["layer_norm", "rms_norm"], (ROWS, (4,))),
    **dict.fromkeys(["dropout", "alpha_dropout", "feature_alpha_dropout"], (IMAGES, 0.5, True)),
    **{
        f"{name}{n}d": (x, *args)
        for n, x in SPATIAL.items()
        for name, args in {
            "conv": (randn(3, 4, *[2] * n), randn(3)),
            "conv_transpose": (randn(4, 3, *[2] * n), randn(3), 2),
            "max_pool": (2,),
            "avg_pool": (2,),
            "lp_pool": (2, 2),
            "adaptive_avg_pool": (3,),
            "adaptive_max_pool": (3,),
            "max_unpool": (
                np.broadcast_to(np.arange(x[0, 0].size).reshape(x.shape[2:]), x.shape),
                2,
            ),
            "dropout": (),
        }.items()
    },
    "fractional_max_pool2d": (IMAGES, 2, 2),
    "fractional_max_pool3d": (SPATIAL[3], 2, 2),
    "affine_grid": (randn(2, 2, 3), (2, 1, 3, 3)),
    "batch_norm": (IMAGES, ROWS[0], POSITIVE[0], None, None, True),
    "bilinear": (ROWS, OTHER, randn(3, 4, 4)),
    "binary_cross_entropy": (POSITIVE, POSITIVE),
    "cosine_embedding_loss": (ROWS, OTHER, np.array([1, -1])),
    "ctc_loss": (randn(5, 2, 4), np.array([[1, 2], [3, 3]]), np.array([5, 4]), np.array([2, 1])),
    "embedding": (LABELS, randn(4, 3)),
    "embedding_bag": (np.array([[1, 3], [0, 0]]), randn(4, 3)),
    "fold": (SPATIAL[1], (3, 4), 2),
    "gaussian_nll_loss": (ROWS, OTHER, POSITIVE),
    "grid_sample": (IMAGES, randn(2, 3, 3, 2)),
    "instance_norm": (IMAGES,),
    "interpolate": (IMAGES, 5, None, "bicubic"),
    "linear": (ROWS, randn(3, 4), randn(3)),
    "linear_cross_entropy": (ROWS, randn(5, 4), LABELS),
    "margin_ranking_loss": (ROWS, OTHER, np.sign(ROWS)),
    "multi_head_attention_forward": (
        *(ROWS, OTHER, OTHER, 4, 2, randn(12, 4), None, None, None, False, 0.0, randn(4, 4), None),
    ),
    "multilabel_margin_loss": (ROWS, np.array([[1, -1, 0, 0], [3, 2, -1, 1]])),
    "normalize": (ROWS,),
    "one_hot": (LABELS, 4),
    "pad": (IMAGES, (1, 2, 0, 1), "reflect"),
    "pdist": (ROWS,),
    "rotary_embedding": (ROWS, LABELS, np.float32([1, 0.1])),
    "scaled_dot_product_attention": (SPATIAL[1],) * 3,
    "triplet_margin_loss": (ROWS, OTHER, POSITIVE),
    "triplet_margin_with_distance_loss": (ROWS, OTHER, POSITIVE),
}
RANDOM = {name for name in CASES if "dropout" in name or "fractional" in name}


def test_every_op_has_a_case():
    # The activations are walked with the array ops.
    assert {name for name in F.__all__ if not hasattr(activation, name)} == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_transforms(name):
    check_transforms(getattr(F, name), *CASES[name], **({"key": KEY} if name in RANDOM else {}))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_empty_batches_have_torchs_shapes():
    compared = 0
    # torch forgets to reshape an empty batch in pixel_unshuffle, and lacks the last two.
    left_out = {"batch_norm", "pixel_unshuffle", "deform_conv2d", "rotary_embedding"}
    for name in sorted(CASES.keys() - RANDOM - left_out):
        args = [x[:0] if isinstance(x, np.ndarray) and len(x) == 2 else x for x in CASES[name]]
        tensors = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in args]
        try:
            want = getattr(torch.nn.functional, name)(*tensors)
        except (RuntimeError, ValueError, IndexError):
            continue
        got = jax.eval_shape(lambda name=name, args=args: getattr(F, name)(*args))
        shapes = [[tuple(x.shape) for x in jax.tree.leaves(result)] for result in (got, want)]
        assert shapes[0] == shapes[1], name
        compared += 1
    assert compared > 50
