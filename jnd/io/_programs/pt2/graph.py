"""The graph of an exported program: reading it from JSON, and running it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, NamedTuple

import jax.numpy as jnp

from jnd._core.dtypes import DType
from jnd.io._base.errors import LoadError
from jnd.io._programs import aten
from jnd.io._programs.aten.promotion import CODES
from jnd.io._programs.aten.run import Run
from jnd.io._programs.aten.tensor import Tensor, map_nested
from jnd.io._programs.outline import take_apart

_NEWER_DTYPES = {
    13: "bfloat16",
    28: "uint16",
    34: "uint32",
    35: "uint64",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
}
_DTYPES = {code + 1: dtype for code, dtype in CODES.items() if code < 12} | {
    code: jnp.dtype(name) for code, name in _NEWER_DTYPES.items()
}
# From the numbers of this format to TorchScript's.
_MEMORY_FORMATS = {1: 0, 2: 2, 3: 3, 4: 1}
_KEYWORD = 2
# The ops whose graphs a call may never reach.
_BRANCHING = ("higher_order::cond", "higher_order::with_backward")


@dataclass(frozen=True)
class Name:
    """A value that an input or a node defines."""

    name: str


class Node(NamedTuple):
    """One op, with `Name`s among its arguments and outputs."""

    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[Any]
    # The innermost module that ran it, for messages.
    module: str

    @property
    def used(self) -> list[Name]:
        """The values that it reads."""
        return names_in((self.args, self.kwargs))


class Graph:
    """Nodes in order, and what the export recorded of each tensor."""

    # Where the tensors were during the export. Graphs from older pickles do not say.
    devices: Collection[str] = ("cpu", "cuda")

    def __init__(self, graph: dict[str, Any]) -> None:
        self.inputs = [argument(value) for value in graph["inputs"]]
        self.outputs = [argument(value) for value in graph["outputs"]]
        self.nodes = [_node(node) for node in graph["nodes"]]
        described = graph["tensor_values"].items()
        self.shapes = {name: [n.get("as_int") for n in meta["sizes"]] for name, meta in described}
        self.strides = {name: list(map(_hint, meta["strides"])) for name, meta in described}
        self.devices = sorted({meta["device"]["type"] for _, meta in described})

    def __repr__(self) -> str:
        return repr(vars(self))

    def ops(self, branches: bool = True) -> Iterator[str]:
        """The name of each op, here and in inner graphs; those of branches only if asked for."""
        for node in self.nodes:
            yield node.op
            for arg in node.args:
                if isinstance(arg, Graph) and (branches or node.op not in _BRANCHING):
                    yield from arg.ops(branches)

    def written_inputs(self) -> set[int]:
        """The positions of the inputs that an op writes to, directly or through a view."""
        origins = {name: i for i, name in enumerate(self.inputs) if isinstance(name, Name)}
        written = set()
        for node in self.nodes:
            if node.op.startswith("higher_order::wrap_"):  # A region, and then its inputs.
                body, *given = dropwhile(lambda arg: not isinstance(arg, Graph), node.args)
                written |= {origins[given[i]] for i in body.written_inputs() if given[i] in origins}
            first = node.args[0] if node.args else None
            if isinstance(first, Name) and first in origins and aten.may_alias(node.op):
                origins |= {out: origins[first] for out in node.outputs if isinstance(out, Name)}
                written |= {origins[first]} if aten.writes(node.op) else set()
        return written

    def unread_inputs(self, candidates: Collection[int], returned: Sequence[int]) -> set[int]:
        """Those of some inputs, by position, that none of some outputs depends on."""
        sources = {self.inputs[i]: {i} for i in candidates}
        read: set[int] = set()
        for node in self.nodes if sources else ():
            if found := {i for name in node.used for i in sources.get(name, ())}:
                sources |= dict.fromkeys(names_in(node.outputs), found)
                # A write spreads them to every view of its target, and a region may hold one.
                if node.op.startswith("higher_order::"):
                    read |= found
                elif aten.writes(node.op):
                    read |= found - sources.get(node.used[0], set())
        for name in names_in([self.outputs[i] for i in returned]):
            read |= sources.get(name, set())
        return set(candidates) - read

    def __call__(self, run: Run, inputs: Sequence[Any]) -> list[Any]:
        values: dict[str, Any] = {}

        def look_up(value: Any) -> Any:
            if isinstance(value, Name) and value.name not in values:
                raise LoadError(f"it is damaged: its graph never defines {value.name!r:.80}")
            return values[value.name] if isinstance(value, Name) else value

        self._bind(self.inputs, inputs, values)
        # Once a weight has another shape, as in a new head, the recorded shapes no longer hold.
        given = [(name, x) for name, x in values.items() if isinstance(x, Tensor)]
        as_exported = all(fits(x.shape, self.shapes.get(name, x.shape)) for name, x in given)
        with run.deeper():
            for node in self.nodes:
                try:
                    result = aten.apply(
                        run, node.op, *map_nested(look_up, (node.args, node.kwargs))
                    )
                    if len(node.outputs) == 1 and not node.op.startswith("higher_order::"):
                        if as_exported:
                            self._check(node, result)
                        result = [result]
                    self._bind(node.outputs, result, values)
                except Exception as error:
                    error.add_note(f"in {node.op} of the saved module {node.module!r}")
                    raise
        return map_nested(look_up, self.outputs)  # type: ignore[no-any-return]

    def _bind(self, target: Any, value: Any, values: dict[str, Any]) -> None:
        if isinstance(target, list) and target:
            for one, part in zip(target, value, strict=True):
                self._bind(one, part, values)
        elif isinstance(target, Name):
            if isinstance(value, Tensor) and value.window is None:
                value.arrange(self.strides.get(target.name, ()))
            values[target.name] = value

    def _check(self, node: Node, result: Any) -> None:
        """The export's own record of a shape catches an op that went wrong."""
        target = node.outputs[0]
        if not isinstance(target, Name) or target.name not in self.shapes:
            return
        expected, shape = self.shapes[target.name], getattr(result, "shape", None)
        if shape is None or not fits(shape, expected):
            raise ValueError(
                f"{node.op} gave shape {shape}, but the export recorded {tuple(expected)}"
            )


