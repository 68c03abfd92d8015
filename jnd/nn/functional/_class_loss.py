"""Losses over classes."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, Like, operand, raw
from jnd._core.bounds import check_concrete, check_probability, concrete, in_range
from jnd._core.docstrings import documented
from jnd._core.dtypes import is_floating
from jnd._core.errors import check_choice
from jnd._core.op import op
from jnd._kernels.dispatch import with_auto_axes
from jnd._kernels.packed import PackedWeight
from jnd._ops.activation import log_softmax, logsigmoid
from jnd._ops.numerics import at_least
from jnd.nn.functional._arguments import (
    check_min_rank,
    check_shape,
    integers,
    shaped_weights,
)
from jnd.nn.functional._counted_means import Divisor, counts
from jnd.nn.functional._linear import linear
from jnd.nn.functional._reduction import LOSS, Loss, prediction, reduced, spread

_LABELS = """
Args:
    weight: A weight for each class, `(C,)`. A mean divides by the sum of the labels' weights.
    ignore_index: A label that adds nothing, and is not counted.
    label_smoothing: The share of the target that is spread evenly over the classes.
"""

_PerClass = Like[Literal[1]] | None

# `linear_cross_entropy` holds about this many logits, but takes enough rows for a quick product.
_MOST_LOGITS, _LEAST_ROWS = 1 << 22, 128


def _check_labels(input: ArrayLike, target: ArrayLike, ignore_index: int | None = None) -> None:
    if shape := jnp.shape(operand(input)):
        check_concrete("target", target, 0, shape[min(1, len(shape) - 1)], ignore_index)


def _check_probabilities(input: ArrayLike, target: ArrayLike) -> None:
    for name, value in {"input": input, "target": target}.items():
        for host in concrete(value) or ():
            if (outside := (host < 0) | (host > 1)).any():
                hint = ". For logits use binary_cross_entropy_with_logits" * (name == "input")
                raise ValueError(f"{name} must be from 0 to 1, got {host[outside][0]}{hint}")


def _label_total(
    target: ArrayLike, weight: ArrayLike | None, ignore_index: int | None, **_: Any
) -> Divisor | None:
    """What a mean over these labels divides by. None for probabilities, which all count."""
    labels = raw(target)
    if is_floating(labels.dtype):
        return None
    labels = labels.astype(int)
    share = 1 if weight is None else raw(weight).astype(float).take(labels, mode="clip")
    is_ignored = labels == (-100 if ignore_index is None else ignore_index)
    return jnp.where(is_ignored, 0, share).sum(), labels.size


@documented(_LABELS, LOSS)
@counts(_label_total)
@op(check=_check_labels)
def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: _PerClass = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Loss:
    """`-input[label]`: `cross_entropy` for an input that already holds log-probabilities.

    Args:
        input: Log-probabilities, `(C,)` or `(N, C, ...)`.
        target: Labels, in the input's shape without `C`.

    >>> x = jnd.array([[-0.5, -1.0]])
    >>> round(float(F.nll_loss(x, jnd.array([1]))), 3)
    1.0
    """
    return _of_labels(prediction("input", input), target, weight, ignore_index, reduction, 0.0)


@documented(_LABELS, LOSS)
@counts(_label_total)
@op(static_argnames="label_smoothing", check=_check_labels)
def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: _PerClass = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Loss:
    """The loss for classifying: `-log(softmax(input)[label])`.

    Args:
        input: Logits, `(C,)` or `(N, C, ...)`. The classes are on axis 1.
        target: Labels, in the input's shape without `C`, or probabilities in its whole shape. A
            label out of range is an `IndexError`, or NaN if it is traced.

    >>> x, labels = jnd.zeros((2, 4)), jnd.array([0, 3])
    >>> round(float(F.cross_entropy(x, labels)), 3)
    1.386
    """
    x = prediction("input", input)
    check_min_rank("input", x, 1)
    check_probability("label_smoothing", label_smoothing)
    axis = min(1, x.ndim - 1)
    log_probs, t = log_softmax(x, axis).data, raw(target)
    if t.shape != x.shape or not is_floating(t.dtype):
        return _of_labels(log_probs, t, weight, ignore_index, reduction, label_smoothing, x)
    if ignore_index >= 0:
        raise ValueError(f"ignore_index={ignore_index} has no meaning for probabilities")
    t = t.astype(x.dtype) * (1 - label_smoothing) + label_smoothing / max(x.shape[axis], 1)
    return reduced(-(log_probs * t * _class_weights(weight, x)).sum(axis), reduction)


def _check_weight_rows(
    linear_weight: ArrayLike, target: ArrayLike, ignore_index: int | None
) -> None:
    is_packed = isinstance(linear_weight, PackedWeight)
    if shape := linear_weight.shape if is_packed else jnp.shape(operand(linear_weight)):  # type: ignore[union-attr]
        check_concrete(
            "target", target, 0, shape[0], -100 if ignore_index is None else ignore_index
        )


@documented(_LABELS, LOSS)
@counts(_label_total)
@op(static_argnames=("label_smoothing", "options"), check=_check_weight_rows)
def linear_cross_entropy(
    input: Like[Literal[1, 2]],
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    weight: _PerClass = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
) -> Loss:
    """`cross_entropy` of the logits of a linear layer, which are never all held at once.

    It takes a few rows at a time, in the backward pass too, and so suits a large vocabulary.

    Args:
        input: `(N, in_features)` or `(in_features,)`.
        linear_weight: `(C, ..., in_features)`, which gives logits `(N, C, ...)`.
        target: Labels `(N, ...)`, or probabilities in the shape of the logits.
        linear_bias: `(C, ...)`.
        ignore_index: A label that adds nothing, and is not counted: -100 by default.
        options: Ignored. In torch it chooses how the rows are cut into pieces.

    >>> x, labels = jnd.zeros((2, 4)), jnd.array([0, 3])
    >>> round(float(F.linear_cross_entropy(x, jnd.ones((1000, 4)), labels)), 3)
    6.908
    """
    x, t = raw(input), raw(target)
    matrix: Any = linear_weight if isinstance(linear_weight, PackedWeight) else raw(linear_weight)
    check_min_rank("linear_weight", matrix, 2)
    outputs = math.prod(matrix.shape[:-1])
    rows = matrix if matrix.ndim == 2 else matrix.reshape(outputs, matrix.shape[-1])
    bias = None if linear_bias is None else raw(linear_bias).ravel()

    def loss(x: jax.Array, t: jax.Array, reduction: str) -> Loss:
        logits = linear(x, rows, bias).data
        return cross_entropy(
            logits.reshape(logits.shape[:-1] + matrix.shape[:-1]),
            t,
            weight,
            ignore_index=-100 if ignore_index is None else ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )

    most = max(_LEAST_ROWS, _MOST_LOGITS // max(outputs, 1))
    if x.ndim == 1 or jax.export.is_symbolic_dim(x.shape[0]) or len(x) <= most:
        return loss(x, t, reduction)
    jax.eval_shape(lambda: loss(x, t, reduction))  # So that an error names the caller's shapes.
    losses = _in_pieces(lambda x, t: loss(x, t, "none").data, -(-len(x) // most), x, t)
    total = _label_total(t, weight, ignore_index)
    return reduced(losses, reduction) if total is None else _over(total[0], losses, reduction)


def _in_pieces(f: Callable[..., jax.Array], pieces: int, *arrays: jax.Array) -> jax.Array:
    """`f(*arrays)` for an `f` that treats each row alone. The backward pass runs it again."""
    rows = len(arrays[0])
    size = -(-rows // (8 * pieces)) * 8

    # Each piece takes rows from all over, so a batch that is sharded among devices stays so.
    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, size * pieces - rows)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(size, pieces, *x.shape[1:]).swapaxes(0, 1)

    def walk(*arrays: jax.Array) -> jax.Array:
        results = jax.lax.map(jax.checkpoint(lambda each: f(*each)), list(map(cut, arrays)))
        return jax.lax.collapse(results.swapaxes(0, 1), 0, 2)[:rows]

    walked: jax.Array = with_auto_axes(walk, f, *arrays)
    return walked


@documented(LOSS)
@op(check=_check_probabilities)
def binary_cross_entropy(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None, *, reduction: str = "mean"
) -> Loss:
    """`-t * log(x) - (1 - t) * log(1 - x)`, with each logarithm at least -100.

    Args:
        input: The predicted probabilities `x`, of any shape.
        target: The true ones `t`, often 0 or 1, in the same shape.
        weight: A factor for each element, in a shape that broadcasts to theirs.

    >>> round(float(F.binary_cross_entropy(jnd.array([0.5]), jnd.ones(1))), 3)
    0.693
    """
    x, t = _same_shape(input, target)
    losses = _binary_entropy(x, t)
    return reduced(losses if weight is None else losses * spread("weight", weight, x), reduction)


@documented(LOSS)
@op
def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
) -> Loss:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow.

    Args:
        input: Logits, of any shape.
        target: The true probabilities, often 0 or 1, in the same shape.
        weight: A factor for each element, in a shape that broadcasts to theirs.
        pos_weight: A factor for the term of the positives alone, usually one for each class.

    >>> x, t = jnd.array([-200.0]), jnd.ones(1)
    >>> round(float(F.binary_cross_entropy_with_logits(x, t)), 3)
    200.0
    """
    x, t = _same_shape(input, target)
    positive: Any = 1 if pos_weight is None else (spread("pos_weight", pos_weight, x) - 1) * t + 1
    losses = (1 - t) * x - positive * logsigmoid(x).data
    return reduced(losses if weight is None else losses * spread("weight", weight, x), reduction)


