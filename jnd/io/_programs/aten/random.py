"""Dropout and sampling. The keys come from `ctx`, so the draws are not torch's."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jnd._core.array import raw
from jnd.io._programs.aten import wide
from jnd.io._programs.aten.promotion import dtype_of, long
from jnd.io._programs.aten.run import Run
from jnd.io._programs.aten.table import Function, Kind, aten, define
from jnd.io._programs.aten.tensor import Tensor, bare, tensors
from jnd.nn import functional as F

Draw: TypeAlias = Callable[[], Array]


def _dropout(f: Function, in_place: bool) -> Function:
    def dropout(run: Run, x: Tensor, p: float, train: bool) -> Any:
        if not train or not p:
            return x
        dropped = f(x.value, p, True, key=run.key())
        if not in_place:
            return tensors(dropped)
        x.write(dropped.data)
        return x

    return dropout


def _channel_dropout(x: Any, p: float, training: bool, key: Array) -> Any:
    return F.dropout1d(x.reshape(*x.shape[:2], -1), p, training, key=key).reshape(x.shape)


@aten("native_dropout", Kind.RANDOM)
def _native_dropout(draw: Draw, input: Array, p: float, train: bool | None) -> Any:
    scale = jnp.ones_like(input)
    if train is not False and p:
        scale = raw(F.dropout(scale, p, key=draw()))
    return input * scale, scale != 0


@aten("rrelu", Kind.RANDOM)
def _rrelu(
    draw: Draw, x: Array, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Any:
    return F.rrelu(x, lower, upper, training, key=draw() if training else None)


@aten("rrelu_with_noise_functional", Kind.RANDOM)
def _rrelu_with_noise(draw: Draw, x: Array, noise: Array, *args: Any) -> Any:
    return _rrelu(draw, x, *args), noise


@aten("bernoulli", Kind.RANDOM)
def _bernoulli(draw: Draw, self: Array, p: Any = None) -> Array:
    return jax.random.bernoulli(draw(), self if p is None else p, self.shape).astype(self.dtype)


@aten("randint", Kind.DIRECT)
def _randint(run: Run, *args: Any, dtype: Any = None) -> Any:
    *bounds, size = bare(args)
    key, (low, high) = run.key(), [0, *bounds][-2:]

    def draw() -> Array:
        return jax.random.randint(key, size, low, high).astype(dtype_of(dtype, np.int64))

    return tensors(wide.call(draw))


@aten("multinomial", Kind.RANDOM)
def _multinomial(draw: Draw, self: Array, num_samples: int, replacement: bool = False) -> Array:
    if replacement:
        shape = (*self.shape[:-1], num_samples)
        return long(jax.random.categorical(draw(), jnp.log(self)[..., None, :], shape=shape))
    scores = jnp.log(self) + jax.random.gumbel(draw(), self.shape)
    return long(jax.lax.top_k(scores, num_samples)[1])


@aten("normal", Kind.RANDOM)
def _normal(draw: Draw, mean: Any, std: Any = 1.0, size: Any = None, dtype: Any = None) -> Any:
    shape = size or np.broadcast_shapes(jnp.shape(mean), jnp.shape(std))
    return mean + std * jax.random.normal(draw(), shape, dtype_of(dtype, np.float32))


def _sampler(name: str, f: Function) -> dict[str, Function]:
    return {
        name: lambda draw, size, dtype=None: f(draw(), size, dtype_of(dtype, np.float32)),
        f"{name}_like": lambda draw, x, dtype=None: f(draw(), x.shape, dtype_of(dtype, x.dtype)),
    }


@aten("normal_", Kind.DIRECT)
def _fill_normal(run: Run, x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    x.write(_normal(run.key, mean, std, x.shape))
    return x


_DROPOUTS: dict[str, Function] = {
    "dropout": F.dropout,
    "feature_dropout": _channel_dropout,
    "alpha_dropout": F.alpha_dropout,
    "feature_alpha_dropout": F.feature_alpha_dropout,
}
for _name, _function in _DROPOUTS.items():
    define({_name: _dropout(_function, False), f"{_name}_": _dropout(_function, True)}, Kind.DIRECT)

define(_sampler("rand", jax.random.uniform) | _sampler("randn", jax.random.normal), Kind.RANDOM)
define(
    {
        "randperm": lambda draw, n, dtype=None: long(jax.random.permutation(draw(), n)).astype(
            dtype_of(dtype, np.int64)
        ),
        "uniform": lambda draw, x, low=0.0, high=1.0: jax.random.uniform(
            draw(), x.shape, x.dtype, low, high
        ),
        "normal_functional": lambda draw, x, mean=0.0, std=1.0: _normal(
            draw, mean, std, x.shape, x.dtype
        ),
        "exponential": lambda draw, x, lambd=1.0: (
            jax.random.exponential(draw(), x.shape, x.dtype) / lambd
        ),
    },
    Kind.RANDOM,
)
