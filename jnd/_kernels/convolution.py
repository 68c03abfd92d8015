"""Convolution and its two gradients. Each is linear in both operands, and the three are each
other's derivatives, so they give every order."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jnd._kernels import conv_forms, native
from jnd._kernels.dispatch import Arrays, ByPosition
from jnd._kernels.transforms import OwnRules, Positions
from jnd._kernels.window import MAX_TAPS, Window

_NO_NORM = dict.fromkeys(["mean", "variance", "norm_weight", "norm_bias"]) | {"eps": 0.0}


@dataclasses.dataclass(frozen=True)
class _Family(OwnRules):
    """`window` takes an input of spatial `lengths` to the output."""

    window: Window
    groups: int
    lengths: tuple[int, ...]

    def tangent(self, operands: Arrays, tangents: ByPosition) -> jax.Array:
        a, b = operands[:2]
        terms = [self(*pair)[0] for pair in _each_changed(a, b, tangents)]
        if 2 in tangents:
            y = jax.eval_shape(self.abstract, a, b)[0]
            terms.append(_spread(tangents[2], y.shape).astype(y.dtype))
        total: jax.Array = functools.reduce(operator.add, terms)
        return total

    def mapped(self, operands: Arrays, axes: Sequence[int | None]) -> Arrays | None:
        count = len(operands[axes.index(0)])
        of_weights = isinstance(self, WeightGradient)
        # The weights are shared, so the mapped axis can join the batch.
        if not of_weights and 0 not in axes[1:]:
            x = operands[0]
            (y,) = self(x.reshape(count * x.shape[1], *x.shape[2:]), *operands[1:])
            return [y.reshape(*x.shape[:2], *y.shape[1:])]
        if not count:
            return None

        def as_groups(i: int) -> jax.Array:
            x = operands[i] if axes[i] == 0 else jax.lax.broadcast(operands[i], [count])
            if i == 0 or of_weights:
                return x.swapaxes(0, 1).reshape(x.shape[1], count * x.shape[2], *x.shape[3:])
            return x.reshape(count * x.shape[1], *x.shape[2:])

        grouped = dataclasses.replace(self, groups=count * self.groups)
        (y,) = grouped(*map(as_groups, range(len(operands))))
        if of_weights:
            return [y.reshape(count, len(y) // count, *y.shape[1:])]
        return [y.reshape(len(y), count, y.shape[1] // count, *y.shape[2:]).swapaxes(0, 1)]

    def _sibling(self, kind: type["_Family"], a: jax.Array, b: jax.Array, *more: Any) -> jax.Array:
        return kind(self.window, self.groups, self.lengths, *more)(a, b)[0]

    def _unrolls(self, *arrays: jax.Array) -> bool:
        return math.prod(self.window.size) <= MAX_TAPS and all(x.size for x in arrays)

    def _suits_native(self, batch: int, weight_shape: Sequence[int], *arrays: jax.Array) -> bool:
        # XLA's gradient applies the whole filter at each position of the input.
        inputs = math.prod(self.lengths) // math.prod(self.window.stride)
        positions = batch * max(math.prod(self.window.output_shape(self.lengths)), inputs)
        # XLA is slowest for filters with few terms and for groups, so their work is rounded up.
        terms = max(math.prod(weight_shape[1:]) * min(self.groups, 32), native.ELEMENT_WORK)
        return native.suits(positions * weight_shape[0] * terms, *arrays)

    def _settings(self) -> dict[str, Any]:
        return {"groups": self.groups, "window": self.window.as_ints(), "exact": native.is_exact()}


class Filtering(_Family):
    """Takes an NC... array, OI... weights, and perhaps a bias. It computes in the array's dtype."""

    def native(
        self, x: jax.Array, weight: jax.Array, bias: jax.Array | None = None, **epilogue: Any
    ) -> Arrays | None:
        if not self._suits_native(len(x), weight.shape, x, weight):
            return None
        transposed = isinstance(self, InputGradient)
        if transposed:
            shape = (len(x), weight.shape[1] * self.groups, *self.lengths)
        else:
            shape = (len(x), len(weight), *self.window.output_shape(self.lengths))
        arguments = self._settings() | native.NO_EPILOGUE | _NO_NORM | epilogue
        y = native.shaped(shape, x.dtype)
        return native.call(
            "conv", {"y": y}, x=x, weight=weight, bias=bias, transposed=transposed, **arguments
        )


class Conv(Filtering):
    """Cross-correlation."""

    def plain(self, x: jax.Array, weight: jax.Array, bias: Any = None) -> Arrays:
        return _biased(conv_forms.by_xla(x, weight, self.window, self.groups), bias)

    def portable(self, x: jax.Array, weight: jax.Array, bias: Any = None) -> Arrays:
        if self.groups == 1:
            return _biased(conv_forms.channels_last(x, weight, self.window), bias)
        if not self._unrolls(x, weight):
            return self.plain(x, weight, bias)
        return _biased(conv_forms.by_taps(x, weight, self.window, self.groups), bias)

    def transposed(self, operands: Arrays, cotangent: jax.Array, wanted: Positions) -> ByPosition:
        x, weight = operands[:2]
        if 0 in wanted:
            return {0: self._sibling(InputGradient, cotangent, weight)}
        return {1: self._sibling(WeightGradient, x, cotangent, weight.dtype)}


