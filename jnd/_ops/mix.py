"""Mixing the samples of a batch, and their labels, as torchvision does."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, Like, NDArray, Rank2, Rank4, raw, wrap
from jnd._core.bounds import check_concrete, in_range
from jnd._core.dtypes import is_floating
from jnd._core.errors import as_int, check_floating
from jnd._core.op import op
from jnd._ops.augment import inside_boxes
from jnd._ops.numerics import widened


def _check_labels(labels: ArrayLike, num_classes: int | None) -> None:
    if num_classes is not None:
        check_concrete("label", labels, 0, num_classes)


@op(static_argnames="alpha", check=_check_labels)
def mixup(
    key: jax.Array,
    x: ArrayLike,
    labels: ArrayLike,
    num_classes: int | None = None,
    alpha: float = 1.0,
) -> tuple[NDArray, Rank2]:
    """Each sample and its label blended with the one before it in the batch.

    Each keeps the share `λ` of itself, which is drawn from `Beta(alpha, alpha)` once for the batch.

    Args:
        key: The source of `λ`.
        x: `(N, ...)`, of floats.
        labels: `(N,)` ints, or `(N, classes)` probabilities.
        num_classes: The number of classes, which ints need.
        alpha: The smaller it is, the closer `λ` keeps to 0 and 1.

    Returns:
        The samples, and `(N, classes)` probabilities, which `cross_entropy` takes as its target.

    >>> x, target = jnd.image.mixup(jax.random.key(0), jnd.ones((2, 3, 4, 4)), [0, 2], 3)
    >>> target.sum(1).tolist()
    [1.0, 1.0]
    """
    given = raw(x)
    check_floating("x", given)
    share = _share(key, alpha)
    target = _mixed(_probabilities(labels, num_classes, given), share)
    return wrap(_mixed(widened(given), share).astype(given.dtype)), wrap(target)


@op(static_argnames="alpha", check=_check_labels)
def cutmix(
    key: jax.Array,
    x: Like[Literal[4]],
    labels: ArrayLike,
    num_classes: int | None = None,
    alpha: float = 1.0,
) -> tuple[Rank4, Rank2]:
    """Each image with a box from the one before it in the batch, and the labels mixed by area.

    The batch has one box. It has the image's proportions and the share `1 - λ` of its area, with
    `λ` from `Beta(alpha, alpha)`. Its centre is any pixel, and the image's edges clip it. `x` is
    `(N, C, H, W)`; the other arguments and the results are as in `mixup`.

    Args:
        x: `(N, C, H, W)`.
        labels: `(N,)` integers, or `(N, classes)` probabilities.
        num_classes: Their number, needed with integer labels.
        alpha: Both parameters of the beta distribution.

    >>> x, target = jnd.image.cutmix(jax.random.key(0), jnd.ones((2, 3, 8, 8)), [0, 2], 3)
    >>> target.shape
    (2, 3)
    """
    images = raw(x)
    shape = np.array([images.shape[2:]])
    share_key, centre_key = jax.random.split(key)
    half = (jnp.sqrt(1 - _share(share_key, alpha)) * shape / 2).astype(int)
    centre = jax.random.randint(centre_key, (1, 2), 0, shape)
    inside = inside_boxes(images, centre - half, centre + half)
    target = _mixed(_probabilities(labels, num_classes, images), 1 - inside.mean())
    return wrap(jnp.where(inside, jnp.roll(images, 1, 0), images)), wrap(target)


def _share(key: jax.Array, alpha: float) -> jax.Array:
    if not alpha > 0:
        raise ValueError(f"alpha must be above 0, got alpha={alpha}")
    return jax.random.beta(key, alpha, alpha, dtype=np.float32)


def _mixed(x: jax.Array, share: jax.Array) -> jax.Array:
    return share * x + (1 - share) * jnp.roll(x, 1, 0)


def _probabilities(labels: ArrayLike, num_classes: int | None, x: jax.Array) -> jax.Array:
    given = raw(labels)
    is_soft = is_floating(given.dtype)
    if given.shape[:1] != x.shape[:1] or given.ndim != 1 + is_soft:
        raise ValueError(
            f"labels must be (N,) ints or (N, classes) probabilities for x of shape {x.shape}, "
            f"got {given.dtype} of shape {given.shape}"
        )
    if is_soft:
        if num_classes not in (None, given.shape[1]):
            raise ValueError(f"num_classes={num_classes}, but the labels have {given.shape[1]}")
        return widened(given)
    if num_classes is None:
        raise ValueError("labels that are ints need num_classes")
    one_hot = jax.nn.one_hot(given.astype(int), as_int("num_classes", num_classes, 1))
    return jnp.where(in_range("label", given, 0, num_classes)[:, None], one_hot, jnp.nan)
