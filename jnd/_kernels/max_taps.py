"""Max pooling of N...C floats as shifted maxima, with a gradient that remembers the winning tap."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._core.shape import Shape
from jnd._kernels import gather
from jnd._kernels.platform import unfused
from jnd._kernels.sparse import nonzeros
from jnd._kernels.window import Window, pad_spatial


def _winning_taps(x: jax.Array, window: Window) -> jax.Array:
    """Which tap holds the maximum of each window of N...C input.

    As in torch, the first of equal values wins, and the last NaN beats them all.
    """
    taps = window.taps(x, -math.inf)
    best = taps[0]
    winner = jnp.broadcast_to(_first_real_tap(x.shape[1:-1], window).astype(np.int8), best.shape)
    for i, tap in enumerate(taps[1:], 1):
        wins = (tap > best) | (tap != tap)
        best, winner = (
            lax.select(wins, tap, best),
            lax.select(wins, lax.full_like(winner, i), winner),
        )
    return winner


def _first_real_tap(lengths: tuple[int, ...], window: Window) -> np.typing.NDArray[np.int_]:
    """The first tap outside the padding, which wins a window of nothing but minus infinity."""
    first = np.zeros((), int)
    for axis, n in enumerate(window.output_shape(lengths)):
        hidden = np.maximum(window.padding[axis][0] - np.arange(n) * window.stride[axis], 0)
        skipped = -(-hidden // window.dilation[axis]) if hidden.any() else hidden[:1]
        first = first[..., None] * window.size[axis] + skipped
    return first[..., None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def max_of_taps(x: jax.Array, window: Window) -> jax.Array:
    """The largest element of each window."""
    return functools.reduce(jnp.maximum, window.taps(x, -math.inf))


@max_of_taps.defjvp
def _max_of_taps_jvp(
    window: Window, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    winner = unfused(lambda x: _winning_taps(x, window), lax.stop_gradient(x))
    out = max_of_taps(x, window)
    overlaps = any(span > stride for span, stride in zip(window.span, window.stride, strict=True))
    if overlaps and x.shape[-1] < 16:  # Too few channels for vector loops: scatter the gradient.
        return out, _at_winners(dx, winner, window)
    route = functools.partial(_route_to_winners, winner=winner, window=window, shape=x.shape)
    return out, jax.linear_transpose(route, out)(dx)[0]


def _at_winners(x: jax.Array, winner: jax.Array, window: Window) -> jax.Array:
    """What the winning tap of each window sees of `x`."""
    x = pad_spatial(x, window.padding)
    steps = Shape(x.shape[1:]).strides
    axes = zip(winner.shape[1:], (*window.stride, 1), steps, strict=True)
    corner = gather.outer_sum([np.arange(n) * by * step for n, by, step in axes], x.shape[0])
    offset = jnp.asarray(np.array(window.offsets()) @ steps[:-1], np.int32)
    index = (corner + offset.at[winner].get(mode="promise_in_bounds")).reshape(x.shape[0], -1)
    found = jnp.take_along_axis(x.reshape(x.shape[0], -1), index, 1, mode="promise_in_bounds")
    return found.reshape(winner.shape)


def _route_to_winners(
    grad: jax.Array, winner: jax.Array, window: Window, shape: tuple[int, ...]
) -> jax.Array:
    """The input's gradient: that of each window, at its winning tap."""
    sizes = enumerate(zip(shape[1:-1], winner.shape[1:-1], strict=True))
    choices = [_windows_over(length, count, window, axis) for axis, (length, count) in sizes]
    steps = Shape(window.size).strides

    def term(grad: jax.Array, winner: jax.Array, choice: tuple[Any, ...]) -> jax.Array:
        places, taps = zip(*choice, strict=True)
        tap = gather.outer_sum(list(map(np.multiply, taps, steps)), shape[0])
        found = lax.convert_element_type(gather.at_places(winner, places), np.int32)
        won = lax.eq(found, lax.expand_dims(tap, [-1]))
        return lax.select(won, gather.at_places(grad, places), lax.full(shape, 0, grad.dtype))

    def route(grad: jax.Array, winner: jax.Array) -> jax.Array:
        terms = (term(grad, winner, choice) for choice in itertools.product(*choices))
        return functools.reduce(lax.add, terms)

    return unfused(route, grad, winner)


def _windows_over(length: int, count: int, window: Window, axis: int) -> list[tuple[Any, Any]]:
    """Along one axis, each position's first window and its tap there, then its second, and so on.

    A position with no more windows gets a tap so far below zero that no other axis makes up for it.
    """
    reach = np.arange(length)[:, None] + window.padding[axis][0]
    place, spare = np.divmod(
        reach - np.arange(window.size[axis]) * window.dilation[axis], window.stride[axis]
    )
    covers = (spare == 0) & (place >= 0) & (place < count)
    taps, real = nonzeros(covers)
    places = np.take_along_axis(place, taps, 1)
    return list(zip(places.T, np.where(real, taps, -math.prod(window.size)).T, strict=True))
