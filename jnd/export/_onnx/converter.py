"""Turning a jaxpr into nodes: its calls and loops here, and other primitives by their rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jnd._core.jaxprs import inner_jaxprs, opened, unstacked
from jnd._kernels.quantized import QuantizedProduct
from jnd._kernels.recurrent import Recurrence
from jnd.export._onnx import kernels
from jnd.export._onnx.elementwise import DIRECT
from jnd.export._onnx.graph import Graph, Value, written_dtype
from jnd.export._onnx.node import Unwritable
from jnd.export._onnx.primitives import RULES

# A name scope that begins so has the path of a layer.
LAYER = "layer:"
_CALLS = {"jit", "pjit", "closed_call", "remat", "remat2", "checkpoint", "jnd_with_int64"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
# These give their first operands as they are.
_MARKS = {"copy", "copy_p", "stop_gradient", "optimization_barrier", "name", "device_put"}
_MARKS |= {"sharding_constraint", "reshard", "jnd_required", "jnd_counted_mean"}
_INDEX_RESULTS = {"ArgMax": 0, "ArgMin": 0, "Range": 0, "TopK": 1}
_ELEMENTWISE = {*DIRECT.values(), "And", "Or", "Xor", "Not", "Where", "Equal"}


class Failure(NamedTuple):
    """Stands for a result that cannot be written. That matters only if an output needs it."""

    op: str
    cause: str
    layer: str


class Converter:
    """Writes jaxprs into one graph."""

    def __init__(self) -> None:
        self.graph = Graph()
        self._layer = ""
        # For each broadcast, its operand at the same rank, which elementwise ops read instead.
        self._narrow: dict[str, Value] = {}
        # The factors of each product with a matrix, and the bias if one has been added.
        self._products: dict[str, tuple[Value, ...]] = {}

    def run(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of a jaxpr: each a `Value` or a `Failure`."""
        body, constants = opened(program)
        values = dict(zip(body.inputs, [*map(self._constant, constants), *inputs], strict=True))

        def read(var: Any) -> Any:
            is_literal = isinstance(var, Literal)
            return (
                self._constant(np.asarray(var.val, var.aval.dtype)) if is_literal else values[var]
            )

        outer = self._layer
        for equation in body.equations:
            scopes = [scope.name for scope in equation.source_info.name_stack.stack]
            self._layer = next((s[len(LAYER) :] for s in scopes[::-1] if LAYER in s), outer)
            results = self._equation(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        self._layer = outer
        return list(map(read, body.outputs))

    def _constant(self, x: Any) -> Value | Failure:
        try:
            dtype = written_dtype(x.dtype)
        except Unwritable as error:
            return Failure("a constant", str(error), self._layer)
        return Value(self.graph.constant(np.asarray(x, dtype)), x.shape, x.dtype)

    def _equation(self, equation: Any, inputs: list[Any]) -> list[Any]:
        name, wanted = equation.primitive.name, [var.aval for var in equation.outvars]
        if name in _MARKS:
            return inputs[: len(wanted)]
        failure = next((x for x in inputs if isinstance(x, Failure)), None)
        if name in _CALLS:
            rule = kernels.named(equation)
            return (
                self._inline(rule, inputs) if rule and not failure else self._call(equation, inputs)
            )
        # The op that makes what ONNX cannot hold says more than a constant that it reads.
        if failure and (failure.op != "a constant" or name in (*RULES, *DIRECT)):
            return [failure] * len(wanted)
        try:
            for aval in wanted:
                written_dtype(aval.dtype)
            if failure:
                raise Unwritable(failure.cause)
            results = self._primitive(name, inputs, wanted, equation.params)
        except Unwritable as error:
            return [Failure(name, str(error), self._layer)] * len(wanted)
        pairs = zip(results, wanted, strict=True)
        return [Value(y, aval.shape, aval.dtype) if isinstance(y, str) else y for y, aval in pairs]

    def _call(self, equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        return self.run(next(inner_jaxprs(equation)), inputs)

    def _primitive(self, name: str, inputs: list[Value], wanted: Any, params: Any) -> list[Any]:
        if all(0 in y.shape for y in wanted):  # Runtimes' kernels often fail on empty arrays.
            zeros = (self.graph.constant(np.zeros((), written_dtype(y.dtype))) for y in wanted)
            pairs = zip(zeros, wanted, strict=True)
            return [self.graph.op("Expand", zero, self.graph.sizes(y.shape)) for zero, y in pairs]
        if name in DIRECT:
            return [self._elementwise(DIRECT[name], inputs, wanted[0])]
        if own := getattr(self, f"_on_{name}", None):
            return list(own(inputs, wanted, **params))
        if name not in RULES:
            raise Unwritable("ONNX has no such op")
        return self._inline(functools.partial(RULES[name], wanted[0], **params), inputs)

    def _inline(self, f: Callable[..., Any], inputs: Sequence[Value]) -> list[Any]:
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        is_wide = any(np.dtype(x.dtype).itemsize == 8 for x in inputs)
        with kernels.tracing_rules(is_wide):
            program = jax.make_jaxpr(lambda *xs: f(*xs))(*types)
        return self.run(program, inputs)

    def _elementwise(self, op: str, inputs: list[Value], result: Any) -> Value:
        inputs = [self._narrow.get(x.name, x) for x in inputs]
        shape = jnp.broadcast_shapes(*(x.shape for x in inputs))
        y = Value(self.graph.op(op, *(x.name for x in inputs)), shape, result.dtype)
        if op == "Add" and len(factors := self._products.get(inputs[0].name, ())) == 2:
            is_row = all(n == 1 for n in inputs[1].shape[:-1])
            self._products |= {y.name: (*factors, inputs[1])} if is_row else {}
        return self._expanded(y, result.shape)

    def _expanded(self, x: Value, shape: tuple[Any, ...]) -> Value:
        if x.shape == shape:
            return x
        name = self.graph.op("Expand", x.name, self.graph.sizes(shape))
        self._narrow[name] = x
        return Value(name, shape, x.dtype)

    def _reshaped(self, x: Value, shape: tuple[Any, ...]) -> Value:
        if x.shape == shape:
            return x
        varied = [i for i, n in enumerate(shape) if not isinstance(n, int)]
        given = [-1 if varied == [i] else n for i, n in enumerate(shape)]
        return Value(self.graph.op("Reshape", x.name, self.graph.sizes(given)), shape, x.dtype)

    def _on_reshape(self, inputs: Any, wanted: Any, dimensions: Any = None, **_: Any) -> Any:
        (x,) = (
            inputs
            if dimensions is None
            else self._inline(lambda x: x.transpose(dimensions), inputs)
        )
        return [self._reshaped(x, wanted[0].shape)]

    def _on_squeeze(self, inputs: Any, wanted: Any, **_: Any) -> Any:
        return [self._reshaped(inputs[0], wanted[0].shape)]

    def _on_broadcast_in_dim(self, inputs: Any, wanted: Any, **params: Any) -> Any:
        x, shape = self._narrow.get(inputs[0].name, inputs[0]), wanted[0].shape
        own = dict(zip(params["broadcast_dimensions"][::-1], x.shape[::-1], strict=False))
        if sorted(own) != sorted(own, key=params["broadcast_dimensions"].index):
            raise Unwritable("its axes are out of order")
        spread = tuple(own.get(axis, 1) for axis in range(len(shape)))
        return [self._expanded(self._reshaped(x, spread) if x.shape else x, shape)]

    def _on_convert_element_type(self, inputs: Any, wanted: Any, **_: Any) -> Any:
        (x,), dtype = inputs, wanted[0].dtype
        if written_dtype(x.dtype) == written_dtype(dtype):
            return [x._replace(dtype=dtype)]
        small = self._narrow.get(x.name, x)
        cast = Value(self.graph.cast(small.name, dtype), small.shape, dtype)
        return [self._expanded(cast, x.shape)]

    def _on_dim_as_value(self, inputs: Any, wanted: Any, dim: Any) -> Any:
        return [self.graph.cast(self.graph.size(dim), wanted[0].dtype)]

    def _on_jnd_onnx_node(
        self, inputs: Any, wanted: Any, op: str, template: Any, attributes: Any, **_: Any
    ) -> Any:
        graph, given = self.graph, iter(inputs)
        if op in _ELEMENTWISE:
            return [self._elementwise(op, inputs, wanted[0])]

        def read(x: Any) -> str:
            if x is ... or x is None:
                return "" if x is None else str(next(given).name)
            return graph.sizes(x) if isinstance(x, tuple) else graph.size(x)

        names, settings = list(map(read, template)), dict(attributes)
        if len(wanted) == 1:
            results = [graph.op(op, *names, **settings)]
        else:
            results = list(graph.ops(op, len(wanted), *names, **settings))
        if (at := _INDEX_RESULTS.get(op)) is not None:
            results[at] = graph.cast(results[at], wanted[at].dtype)
        if op == "MatMul" and len(inputs[1].shape) == 2:
            self._products[results[0]] = tuple(inputs)
        return results

    def _on_jnd_kernel(self, inputs: Any, wanted: Any, kernel: Any, **_: Any) -> Any:
        known = [self.graph.constants.get(x.name) for x in inputs]
        if isinstance(kernel, Recurrence) and inputs[0].name in self._products:
            factors = self._products[inputs[0].name]
            return self._inline(
                lambda *xs: kernels.recurrence(kernel, xs[: len(factors)], *xs[len(factors) :]),
                [*factors, *inputs[1:]],
            )
        if isinstance(kernel, QuantizedProduct) and all(x is not None for x in known[1:]):
            codes, scales = kernels.blocks_of(kernel.layout, *known[1:])
            parts = [self.graph.constant(x) for x in (codes, scales)]
            wide = self.graph.op("DequantizeLinear", *parts, axis=0, block_size=kernels.BLOCK)
            weight = Value(wide, codes.shape, np.dtype("float32"))
            return self._inline(functools.partial(kernels.narrow, kernel), [inputs[0], weight])
        return self._inline(functools.partial(kernels.written, kernel, known), inputs)

    def _on_platform_index(self, inputs: Any, wanted: Any, platforms: Any, **_: Any) -> Any:
        default = platforms.index(None) if None in platforms else len(platforms) - 1
        return [self.graph.constant(np.asarray(default, wanted[0].dtype))]

    def _on_cond(self, inputs: Any, wanted: Any, branches: Any, first: int = 0, **_: Any) -> Any:
        graph, (index, *operands) = self.graph, inputs
        if index.name in graph.constants:
            return self.run(branches[int(graph.constants[index.name])], operands)
        if first == len(branches) - 1:
            return self.run(branches[first], operands)
        with graph.scope():
            then = graph.finished([], _whole(self.run(branches[first], operands)))
        with graph.scope():
            rest = self._on_cond(inputs, wanted, branches, first + 1)
            others = graph.finished([], _whole(rest))
        is_first = graph.op("Equal", index.name, graph.constant(np.asarray(first, index.dtype)))
        names = graph.ops("If", len(wanted), is_first, then_branch=then, else_branch=others)
        return [Value(name, y.shape, y.dtype) for name, y in zip(names, wanted, strict=True)]

    def _on_while(self, inputs: Any, wanted: Any, **params: Any) -> Any:
        split = params["cond_nconsts"]
        end = split + params["body_nconsts"]

        def goes_on(carry: list[Value]) -> Value:
            (flag,) = _whole(self.run(params["cond_jaxpr"], [*inputs[:split], *carry]))
            if flag.shape:
                raise Unwritable("its end differs along a vmap")
            return flag

        def body(step: Value, flag: Value, carry: list[Value]) -> list[Value]:
            carry = _whole(self.run(params["body_jaxpr"], [*inputs[split:end], *carry]))
            return [goes_on(carry), *carry]

        return self._loop("", goes_on(inputs[end:]).name, inputs[end:], body, len(wanted))

    def _on_scan(self, inputs: Any, wanted: Any, jaxpr: Any, length: Any, **params: Any) -> Any:
        graph, count = self.graph, unstacked(wanted, jaxpr.out_avals)
        first = unstacked(inputs, jaxpr.in_avals) - count

        def turned(name: str) -> str:
            ends = [graph.sizes([n]) for n in (-1, -(2**62), 0, -1)]
            return graph.op("Slice", name, *ends) if params["reverse"] else name

        rows = [x._replace(name=turned(x.name)) for x in inputs[first + count :]]

        def body(step: Value, flag: Value, carry: list[Value]) -> list[Value]:
            own = [Value(graph.op("Gather", x.name, step.name), x.shape[1:], x.dtype) for x in rows]
            return [flag, *_whole(self.run(jaxpr, [*inputs[:first], *carry, *own]))]

        carry = inputs[first : first + count]
        results = self._loop(graph.size(length), graph.constant(True), carry, body, len(wanted))
        return [*results[:count], *map(turned, results[count:])]

    def _loop(self, most: str, flag: str, carry: Any, body: Any, count: int) -> list[str]:
        graph = self.graph
        with graph.scope():
            step, alive = (Value(graph.name("loop"), (), np.dtype(t)) for t in ("int64", "bool"))
            state = [x._replace(name=graph.name("carry")) for x in carry]
            inner = graph.finished([step, alive, *state], body(step, alive, state))
        return graph.ops("Loop", count, most, flag, *(x.name for x in carry), body=inner)


def _whole(results: list[Any]) -> list[Value]:
    for y in results:
        if isinstance(y, Failure):
            raise Unwritable(f"{y.op} is inside it, in {y.layer or 'no layer'}, and {y.cause}")
    return results
