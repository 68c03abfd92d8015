"""Turning pairs of features, for rotary embeddings."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, ByPosition, Kernel
from jnd._kernels.product import READ_WORK


@dataclasses.dataclass(frozen=True)
class Rotation(Kernel):
    """It takes `(..., T, E)` input, and cosines and sines of that rank, one for each pair."""

    interleaved: bool

    def plain(self, given: jax.Array, cos: jax.Array, sin: jax.Array) -> Arrays:
        turned, kept = jnp.split(given.astype(cos.dtype), [2 * cos.shape[-1]], -1)
        a, b = (
            (turned[..., ::2], turned[..., 1::2]) if self.interleaved else jnp.split(turned, 2, -1)
        )
        parts = [a * cos - b * sin, a * sin + b * cos]
        if self.interleaved:
            parts = [jnp.stack(parts, -1).reshape(turned.shape)]
        return [jnp.concatenate([*parts, kept], -1).astype(given.dtype)]

    def abstract(self, x: jax.Array, *_: jax.Array) -> Arrays:
        return [x]

    def native(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> Arrays | None:
        if self.interleaved or x.ndim != 4:
            return None
        # For one token, XLA's steps take as long as the projection that came before.
        work = max(x.size * native.ELEMENT_WORK, READ_WORK * (2 * x.shape[1] * x.shape[3]) ** 2)
        if not native.suits(work, x, cos):
            return None
        x = x.swapaxes(1, 2)  # As a projection leaves it, and as attention takes it.
        return [native.call("rotate", {"y": x}, x=x, cos=cos, sin=sin)[0].swapaxes(1, 2)]

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        found = None if any(wanted) else self.native(cotangents[0], operands[1], -operands[2])
        return None if found is None else {0: found[0]}