class InputGradient(Filtering):
    """From the output's gradient and the weights. It is also the transposed convolution."""

    def plain(self, cotangent: jax.Array, weight: jax.Array, bias: Any = None) -> Arrays:
        filters, window = conv_forms.turned(weight, self._exact(cotangent), self.groups)
        y = conv_forms.by_xla(cotangent, filters, window, self.groups, self.window.stride)
        return _biased(y, bias)

    def portable(self, cotangent: jax.Array, weight: jax.Array, bias: Any = None) -> Arrays:
        if max(self.window.stride) == 1:
            filters, window = conv_forms.turned(weight, self.window, self.groups)
            return Conv(window, self.groups, cotangent.shape[2:]).portable(cotangent, filters, bias)
        if not self._unrolls(cotangent, weight):
            return self.plain(cotangent, weight, bias)
        shape = (len(cotangent), weight.shape[1] * self.groups, *self.lengths)
        forward = functools.partial(
            conv_forms.by_taps, weight=weight, window=self.window, groups=self.groups
        )
        return _biased(_transpose(forward, shape, cotangent), bias)

    def transposed(self, operands: Arrays, cotangent: jax.Array, wanted: Positions) -> ByPosition:
        given, weight = operands[:2]
        if 0 in wanted:
            return {0: self._sibling(Conv, cotangent, weight)}
        return {1: self._sibling(WeightGradient, cotangent, given, weight.dtype)}

    def _exact(self, cotangent: jax.Array) -> Window:
        """The window, with each axis padded or cropped to end where its last position does."""
        w = self.window
        axes = zip(w.padding, cotangent.shape[2:], w.stride, w.span, self.lengths, strict=True)
        ends = tuple((lo, (m - 1) * s + span - lo - n) for (lo, _), m, s, span, n in axes)
        return w._replace(padding=ends)


@dataclasses.dataclass(frozen=True)
class WeightGradient(_Family):
    """From the input and the output's gradient."""

    dtype: Any

    def plain(self, x: jax.Array, cotangent: jax.Array) -> Arrays:
        return self._by(conv_forms.by_xla, x, cotangent)

    def portable(self, x: jax.Array, cotangent: jax.Array) -> Arrays:
        return self._by(
            conv_forms.by_taps if self._unrolls(x, cotangent) else conv_forms.by_xla, x, cotangent
        )

    def native(self, x: jax.Array, cotangent: jax.Array) -> Arrays | None:
        if not self._suits_native(len(x), shape := self._shape(x, cotangent), x, cotangent):
            return None
        outputs = {"dweight": native.shaped(shape, self.dtype)}
        return native.call("conv_weight_gradient", outputs, x=x, dy=cotangent, **self._settings())

    def transposed(self, operands: Arrays, cotangent: jax.Array, wanted: Positions) -> ByPosition:
        if 0 in wanted:
            return {0: self._sibling(InputGradient, operands[1], cotangent)}
        return {1: self._sibling(Conv, operands[0], cotangent)}

    def _shape(self, x: jax.Array, cotangent: jax.Array) -> tuple[int, ...]:
        return (cotangent.shape[1], x.shape[1] // self.groups, *self.window.size)

    def _by(self, form: Callable[..., jax.Array], x: jax.Array, cotangent: jax.Array) -> Arrays:
        forward = functools.partial(form, x, window=self.window, groups=self.groups)
        return [_transpose(forward, self._shape(x, cotangent), cotangent).astype(self.dtype)]


def by_channel(vector: jax.Array, rank: int) -> jax.Array:
    """One value for each channel, shaped to broadcast against an NC... array."""
    return jnp.expand_dims(vector, (0, *range(2, rank)))


def _biased(y: jax.Array, bias: jax.Array | None) -> Arrays:
    return [y if bias is None else (y + _spread(bias, y.shape)).astype(y.dtype)]


def _spread(bias: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    # At least float32, since its gradient is a sum over the batch.
    wide = bias.astype(jnp.promote_types(bias.dtype, jnp.float32))
    return jnp.broadcast_to(by_channel(wide, len(shape)), shape)


def _each_changed(a: jax.Array, b: jax.Array, tangents: ByPosition) -> list[Arrays]:
    return [(tangents[0], b) if i == 0 else (a, tangents[1]) for i in tangents if i < 2]


def _transpose(
    f: Callable[..., jax.Array], shape: tuple[int, ...], cotangent: jax.Array
) -> jax.Array:
    gradient: jax.Array = jax.vjp(f, jnp.zeros(shape, cotangent.dtype))[1](cotangent)[0]
    return gradient
