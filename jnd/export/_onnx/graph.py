"""An ONNX graph under construction. It merges equal nodes, and drops those that nothing reads."""

import ast
import collections
import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper

from jnd.export._onnx.node import Unwritable

_SIZE_OPS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}


class Value(NamedTuple):
    """A tensor of the graph, with the shape and the dtype that it has in JAX."""

    name: str
    shape: tuple[Any, ...]
    dtype: Any


def written_dtype(dtype: Any) -> np.dtype[Any]:
    """ONNX Runtime has few CPU kernels for bfloat16, so that is widened."""
    if not isinstance(dtype, np.dtype | type) or np.dtype(dtype).kind == "c":
        raise Unwritable(f"ONNX's ops do not take {dtype}")
    return np.dtype(np.float32 if dtype == jnp.bfloat16 else dtype)


def described(value: Value, name: str | None = None) -> onnx.ValueInfoProto:
    """The type of an input or an output."""
    kind = helper.np_dtype_to_tensor_dtype(written_dtype(value.dtype))
    shape = [n if isinstance(n, int) else str(n) for n in value.shape]
    return helper.make_tensor_value_info(name or value.name, kind, shape)


class Graph:
    """The nodes so far. Constants and sizes belong to the outermost graph, which all can read."""

    def __init__(self) -> None:
        self.constants: dict[str, np.ndarray[Any, Any]] = {}
        self.producers: dict[str, onnx.NodeProto] = {}
        self._scopes: list[list[onnx.NodeProto]] = [[]]
        self._known: collections.ChainMap[Any, list[str]] = collections.ChainMap()
        self._sizes: dict[str, str] = {}
        self._numbers = itertools.count()

    def name(self, kind: str) -> str:
        """A new one. The colon keeps it apart from the names of inputs."""
        return f"{kind}:{next(self._numbers)}"

    def constant(self, x: Any) -> str:
        """Equal arrays are stored once."""
        x = np.asarray(x)
        data = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
        key = x.shape, x.dtype, hashlib.sha256(data.data).digest()
        if key not in self._known:
            self._known.maps[-1][key] = [name := self.name("constant")]
            self.constants[name] = x
        return self._known[key][0]

    def op(self, kind: str, /, *inputs: str, **attributes: Any) -> str:
        """The output of a node. A constant's layout is changed at once, as weights' often is."""
        if (x := self.constants.get(inputs[0])) is not None:
            if kind == "Transpose":
                return self.constant(x.transpose(attributes["perm"]))
            if kind == "Reshape" and inputs[1] in self.constants:
                return self.constant(x.reshape(self.constants[inputs[1]]))
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, /, *inputs: str, **attributes: Any) -> list[str]:
        """The outputs of a node that has `count`."""
        has_body = kind in ("If", "Loop")
        key = object() if has_body else (kind, count, inputs, *attributes.items())
        if key not in self._known:
            self._known[key] = outputs = [self.name(kind) for _ in range(count)]
            self._scopes[-1].append(made := helper.make_node(kind, inputs, outputs, **attributes))
            self.producers |= dict.fromkeys(outputs, made)
        return self._known[key]

    def cast(self, name: str, dtype: Any) -> str:
        """`name` in another dtype."""
        if name in self.constants:
            with np.errstate(all="ignore"):
                return self.constant(self.constants[name].astype(written_dtype(dtype)))
        return self.op("Cast", name, to=helper.np_dtype_to_tensor_dtype(written_dtype(dtype)))

    def read_sizes(self, value: Value) -> None:
        """Learn the symbolic sizes that are axes of an input."""
        for axis, n in enumerate(value.shape):
            if str(n).isidentifier() and str(n) not in self._sizes:
                self._sizes[str(n)] = self.op("Shape", value.name, start=axis, end=axis + 1)

    def sizes(self, lengths: Sequence[Any]) -> str:
        """An int64 vector."""
        if all(isinstance(n, int | np.integer) for n in lengths):
            return self.constant(np.array(lengths, np.int64))
        # JAX prints a symbolic size as an expression that is nearly Python.
        parts = [
            self._size(ast.parse(str(n).replace("^", "**"), mode="eval").body) for n in lengths
        ]
        return self.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def size(self, length: Any) -> str:
        """An int64 scalar."""
        return self.op("Reshape", self.sizes([length]), self.sizes([]))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """The body of a loop or a branch. End it with `finished`."""
        self._scopes.append([])
        self._known = self._known.new_child()
        try:
            yield
        finally:
            self._scopes.pop()
            self._known = self._known.parents

    def finished(
        self, inputs: Sequence[Value], outputs: Sequence[Value], names: Sequence[str] = ()
    ) -> onnx.GraphProto:
        """The graph of the innermost scope, without its constants."""
        names = names or [self.name("output") for _ in outputs]
        pairs = list(zip(outputs, names, strict=True))
        kept = [helper.make_node("Identity", [y.name], [name]) for y, name in pairs]
        needed = {y.name for y in outputs}
        for each in reversed(self._scopes[-1]):
            if not needed.isdisjoint(each.output):
                kept.append(each)
                needed.update(name for inner in all_nodes([each]) for name in inner.input)
        results = [described(y, name) for y, name in pairs]
        return helper.make_graph(kept[::-1], "jnd", list(map(described, inputs)), results)

    def _size(self, term: ast.expr) -> str:
        match term:
            case ast.Constant(n):
                return self.sizes([n])
            case ast.Name(name) if name not in self._sizes:
                raise Unwritable(f"the size {name!r} must be a whole axis of some input")
            case ast.Name(name):
                return self._sizes[name]
            case ast.UnaryOp(ast.USub(), inner):
                return self.op("Neg", self._size(inner))
            case ast.BinOp(left, kind, right):
                return self.op(_SIZE_OPS[type(kind)], self._size(left), self._size(right))
            case ast.Call(ast.Name("floordiv"), [left, right]):
                a, b = self._size(left), self._size(right)
                return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
            case ast.Call(ast.Name("mod" | "max" | "min" as name), given):
                return self.op(name.title(), *map(self._size, given))
        raise Unwritable(f"it has the size {ast.unparse(term)}")


def all_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those in their bodies."""
    for each in nodes:
        yield each
        for attribute in each.attribute:
            yield from all_nodes(attribute.g.node)
