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
    """This is `F.dropout` inside `nn.train`, and does nothing outside it.

    >>> layer, x = nn.Dropout(0.5), jnd.ones((2, 8, 4))
    >>> y, _ = nn.train(layer, x, key=jax.random.key(0))
    >>> bool((y == x).any()), bool((layer(x) == x).all())
    (False, True)
    """


class Dropout1d(_Dropout, function=F.dropout1d):
    """This is `F.dropout1d` inside `nn.train`, and does nothing outside it.

    >>> layer, x = nn.Dropout1d(0.5), jnd.ones((2, 8, 4))
    >>> y, _ = nn.train(layer, x, key=jax.random.key(0))
    >>> bool((y == x).any()), bool((layer(x) == x).all())
    (False, True)
    """


class Dropout2d(_Dropout, function=F.dropout2d):
    """This is `F.dropout2d` inside `nn.train`, and does nothing outside it.

    >>> layer, x = nn.Dropout2d(0.5), jnd.ones((2, 8, 4, 4))
    >>> y, _ = nn.train(layer, x, key=jax.random.key(0))
    >>> bool((y == x).any()), bool((layer(x) == x).all())
    (False, True)
    """


class Dropout3d(_Dropout, function=F.dropout3d):
    """This is `F.dropout3d` inside `nn.train`, and does nothing outside it.

    >>> layer, x = nn.Dropout3d(0.5), jnd.ones((2, 8, 4, 4, 4))
    >>> y, _ = nn.train(layer, x, key=jax.random.key(0))
    >>> bool((y == x).any()), bool((layer(x) == x).all())
    (False, True)
    """


class AlphaDropout(_Dropout, function=F.alpha_dropout):
    """This is `F.alpha_dropout` inside `nn.train`, and does nothing outside it.

    >>> layer, x = nn.AlphaDropout(0.5), jnd.ones((2, 8, 4))
    >>> y, _ = nn.train(layer, x, key=jax.random.key(0))
    >>> bool((y == x).any()), bool((layer(x) == x).all())
    (False, True)
    """


class FeatureAlphaDropout(_Dropout, function=F.feature_alpha_dropout):
    """This is `F.feature_alpha_dropout` inside `nn.train`, and does nothing outside it.

    >>> layer, x = nn.FeatureAlphaDropout(0.5), jnd.ones((2, 8, 4))
    >>> y, _ = nn.train(layer, x, key=jax.random.key(0))
    >>> bool((y == x).any()), bool((layer(x) == x).all())
    (False, True)
    """
