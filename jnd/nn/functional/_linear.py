"""Linear and bilinear maps."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, raw, wrap
from jnd._core.op import op
from jnd._kernels import product
from jnd._kernels.packed import PackedWeight
from jnd._kernels.quantized import QuantizedWeight
from jnd._ops.elementwise import add
from jnd.nn.functional._arguments import (
    check_min_rank,
    inexact,
    shaped_weights,
    stored_weights,
    weights,
)


@op(inline=True)
def linear(input: ArrayLike, weight: Like[Literal[1, 2]], bias: ArrayLike | None = None) -> NDArray:
    """`input @ weight.T + bias`, over the last axis and in the input's dtype.

    Args:
        input: `(..., in_features)`.
        weight: `(out_features, in_features)`, or `(in_features,)` for one output and no axis.
        bias: `(out_features,)`.

    Returns:
        `(..., out_features)`.

    >>> F.linear(jnd.array([1.0, 2.0]), jnd.array([[1.0, 1.0], [1.0, -1.0]])).tolist()
    [3.0, -1.0]
    """
    x = inexact("input", input)
    is_packed = isinstance(weight, PackedWeight)
    w: Any = weight if is_packed else stored_weights("weight", weight, x)
    _check_features("input", x, w.shape[-1])
    b = None
    if bias is not None:
        b = stored_weights("bias", bias, x, () if raw(bias).ndim == 0 else w.shape[:-1])
    if b is not None and isinstance(w, QuantizedWeight):  # Fusion joins the two.
        return add(w.linear(x, None), b.astype(x.dtype))
    return wrap(w.linear(x, b) if is_packed else product.linear(x, w, b))


@op
def bilinear(
    input1: ArrayLike,
    input2: ArrayLike,
    weight: Like[Literal[3]],
    bias: Like[Literal[1]] | None = None,
) -> NDArray:
    """`input1 @ weight[o] @ input2 + bias[o]` for each output `o`.

    Args:
        input1: `(..., in1_features)`.
        input2: `(..., in2_features)`, with the same leading axes.
        weight: `(out_features, in1_features, in2_features)`.
        bias: `(out_features,)`.

    Returns:
        `(..., out_features)`.

    >>> F.bilinear(jnd.ones(2), jnd.ones(3), jnd.ones((1, 2, 3))).tolist()
    [6.0]
    """
    a = inexact("input1", input1)
    b, w = weights("input2", input2, a), weights("weight", weight, a)
    _check_features("input1", a, w.shape[1])
    _check_features("input2", b, w.shape[2])
    if a.shape[:-1] != b.shape[:-1]:
        raise ValueError(f"the inputs' batch axes differ: shapes {a.shape} and {b.shape}")
    y = jnp.einsum("...i,oij,...j->...o", a, w, b)
    if bias is not None:
        return add(y, shaped_weights("bias", bias, a, w.shape[:1]))
    return wrap(y)


def _check_features(name: str, x: jax.Array, expected: int) -> None:
    check_min_rank(name, x, 1)
    if x.shape[-1] != expected:
        hint = ". To take every feature of an image, flatten it first" if x.ndim > 2 else ""
        raise ValueError(
            f"expected {expected} features on the last axis of {name}, "
            f"got {x.shape[-1]} in shape {x.shape}{hint}"
        )
