"""Reductions, scans, sorting and softmax."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnd._core.array import raw
from jnd._ops import linalg, quantiles, reduction, running, skip_nan, sorting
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
        result = f(self, axis=() if dim == [] else axes(self, dim), keepdims=keepdim)
        return cast(raw(result), np.uint8 if self.dtype == np.uint8 else None)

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


def _picked(x: Array, dim: int, index: Any, keepdim: bool = True) -> tuple[Array, Array]:
    """The values at `index`, through which the gradient goes, and the index."""
    values, index = jnp.take_along_axis(x, raw(index), dim), long(raw(index))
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
    return _along(lambda x, dim=None, keepdim=False: where(x, dim, keepdims=keepdim))


def _spread(f: Function, with_mean: bool = False) -> Function:
    def spread(
        self: Array,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: Any = None,
    ) -> Any:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        over, lost = axes(self, dim), int(unbiased) if correction is None else correction
        result = f(self, over, correction=lost, keepdims=keepdim)
        return (result, reduction.mean(self, over, keepdims=keepdim)) if with_mean else result

    return spread


@aten("linalg_vector_norm norm")
def vector_norm(
    self: Array, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    """The norm of order `ord` over some axes."""
    x, order = cast(self, dtype_of(dtype)), 2 if ord is None else ord
    return linalg.vector_norm(x, axis=axes(x, dim), keepdims=keepdim, ord=order).data


def _scan(f: Function) -> Function:
    return _along(
        lambda x, dim, dtype=None: f(_counted(x) if dtype is None else x, dim, dtype_of(dtype))
    )


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _picked(x, dim, sorting.argsort(x, dim, descending=descending))


def _topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(sorting.topk(x, k, dim, largest))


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


@aten("sum_to_size")
def _sum_to_size(self: Array, size: Any) -> Array:
    padded = [1] * (self.ndim - len(size)) + list(size)
    over = tuple(i for i, n in enumerate(padded) if n == 1)
    return reduction.sum(_counted(self), axis=over).data.reshape(size)


def _quantile(f: Function) -> Function:
    return lambda self, q, dim=None, keepdim=False, interpolation="linear": f(
        self, q, axes(self, dim), method=interpolation, keepdims=keepdim
    )


_amax, _amin = _reducing(reduction.max), _reducing(reduction.min)
define(
    {
        "sum": _reducing(reduction.sum, _counted),
        "nansum": _reducing(skip_nan.nansum, _counted),
        "prod": _reducing(reduction.prod, _counted),
        "mean": _reducing(reduction.mean),
        "nanmean": _reducing(skip_nan.nanmean),
        "logsumexp special_logsumexp": _reducing(reduction.logsumexp, floating),
        "count_nonzero": _reducing(reduction.count_nonzero),
        "amax": _amax,
        "amin": _amin,
        "aminmax": lambda self, **options: (_amin(self, **options), _amax(self, **options)),
        "any": _truth(reduction.any),
        "all": _truth(reduction.all),
        "max": _extreme(_amax, reduction.argmax, jnp.maximum),
        "min": _extreme(_amin, reduction.argmin, jnp.minimum),
        "argmax": _position(reduction.argmax),
        "argmin": _position(reduction.argmin),
        "var_mean": _spread(reduction.var, with_mean=True),
        "std_mean": _spread(reduction.std, with_mean=True),
        "var": _spread(reduction.var),
        "std": _spread(reduction.std),
        "quantile": _quantile(quantiles.quantile),
        "nanquantile": _quantile(quantiles.nanquantile),
        "frobenius_norm": lambda self, dim, keepdim=False: vector_norm(self, 2, dim, keepdim),
        "cumsum": _scan(running.cumsum),
        "cumprod": _scan(running.cumprod),
        "logcumsumexp": _along(lambda x, dim: running.logcumsumexp(x, dim)),
        "cummax": _along(lambda x, dim: tuple(running.cummax(x, dim))),
        "cummin": _along(lambda x, dim: tuple(running.cummin(x, dim))),
        "sort": _along(_sort),
        "argsort": _along(lambda *args, **kwargs: _sort(*args, **kwargs)[1]),
        "topk": _along(_topk),
        "kthvalue": _along(_kthvalue),
        "median": _along(_median),
        "softmax special_softmax": _softmax(F.softmax),
        "log_softmax special_log_softmax": _softmax(F.log_softmax),
        "_softmax": _widening(F.softmax),
        "_log_softmax": _widening(F.log_softmax),
        "equal": lambda self, other: reduction.array_equal(self, other),
        "allclose": reduction.allclose,
    }
)
