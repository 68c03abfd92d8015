"""Sorting, running sums and distances."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, ByPosition, Kernel, Unary
from jnd._kernels.transforms import OwnRules, Positions


def is_worthwhile(x: jax.Array) -> bool:
    """Whether the native library would take `x`."""
    return native.is_worthwhile(x.size * native.ELEMENT_WORK, x)


@dataclasses.dataclass(frozen=True)
class Order(Kernel):
    """The first `count` of the indices that sort an axis. NaN is the largest, and ties stay."""

    axis: int
    count: int
    descending: bool

    def plain(self, x: jax.Array) -> Arrays:
        if self.count == x.shape[self.axis]:
            return [jnp.argsort(x, self.axis, descending=self.descending).astype(jnp.int32)]
        if jnp.issubdtype(x.dtype, jnp.floating):
            # `top_k` tells -0 from 0, and -NaN from NaN.
            x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
            x = jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x))
            keys = x if self.descending else -x
        else:
            keys = (x if self.descending else ~x).astype(jnp.promote_types(x.dtype, jnp.uint8))
        order = lax.top_k(jnp.moveaxis(keys, self.axis, -1), self.count)[1]
        return [jnp.moveaxis(order, -1, self.axis)]

    def native(self, x: jax.Array) -> Arrays | None:
        if not (self.count and native.suits(x.size * native.ELEMENT_WORK, x)):
            return None
        x = jnp.moveaxis(x, self.axis, -1)
        outputs = {"order": native.shaped((*x.shape[:-1], self.count), jnp.int32)}
        (order,) = native.call("order", outputs, x=x, descending=self.descending)
        return [jnp.moveaxis(order, -1, self.axis)]

    def of(self, x: jax.Array) -> jax.Array:
        """The indices, which have no gradient."""
        return (self if is_worthwhile(x) else self.plain)(lax.stop_gradient(x))[0].astype(int)


@dataclasses.dataclass(frozen=True)
class Largest(Order):
    """The index of the first NaN of an axis, or else of its first largest value."""

    count: int = 1
    descending: bool = True

    def plain(self, x: jax.Array) -> Arrays:
        return [jnp.argmax(x, self.axis, keepdims=True).astype(jnp.int32)]


@dataclasses.dataclass(frozen=True)
class RunningSum(OwnRules):
    """Along an axis, from its start or in `reverse`."""

    axis: int
    reverse: bool = False

    def plain(self, x: jax.Array) -> Arrays:
        return [lax.cumsum(x, self.axis, self.reverse)]

    def native(self, x: jax.Array) -> Arrays | None:
        if x.dtype != jnp.float32 or not native.suits(x.size * native.ELEMENT_WORK, x):
            return None
        x = jnp.moveaxis(x, self.axis, -1)
        (y,) = native.call("running_sum", {"y": x}, x=x, reverse=self.reverse)
        return [jnp.moveaxis(y, -1, self.axis)]

    def tangent(self, operands: Arrays, tangents: ByPosition) -> jax.Array:
        return self(tangents[0])[0]

    def transposed(self, operands: Arrays, cotangent: jax.Array, wanted: Positions) -> ByPosition:
        return {0: RunningSum(self.axis, not self.reverse)(cotangent)[0]}


@dataclasses.dataclass(frozen=True)
class PairSums(Unary):
    """From each row of a matrix to each later one, the sum of the differences' squares or sizes."""

    squares: bool

    def plain(self, x: jax.Array) -> Arrays:
        i, j = np.triu_indices(len(x), 1)
        apart = x[i] - x[j]
        return [(apart * (apart if self.squares else jnp.sign(apart))).sum(1)]

    def abstract(self, x: jax.Array) -> Arrays:
        return [jnp.zeros(len(x) * (len(x) - 1) // 2, x.dtype)]

    def native(self, x: jax.Array, dy: jax.Array | None = None) -> Arrays | None:
        if len(x) < 2 or x.dtype != jnp.float32 or not native.suits(8 * len(x) * x.size, x):
            return None
        y = self.abstract(x)[0] if dy is None else x
        return native.call("pair_sums", {"y": y}, x=x, dy=dy, squares=self.squares)