@documented(LOSS)
@op
def multilabel_soft_margin_loss(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None, *, reduction: str = "mean"
) -> Loss:
    """`binary_cross_entropy_with_logits`, averaged over the classes of each sample.

    Args:
        input: Logits, `(N, C)`.
        target: `(N, C)`: 1 for each class that applies, and otherwise 0.
        weight: A factor for each class, `(C,)`.

    >>> x, t = jnd.zeros((1, 3)), jnd.array([[1.0, 0.0, 1.0]])
    >>> round(float(F.multilabel_soft_margin_loss(x, t)), 3)
    0.693
    """
    losses = binary_cross_entropy_with_logits(input, target, weight, reduction="none").data
    return reduced(jnp.atleast_1d(losses).mean(-1), reduction)


@documented(LOSS)
@op(check=lambda input, target: _check_labels(input, target))
def multi_margin_loss(
    input: Like[Literal[0, 1, 2]],
    target: ArrayLike,
    p: int = 1,
    margin: float = 1.0,
    weight: _PerClass = None,
    *,
    reduction: str = "mean",
) -> Loss:
    """The hinge loss: `sum(max(0, margin - x[label] + x[i]) ** p) / C` over the wrong classes `i`.

    Args:
        input: Scores, `(N, C)` or `(C,)`.
        target: Labels, `(N,)`.
        p: 1 or 2.
        margin: How far the right class should lead.
        weight: `(C,)`: a factor for the samples of each class.

    >>> x, labels = jnd.zeros((2, 4)), jnd.array([0, 3])
    >>> round(float(F.multi_margin_loss(x, labels)), 3)
    0.75
    """
    check_choice("p", p, (1, 2))
    x, given = jnp.atleast_2d(prediction("input", input)), integers("target", target)
    check_shape("target", jnp.atleast_1d(given), x.shape[:1])
    t = given.reshape(-1, 1)
    gaps = margin - jnp.take_along_axis(x, t, 1, mode="clip") + x
    wrong = jnp.arange(x.shape[1])[None] != t
    losses = jnp.where(wrong & ~(gaps <= 0), gaps**p, 0).mean(1, keepdims=True)
    losses *= jnp.take_along_axis(_class_weights(weight, x), t, 1, mode="clip")
    losses = jnp.where(in_range("target", t, 0, x.shape[1]), losses, jnp.nan)
    return reduced(losses.reshape(given.shape), reduction)


