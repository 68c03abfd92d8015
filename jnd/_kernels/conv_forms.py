"""Convolution in XLA's operations: its own, and forms that avoid its slow paths on a CPU."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jnd._kernels.window import MAX_TAPS, Window


def by_xla(
    x: jax.Array,
    weight: jax.Array,
    window: Window,
    groups: int,
    spacing: tuple[int, ...] | None = None,
) -> jax.Array:
    """XLA's convolution, which reaches cuDNN or the matrix unit. `spacing` dilates the input."""
    return lax.conv_general_dilated(
        x,
        weight.astype(x.dtype),
        window.stride,
        window.padding,
        spacing,
        window.dilation,
        None,
        groups,
    )


def channels_last(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    """XLA's ungrouped convolution in the one layout that a CPU runs well in a loop or a branch."""
    if x.ndim == 5 and window.size[0] <= MAX_TAPS:
        return _by_slices(channels_last, x, weight, window)
    spatial = "DHW"[-len(window.size) :]
    y = lax.conv_general_dilated(
        jnp.moveaxis(x, 1, -1),
        jnp.moveaxis(weight.astype(x.dtype), (1, 0), (-2, -1)),
        window.stride,
        window.padding,
        None,
        window.dilation,
        (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
    )
    return jnp.moveaxis(y, -1, 1)


def by_taps(x: jax.Array, weight: jax.Array, window: Window, groups: int) -> jax.Array:
    """Shifted views of the input times the filters. Both of its transposes are quick too."""
    # Half precision would round after every tap.
    dtype, wide = x.dtype, jnp.promote_types(x.dtype, jnp.float32)
    x, weight = x.astype(wide), weight.astype(wide)
    outputs, inputs = weight.shape[:2]
    if inputs == 1 and groups > 1:
        taps = window.taps(jnp.repeat(x, outputs // groups, axis=1))
        columns = jnp.unstack(weight.reshape(outputs, -1, *(1,) * (x.ndim - 2)), axis=1)
        y: jax.Array = functools.reduce(operator.add, map(operator.mul, taps, columns))
        return y.astype(dtype)
    if x.ndim == 5:
        form = functools.partial(by_taps, groups=groups)
        return _by_slices(form, x, weight, window).astype(dtype)
    patches = jnp.stack(window.taps(x), 2)
    filters = weight.reshape(groups, outputs // groups, -1)
    y = jnp.einsum("gok,ngkp->ngop", filters, patches.reshape(len(x), groups, filters.shape[2], -1))
    return y.reshape(len(x), outputs, *patches.shape[3:]).astype(dtype)


def _by_slices(
    form: Callable[..., jax.Array], x: jax.Array, weight: jax.Array, window: Window
) -> jax.Array:
    """Volumes as batches of images, whose channels include the taps along the first axis."""
    size, stride, padding, dilation = window
    first = Window(
        (size[0], 1, 1), (stride[0], 1, 1), (padding[0], (0, 0), (0, 0)), (dilation[0], 1, 1)
    )
    others = Window(size[1:], stride[1:], padding[1:], dilation[1:])
    images = jnp.moveaxis(lax.collapse(jnp.stack(first.taps(x), 2), 1, 3), 2, 1)
    y = form(lax.collapse(images, 0, 2), lax.collapse(weight, 1, 3), others)
    return y.reshape(*images.shape[:2], *y.shape[1:]).swapaxes(1, 2)


def turned(weight: jax.Array, window: Window, groups: int) -> tuple[jax.Array, Window]:
    """The filters and the window that apply the transpose, to an input spaced by the stride."""
    outputs, inputs, *size = weight.shape
    weight = weight.reshape(groups, outputs // groups, inputs, *size).swapaxes(1, 2)
    weight = weight.reshape(groups * inputs, outputs // groups, *size)
    axes = zip(window.span, window.padding, strict=True)
    padding = tuple((span - 1 - lo, span - 1 - hi) for span, (lo, hi) in axes)
    flipped = lax.rev(weight, range(2, weight.ndim))
    return flipped, window._replace(stride=(1,) * len(size), padding=padding)
