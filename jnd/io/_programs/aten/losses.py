"""Losses, for models that compute their own. torch's ops give the reduction as a number."""

from typing import Any

from jnd.io._programs.aten.table import Function, aten, define
from jnd.nn import functional as F

_REDUCTIONS = ("none", "mean", "sum")


def _loss(f: Function, *names: str, tensors: int = 2) -> Function:
    """`f` as an op whose arguments after the first `tensors` are `names`."""

    def loss(*args: Any, **kwargs: Any) -> Any:
        options = dict(zip(names, args[tensors:], strict=False)) | kwargs
        options["reduction"] = _REDUCTIONS[options.get("reduction", 1)]
        return f(*args[:tensors], **options)

    return loss


_nll_loss = _loss(F.nll_loss, "weight", "reduction", "ignore_index")


@aten("nll_loss_forward nll_loss2d_forward")
def _nll_loss_forward(*args: Any) -> Any:
    return _nll_loss(*args), None  # The total weight serves only torch's own backward pass.


define(
    {
        "mse_loss": _loss(F.mse_loss, "reduction"),
        "l1_loss": _loss(F.l1_loss, "reduction"),
        "smooth_l1_loss": _loss(F.smooth_l1_loss, "reduction", "beta"),
        "huber_loss": _loss(F.huber_loss, "reduction", "delta"),
        "soft_margin_loss": _loss(F.soft_margin_loss, "reduction"),
        "hinge_embedding_loss": _loss(F.hinge_embedding_loss, "margin", "reduction"),
        "multi_margin_loss": _loss(F.multi_margin_loss, "p", "margin", "weight", "reduction"),
        "poisson_nll_loss": _loss(F.poisson_nll_loss, "log_input", "full", "eps", "reduction"),
        "margin_ranking_loss": _loss(F.margin_ranking_loss, "margin", "reduction", tensors=3),
        "cosine_embedding_loss": _loss(F.cosine_embedding_loss, "margin", "reduction", tensors=3),
        "triplet_margin_loss": _loss(
            F.triplet_margin_loss, "margin", "p", "eps", "swap", "reduction", tensors=3
        ),
        "ctc_loss": _loss(F.ctc_loss, "blank", "reduction", "zero_infinity", tensors=4),
        "kl_div": _loss(F.kl_div, "reduction", "log_target"),
        "nll_loss nll_loss_nd nll_loss2d": _nll_loss,
        "cross_entropy_loss": _loss(
            F.cross_entropy, "weight", "reduction", "ignore_index", "label_smoothing"
        ),
        "binary_cross_entropy": _loss(F.binary_cross_entropy, "weight", "reduction"),
        "binary_cross_entropy_with_logits": _loss(
            F.binary_cross_entropy_with_logits, "weight", "pos_weight", "reduction"
        ),
    }
)
