"""Dropout as layers."""

from jnd._core.array import Like, NDArray, R
from jnd._core.bounds import check_probability
from jnd.nn import functional as F
from jnd.nn._base.context import Context, key_if_training
from jnd.nn._base.function_layer import Applied


class _Dropout(Applied):
    p: float = 0.5

    def __post_init__(self) -> None:
        check_probability("p", self.p)

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        key = key_if_training(ctx, needed=self.p > 0)
        y: NDArray[R] = self._apply(x, training=key is not None, key=key)
        return y


class Dropout(_Dropout, function=F.dropout):
    """`F.dropout` inside `nn.train`, and nothing outside it."""


class Dropout1d(_Dropout, function=F.dropout1d):
    """`F.dropout1d` inside `nn.train`, and nothing outside it."""


class Dropout2d(_Dropout, function=F.dropout2d):
    """`F.dropout2d` inside `nn.train`, and nothing outside it."""


class Dropout3d(_Dropout, function=F.dropout3d):
    """`F.dropout3d` inside `nn.train`, and nothing outside it."""


class AlphaDropout(_Dropout, function=F.alpha_dropout):
    """`F.alpha_dropout` inside `nn.train`, and nothing outside it."""


class FeatureAlphaDropout(_Dropout, function=F.feature_alpha_dropout):
    """`F.feature_alpha_dropout` inside `nn.train`, and nothing outside it."""
