"""Convolutions and pools, in ONNX's ops."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jnd._kernels.pool import lowest
from jnd._kernels.window import Window
from jnd.export._onnx.node import Unwritable, node


def convolve(x: jax.Array, weight: jax.Array, bias: Any, window: Window, groups: int) -> Any:
    """NC... input by OI... weights."""
    shape = (x.shape[0], weight.shape[0], *window.output_shape(x.shape[2:]))
    x, settings = _settings(x, window, 0, math.inf)
    weight, bias = weight.astype(x.dtype), None if bias is None else bias.astype(x.dtype)
    return node("Conv", shape, x, weight, bias, group=groups, **settings)


def convolve_transposed(
    x: jax.Array, weight: jax.Array, bias: Any, window: Window, groups: int, lengths: Any
) -> Any:
    """To the `lengths` from which `window` gives those of `x`."""
    whole = [
        (m - 1) * s + n for m, s, n in zip(x.shape[2:], window.stride, window.span, strict=True)
    ]
    ends = [(lo, m - lo - n) for (lo, _), m, n in zip(window.padding, whole, lengths, strict=True)]
    shape = (x.shape[0], weight.shape[1] * groups)
    weight, bias = weight.astype(x.dtype), None if bias is None else bias.astype(x.dtype)
    settings = {"strides": window.stride, "dilations": window.dilation, "group": groups}
    if all(isinstance(n, int) and n >= 0 for pair in ends for n in pair):
        pads = tuple(itertools.chain(*zip(*ends, strict=True)))
        return node("ConvTranspose", (*shape, *lengths), x, weight, bias, pads=pads, **settings)
    y = node("ConvTranspose", (*shape, *whole), x, weight, **settings)
    y = _padded(y, [(-lo, -hi) for lo, hi in ends], 0)
    return y if bias is None else y + jnp.expand_dims(bias, (0, *range(2, y.ndim)))


def pool(kind: str, x: jax.Array, window: Window) -> Any:
    """The "max" or the "sum" of each window of NC... input."""
    if not all(isinstance(n, int) for n in window.size) or len(window.size) > 3:
        raise Unwritable("its window has a symbolic size, or more than three axes")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise Unwritable(f"ONNX's pools do not take {x.dtype}")
    shape = (*x.shape[:2], *window.output_shape(x.shape[2:]))
    x, settings = _settings(x, window, lowest(x.dtype) if kind == "max" else 0, min(window.size))
    if kind == "max":
        return node("MaxPool", shape, x, **settings)
    return node("AveragePool", shape, x, count_include_pad=1, **settings) * math.prod(window.size)


def _settings(x: jax.Array, window: Window, fill: float, limit: float) -> tuple[jax.Array, Any]:
    """The op's attributes, and `x` with any padding that those cannot express."""
    pads = tuple(itertools.chain(*zip(*window.padding, strict=True)))
    settings = {"kernel_shape": window.size, "strides": window.stride, "dilations": window.dilation}
    if all(isinstance(n, int) and 0 <= n < limit for n in pads):
        return x, settings | {"pads": pads}
    return _padded(x, window.padding, fill), settings


def _padded(x: jax.Array, ends: Any, fill: Any, gaps: Any = None) -> jax.Array:
    widths = [(*pair, gap - 1) for pair, gap in zip(ends, gaps or [1] * len(ends), strict=True)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0)] * (x.ndim - len(ends)) + widths)


def _conv(y: Any, x: jax.Array, weight: jax.Array, **params: Any) -> Any:
    if params["batch_group_count"] != 1:
        raise Unwritable("it has groups of samples")
    given, filters, result = params["dimension_numbers"]
    x, weight = x.transpose(given).astype(y.dtype), weight.transpose(filters)
    x = _padded(x, [(0, 0)] * (x.ndim - 2), 0, params["lhs_dilation"])
    settings = (params[name] for name in ("window_strides", "padding", "rhs_dilation"))
    window = Window(weight.shape[2:], *settings)
    made = convolve(x, weight, None, window, params["feature_group_count"])
    return made.transpose([result.index(axis) for axis in range(y.ndim)])


def _window(params: Any) -> Window:
    names = ("window_dimensions", "window_strides", "padding", "window_dilation")
    return Window(*(tuple(params[name]) for name in names))


def _reduce_window(kind: str, y: Any, x: jax.Array, **params: Any) -> Any:
    window, fill = _window(params), lowest(x.dtype) if kind == "max" else 0
    x = _padded(x, [(0, 0)] * x.ndim, fill, params["base_dilation"])
    sliding = [a for a, own in enumerate(zip(*window[:3], strict=True)) if own != (1, 1, (0, 0))]
    order = [axis for axis in range(x.ndim) if axis not in sliding] + sliding
    if not sliding:
        return x
    x = x.transpose(order)
    planes = x if x.ndim == len(sliding) + 2 else lax.collapse(x, 0, -len(sliding))[None]
    parts: list[Any] = [tuple(part[axis] for axis in sliding) for part in window]
    made = pool(kind, planes, Window(*parts))
    return made.reshape([y.shape[a] for a in order]).transpose([*map(order.index, range(y.ndim))])


def _by_taps(y: Any, *operands: jax.Array, jaxpr: Any, consts: Any, **params: Any) -> Any:
    """A reduction of the user's own, one place in the window at a time."""
    window, count = _window(params), len(operands) // 2
    arrays = [
        _padded(x, window.padding, start, params["base_dilation"])
        for x, start in zip(operands[:count], operands[count:], strict=True)
    ]
    combine = jnp.vectorize(lambda *xs: tuple(jaxpr_as_fun(ClosedJaxpr(jaxpr, consts))(*xs)))
    results = operands[count:]
    for first in window.offsets():
        ends = [a + (n - 1) * s + 1 for a, n, s in zip(first, y.shape, window.stride, strict=True)]
        results = combine(*results, *(lax.slice(x, first, ends, window.stride) for x in arrays))
    return results


RULES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": _conv,
    "reduce_window_max": functools.partial(_reduce_window, "max"),
    "reduce_window_min": lambda y, x, **params: -_reduce_window("max", y, -x, **params),
    "reduce_window_sum": functools.partial(_reduce_window, "sum"),
    "reduce_window": _by_taps,
}
