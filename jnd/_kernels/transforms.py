"""The derivative and `vmap` rules of kernels.

Each rule gives another kernel, so the choice of form still waits for lowering, and the rules
compose to any order. A kernel may bring better ones by subclassing `OwnRules`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jnd._kernels.dispatch import Arrays, ByPosition, Kernel, as_called, kernel_p

Form = Callable[..., Arrays]
Positions = tuple[int, ...]


class OwnRules(Kernel):
    """A kernel of one output whose derivatives are kernels of its own family."""

    def tangent(self, operands: Arrays, tangents: ByPosition) -> jax.Array:
        """The output's tangent."""
        raise NotImplementedError

    def transposed(self, operands: Arrays, cotangent: jax.Array, wanted: Positions) -> ByPosition:
        """The gradients of the operands that it is linear in. Of those, only the shape is known."""
        raise NotImplementedError

    def saved(self, y: jax.Array) -> jax.Array:
        """The output, where it is differentiated."""
        return y


class Composite(Kernel):
    """A kernel that stands for some steps. It is them again wherever it has no native form.

    Autodiff takes it apart too, unless it keeps outputs for a backward form of its own.
    """

    def steps(self, *operands: Any) -> Arrays:
        """The definition, which may call other kernels."""
        raise NotImplementedError

    def plain(self, *operands: Any) -> Arrays:
        return self.steps(*operands)

    def mapped(self, operands: Arrays, axes: Sequence[int | None]) -> Arrays | None:
        return jax.vmap(self.steps, tuple(axes))(*operands)


