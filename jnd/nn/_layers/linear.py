"""Linear and bilinear layers."""

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, R
from jnd._core.docstrings import documented
from jnd._core.dtypes import DTypeLike
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context
from jnd.nn._base.layer import Layer


@documented(fresh_weights.ARGUMENTS, like=F.linear)
class Linear(Layer):
    """This is `F.linear` with the parameters `weight`, `(out_features, in_features)`, and `bias`.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether to add a learned number to each output.

    Inputs:
        input: `(..., in_features)`.

    >>> layer = nn.Linear(3, 2, key=jax.random.key(0))
    >>> layer(jnd.ones((5, 3))).shape
    (5, 2)
    >>> layer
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

    def _linear_weights(self) -> list[tuple[str, ...]]:
        is_plain = type(self).__call__ is Linear.__call__  # A subclass may change its weight first.
        return [("weight",)] if is_plain else []


@documented(fresh_weights.ARGUMENTS, like=F.bilinear)
class Bilinear(Layer):
    """This is `F.bilinear` with the parameters `weight` and `bias`.

    Args:
        in1_features: The width of the first input.
        in2_features: The width of the second.
        out_features: The width of the output.
        bias: Whether to add a learned number to each output.

    Inputs:
        input1: `(..., in1_features)`.
        input2: `(..., in2_features)`.

    >>> nn.Bilinear(3, 4, 2, key=jax.random.key(0))(jnd.ones((5, 3)), jnd.ones((5, 4))).shape
    (5, 2)
    """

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
