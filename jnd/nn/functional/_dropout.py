"""Dropout. Each function takes its key as a keyword, and needs one in training."""

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, R, raw, wrap
from jnd._core.bounds import check_probability
from jnd._core.docstrings import documented
from jnd._core.errors import check_rank
from jnd._core.op import op
from jnd._kernels import dropout as kernels
from jnd.nn.functional._arguments import (
    R1d,
    R2d,
    R3d,
    check_min_rank,
    floating,
    widened,
)

_DROPOUT = """
Args:
    p: The probability of dropping.
    training: With False, the input is returned as it is.
    key: The source of randomness, needed in training.

Returns:
    An array of the same shape.
"""

# The value that SELU tends to on the left, negated.
_SELU_FLOOR = 1.7580993408473766


@documented(_DROPOUT)
@op(static_argnames="p")
def dropout(
    input: Like[R], p: float = 0.5, training: bool = True, *, key: jax.Array | None = None
) -> NDArray[R]:
    """Zero each element with probability `p`, and scale the rest by `1 / (1 - p)`.

    Args:
        input: Floats, of any shape.

    >>> key = jax.random.key(0)
    >>> sorted(set(F.dropout(jnd.ones(100), 0.75, key=key).tolist()))
    [0.0, 4.0]
    """
    return _dropout(input, p, training, key, raw(input).ndim)


@documented(_DROPOUT)
@op(static_argnames="p")
def dropout1d(
    input: Like[R1d], p: float = 0.5, training: bool = True, *, key: jax.Array | None = None
) -> NDArray[R1d]:
    """Zero each whole channel with probability `p`, and scale the rest by `1 / (1 - p)`.

    Args:
        input: `(N, C, L)` or `(C, L)`.

    >>> key = jax.random.key(0)
    >>> F.dropout1d(jnd.ones((2, 3, 4)), key=key).std(-1).max().item()
    0.0
    """
    check_rank("input", raw(input).shape, (2, 3))
    return _dropout(input, p, training, key, raw(input).ndim - 1)


@documented(_DROPOUT)
@op(static_argnames="p")
def dropout2d(
    input: Like[R2d], p: float = 0.5, training: bool = True, *, key: jax.Array | None = None
) -> NDArray[R2d]:
    """Zero each whole channel with probability `p`, and scale the rest by `1 / (1 - p)`.

    Args:
        input: `(N, C, H, W)`. As in torch, rank 3 means `(N, C, L)`.

    >>> key = jax.random.key(0)
    >>> F.dropout2d(jnd.ones((2, 3, 4, 4)), key=key).std(-1).max().item()
    0.0
    """
    check_rank("input", raw(input).shape, (3, 4))
    return _dropout(input, p, training, key, 2)


@documented(_DROPOUT)
@op(static_argnames="p")
def dropout3d(
    input: Like[R3d], p: float = 0.5, training: bool = True, *, key: jax.Array | None = None
) -> NDArray[R3d]:
    """Zero each whole channel with probability `p`, and scale the rest by `1 / (1 - p)`.

    Args:
        input: `(N, C, D, H, W)` or `(C, D, H, W)`.

    >>> key = jax.random.key(0)
    >>> F.dropout3d(jnd.ones((2, 3, 4, 4, 4)), key=key).std(-1).max().item()
    0.0
    """
    check_rank("input", raw(input).shape, (4, 5))
    return _dropout(input, p, training, key, raw(input).ndim - 3)


@documented(_DROPOUT)
@op(static_argnames="p")
def alpha_dropout(
    input: Like[R], p: float = 0.5, training: bool = False, *, key: jax.Array | None = None
) -> NDArray[R]:
    """The dropout that goes with `selu`: it keeps a mean of 0 and a variance of 1.

    A dropped element gets the lowest value of `selu`, and then all are scaled and shifted.

    Args:
        input: Floats, of any shape.

    >>> key = jax.random.key(0)
    >>> len(set(F.alpha_dropout(jnd.ones(100), training=True, key=key).tolist()))
    2
    """
    return _dropout(input, p, training, key, raw(input).ndim, alpha=True)


@documented(_DROPOUT)
@op(static_argnames="p")
def feature_alpha_dropout(
    input: Like[R], p: float = 0.5, training: bool = False, *, key: jax.Array | None = None
) -> NDArray[R]:
    """`alpha_dropout` of whole channels.

    Args:
        input: `(N, C, ...)`.

    >>> key = jax.random.key(0)
    >>> F.feature_alpha_dropout(jnd.ones((2, 3, 4)), training=True, key=key).std(-1).max().item()
    0.0
    """
    if training:
        check_min_rank("input", raw(input), 2)
    return _dropout(input, p, training, key, 2, alpha=True)


def _dropout(
    input: ArrayLike,
    p: float,
    training: bool,
    key: jax.Array | None,
    drawn_axes: int,
    alpha: bool = False,
) -> NDArray:
    """One draw for each position along the first `drawn_axes` axes."""
    check_probability("p", p)
    if not training:
        return wrap(raw(input))
    if key is None:
        raise ValueError(
            "training=True needs a key, got key=None. Pass key=ctx.key() in a layer, "
            "key=jnd.random.key(seed) elsewhere, or training=False"
        )
    x = floating("input", input)
    if p in (0, 1) or x.size == 0:
        return wrap(x * (1 - p))
    shape = x.shape[:drawn_axes] + (1,) * (x.ndim - drawn_axes)
    if not alpha:
        return wrap(kernels.dropout(x, key, p, shape))
    keep = jax.random.bernoulli(key, 1 - p, shape)
    scale = ((_SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5
    y = scale * (jnp.where(keep, widened(x), -_SELU_FLOOR) + _SELU_FLOOR * p)
    return wrap(y.astype(x.dtype))