@dataclasses.dataclass(frozen=True)
class _Derivative(Kernel):
    """Its operands are those of `inner`, then that kernel's kept outputs, then the cotangents."""

    inner: Kernel
    count: int
    varied: Positions  # Positions among the operands of `inner`.
    results: Positions  # Positions among the outputs of `inner`.

    def _by(self, form: Form, *given: jax.Array) -> Arrays:
        raise NotImplementedError

    def plain(self, *given: Any) -> Arrays:
        return self._by(self.inner.plain, *given)

    def portable(self, *given: Any) -> Arrays:
        return self._by(self.inner.portable, *given)

    def split(self, given: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        end = self.count + len(self.inner.kept)
        return given[: self.count], given[self.count : end], given[end:]


def _restricted(
    form: Form, operands: Arrays, varied: Positions, results: Positions | None = None
) -> tuple[Form, Arrays]:
    """`form` from the varied operands to some results or all, and those operands."""

    def f(*changed: jax.Array) -> Arrays:
        new = dict(zip(varied, changed, strict=True))
        outputs = form(*(new.get(i, x) for i, x in enumerate(operands)))
        return list(outputs) if results is None else [outputs[i] for i in results]

    return f, [operands[i] for i in varied]


class _Tangent(_Derivative):
    """The results' tangents, from those of the varied operands."""

    def _by(self, form: Form, *given: jax.Array) -> Arrays:
        operands, _, tangents = self.split(given)
        found: Arrays = jax.jvp(
            *_restricted(form, operands, self.varied, self.results), list(tangents)
        )[1]
        return found

    def abstract(self, *given: Any) -> Arrays:
        outputs = self.inner.abstract(*given[: self.count])
        return [outputs[i] for i in self.results]


class _Gradient(_Derivative):
    """The varied operands' gradients, from those of the results."""

    def _by(self, form: Form, *given: jax.Array) -> Arrays:
        operands, kept, cotangents = self.split(given)
        by_result = dict(zip(self.results, cotangents, strict=True))
        if (found := self.inner.backward(operands, kept, by_result)) is not None:
            return [found[i] for i in self.varied]
        # XLA merges the forward steps that this repeats with those of the kernel itself.
        f, varied = _restricted(form, operands, self.varied, self.results)
        gradients: Arrays = jax.vjp(f, *varied)[1](list(cotangents))
        return gradients

    def native(self, *given: Any) -> Arrays | None:
        operands, kept, cotangents = self.split(given)
        by_result = dict(zip(self.results, cotangents, strict=True))
        found = self.inner.native_backward(operands, kept, by_result, self.varied)
        return None if found is None else [found[i] for i in self.varied]

    def cuda(self, devices: int, *given: Any) -> Arrays | None:
        operands, _, cotangents = self.split(given)
        by_result = dict(zip(self.results, cotangents, strict=True))
        found = self.inner.cuda_backward(devices, operands, by_result, self.varied)
        return None if found is None else [found[i] for i in self.varied]

    def abstract(self, *given: Any) -> Arrays:
        return [given[i] for i in self.varied]


class _NotNative(Exception):
    """Leaves a traced loop whose body turns out to have no native form."""


@dataclasses.dataclass(frozen=True)
class Mapped(Kernel):
    """`inner` under `vmap`. Its native forms run once for each item."""

    inner: Kernel
    axes: tuple[int | None, ...]

    @property
    def kept(self) -> Positions:  # type: ignore[override]
        return self.inner.kept

    def keeping(self) -> tuple[Kernel, int | None]:
        inner, count = self.inner.keeping()
        return Mapped(inner, self.axes), count

    def plain(self, *operands: Any) -> Arrays:
        return jax.vmap(self.inner.plain, self.axes)(*operands)

    def portable(self, *operands: Any) -> Arrays:
        return jax.vmap(self.inner.portable, self.axes)(*operands)

    def abstract(self, *operands: Any) -> Arrays:
        return jax.vmap(self.inner.abstract, self.axes)(*operands)

    def native(self, *operands: Any) -> Arrays | None:
        outputs: Arrays | None = self._each(lambda xs: self.inner.native(*xs), operands)
        return outputs

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        backward = functools.partial(self.inner.native_backward, wanted=wanted)
        found = self._each(backward, operands, kept, cotangents)
        if found is None:
            return None
        return {i: found[i].sum(0) if self.axes[i] is None else found[i] for i in wanted}

    def _each(self, f: Callable[..., Any], operands: Arrays, *more: Any) -> Any:
        def body(item: Any) -> Any:
            result = f([item[0].get(i, x) for i, x in enumerate(operands)], *item[1])
            if result is None:
                raise _NotNative
            return result

        mapped = {i: x for i, x in enumerate(operands) if self.axes[i] is not None}
        try:
            return lax.map(body, (mapped, more))
        except _NotNative:
            return None


def _jvp(operands: Any, tangents: Any, *, kernel: Kernel, precision: str | None) -> Any:
    given = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    with as_called(precision):
        if isinstance(kernel, Composite) and not kernel.kept:
            f, varied = _restricted(kernel.steps, operands, tuple(given))
            return jax.jvp(f, varied, list(given.values()))
        kernel, count = kernel.keeping()
        outputs = kernel(*operands)
        if isinstance(kernel, OwnRules):
            return [kernel.saved(outputs[0])], [kernel.tangent(operands, given)]
        # Every kernel gives floats.
        derivative = _Tangent(
            kernel, len(operands), tuple(given), tuple(range(len(outputs[:count])))
        )
        return outputs[:count], derivative(
            *operands, *(outputs[i] for i in kernel.kept), *given.values()
        )


def _transpose(cotangents: Any, *operands: Any, kernel: Kernel, precision: str | None) -> Any:
    wanted = tuple(i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
    given = {i: g for i, g in enumerate(cotangents) if not isinstance(g, ad.Zero)}
    if not given:
        return [None] * len(operands)
    with as_called(precision):
        if isinstance(kernel, OwnRules):
            known = [x.aval if i in wanted else x for i, x in enumerate(operands)]
            found = kernel.transposed(known, given[0], wanted)
        elif isinstance(kernel, _Tangent):
            inputs, kept, _ = kernel.split(operands)
            first = len(inputs) + len(kept)
            varied = tuple(kernel.varied[i - first] for i in wanted)
            gradient = _Gradient(kernel.inner, kernel.count, varied, tuple(given))
            found = dict(zip(wanted, gradient(*inputs, *kept, *given.values()), strict=True))
        else:  # A linear map has the same gradient everywhere, so it is taken at zero.
            at = [ad.zeros_like_aval(x.aval) if i in wanted else x for i, x in enumerate(operands)]
            gradient = _Gradient(kernel, len(at), wanted, tuple(given))
            found = dict(zip(wanted, gradient(*at, *given.values()), strict=True))
    return [found.get(i) for i in range(len(operands))]


def _vmap(_: Any, operands: Any, dims: Any, *, kernel: Kernel, precision: str | None) -> Any:
    axes = tuple(None if dim is None else 0 for dim in dims)
    moved = [x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(operands, dims, strict=True)]
    with as_called(precision):
        if 0 not in axes:
            outputs = kernel(*operands)
            return outputs, [None] * len(outputs)
        sized = not jax.export.is_symbolic_dim(moved[axes.index(0)].shape[0])
        outputs = (sized and kernel.mapped(moved, axes)) or Mapped(kernel, axes)(*moved)
    return outputs, [0] * len(outputs)


ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transpose
batching.fancy_primitive_batchers[kernel_p] = _vmap
