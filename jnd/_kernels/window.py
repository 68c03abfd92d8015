"""The geometry of a sliding window, shared by convolution and pooling."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Window(NamedTuple):
    """A window over the spatial axes; each field has one entry per axis."""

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

    def taps(self, x: jax.Array, fill: float = 0) -> list[jax.Array]:
        """What each tap sees of a channels-last `x`, at every window position."""
        out = self.output_shape(x.shape[1:-1])
        x = pad_spatial(x, self.padding, fill)
        extent = [(n - 1) * s + 1 for n, s in zip(out, self.stride, strict=True)]
        return [
            lax.slice(
                x,
                (0, *start, 0),
                (x.shape[0], *(a + n for a, n in zip(start, extent, strict=True)), x.shape[-1]),
                (1, *self.stride, 1),
            )
            for start in self.offsets()
        ]

    def overlap_add(self, parts: list[jax.Array], shape: tuple[int, ...]) -> jax.Array:
        """The transpose of `taps` for an input of `shape`, with no scatter.

        The padded input is cut into cells one stride long. Each place in a cell lies under a few
        taps, and is the sum of their parts, shifted.
        """
        reach = [(span - 1) // s for span, s in zip(self.span, self.stride, strict=True)]
        cells = [n + r for n, r in zip(parts[0].shape[1:-1], reach, strict=True)]
        sums: dict[tuple[int, ...], jax.Array] = {}
        for offset, part in zip(self.offsets(), parts, strict=True):
            shift, place = zip(*map(divmod, offset, self.stride), strict=True)
            part = pad_spatial(part, tuple((a, r - a) for a, r in zip(shift, reach, strict=True)))
            sums[place] = sums[place] + part if place in sums else part

        def interleaved(place: tuple[int, ...]) -> jax.Array:
            axis = len(place)
            if axis == len(cells):
                return sums.get(place, jnp.zeros((shape[0], *cells, shape[-1]), parts[0].dtype))
            return jnp.stack([interleaved((*place, i)) for i in range(self.stride[axis])], axis + 2)

        covered = [n * s for n, s in zip(cells, self.stride, strict=True)]
        total = interleaved(()).reshape(shape[0], *covered, shape[-1])
        axes = zip(self.padding, shape[1:-1], covered, strict=True)
        return pad_spatial(total, tuple((-lo, n + lo - length) for (lo, _), n, length in axes))


def pad_spatial(x: jax.Array, padding: tuple[tuple[int, int], ...], fill: float = 0) -> jax.Array:
    """Pad, or with negative widths crop, the spatial axes of a channels-last array."""
    if not any(lo or hi for lo, hi in padding):
        return x
    # The extra axis hides the padding from the slices that follow. XLA would otherwise point a tap
    # that misses the padding at whatever made `x`, and run that step a second time.
    widths = [(0, 0, 0), (0, 0, 0), *((lo, hi, 0) for lo, hi in padding), (0, 0, 0)]
    return lax.squeeze(lax.pad(lax.expand_dims(x, [0]), x.dtype.type(fill), widths), [0])
