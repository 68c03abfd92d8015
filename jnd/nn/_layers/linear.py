"""Linear and bilinear layers."""

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, R
from jnd._core.dtypes import DTypeLike
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context
from jnd.nn._base.layer import Layer


class Linear(Layer):
    """`x @ weight.T + bias` over the last axis, with `weight` of shape `(out, in)`.

    >>> nn.Linear(3, 2, key=jax.random.key(0))
    Linear(in_features=3, out_features=2, weight=float32[2, 3], bias=float32[2])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.in_features = fresh_weights.count("in_features", in_features)
        self.out_features = fresh_weights.count("out_features", out_features)
        keys = fresh_weights.split(key, 2)
        self.weight = fresh_weights.uniform(
            keys[0], (out_features, in_features), in_features, dtype
        )
        self.bias = (
            fresh_weights.uniform(keys[1], (out_features,), in_features, dtype) if bias else None
        )

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        return F.linear(x, self.weight, self.bias)


class Bilinear(Layer):
    """`F.bilinear` with learned weights."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        shape = (
            fresh_weights.count("out_features", out_features),
            fresh_weights.count("in1_features", in1_features),
            fresh_weights.count("in2_features", in2_features),
        )
        keys = fresh_weights.split(key, 2)
        self.weight = fresh_weights.uniform(keys[0], shape, in1_features, dtype)
        self.bias = fresh_weights.uniform(keys[1], shape[:1], in1_features, dtype) if bias else None

    def __call__(self, x1: Like[R], x2: ArrayLike, ctx: Context | None = None) -> NDArray[R]:
        return F.bilinear(x1, x2, self.weight, self.bias)
