"""Reductions, scans, sorting and softmax."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnd._core.array import raw
from jnd._ops import reduction, sorting
from jnd._ops.numerics import p_norm, root, widened
from jnd.io._programs.aten.promotion import cast, dtype_of, floating, long, promote
from jnd.io._programs.aten.table import Function, aten, define
from jnd.io._programs.aten.views import axis
from jnd.nn import functional as F


def axes(x: Array, dim: Any) -> tuple[int, ...]:
    """The axes that `dim` names. None and an empty list both mean all."""
    dims = [dim] if isinstance(dim, int) else dim
    return tuple(axis(x, d) for d in dims) if dims and x.ndim else tuple(range(x.ndim))


def _reducing(f: Function, prepare: Function = lambda x: x) -> Function:
    def reduce(self: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
        x = prepare(self) if dtype is None else cast(self, dtype_of(dtype))
        return cast(raw(f(x, axis=axes(x, dim), keepdims=keepdim)), dtype_of(dtype))

    return reduce


def _counted(x: Array) -> Array:
    return long(x) if x.dtype.kind in "iub" else x


def _truth(f: Function) -> Function:
    def reduce(self: Array, dim: Any = None, keepdim: bool = False) -> Array:
        result = f(self != 0, axis=() if dim == [] else axes(self, dim), keepdims=keepdim)
        return cast(result, np.uint8 if self.dtype == np.uint8 else None)

    return reduce


def _along(f: Function) -> Function:
    """`f(x, dim, ...)`, for a tensor of rank 0 too."""

    def call(self: Array, *args: Any, **kwargs: Any) -> Any:
        if self.ndim:
            return f(self, *args, **kwargs)
        result = f(self[None], *args, **kwargs)
        many = isinstance(result, tuple)
        return tuple(x.reshape(()) for x in result) if many else raw(result).reshape(())

    return call


def _picked(x: Array, dim: int, index: Array, keepdim: bool = True) -> tuple[Array, Array]:
    """The values at `index`, through which the gradient goes, and the index."""
    values, index = jnp.take_along_axis(x, index, dim), long(index)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


def _extreme(whole: Function, where: Function, pairwise: Function) -> Function:
    def extreme(self: Array, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None:
            return whole(self)
        if not isinstance(dim, int):
            return pairwise(*promote(self, dim))
        return _along(lambda x: _picked(x, dim, where(x, dim, keepdims=True), keepdim))(self)

    return extreme


def _position(where: Function) -> Function:
    return _along(lambda x, dim=None, keepdim=False: long(where(x, dim, keepdims=keepdim)))


def _moments(
    self: Array,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Any = None,
) -> tuple[Array, Array]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    over = axes(self, dim)
    count = math.prod(self.shape[d] for d in over)
    freedom = count - (unbiased if correction is None else correction)
    variance = jnp.var(self, over, keepdims=keepdim) * (
        count / freedom if freedom > 0 else math.inf
    )
    return variance, jnp.mean(self, over, keepdims=keepdim)


def _std_mean(*args: Any, **kwargs: Any) -> tuple[Array, Array]:
    variance, mean = _moments(*args, **kwargs)
    return root(variance), mean


@aten("linalg_vector_norm norm")
def vector_norm(
    self: Array, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    """The norm of order `ord` over some axes."""
    x = cast(self, dtype_of(dtype))
    norm = p_norm(widened(x), 2 if ord is None else ord, axes(x, dim), keepdim)
    return norm.astype(x.real.dtype)


def _scan(f: Function) -> Function:
    return _along(
        lambda x, dim, dtype=None: f(
            _counted(x) if dtype is None else cast(x, dtype_of(dtype)), dim
        )
    )


def _running_extreme(scan: Function) -> Function:
    def extreme(x: Array, dim: int) -> tuple[Array, Array]:
        dim = axis(x, dim)
        reached = (x == scan(lax.stop_gradient(x), dim)) | jnp.isnan(x)
        places = jnp.where(reached, lax.broadcasted_iota(jnp.int32, x.shape, dim), 0)
        return _picked(x, dim, lax.cummax(places, dim))

    return _along(extreme)


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _picked(x, dim, jnp.argsort(x, dim, descending=descending, stable=True))


def _topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, index = sorting.topk(x, k, dim, largest)
    return raw(values), long(raw(index))


def _kthvalue(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return _picked(x, dim, lax.index_in_dim(_sort(x, dim)[1], k - 1, axis(x, dim)), keepdim)


def _median(x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(x.ravel(), 0)[0]
    middle = _kthvalue(x, (x.shape[dim] + 1) // 2, dim, True)[1]
    missing = jnp.isnan(x)
    index = jnp.where(missing.any(dim, keepdims=True), missing.argmax(dim, keepdims=True), middle)
    return _picked(x, dim, index, keepdim)


def _softmax(f: Function) -> Function:
    return _along(lambda x, dim, dtype=None: f(cast(x, dtype_of(dtype)), dim))


def _widening(f: Function) -> Function:
    return _along(lambda x, dim, half_to_float: f(x, dim, jnp.float32 if half_to_float else None))


@aten("_safe_softmax")
def _safe_softmax(self: Array, dim: int, dtype: Any = None) -> Array:
    hidden = (self == -jnp.inf).all(axes(self, dim), keepdims=True)
    return jnp.where(hidden, 0, raw(_softmax(F.softmax)(jnp.where(hidden, 0, self), dim, dtype)))


@aten("quantile")
def _quantile(
    self: Array, q: Any, dim: Any = None, keepdim: bool = False, interpolation: str = "linear"
) -> Array:
    if interpolation == "nearest":
        raise ValueError("interpolation='nearest' is not supported")
    return jnp.quantile(self, q, axes(self, dim) or None, method=interpolation, keepdims=keepdim)


_amax, _amin = _reducing(reduction.max), _reducing(reduction.min)
define(
    {
        "sum": _reducing(reduction.sum, _counted),
        "nansum": _reducing(jnp.nansum, _counted),
        "prod": _reducing(jnp.prod, _counted),
        "mean": _reducing(reduction.mean),
        "nanmean": _reducing(jnp.nanmean),
        "logsumexp special_logsumexp": _reducing(reduction.logsumexp, floating),
        "count_nonzero": _reducing(jnp.sum, lambda x: long(x != 0)),
        "amax": _amax,
        "amin": _amin,
        "aminmax": lambda self, **options: (_amin(self, **options), _amax(self, **options)),
        "any": _truth(jnp.any),
        "all": _truth(jnp.all),
        "max": _extreme(_amax, jnp.argmax, jnp.maximum),
        "min": _extreme(_amin, jnp.argmin, jnp.minimum),
        "argmax": _position(jnp.argmax),
        "argmin": _position(jnp.argmin),
        "var_mean": _moments,
        "std_mean": _std_mean,
        "var": lambda *args, **kwargs: _moments(*args, **kwargs)[0],
        "std": lambda *args, **kwargs: _std_mean(*args, **kwargs)[0],
        "frobenius_norm": lambda self, dim, keepdim=False: vector_norm(self, 2, dim, keepdim),
        "cumsum": _scan(jnp.cumsum),
        "cumprod": _scan(jnp.cumprod),
        "logcumsumexp": _along(lambda x, dim: lax.cumlogsumexp(x, axis(x, dim))),
        "cummax": _running_extreme(lax.cummax),
        "cummin": _running_extreme(lax.cummin),
        "sort": _along(_sort),
        "argsort": _along(lambda *args, **kwargs: _sort(*args, **kwargs)[1]),
        "topk": _along(_topk),
        "kthvalue": _along(_kthvalue),
        "median": _along(_median),
        "softmax special_softmax": _softmax(F.softmax),
        "log_softmax special_log_softmax": _softmax(F.log_softmax),
        "_softmax": _widening(F.softmax),
        "_log_softmax": _widening(F.log_softmax),
        "equal": lambda self, other: jnp.array_equal(self, other),
        "allclose": jnp.allclose,
    }
)
