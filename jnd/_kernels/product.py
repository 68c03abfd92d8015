"""Matrix products. The gradients of a product are products too, so one kernel gives every order."""

import dataclasses
import functools
import math
import operator
import re
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, ByPosition
from jnd._kernels.transforms import OwnRules, Positions

# Reading an element of an operand takes about as long as this many multiply-adds.
READ_WORK = 32
# With fewer columns, most of each vector would be empty.
_LEAST_COLUMNS = 8
# XLA is quicker at a batch of tiny matrices: those of which this many would not be worth a call.
_LEAST_SHARE = 256


def linear(x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """`x @ weight.T + bias` in the dtype of `x`, for an `(out, in)` or `(in,)` weight."""
    rows, outputs = string.ascii_uppercase[: x.ndim - 1], "o" * (weight.ndim - 1)
    kernel = Product(f"{rows}i", f"{outputs}i", rows + outputs, x.dtype, x.dtype, exact=False)
    if bias is None:
        return kernel.apply(x, weight)
    return kernel.apply(x, weight, bias) if bias.ndim else kernel.plain(x, weight, bias)[0]


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`. Float32 is not rounded."""
    if a.dtype != b.dtype or min(a.ndim, b.ndim) < 2 or b.shape[:-2] not in ((), a.shape[:-2]):
        return jnp.matmul(a, b)
    batch = string.ascii_uppercase[: a.ndim - 2]
    kernel = Product(f"{batch}ik", f"{batch[: b.ndim - 2]}kj", f"{batch}ij", a.dtype, a.dtype, True)
    return kernel(a, b)[0] if kernel.is_worthwhile(a, b) else jnp.matmul(a, b)


def einsum(subscripts: str, *operands: jax.Array) -> jax.Array:
    """`jnp.einsum`. Float32 is not rounded."""
    spelt = re.fullmatch(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)", str(subscripts).replace(" ", ""))
    if spelt and len(operands) == 2:
        (a, b), (left, right, result) = operands, spelt.groups()
        # JAX is left with diagonals, sums over one operand, broadcasting and mistakes.
        is_product = all(
            max(counts := [own.count(c) for own in spelt.groups()]) == 1 < sum(counts)
            for c in left + right + result
        )
        if is_product and (a.ndim, b.ndim, a.dtype) == (len(left), len(right), b.dtype):
            kernel = Product(left, right, result, a.dtype, a.dtype, True)
            axes = zip(left + right, a.shape + b.shape, strict=True)
            if kernel.is_worthwhile(a, b) and len(set(axes)) == len(set(left + right)):
                return kernel(a, b)[0]
    return jnp.einsum(subscripts, *operands)


@dataclasses.dataclass(frozen=True)
class Product(OwnRules):
    """The einsum `left,right->result`, and perhaps a bias along the last axis.

    Each letter is in two or three of those. The operands are taken as of the dtype `computed`.
    """

    left: str
    right: str
    result: str
    computed: Any
    dtype: Any
    exact: bool

    def apply(self, *operands: jax.Array) -> jax.Array:
        """The product, as one of XLA's own unless the native library might take it."""
        return (self if self.is_worthwhile(*operands[:2]) else self.plain)(*operands)[0]

    def is_worthwhile(self, a: jax.Array, b: jax.Array) -> bool:
        lengths = dict(zip(self.left + self.right, a.shape + b.shape, strict=True)).values()
        if not all(isinstance(n, int) for n in lengths):
            return False
        return native.is_worthwhile(max(math.prod(lengths), READ_WORK * b.size), a, b)

    def plain(self, a: jax.Array, b: jax.Array, bias: Any = None) -> Arrays:
        return self._by_xla(a, b, bias, None)

    def portable(self, a: jax.Array, b: jax.Array, bias: Any = None) -> Arrays:
        # Asked for a result of half precision, XLA takes a far slower path.
        return self._by_xla(a, b, bias, jnp.float32)

    def native(
        self, a: jax.Array, b: jax.Array, bias: Any = None, **epilogue: Any
    ) -> Arrays | None:
        batch, rows, columns, depth = self._groups()
        order = batch + rows + columns
        if self.result != order and self.result == batch + columns + rows:
            swapped = dataclasses.replace(self, left=self.right, right=self.left)
            return swapped.native(b, a, bias, **epilogue)
        if self.result != order and (epilogue or bias is not None):
            return None
        length = dict(zip(self.left + self.right, a.shape + b.shape, strict=True))
        count, m, n, k = (
            math.prod(map(length.__getitem__, group)) for group in (batch, rows, columns, depth)
        )
        vectors = [x for x in (bias, epilogue.get("scale")) if x is not None]
        if n < _LEAST_COLUMNS or any(x.shape != (n,) for x in vectors):
            return None
        if m * n * k * _LEAST_SHARE < native.LEAST_WORK:
            return None
        if not (self.is_worthwhile(a, b) and native.suits(native.LEAST_WORK + 1, *vectors)):
            return None
        a, a_transposed = _as_matrices(a, self.left, batch, rows, depth)
        b, b_transposed = _as_matrices(b, self.right, batch, depth, columns)
        y = multiply(
            a.astype(self.computed).reshape(count, *((k, m) if a_transposed else (m, k))),
            b.reshape(count, *((n, k) if b_transposed else (k, n))),
            native.shaped((count, m, n), self.dtype),
            a_transposed=a_transposed,
            b_transposed=b_transposed,
            exact=self.exact,
            bias=bias,
            **epilogue,
        )
        return [
            y.reshape([length[axis] for axis in order]).transpose(*map(order.index, self.result))
        ]

    def tangent(self, operands: Arrays, tangents: ByPosition) -> jax.Array:
        a, b = operands[:2]
        pairs = [(tangents[0], b) if i == 0 else (a, tangents[1]) for i in tangents if i < 2]
        terms = [self(*pair)[0] for pair in pairs]
        if 2 in tangents:
            shape = jax.eval_shape(self.abstract, a, b)[0].shape
            terms += _Rows(shape, self.dtype, tangents[2].dtype)(tangents[2])
        total: jax.Array = functools.reduce(operator.add, terms)
        return total

    def transposed(self, operands: Arrays, cotangent: jax.Array, wanted: Positions) -> ByPosition:
        a, b = operands[:2]
        if 0 in wanted:
            kernel = dataclasses.replace(self, left=self.result, result=self.left, dtype=a.dtype)
            return {0: kernel(cotangent, b)[0]}
        kernel = dataclasses.replace(self, right=self.result, result=self.right, dtype=b.dtype)
        return {1: kernel(a, cotangent)[0]}

    def saved(self, y: jax.Array) -> jax.Array:
        # The policies of `jax.checkpoint` look for JAX's own product. XLA drops this one by ones.
        batch = (0,) if self._groups()[0] else ()
        ones = jnp.ones(y.shape[: len(batch)], y.dtype)
        return lax.dot_general(y, ones, (((), ()), (batch, batch)), lax.Precision.HIGHEST)

    def mapped(self, operands: Arrays, axes: Sequence[int | None]) -> Arrays | None:
        if 0 in axes[2:]:
            return None
        new = next(c for c in string.ascii_letters if c not in self.left + self.right)
        left, right = (
            new * (axis == 0) + own
            for axis, own in zip(axes, (self.left, self.right), strict=False)
        )
        return dataclasses.replace(self, left=left, right=right, result=new + self.result)(
            *operands
        )

    def _groups(self) -> tuple[str, str, str, str]:
        """The letters of the batch, of the result's rows and its columns, and those summed over."""

        def among(letters: str, left: bool, right: bool, result: bool) -> str:
            places = (left, right, result)
            return "".join(
                c for c in letters if (c in self.left, c in self.right, c in self.result) == places
            )

        return (
            among(self.left, True, True, True),
            among(self.left, True, False, True),
            among(self.right, False, True, True),
            among(self.left, True, True, False),
        )

    def _by_xla(self, a: jax.Array, b: jax.Array, bias: Any, summed: Any) -> Arrays:
        batch, rows, columns, depth = self._groups()
        axes = [
            [tuple(map(own.index, group)) for own in (self.left, self.right)]
            for group in (depth, batch)
        ]
        a, b = a.astype(self.computed), b.astype(self.computed)
        y = lax.dot_general(a, b, axes, preferred_element_type=summed)  # type: ignore[arg-type]
        y = y.transpose([*map((batch + rows + columns).index, self.result)])
        if bias is not None:  # In float32, since its gradient is a sum over the batch.
            wide = jnp.promote_types(y.dtype, jnp.float32)
            y = y.astype(wide) + lax.broadcast_to_rank(bias.astype(wide), y.ndim)
        return [y.astype(self.dtype)]


def _as_matrices(
    x: jax.Array, own: str, batch: str, down: str, across: str
) -> tuple[jax.Array, bool]:
    """`x`, whose axes are `own`, as matrices or their transposes; and which of the two."""
    is_transposed = own != batch + down + across and own[-1] in down
    order = batch + (across + down if is_transposed else down + across)
    return x.transpose(*map(own.index, order)), is_transposed


def multiply(a: jax.Array, b: jax.Array, y: Any, *, exact: bool, **arguments: Any) -> jax.Array:
    """The native product of batches of matrices, with any epilogue."""
    arguments = native.NO_EPILOGUE | {"scale": None} | arguments
    result: jax.Array = native.call(
        "product", {"y": y}, a=a, b=b, exact=exact or native.is_exact(), **arguments
    )[0]
    return result


def sum_of_rows(x: jax.Array, dtype: Any) -> jax.Array:
    """The sum over all axes but the last, at which XLA is slow on a CPU."""
    return _SumOfRows(x.shape, x.dtype, dtype)(x)[0]


@dataclasses.dataclass(frozen=True)
class _Rows(OwnRules):
    """A bias in each row of an array of this shape. It is a kernel for the sake of its gradient."""

    shape: tuple[int, ...]
    rows_dtype: Any
    bias_dtype: Any

    def plain(self, bias: jax.Array) -> Arrays:
        return [jnp.broadcast_to(bias.astype(self.rows_dtype), self.shape)]

    def tangent(self, operands: Arrays, tangents: ByPosition) -> jax.Array:
        return self(tangents[0])[0]

    def transposed(self, operands: Arrays, cotangent: jax.Array, wanted: Positions) -> ByPosition:
        other = _Rows if isinstance(self, _SumOfRows) else _SumOfRows
        return {0: other(**vars(self))(cotangent)[0]}


class _SumOfRows(_Rows):
    def plain(self, x: jax.Array) -> Arrays:
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return [x.sum(range(x.ndim - 1), wide).astype(self.bias_dtype)]

    def native(self, x: jax.Array) -> Arrays | None:
        if not native.suits(x.size * native.ELEMENT_WORK, x):
            return None
        y = native.shaped(x.shape[-1:], self.bias_dtype)
        return native.call("column_sums", {"y": y}, x=x.reshape(-1, x.shape[-1]))
