"""Resampling one axis, where each new position is a weighted sum of a few old ones."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, Kernel, Slopes


@dataclasses.dataclass(frozen=True)
class Resample(Kernel):
    """Takes an array, and the `(positions, taps)` indices and weights. The indices are in range."""

    axis: int

    def plain(self, x: jax.Array, index: jax.Array, weights: jax.Array) -> Arrays:
        others = [a for a in range(x.ndim + 1) if a not in (self.axis, self.axis + 1)]
        taken = x.take(index, self.axis, mode="clip")
        return [(taken * jnp.expand_dims(weights, others)).sum(self.axis + 1)]

    def native(self, x: jax.Array, index: jax.Array, weights: jax.Array) -> Arrays | None:
        return self._call(x, index, weights, len(index), transposed=False)

    def native_backward(
        self, operands: Arrays, kept: Arrays, slopes: Slopes, wanted: Sequence[int]
    ) -> Slopes | None:
        x, index, weights = operands
        found = self._call(slopes[0], index, weights, x.shape[self.axis], transposed=True)
        return None if found is None else {0: found[0]}

    def _call(
        self, x: jax.Array, index: jax.Array, weights: jax.Array, length: int, transposed: bool
    ) -> Arrays | None:
        if not native.suits(
            x.size // max(x.shape[self.axis], 1) * len(index) * native.ELEMENT_WORK, x
        ):
            return None
        shape = (*x.shape[: self.axis], length, *x.shape[self.axis + 1 :])
        return native.call("resample", [x, index, weights], [shape], [transposed, self.axis])
