"""The geometry of a sliding window, shared by convolution and pooling."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# Forms that unroll the taps compile slowly past a 7x7 window.
MAX_TAPS = 64


class Window(NamedTuple):
    """A window over the spatial axes of NC... arrays; each field has one entry per axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]

    @property
    def span(self) -> tuple[int, ...]:
        """How many input elements the dilated window stretches over."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def output_shape(self, lengths: tuple[int, ...]) -> tuple[int, ...]:
        """The number of window positions along each axis."""
        axes = zip(lengths, self.padding, self.span, self.stride, strict=True)
        return tuple((n + lo + hi - span) // s + 1 for n, (lo, hi), span, s in axes)

    def offsets(self) -> list[tuple[int, ...]]:
        """Where each tap lies within the window, in row-major order."""
        axes = zip(self.span, self.dilation, strict=True)
        return list(itertools.product(*(range(0, span, d) for span, d in axes)))

    def as_ints(self) -> list[int]:
        """For the native kernels: the size, stride, leading padding and dilation of three axes."""
        axes = zip(
            self.size, self.stride, (lo for lo, _ in self.padding), self.dilation, strict=True
        )
        return [1, 1, 0, 1] * (3 - len(self.size)) + list(itertools.chain(*axes))

    def taps(self, x: jax.Array, fill: float = 0) -> list[jax.Array]:
        """What each tap sees of `x`, at every window position."""
        taps: list[jax.Array] = _taps(x, self, fill)
        return taps

    def overlap_add(self, parts: list[jax.Array], shape: tuple[int, ...]) -> jax.Array:
        """The transpose of `taps` for an input of `shape`, with no scatter.

        The padded input is cut into cells one stride long. Each place in a cell lies under a few
        taps, and is the sum of their parts, shifted.
        """
        reach = [(span - 1) // s for span, s in zip(self.span, self.stride, strict=True)]
        cells = [n + r for n, r in zip(parts[0].shape[2:], reach, strict=True)]
        sums: dict[tuple[int, ...], jax.Array] = {}
        for offset, part in zip(self.offsets(), parts, strict=True):
            shift, place = zip(*map(divmod, offset, self.stride), strict=True)
            part = _padded(part, tuple((a, r - a) for a, r in zip(shift, reach, strict=True)))
            sums[place] = sums[place] + part if place in sums else part

        def interleaved(place: tuple[int, ...]) -> jax.Array:
            axis = len(place)
            if axis == len(cells):
                return sums.get(place, jnp.zeros((*shape[:2], *cells), parts[0].dtype))
            return jnp.stack([interleaved((*place, i)) for i in range(self.stride[axis])], axis + 3)

        covered = [n * s for n, s in zip(cells, self.stride, strict=True)]
        total = interleaved(()).reshape(*shape[:2], *covered)
        axes = zip(self.padding, shape[2:], covered, strict=True)
        return _padded(total, tuple((-lo, n + lo - length) for (lo, _), n, length in axes))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _taps(x: jax.Array, window: Window, fill: float) -> list[jax.Array]:
    extents = [
        (n - 1) * s + 1
        for n, s in zip(window.output_shape(x.shape[2:]), window.stride, strict=True)
    ]
    x = _padded(x, window.padding, fill)
    return [
        lax.slice(
            x,
            (0, 0, *start),
            (*x.shape[:2], *(a + n for a, n in zip(start, extents, strict=True))),
            (1, 1, *window.stride),
        )
        for start in window.offsets()
    ]


@_taps.defjvp
def _taps_jvp(
    window: Window, fill: float, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    # Autodiff turns strided slices into slow scatters. This tangent transposes to `overlap_add`.
    taps = window.taps(primals[0], fill)
    gradient = functools.partial(window.overlap_add, shape=primals[0].shape)
    return taps, jax.linear_transpose(gradient, taps)(tangents[0])[0]


def _padded(x: jax.Array, padding: tuple[tuple[int, int], ...], fill: float = 0) -> jax.Array:
    """Pad the spatial axes, or with negative widths crop them."""
    if not any(lo or hi for lo, hi in padding):
        return x
    # The extra axis hides the padding from the slices that follow. XLA would otherwise point a tap
    # that misses the padding at whatever made `x`, and run that step a second time.
    widths = [(0, 0, 0)] * 3 + [(lo, hi, 0) for lo, hi in padding]
    return lax.squeeze(lax.pad(lax.expand_dims(x, [0]), x.dtype.type(fill), widths), [0])
