"""A convolution together with the batch norm, the sum and the activation that follow it."""

import dataclasses
from collections.abc import Callable

import jax

from jnd._kernels.convolution import Filtering
from jnd._kernels.dispatch import Arrays, Kernel
from jnd._kernels.norm import StoredNorm


@dataclasses.dataclass(frozen=True)
class FusedConv(Kernel):
    """Its operands are the convolution's, the four vectors of any norm, and any residual.

    The norm is folded into a scale and a shift in each call. The weights are read as they are, so
    there is no copy of them that could go stale.
    """

    conv: Filtering
    biased: bool
    norm: StoredNorm | None = None
    adds: bool = False
    # The name in `ACTIVATIONS`, and the function.
    activation: tuple[str, Callable[[jax.Array], jax.Array]] | None = None

    def plain(self, *operands: jax.Array) -> Arrays:
        return self._in_steps(self.conv.plain, operands)

    def portable(self, *operands: jax.Array) -> Arrays:
        return self._in_steps(self.conv.portable, operands)

    def outline(self, *operands: jax.Array) -> Arrays:
        return self.conv.outline(*operands[:2])

    def native(self, *operands: jax.Array) -> Arrays | None:
        x, weight = operands[:2]
        return self.conv.native(
            x,
            weight,
            bias=operands[2] if self.biased else None,
            residual=operands[-1] if self.adds else None,
            norm=self._vectors(operands) if self.norm else (),
            eps=self.norm.eps if self.norm else 0.0,
            activation=self.activation[0] if self.activation else None,
        )

    def _vectors(self, operands: Arrays) -> Arrays:
        return operands[2 + self.biased :][:4]

    def _in_steps(self, convolve: Callable[..., Arrays], operands: Arrays) -> Arrays:
        (y,) = convolve(*operands[: 2 + self.biased])
        if self.norm:
            (y,) = self.norm.plain(y, *self._vectors(operands))
        if self.adds:
            y += operands[-1]
        return [self.activation[1](y) if self.activation else y]
