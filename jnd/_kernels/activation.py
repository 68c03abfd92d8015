"""Smooth activations, for whose gradients XLA would keep several arrays of the input's size."""

import dataclasses
from collections.abc import Callable, Sequence

import jax

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, Unary


@dataclasses.dataclass(frozen=True)
class Activation(Unary):
    """The function `definition`, which the native library knows by `name`."""

    name: str
    definition: Callable[[jax.Array], jax.Array]

    def plain(self, x: jax.Array) -> Arrays:
        return [self.definition(x)]

    def mapped(self, operands: Arrays, axes: Sequence[int | None]) -> Arrays | None:
        return self(*operands)

    def native(self, x: jax.Array, dy: jax.Array | None = None) -> Arrays | None:
        if not native.suits(x.size * native.ELEMENT_WORK, x):
            return None
        return native.call("activation", {"y": x}, x=x, dy=dy, activation=self.name)
