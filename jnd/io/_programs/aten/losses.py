"""Losses, for models that compute their own. torch's ops give the reduction as a number."""

from typing import Any

from jnd.io._programs.aten.table import Function, aten, define
from jnd.nn import functional as F

_REDUCTIONS = ("none", "mean", "sum")


def _loss(f: Function, *names: str) -> Function:
    """`f` as an op whose arguments after the input and the target are `names`."""

    def loss(input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(names, args, strict=False)) | kwargs
        return f(input, target, **options | {"reduction": _REDUCTIONS[options.get("reduction", 1)]})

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