@documented(LOSS)
@op(check=lambda input, target: _check_labels(input, target, -1))
def multilabel_margin_loss(
    input: Like[Literal[0, 1, 2]], target: ArrayLike, *, reduction: str = "mean"
) -> Loss:
    """`sum(max(0, 1 - x[j] + x[i])) / C` over the right classes `j` and the wrong ones `i`.

    Args:
        input: Scores, `(N, C)` or `(C,)`.
        target: In the same shape, a list of each sample's classes that ends at the first -1.

    >>> x, t = jnd.zeros((1, 4)), jnd.array([[3, 0, -1, -1]])
    >>> round(float(F.multilabel_margin_loss(x, t)), 3)
    1.0
    """
    given = prediction("input", input)
    x, t = jnp.atleast_2d(given), jnp.atleast_2d(integers("target", target))
    check_shape("target", t, x.shape)
    listed = jnp.cumsum(t < 0, 1) == 0
    right = ((t[..., None] == jnp.arange(x.shape[1])[None, None]) & listed[..., None]).any(1)
    gaps = 1 - jnp.take_along_axis(x, t, 1, mode="clip")[..., None] + x[:, None]
    counted = listed[..., None] & ~right[:, None] & ~(gaps <= 0)
    losses = jnp.where(counted, gaps, 0).sum((1, 2)) / x.shape[1]
    losses = jnp.where(in_range("target", t, -1, x.shape[1]).all(1), losses, jnp.nan)
    return reduced(losses.reshape(given.shape[:-1]), reduction)


