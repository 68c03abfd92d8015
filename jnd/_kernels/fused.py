"""A product with the elementwise steps that follow it, and a norm with the sum before it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jnd._kernels.dispatch import Arrays, Kernel
from jnd._kernels.norm import RowNorm
from jnd._kernels.transforms import Composite


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of an epilogue."""

    # It gives the step's result from the value so far, and the step's own operands.
    apply: Callable[..., Any]
    # The native kernel's names for those operands, and the settings that ask it for this step.
    names: tuple[str, ...] = ()
    settings: tuple[tuple[str, Any], ...] = ()


@dataclasses.dataclass(frozen=True)
class WithEpilogue(Composite):
    """Its operands are the `count` of the product, and then those of each step."""

    product: Kernel
    count: int
    epilogue: tuple[Step, ...] = ()

    def steps(self, *operands: jax.Array) -> Arrays:
        (y,) = self.product(*operands[: self.count])
        for step, own in self._with_operands(operands):
            (y,) = jax.tree.leaves(step.apply(y, *own))
        return [y]

    def abstract(self, *operands: jax.Array) -> Arrays:
        return self.product.abstract(*operands[: self.count])

    def native(self, *operands: jax.Array) -> Arrays | None:
        arguments: dict[str, Any] = {}
        for step, own in self._with_operands(operands):
            arguments.update(step.settings, **dict(zip(step.names, own, strict=True)))
        return self.product.native(*operands[: self.count], **arguments)

    def _with_operands(self, operands: Arrays) -> Iterator[tuple[Step, Arrays]]:
        rest = iter(operands[self.count :])
        for step in self.epilogue:
            yield step, list(itertools.islice(rest, len(step.names)))


@dataclasses.dataclass(frozen=True)
class SumAndNorm(Composite):
    """From two arrays, a weight and a bias: the arrays' sum, and its norm."""

    norm: RowNorm

    def steps(self, x: jax.Array, residual: jax.Array, *affine: jax.Array) -> Arrays:
        total = x + residual
        return [total, *self.norm(total, *affine)]

    def native(self, x: jax.Array, residual: jax.Array, *affine: jax.Array) -> Arrays | None:
        return self.norm.native(x, affine[0], affine[1], residual)