def names_in(value: Any) -> list[Name]:
    """The names in some arguments or outputs."""
    return take_apart(value, lambda x: isinstance(x, Name))[1]


def fits(shape: Sequence[int], expected: Sequence[Any]) -> bool:
    """Whether a shape has the expected rank, and each of the sizes that are fixed."""
    pairs = zip(shape, expected, strict=False)
    return len(shape) == len(expected) and all(n == m for n, m in pairs if isinstance(m, int))


def dtype_numbered(code: int) -> DType:
    """The dtype that this format gives a number."""
    if code not in _DTYPES:
        raise LoadError(f"it uses torch's dtype number {code!r:.20}, which is not supported")
    return _DTYPES[code]


def argument(tagged: dict[str, Any]) -> Any:
    """A tagged argument as a plain value, a `Name`, a `Graph`, or a list of those."""
    ((tag, value),) = tagged.items()
    match tag.removeprefix("as_"):
        case "none":
            return None
        case "tensor" | "custom_obj":
            return Name(value["name"])
        case "name":
            return Name(value)
        case "tensors":
            return [Name(item["name"]) for item in value]
        case "nested_tensors":
            return [[Name(item["name"]) for item in items] for items in value]
        case "sym_int" | "sym_float" | "sym_bool" | "optional_tensor":
            return argument(value)
        case "sym_ints" | "sym_floats" | "sym_bools" | "optional_tensors":
            return [argument(item) for item in value]
        case "float" | "floats" | "float_lists":
            return map_nested(float, value)  # Infinities and NaN are strings.
        case "complex":
            return complex(float(value["real"]), float(value["imag"]))
        case "scalar_type":
            return dtype_numbered(value)
        case "memory_format":
            return _MEMORY_FORMATS[value]
        case "device":
            return value["type"]
        case "graph":
            return Graph(value["graph"])
    return value


def _hint(size: dict[str, Any]) -> int:
    """A size, or what it was for the example input."""
    return int((size["as_expr"]["hint"] or {} if "as_expr" in size else size).get("as_int", 0))


def _node(node: dict[str, Any]) -> Node:
    inputs = [(item.get("kind"), item["name"], argument(item["arg"])) for item in node["inputs"]]
    args = [value for kind, _, value in inputs if kind != _KEYWORD]
    kwargs = {name: value for kind, name, value in inputs if kind == _KEYWORD}
    op = node["target"]
    if not op.startswith("torch.ops.") and op.startswith(("_operator.", "math.", "torch.sym_")):
        op = {"_operator.pow": "sym_pow"}.get(op, op.partition(".")[2])
    op = aten.qualified(op)
    modules = node.get("metadata", {}).get("nn_module_stack", "").rpartition(";")[2].split(",")
    outputs = [argument(value) for value in node["outputs"]]
    return Node(op, args, kwargs, outputs, modules[1] if len(modules) > 1 else "")