def _of_labels(
    log_probs: jax.Array,
    target: ArrayLike,
    weight: ArrayLike | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    logits: jax.Array | None = None,
) -> Loss:
    check_min_rank("input", log_probs, 1)
    axis = min(1, log_probs.ndim - 1)
    classes = log_probs.shape[axis]
    shape = log_probs.shape[:axis] + log_probs.shape[axis + 1 :]
    labels = integers("target", target, "Labels are ints; probabilities have the input's shape")
    if labels.shape != shape and (shape, labels.shape) != ((), (1,)):
        hint = ""
        if labels.shape == log_probs.shape:
            hint = ". For one-hot targets pass floats, or their argmax"
        elif labels.shape == log_probs.shape[:-1]:
            hint = ". Classes go on axis 1: use jnd.moveaxis(input, -1, 1)"
        raise ValueError(
            f"target must have shape {shape} for input of shape {log_probs.shape}, "
            f"got {labels.shape}{hint}"
        )
    labels = jnp.expand_dims(labels.reshape(shape), axis)
    can_occur = np.iinfo(labels.dtype).min <= ignore_index <= np.iinfo(labels.dtype).max
    ignored = labels == ignore_index if can_occur else jnp.zeros(labels.shape, bool)
    valid = in_range("target", labels, 0, classes, ignored)

    weights = _class_weights(weight, log_probs)
    share = (~ignored).astype(log_probs.dtype)
    if weight is not None:
        share *= jnp.take_along_axis(
            jnp.broadcast_to(weights, log_probs.shape), labels, axis, mode="clip"
        )
    if logits is None:
        picked = jnp.take_along_axis(log_probs, labels, axis, mode="clip")
    else:
        picked = _log_probability(axis, logits, labels)
    losses = -jnp.where(ignored, 0, picked) * share
    if smoothing:
        everything = -(log_probs * weights).sum(axis, keepdims=True)
        losses = (1 - smoothing) * losses + jnp.where(ignored, 0, everything) * smoothing / classes
    return _over(share.sum(), jnp.where(valid, losses, jnp.nan).squeeze(axis), reduction)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_probability(axis: int, x: jax.Array, labels: jax.Array) -> jax.Array:
    """Each label's log-softmax. Autodiff would hold three more arrays as large as the logits."""
    top, rest = _log_total(axis, x)
    return jnp.take_along_axis(x, labels, axis, mode="clip") - top - rest


@_log_probability.defjvp
def _log_probability_jvp(axis: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, labels = primals
    top, rest = _log_total(axis, x)
    is_label = jax.lax.broadcasted_iota(jnp.int32, x.shape, axis) == labels.astype(jnp.int32)
    change = (is_label.astype(x.dtype) - jnp.exp(x - top - rest)) * tangents[0]
    return _log_probability(axis, x, labels), change.sum(axis, keepdims=True)


def _log_total(axis: int, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    top = jax.lax.stop_gradient(x).max(axis, keepdims=True, initial=-jnp.inf)
    return top, jnp.log(jnp.exp(x - top).sum(axis, keepdims=True))


def _over(total: jax.Array, losses: jax.Array, reduction: str) -> Loss:
    # With every label ignored the mean is NaN, as in torch, but its gradient is zero.
    loss = reduced(losses, reduction, jnp.where(total == 0, 1, total))
    return loss + jnp.where(total == 0, jnp.nan, 0) if reduction == "mean" else loss


def _class_weights(weight: ArrayLike | None, x: jax.Array) -> jax.Array:
    """The weight of each class, shaped to broadcast against `x`."""
    axis = min(1, x.ndim - 1)
    ones = jnp.ones(x.shape[axis], x.dtype)
    weights = ones if weight is None else shaped_weights("weight", weight, x, ones.shape)
    return jnp.expand_dims(weights, [a for a in range(x.ndim) if a != axis])


def _same_shape(input: ArrayLike, target: ArrayLike) -> tuple[jax.Array, jax.Array]:
    x = prediction("input", input)
    t = raw(target).astype(x.dtype)
    check_shape("target", t, x.shape)
    return x, t


@jax.custom_jvp
def _binary_entropy(x: jax.Array, t: jax.Array) -> jax.Array:
    return (t - 1) * at_least(jnp.log1p(-x), -100) - t * at_least(jnp.log(x), -100)


# torch's gradients, which stay finite and nonzero where the logs are held at -100.
_binary_entropy.defjvps(
    lambda dx, _, x, t: dx * ((x - t) / jnp.maximum(x * (1 - x), 1e-12)),
    lambda dt, _, x, t: dt * (jnp.log1p(-x) - jnp.log(x)),
)
