"""Padding with an array's own values, for which XLA makes a pass over it for each axis."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, Unary


@dataclasses.dataclass(frozen=True)
class Border(Unary):
    """`jnp.pad` in a mode that repeats elements: "edge", "reflect", "symmetric" or "wrap"."""

    widths: tuple[tuple[int, ...], ...]
    mode: Any

    def plain(self, x: jax.Array) -> Arrays:
        return [jnp.pad(x, self.widths, self.mode)]

    def native(self, x: jax.Array, dy: jax.Array | None = None) -> Arrays | None:
        if not (x.ndim and x.size < 2**31 and native.suits(x.size * native.ELEMENT_WORK, x)):
            return None
        first = next((a for a, pair in enumerate(self.widths) if any(pair)), x.ndim - 1)
        # For each new row of an image and each new column, the old one.
        old = np.arange(math.prod(x.shape[first:-1]), dtype=np.int32).reshape(1, *x.shape[first:-1])
        down = np.pad(old, [(0, 0), *self.widths[first:-1]], self.mode).ravel()
        across = np.pad(np.arange(x.shape[-1], dtype=np.int32), self.widths[-1], self.mode)
        padded = jax.eval_shape(self.plain, x)[0]
        given, result = (x, padded) if dy is None else (dy, x)
        (y,) = native.call(
            "border",
            {"y": result},
            x=given,
            down=jnp.asarray(down),
            across=jnp.asarray(across),
            rows=old.size,
            left=self.widths[-1][0],
            transposed=dy is not None,
        )
        return [y]


def pad(x: jax.Array, widths: Sequence[Sequence[int]], mode: str) -> jax.Array:
    """`x` in a border of its own values."""
    kernel = Border(tuple(map(tuple, widths)), mode)
    return (kernel if native.is_worthwhile(x.size * native.ELEMENT_WORK, x) else kernel.plain)(x)[0]
