"""Losses as layers. Class weights are buffers, as in torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike
from jnd._core.dtypes import DTypeLike
from jnd.nn import functional as F
from jnd.nn._base.context import Context
from jnd.nn._base.function_layer import Applied
from jnd.nn._base.layer import Layer
from jnd.nn._base.sealing import buffer
from jnd.nn._layers.linear import Linear
from jnd.nn.functional._reduction import Loss


class _Loss(Applied):
    def __post_init__(self) -> None:
        for name in ("weight", "pos_weight"):
            if (weights := getattr(self, name, None)) is not None:
                setattr(self, name, buffer(weights))

    def __call__(self, *inputs: ArrayLike, ctx: Context | None = None, **named: ArrayLike) -> Loss:
        return self._apply(*inputs, **named)


class L1Loss(_Loss, function=F.l1_loss):
    """This is `F.l1_loss` as a layer."""

    _: KW_ONLY
    reduction: str = "mean"


class MSELoss(_Loss, function=F.mse_loss):
    """This is `F.mse_loss` as a layer."""

    _: KW_ONLY
    reduction: str = "mean"


class SmoothL1Loss(_Loss, function=F.smooth_l1_loss):
    """This is `F.smooth_l1_loss` as a layer."""

    _: KW_ONLY
    reduction: str = "mean"
    beta: float = 1.0


class HuberLoss(_Loss, function=F.huber_loss):
    """This is `F.huber_loss` as a layer."""

    reduction: str = "mean"
    delta: float = 1.0


class KLDivLoss(_Loss, function=F.kl_div):
    """This is `F.kl_div` as a layer."""

    _: KW_ONLY
    reduction: str = "mean"
    log_target: bool = False


class PoissonNLLLoss(_Loss, function=F.poisson_nll_loss):
    """This is `F.poisson_nll_loss` as a layer."""

    log_input: bool = True
    full: bool = False
    _: KW_ONLY
    eps: float = 1e-8
    reduction: str = "mean"


class GaussianNLLLoss(_Loss, function=F.gaussian_nll_loss):
    """This is `F.gaussian_nll_loss` as a layer."""

    _: KW_ONLY
    full: bool = False
    eps: float = 1e-6
    reduction: str = "mean"


class NLLLoss(_Loss, function=F.nll_loss):
    """This is `F.nll_loss` as a layer."""

    weight: ArrayLike | None = None
    _: KW_ONLY
    ignore_index: int = -100
    reduction: str = "mean"


class CrossEntropyLoss(_Loss, function=F.cross_entropy):
    """This is `F.cross_entropy` as a layer."""

    weight: ArrayLike | None = None
    _: KW_ONLY
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0


class BCELoss(_Loss, function=F.binary_cross_entropy):
    """This is `F.binary_cross_entropy` as a layer."""

    weight: ArrayLike | None = None
    _: KW_ONLY
    reduction: str = "mean"


class BCEWithLogitsLoss(_Loss, function=F.binary_cross_entropy_with_logits):
    """This is `F.binary_cross_entropy_with_logits` as a layer."""

    weight: ArrayLike | None = None
    _: KW_ONLY
    reduction: str = "mean"
    pos_weight: ArrayLike | None = None


class MultiLabelSoftMarginLoss(_Loss, function=F.multilabel_soft_margin_loss):
    """This is `F.multilabel_soft_margin_loss` as a layer."""

    weight: ArrayLike | None = None
    _: KW_ONLY
    reduction: str = "mean"


class MultiMarginLoss(_Loss, function=F.multi_margin_loss):
    """This is `F.multi_margin_loss` as a layer."""

    p: int = 1
    margin: float = 1.0
    weight: ArrayLike | None = None
    _: KW_ONLY
    reduction: str = "mean"


class MultiLabelMarginLoss(_Loss, function=F.multilabel_margin_loss):
    """This is `F.multilabel_margin_loss` as a layer."""

    _: KW_ONLY
    reduction: str = "mean"


class SoftMarginLoss(_Loss, function=F.soft_margin_loss):
    """This is `F.soft_margin_loss` as a layer."""

    _: KW_ONLY
    reduction: str = "mean"


class HingeEmbeddingLoss(_Loss, function=F.hinge_embedding_loss):
    """This is `F.hinge_embedding_loss` as a layer."""

    margin: float = 1.0
    _: KW_ONLY
    reduction: str = "mean"


class MarginRankingLoss(_Loss, function=F.margin_ranking_loss):
    """This is `F.margin_ranking_loss` as a layer."""

    margin: float = 0.0
    _: KW_ONLY
    reduction: str = "mean"


class CosineEmbeddingLoss(_Loss, function=F.cosine_embedding_loss):
    """This is `F.cosine_embedding_loss` as a layer."""

    margin: float = 0.0
    _: KW_ONLY
    reduction: str = "mean"


class TripletMarginLoss(_Loss, function=F.triplet_margin_loss):
    """This is `F.triplet_margin_loss` as a layer."""

    margin: float = 1.0
    p: float = 2.0
    eps: float = 1e-6
    swap: bool = False
    _: KW_ONLY
    reduction: str = "mean"


class TripletMarginWithDistanceLoss(_Loss, function=F.triplet_margin_with_distance_loss):
    """This is `F.triplet_margin_with_distance_loss` as a layer."""

    _: KW_ONLY
    distance_function: Callable[..., Any] | None = None
    margin: float = 1.0
    swap: bool = False
    reduction: str = "mean"


class CTCLoss(_Loss, function=F.ctc_loss):
    """This is `F.ctc_loss` as a layer."""

    blank: int = 0
    reduction: str = "mean"
    zero_infinity: bool = False


class LinearCrossEntropyLoss(Layer):
    """A linear layer and the cross entropy of its logits, which are never all held at once.

    Call it on input `(N, in_features)` and labels `(N, *out_features)`, or probabilities in the
    shape of the logits. With a large vocabulary it needs far less memory than the two apart.

    Args:
        in_features: The width of the input.
        num_classes: The number of classes, `C`.
        out_features: Further axes of the logits, which are `(N, C, *out_features)`.
        bias: Whether the linear layer has one.
        reduction: "mean", "sum", or "none" for the loss of each sample.
        weight: `(C,)`: how much each class counts.
        ignore_index: A label that counts for nothing: -100 by default.
        label_smoothing: The share of each label's probability that is spread over all classes.
        options: Ignored. In torch it chooses how the rows are cut into pieces.
        key: Draws the weights.
        dtype: The dtype of the weights.

    >>> loss = nn.LinearCrossEntropyLoss(8, 1000, key=jax.random.key(0))
    >>> round(float(loss(jnd.zeros((4, 8)), jnd.array([7, 0, 999, 5]))), 2)  # log(1000)
    6.91
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: Sequence[int] = (),
        bias: bool = False,
        reduction: str = "mean",
        weight: ArrayLike | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.weight = None if weight is None else buffer(weight)
        self.num_classes, self.out_features = num_classes, tuple(out_features)
        self.reduction, self.ignore_index = reduction, ignore_index
        self.label_smoothing = label_smoothing
        outputs = num_classes * math.prod(out_features)
        self.linear = Linear(in_features, outputs, bias, key=key, dtype=dtype)

    def __call__(self, input: ArrayLike, target: ArrayLike, ctx: Context | None = None) -> Loss:
        shape = (self.num_classes, *self.out_features, self.linear.in_features)
        return F.linear_cross_entropy(
            input,
            self.linear.weight.reshape(shape),
            target,
            linear_bias=self.linear.bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
        )
