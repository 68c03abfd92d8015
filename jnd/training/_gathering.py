"""Running a function of a fully sharded model, with only a few of its weights gathered at a time.

The function is traced as if it had the whole model, and its operations are then replayed. Each
weight is gathered where it is used, in the forward pass and again in the backward pass. So this
needs no knowledge of the model's blocks, and recomputes no activation.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jnd import nn
from jnd._core.jaxprs import applied, opened
from jnd.nn._layers.scan_remat import unrolled
from jnd.training._sharding import Sharding

T = TypeVar("T")

# The weights are gathered in about this many groups, of which two or three are held at once.
_GROUPS = 32
# A model of fewer bytes is gathered whole.
_LEAST_BYTES = 2**18


def call_gathered(f: Callable[[Any], T], model: Any, sharding: Sharding) -> T:
    """`f(model)`, which returns arrays, with each weight whole where it is used."""
    result: T = _run(lambda model: (f(model), None), model, sharding)[0]
    return result


def grad_gathered(
    loss: Callable[[Any], tuple[jax.Array, T]], model: Any, sharding: Sharding
) -> tuple[tuple[jax.Array, T], Any]:
    """`nn.value_and_grad(loss, has_aux=True)(model)` likewise. The gradients come in shards."""
    result, grads = _run(nn.value_and_grad(loss, has_aux=True), model, sharding)
    return result, grads


def _run(f: Callable[[Any], tuple[Any, Any]], model: Any, sharding: Sharding) -> tuple[Any, Any]:
    """`f(model)`, which gives a result and perhaps gradients."""
    shards = jax.tree.leaves(model)
    if not sharding.fsdp or (total := sum(map(_bytes, shards))) < _LEAST_BYTES:
        result, grads = f(sharding.gathered(model))
        # Whole first, or XLA might move activations so as to compute them in shards.
        return result, sharding.scattered(sharding.gathered(grads))
    with unrolled():  # A loop would need the weights of all its layers at its start.
        program, (result, grads) = jax.make_jaxpr(f, return_shape=True)(model)

    def layouts(tree: Any) -> Iterator[Any]:
        return zip(sharding.layout(tree), sharding.layout(tree, gathered=True), strict=True)

    weights = [_Value(x, layout) for x, layout in zip(shards, layouts(model), strict=True)]
    steps: list[_Step] = []
    outputs = _flatten(program, weights, steps)
    first_gradient = len(jax.tree.leaves(result))
    scatters = dict(zip(outputs[first_gradient:], layouts(grads), strict=True))
    replay = _Replay(total // _GROUPS, scatters)
    for step in steps:
        replay.run(step)
    arrays = [replay.get(value) for value in outputs]
    result, grads = jax.tree.unflatten(jax.tree.structure((result, grads)), arrays)
    return result, sharding.scattered(grads)


@dataclasses.dataclass(eq=False)
class _Value:
    """An array of the program.

    Attributes:
        array: The array, once it has been computed. Of a weight, its shards.
        layout: Of a weight, its shardings before and after it is gathered.
        source: Of a cast or a transpose of weights, the step that makes it anew for each use.
    """

    array: Any = None
    layout: Any = None
    source: "_Step | None" = None

    @property
    def is_weight(self) -> bool:
        return self.layout is not None or self.source is not None


class _Step(NamedTuple):
    """One operation of the program."""

    equation: JaxprEqn
    inputs: list[_Value]
    outputs: list[_Value]

    def apply(self, arrays: list[Any]) -> Iterator[tuple[_Value, Any]]:
        return zip(self.outputs, applied(self.equation, arrays), strict=True)


def _flatten(program: Any, inputs: list[_Value], steps: list[_Step]) -> list[_Value]:
    """Add the operations of `program` to `steps`, and return its outputs."""
    body, constants = opened(program)
    values = dict(zip(body.inputs, [*map(_Value, constants), *inputs], strict=True))

    def read(var: Any) -> _Value:
        return _Value(var.val) if isinstance(var, Literal) else values[var]

    for equation in body.equations:
        operands = list(map(read, equation.invars))
        # An op that casts its weight would otherwise keep the whole copy for its gradient.
        if equation.primitive.name == "jit" and any(x.is_weight for x in operands):
            results = _flatten(equation.params["jaxpr"], operands, steps)
        else:
            results = [_Value() for _ in equation.outvars]
            step = _Step(equation, operands, results)
            if _rearranges_weights(step):
                for value in results:
                    value.source = step
            else:
                steps.append(step)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, body.outputs))


def _rearranges_weights(step: _Step) -> bool:
    """Whether `step` reads nothing but weights and scalars, and keeps their size."""
    equation: Any = step.equation
    operands = list(zip(step.inputs, equation.invars, strict=True))
    sizes = [var.aval.size for value, var in operands if value.is_weight]
    is_pure = not equation.effects and all(x.is_weight or not var.aval.shape for x, var in operands)
    return bool(sizes) and is_pure and sum(y.aval.size for y in equation.outvars) >= max(sizes)


class _Replay:
    """Runs steps in order, and makes each group's gathers wait for the group before to begin.

    Left alone, XLA would gather every weight once, at the start, and scatter every gradient at the
    end. Its CPU backend drops optimisation barriers before it schedules, so the waiting is a true
    dependency: on a flag that is always set, which the compiler cannot know.
    """

    def __init__(self, group_bytes: int, scatters: dict[_Value, Any]) -> None:
        self._group_bytes, self._scatters = group_bytes, scatters
        self._flag = self._next_flag = jnp.array(True)
        self._gathered_bytes = group_bytes
        self._gradients: list[_Value] = []
        self._made: dict[_Value, Any] = {}

    def run(self, step: _Step) -> None:
        """Compute the outputs of `step`."""
        others = [x.array for x in step.inputs if not x.is_weight]
        activations = [x for x in others if _is_float_array(x)]
        uses_weights = len(others) < len(step.inputs)
        if uses_weights and activations and self._gathered_bytes >= self._group_bytes:
            self._begin_group(max(activations, key=_bytes))
        for value, array in step.apply([self.get(x) for x in step.inputs]):
            if value in self._scatters:
                for sharding in reversed(self._scatters[value]):  # Whole first, as in `_run`.
                    array = lax.with_sharding_constraint(array, sharding)
                self._gradients.append(value)
            value.array = array

    def get(self, value: _Value) -> Any:
        """The array of `value`, which if it is a weight is gathered once in each group."""
        if not value.is_weight:
            return value.array
        made = self._made
        if value not in made and value.source is not None:
            made.update(value.source.apply([self.get(x) for x in value.source.inputs]))
        elif value not in made:
            shards, (kept, whole) = value.array, value.layout
            if kept != whole:
                self._gathered_bytes += _bytes(shards)
                delayed = lax.select(self._flag, shards, jnp.zeros_like(shards))
                shards = lax.with_sharding_constraint(delayed, kept)
            made[value] = lax.with_sharding_constraint(shards, whole)
        return made[value]

    def _begin_group(self, activation: jax.Array) -> None:
        shards = [value.array for value in self._gradients]
        shards = lax.platform_dependent(self._flag, shards, cpu=_unfused, default=lambda _, x: x)
        for value, array in zip(self._gradients, shards, strict=True):
            value.array = array
        reached: Any = sum(x.sum().real.astype(jnp.float32) for x in (activation, *shards))
        # One group late, so that a device can gather the next group while it computes this one.
        self._flag, self._next_flag = self._next_flag, ~((reached < 0) & (reached > 1))
        self._gathered_bytes, self._gradients, self._made = 0, [], {}


def _unfused(flag: jax.Array, shards: list[jax.Array]) -> Any:
    """`shards`, in memory of their own.

    A CPU has no reduce-scatter. It sums a whole gradient and slices it, and would keep the sum so
    as to fuse the slice into the optimiser's update.
    """
    return lax.cond(flag, lambda: shards, lambda: list(map(jnp.zeros_like, shards)))


def _is_float_array(x: Any) -> bool:
    return bool(jnp.ndim(x)) and jnp.issubdtype(x.dtype, jnp.inexact)


def _bytes(x: Any) -> int:
    return int(x.size * x.dtype.itemsize)
