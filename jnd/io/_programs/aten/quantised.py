"""Dynamically quantised linear layers. Their weights are held as the floats that they stand for."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jnd.io._programs.aten.table import aten
from jnd.nn import functional as F

_SMALLEST_SCALE = 6.1e-5


@aten("quantized::linear_dynamic")
def _linear_dynamic(x: Array, packed: Any, reduce_range: bool = False) -> Any:
    """The input is rounded to 8 or 7 bits over its own range, which is widened to take in 0."""
    top = 127 if reduce_range else 255
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / top
    scale = jnp.where(scale == 0, 0.1, scale)
    zero = jnp.clip(jnp.round(-low / scale), 0, top)
    scale = jnp.maximum(scale, _SMALLEST_SCALE)
    rounded = (jnp.clip(jnp.round(x * (1 / scale)) + zero, 0, 255) - zero) * scale
    return F.linear(x + lax.stop_gradient(rounded - x), *packed)


@aten("quantized::linear_relu_dynamic")
def _linear_relu_dynamic(*args: Any) -> Any:
    return F.relu(_linear_dynamic(*args))


@aten("quantized::linear_dynamic_fp16")
def _linear_half(x: Array, packed: Any) -> Any:
    return F.linear(x, *packed)
