"""Linear and bilinear layers."""

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, R
from jnd._core.dtypes import DTypeLike
from jnd.nn import _init
from jnd.nn import functional as F
from jnd.nn._context import Context
from jnd.nn._layer import Layer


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
        self.in_features = _init.count("in_features", in_features)
        self.out_features = _init.count("out_features", out_features)
        keys = _init.split(key, 2)
        self.weight = _init.uniform(keys[0], (out_features, in_features), in_features, dtype)
        self.bias = _init.uniform(keys[1], (out_features,), in_features, dtype) if bias else None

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
            _init.count("out_features", out_features),
            _init.count("in1_features", in1_features),
            _init.count("in2_features", in2_features),
        )
        keys = _init.split(key, 2)
        self.weight = _init.uniform(keys[0], shape, in1_features, dtype)
        self.bias = _init.uniform(keys[1], shape[:1], in1_features, dtype) if bias else None

    def __call__(self, x1: Like[R], x2: ArrayLike, ctx: Context | None = None) -> NDArray[R]:
        return F.bilinear(x1, x2, self.weight, self.bias)
