"""A product or a norm with the elementwise steps that follow it, and a norm with the sum before."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jnd._kernels.dispatch import Arrays, ByPosition, Kernel
from jnd._kernels.norm import ChannelNorm, RowNorm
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
    """Its operands are the `count` of the first kernel, and then those of each step."""

    first: Kernel
    count: int
    epilogue: tuple[Step, ...] = ()

    def steps(self, *operands: jax.Array) -> Arrays:
        y, *others = self.first(*operands[: self.count])
        for step, own in self._with_operands(operands):
            (y,) = jax.tree.leaves(step.apply(y, *own))
        return [y, *others]

    def abstract(self, *operands: jax.Array) -> Arrays:
        return self.first.abstract(*operands[: self.count])

    def native(self, *operands: jax.Array) -> Arrays | None:
        return self.first.native(*operands[: self.count], **self._arguments(operands))

    def _arguments(self, operands: Arrays) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        for step, own in self._with_operands(operands):
            arguments.update(step.settings, **dict(zip(step.names, own, strict=True)))
        return arguments

    def _with_operands(self, operands: Arrays) -> Iterator[tuple[Step, Arrays]]:
        rest = iter(operands[self.count :])
        for step in self.epilogue:
            yield step, list(itertools.islice(rest, len(step.names)))


@dataclasses.dataclass(frozen=True)
class NormWithEpilogue(WithEpilogue):
    """Its backward form works out the norm's result again, which is quicker than keeping it."""

    first: ChannelNorm
    kept = ChannelNorm.kept

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        own, epilogue = operands[: self.count], self._arguments(operands)
        return self.first.native_backward(own, kept, cotangents, wanted, **epilogue)


@dataclasses.dataclass(frozen=True)
class SumAndNorm(Composite):
    """From two arrays, a weight and a bias: the arrays' sum, and its norm."""

    norm: RowNorm

    def steps(self, x: jax.Array, residual: jax.Array, *affine: jax.Array) -> Arrays:
        total = x + residual
        return [total, *self.norm(total, *affine)]

    def native(self, x: jax.Array, residual: jax.Array, *affine: jax.Array) -> Arrays | None:
        return self.norm.native(x, affine[0], affine[1], residual)
