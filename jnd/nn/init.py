"""Fresh weights, as `torch.nn.init` draws them. Each function returns an array.

Shapes are read in torch's layout, `(out, in, *kernel)`. JAX's own initialisers read them the other
way round, and give such a weight the wrong spread.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import NDArray, wrap
from jnd._core.bounds import check_probability
from jnd._core.docstrings import documented
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_int, as_shape, check_choice, check_rank, naming
from jnd._ops import creation, sampling
from jnd.nn._base.fresh_weights import weight_dtype

_SHARED = """
Args:
    key: The source of the values.
    shape: The shape of the result. A weight has torch's layout, `(out, in, *kernel)`.
    mean: The centre of the normal distribution.
    std: Its standard deviation.
    dtype: A floating dtype.
"""
_KAIMING = """
Args:
    a: The slope of a leaky ReLU that follows.
    mode: "fan_in" keeps the variance of the activations, and "fan_out" that of the gradients.
    nonlinearity: The activation, for `calculate_gain`.
"""

__all__ = [
    "calculate_gain",
    "constant",
    "dirac",
    "eye",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "orthogonal",
    "sparse",
    "trunc_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

_LINEAR = ["linear", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))]
_GAINS = dict.fromkeys([*_LINEAR, "sigmoid"], 1.0) | {"tanh": 5 / 3, "relu": 2**0.5, "selu": 0.75}


@naming
def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance through an activation.

    Args:
        nonlinearity: A name such as "linear", "conv2d", "sigmoid", "tanh", "relu" or "leaky_relu".
        param: The slope of a "leaky_relu": 0.01 by default.

    >>> nn.init.calculate_gain("selu")
    0.75
    """
    check_choice("nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"])
    slope = 0.01 if param is None else param
    return _GAINS.get(nonlinearity, math.sqrt(2 / (1 + slope**2)))


def _fans(shape: Sequence[int]) -> dict[str, int]:
    if len(lengths := as_shape("shape", shape)) < 2:
        raise ValueError(f"shape must be (out, in, *kernel) to have fans, got shape={shape}")
    taps = math.prod(lengths[2:])
    return {"fan_in": max(lengths[1] * taps, 1), "fan_out": max(lengths[0] * taps, 1)}


def _wide(dtype: DTypeLike) -> DTypeLike:
    """Half precision is drawn in float32 and rounded, or it would take few values."""
    return jnp.promote_types(weight_dtype(dtype), np.float32)


@documented(_SHARED)
@naming
def uniform(
    key: jax.Array,
    shape: Sequence[int],
    a: float = 0.0,
    b: float = 1.0,
    *,
    dtype: DTypeLike = np.float32,
) -> NDArray:
    """Values drawn evenly from a range.

    Args:
        a: Its start.
        b: Its end.

    >>> key, shape = jax.random.key(0), (200, 200)
    >>> round(nn.init.uniform(key, shape, 2, 4).mean().item(), 1)
    3.0
    """
    return sampling.uniform(key, shape, _wide(dtype), a, b).astype(dtype)


@documented(_SHARED)
@naming
def normal(
    key: jax.Array,
    shape: Sequence[int],
    mean: float = 0.0,
    std: float = 1.0,
    *,
    dtype: DTypeLike = np.float32,
) -> NDArray:
    """Normal values.

    >>> key, shape = jax.random.key(0), (200, 200)
    >>> round(nn.init.normal(key, shape, std=0.02).std().item(), 2)
    0.02
    """
    return (sampling.normal(key, shape, _wide(dtype)) * std + mean).astype(dtype)


@documented(_SHARED)
@naming
def trunc_normal(
    key: jax.Array,
    shape: Sequence[int],
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    *,
    dtype: DTypeLike = np.float32,
) -> NDArray:
    """Normal values, kept within bounds. As in torch, those are values, not counts of `std`.

    Args:
        a: The least value.
        b: The greatest value.

    >>> key, shape = jax.random.key(0), (200, 200)
    >>> round(nn.init.trunc_normal(key, shape).max().item(), 1)
    2.0
    """
    if not (a < b and std > 0):
        raise ValueError(f"a must be below b, and std above 0, got a={a}, b={b} and std={std}")
    low, high, lengths = (a - mean) / std, (b - mean) / std, as_shape("shape", shape)
    draws = jax.random.truncated_normal(key, low, high, lengths, _wide(dtype))
    return wrap((draws * std + mean).clip(a, b).astype(dtype))


@documented(_SHARED)
@naming
def constant(shape: Sequence[int], val: float, *, dtype: DTypeLike = np.float32) -> NDArray:
    """One value throughout.

    Args:
        val: The value.

    >>> nn.init.constant((2,), 0.5).tolist()
    [0.5, 0.5]
    """
    return creation.full(shape, val, dtype)


@documented(_SHARED)
@naming
def ones(shape: Sequence[int], *, dtype: DTypeLike = np.float32) -> NDArray:
    """Ones.

    >>> nn.init.ones((2,)).tolist()
    [1.0, 1.0]
    """
    return creation.ones(shape, dtype)


@documented(_SHARED)
@naming
def zeros(shape: Sequence[int], *, dtype: DTypeLike = np.float32) -> NDArray:
    """Zeros.

    >>> nn.init.zeros((2,)).tolist()
    [0.0, 0.0]
    """
    return creation.zeros(shape, dtype)


@documented(_SHARED)
@naming
def eye(shape: Sequence[int], *, dtype: DTypeLike = np.float32) -> NDArray:
    """The matrix with which a linear layer passes on as many inputs as it can.

    Args:
        shape: `(out, in)`.

    >>> nn.init.eye((1, 2)).tolist()
    [[1.0, 0.0]]
    """
    check_rank("shape", lengths := as_shape("shape", shape), [2])
    return creation.eye(lengths[0], lengths[1], dtype=dtype)


