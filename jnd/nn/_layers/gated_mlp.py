"""The feed-forward block of today's transformers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jnd._core.array import Like, NDArray, R
from jnd._core.dtypes import DTypeLike
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context, call
from jnd.nn._base.layer import Layer
from jnd.nn._layers.linear import Linear


class GatedMLP(Layer):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`. It keeps the shape `(..., embed_dim)`.

    Args:
        embed_dim: The width of the input and the output.
        hidden_dim: The width in between.
        activation: A function or a layer. `F.silu` makes this SwiGLU, and `F.gelu` GeGLU.
        bias: Whether the three projections have biases.
        key: Draws the weights.
        dtype: The dtype of the weights.

    >>> nn.GatedMLP(8, 24, key=jax.random.key(0))(jnd.ones((2, 5, 8))).shape
    (2, 5, 8)
    """

    def __init__(
        self,
        embed_dim: int,
        hidden_dim: int,
        activation: Callable[..., Any] = F.silu,
        bias: bool = False,
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        if not callable(activation):
            raise TypeError(f"activation must be a function such as F.silu, got {activation!r}")
        keys = fresh_weights.split(key, 3)
        self.gate_proj = Linear(embed_dim, hidden_dim, bias, key=keys[0], dtype=dtype)
        self.up_proj = Linear(embed_dim, hidden_dim, bias, key=keys[1], dtype=dtype)
        self.down_proj = Linear(hidden_dim, embed_dim, bias, key=keys[2], dtype=dtype)
        self.activation = activation

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        gate = call(self.activation, (self.gate_proj(x, ctx),), {}, ctx)
        y: NDArray[R] = self.down_proj(gate * self.up_proj(x, ctx), ctx)
        return y
