"""Smooth activations, for whose gradients XLA would keep several arrays of the input's size."""

import dataclasses
from collections.abc import Callable, Sequence

import jax

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, ByPosition, Kernel


@dataclasses.dataclass(frozen=True)
class Activation(Kernel):
    """The function `definition`, which the native library knows by `name`."""

    name: str
    definition: Callable[[jax.Array], jax.Array]

    def plain(self, x: jax.Array) -> Arrays:
        return [self.definition(x)]

    def mapped(self, operands: Arrays, axes: Sequence[int | None]) -> Arrays | None:
        return self(*operands)

    def native(self, x: jax.Array, dy: jax.Array | None = None) -> Arrays | None:
        """With `dy`, it gives the gradient."""
        if not native.suits(x.size * native.ELEMENT_WORK, x):
            return None
        return native.call("activation", {"y": x}, x=x, dy=dy, activation=self.name)

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        found = self.native(operands[0], cotangents[0])
        return None if found is None else {0: found[0]}