@documented(_SHARED)
@naming
def dirac(shape: Sequence[int], groups: int = 1, *, dtype: DTypeLike = np.float32) -> NDArray:
    """The kernel with which a convolution passes on its input channels unchanged.

    Args:
        groups: The number of groups in the convolution.

    >>> nn.init.dirac((1, 1, 3)).tolist()
    [[[0.0, 1.0, 0.0]]]
    """
    check_rank("shape", lengths := as_shape("shape", shape), [3, 4, 5])
    if lengths[0] % as_int("groups", groups, 1):
        raise ValueError(f"groups={groups} must divide the first length of shape={shape}")
    kernel = np.zeros(lengths, np.float32)
    centre: Any = (..., *(n // 2 for n in lengths[2:]))
    kernel[centre] = np.tile(np.eye(lengths[0] // groups, lengths[1]), (groups, 1))
    return creation.array(kernel, dtype)


def _xavier_std(shape: Sequence[int], gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(shape).values()))


@documented(_SHARED)
@naming
def xavier_uniform(
    key: jax.Array, shape: Sequence[int], gain: float = 1.0, *, dtype: DTypeLike = np.float32
) -> NDArray:
    """Uniform values with the standard deviation `gain * sqrt(2 / (fan_in + fan_out))`.

    Args:
        gain: A factor for the activation that follows, as from `calculate_gain`.

    >>> key, shape = jax.random.key(0), (200, 200)
    >>> round(nn.init.xavier_uniform(key, shape).std().item(), 2)
    0.07
    """
    bound = math.sqrt(3) * _xavier_std(shape, gain)
    return uniform(key, shape, -bound, bound, dtype=dtype)


@documented(_SHARED)
@naming
def xavier_normal(
    key: jax.Array, shape: Sequence[int], gain: float = 1.0, *, dtype: DTypeLike = np.float32
) -> NDArray:
    """Normal values with the standard deviation `gain * sqrt(2 / (fan_in + fan_out))`.

    Args:
        gain: A factor for the activation that follows, as from `calculate_gain`.

    >>> key, shape = jax.random.key(0), (200, 200)
    >>> round(nn.init.xavier_normal(key, shape).std().item(), 2)
    0.07
    """
    return normal(key, shape, std=_xavier_std(shape, gain), dtype=dtype)


def _kaiming_std(shape: Sequence[int], a: float, mode: str, nonlinearity: str) -> float:
    check_choice("mode", mode, ("fan_in", "fan_out"))
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(shape)[mode])


@documented(_KAIMING, _SHARED)
@naming
def kaiming_uniform(
    key: jax.Array,
    shape: Sequence[int],
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    dtype: DTypeLike = np.float32,
) -> NDArray:
    """Uniform values with the standard deviation `gain / sqrt(fan)`, after He and others.

    >>> key, shape = jax.random.key(0), (200, 200)
    >>> round(nn.init.kaiming_uniform(key, shape).std().item(), 2)
    0.1
    """
    bound = math.sqrt(3) * _kaiming_std(shape, a, mode, nonlinearity)
    return uniform(key, shape, -bound, bound, dtype=dtype)


@documented(_KAIMING, _SHARED)
@naming
def kaiming_normal(
    key: jax.Array,
    shape: Sequence[int],
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    dtype: DTypeLike = np.float32,
) -> NDArray:
    """Normal values with the standard deviation `gain / sqrt(fan)`, after He and others.

    >>> key, shape = jax.random.key(0), (200, 200)
    >>> round(nn.init.kaiming_normal(key, shape).std().item(), 2)
    0.1
    """
    return normal(key, shape, std=_kaiming_std(shape, a, mode, nonlinearity), dtype=dtype)


@documented(_SHARED)
@naming
def orthogonal(
    key: jax.Array, shape: Sequence[int], gain: float = 1.0, *, dtype: DTypeLike = np.float32
) -> NDArray:
    """Orthonormal rows, or columns if there are more rows. The axes after the first count as one.

    Args:
        gain: A factor for the activation that follows, as from `calculate_gain`.

    >>> key, shape = jax.random.key(0), (200, 200)
    >>> round(jnd.linalg.norm(nn.init.orthogonal(key, shape)[0]).item(), 2)
    1.0
    """
    return sampling.orthonormal(key, shape, gain, dtype)


@documented(_SHARED)
@naming
def sparse(
    key: jax.Array,
    shape: Sequence[int],
    sparsity: float,
    std: float = 0.01,
    *,
    dtype: DTypeLike = np.float32,
) -> NDArray:
    """A normal matrix, with some of each column set to zero.

    Args:
        shape: `(out, in)`.
        sparsity: The fraction of each column that is zero, rounded up.

    >>> key, shape = jax.random.key(0), (200, 200)
    >>> (nn.init.sparse(key, shape, 0.25)[:, 0] == 0).sum().item()
    50
    """
    check_rank("shape", lengths := as_shape("shape", shape), [2])
    check_probability("sparsity", sparsity)
    first, second = jax.random.split(key)
    order = jax.random.uniform(first, lengths).argsort(0)
    return normal(second, lengths, std=std, dtype=dtype) * (
        order >= math.ceil(sparsity * lengths[0])
    )


if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any misspelt name.

    def __getattr__(name):
        pure = name.removesuffix("_")
        hint = f": nn.init.{pure} takes a shape and returns an array" if pure in __all__ else ""
        raise AttributeError(f"module 'jnd.nn.init' has no attribute {name!r}{hint}")
