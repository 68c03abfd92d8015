"""Max pooling, with a CPU gradient that remembers the winning tap."""

import functools
import itertools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._kernels.platform import by_platform, channels_first, channels_last
from jnd._kernels.window import Window, pad_spatial

# The tap form unrolls the window, and compiles slowly past 5x5.
_MAX_TAPS = 27


def max_pool(x: jax.Array, window: Window) -> jax.Array:
    """The largest element of each window of NC... input."""
    plain = functools.partial(plain_max_pool, window=window)
    if not jnp.issubdtype(x.dtype, jnp.floating) or 0 in x.shape:
        return plain(x)

    def by_taps(x: jax.Array) -> jax.Array:
        return channels_first(_max_of_taps(channels_last(x), window))

    if any(d > 1 for d in window.dilation):
        return by_taps(x)  # XLA has no gradient for a dilated window.
    if math.prod(window.size) > _MAX_TAPS:
        return plain(x)
    return by_platform(x, cpu=by_taps, plain=plain)


def plain_max_pool(x: jax.Array, window: Window) -> jax.Array:
    """XLA's windowed reduction."""
    return reduce_window(x, lowest(x.dtype), lax.max, window)


def reduce_window(x: jax.Array, identity: float, reducer: object, window: Window) -> jax.Array:
    """`lax.reduce_window` over the spatial axes of NC... input."""
    out: jax.Array = lax.reduce_window(
        x,
        np.array(identity, x.dtype),
        reducer,  # type: ignore[arg-type]
        (1, 1, *window.size),
        (1, 1, *window.stride),
        ((0, 0), (0, 0), *window.padding),
        window_dilation=(1, 1, *window.dilation),
    )
    return out


def lowest(dtype: np.dtype[np.generic]) -> float:
    """The value that loses to every other, and so pads a max pool."""
    return -math.inf if jnp.issubdtype(dtype, jnp.floating) else int(jnp.iinfo(dtype).min)


def winning_taps(x: jax.Array, window: Window) -> tuple[jax.Array, jax.Array]:
    """Each window's maximum in N...C input, and which tap holds it.

    As in torch, the first of equal values wins, and the last NaN beats them all.
    """
    taps = window.taps(x, lowest(x.dtype))
    dtype = np.int8 if len(taps) < 128 else np.int32
    best = taps[0]
    winner = jnp.broadcast_to(_first_real_tap(x.shape[1:-1], window).astype(dtype), best.shape)
    for i, tap in enumerate(taps[1:], 1):
        wins = (tap > best) | jnp.isnan(tap)
        best, winner = jnp.where(wins, tap, best), jnp.where(wins, dtype(i), winner)
    return best, winner


def _first_real_tap(lengths: tuple[int, ...], window: Window) -> np.typing.NDArray[np.int_]:
    """The first tap outside the padding, which wins a window of nothing but minus infinity."""
    first = np.zeros((), int)
    for axis, n in enumerate(window.output_shape(lengths)):
        hidden = np.maximum(window.padding[axis][0] - np.arange(n) * window.stride[axis], 0)
        skipped = -(-hidden // window.dilation[axis]) if hidden.any() else hidden[:1]
        first = first[..., None] * window.size[axis] + skipped
    return first[..., None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _max_of_taps(x: jax.Array, window: Window) -> jax.Array:
    return functools.reduce(jnp.maximum, window.taps(x, -math.inf))


@_max_of_taps.defjvp
def _max_of_taps_jvp(
    window: Window, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    _, winner = winning_taps(x, window)
    route = functools.partial(_route_to_winners, winner=winner, window=window, shape=x.shape)
    out = _max_of_taps(x, window)
    return out, jax.linear_transpose(route, out)(dx)[0]


def _route_to_winners(
    grad: jax.Array, winner: jax.Array, window: Window, shape: tuple[int, ...]
) -> jax.Array:
    """The input's gradient, with no scatter.

    The padded input is cut into cells one stride long. Each cell lies under a few windows, and
    takes the gradient of those whose winning tap falls in it.
    """
    reach = [-(-span // s) for span, s in zip(window.span, window.stride, strict=True)]
    cells = [n + r - 1 for n, r in zip(grad.shape[1:-1], reach, strict=True)]
    within = tuple(range(2, 2 * len(cells) + 1, 2))
    tap_at = np.full(np.multiply(reach, window.stride), -1, winner.dtype)
    tap_at[tuple(np.transpose(window.offsets()))] = range(math.prod(window.size))

    terms = []
    for shift in itertools.product(*map(range, reach)):
        cell = tuple(slice(a * s, (a + 1) * s) for a, s in zip(shift, window.stride, strict=True))
        table = np.expand_dims(tap_at[cell], (0, *(axis - 1 for axis in within), -1))
        if (table >= 0).any():
            widths = tuple((a, r - 1 - a) for a, r in zip(shift, reach, strict=True))
            won = jnp.expand_dims(pad_spatial(winner, widths), within) == table
            terms.append(jnp.where(won, jnp.expand_dims(pad_spatial(grad, widths), within), 0))

    covered = np.multiply(cells, window.stride).tolist()
    total = functools.reduce(operator.add, terms).reshape(shape[0], *covered, shape[-1])
    axes = zip(window.padding, shape[1:-1], covered, strict=True)
    return pad_spatial(total, tuple((-lo, n + lo - length) for (lo, _), n, length in axes))
