"""The inputs that an exported program accepts, and the containers of its outputs."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jnd._core.dtypes import DType, narrow_dtype
from jnd.io._programs.aten.integers import narrowed
from jnd.io._programs.aten.tensor import Tensor, as_input, record
from jnd.io._programs.pt2.graph import Name, argument, dtype_numbered, fits
from jnd.io._programs.pt2.symbols import evaluate, symbols_in

_ABSENT = object()
_REMEDY = (
    "An export fixes every size that was not marked dynamic. Export it again with "
    "dynamic_shapes=, or give porting.from_torch an example of this size; or for more samples "
    "use jax.vmap over inputs of the exported shape"
)


class Tree(NamedTuple):
    """One of torch's pytree specs. A leaf has no kind."""

    kind: str | None
    keys: list[Any] | None
    children: list["Tree"]


class Expected(NamedTuple):
    """A tensor input. Each size is a number or SymPy text."""

    shape: list[int | str]
    dtype: DType


class Misfit(ValueError):
    """The inputs have sizes that an export is not for."""


class Signature:
    """Matches a call to the flat inputs of the graph."""

    def __init__(self, program: dict[str, Any], inputs: list[dict[str, Any]]) -> None:
        module = program["graph_module"]
        call = module["module_call_graph"][0]["signature"]
        fields = module.get("treespec_namedtuple_fields", {})
        given, self.output = (
            _tree(json.loads(call[k])[1], fields) for k in ("in_spec", "out_spec")
        )
        args, kwargs = given.children
        names = call.get("forward_arg_names") or []
        names = [names[i] if i < len(names) else f"arg{i}" for i in range(len(args.children))]
        trees = args.children + kwargs.children
        self.parameters = dict(zip(names + (kwargs.keys or []), trees, strict=True))
        self.expected = [_expected(argument(value), module["graph"]) for value in inputs]
        self.ranges = program["range_constraints"]
        self.guards = program.get("guards_code", [])

    def __repr__(self) -> str:
        return repr(vars(self))

    def flatten(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], smallest: dict[str, int] | None = None
    ) -> list[Any]:
        """The graph's inputs. It raises with every reason why they do not fit.

        `smallest` has lower bounds for symbols, which an export does not record below 3.
        """
        given = dict(zip(self.parameters, args, strict=False))
        unknown = [name for name in kwargs if name in given or name not in self.parameters]
        if unknown or len(args) > len(given):
            raise TypeError(
                f"the model was exported with the inputs ({', '.join(self.parameters)}), but got "
                f"{len(args)} by position and {list(kwargs)} by keyword"
            )
        given |= kwargs
        leaves = [
            leaf
            for name, tree in self.parameters.items()
            for leaf in _leaves(tree, given.get(name, _ABSENT), name)
        ]
        pairs = list(zip(leaves, self.expected, strict=True))
        values = [_accepted(path, value, expected) for (path, value), expected in pairs]
        shapes = {
            path: (value.shape, expected.shape)
            for ((path, _), expected), value in zip(pairs, values, strict=True)
            if isinstance(expected, Expected)
        }
        misfits = list(self._misfits(shapes, smallest or {}))
        if problems := misfits or list(self._broken_guards(shapes))[:2]:
            raise Misfit(f"the input does not fit the export: {'; '.join(problems)}. {_REMEDY}")
        return values

    def _misfits(self, shapes: dict[str, Any], smallest: dict[str, int]) -> Iterator[str]:
        known: dict[str, int] = {}
        for path, (shape, expected) in shapes.items():
            if not fits(shape, expected):
                shown = str(tuple(n if isinstance(n, int) else "any" for n in expected))
                shown = shown.replace("'", "")
                yield f"{path} has shape {shape}, but was exported with the static shape {shown}"
                continue
            for dim, (size, text) in enumerate(zip(shape, expected, strict=True)):
                if isinstance(text, str) and (problem := self._solve(text, size, known, smallest)):
                    yield f"axis {dim} of {path} has size {size}, but must be {problem}"

    def _solve(
        self, text: str, size: int, known: dict[str, int], smallest: dict[str, int]
    ) -> str | None:
        """Learn a symbol from one size, which is `step * symbol + base`. Say what is amiss."""
        free = symbols_in(text) - known.keys()
        if len(free) != 1:
            needed = evaluate(text, known)
            return None if needed in (None, size) else f"{needed}, to agree with the other sizes"
        (symbol,) = free
        base, one = (evaluate(text, known | {symbol: n}) for n in (0, 1))
        if base is None or not (step := one - base):
            return None
        known[symbol], spare = divmod(size - base, step)
        if spare:
            return f"a multiple of {step}" + (f" plus {base}" if base else "")
        bounds = self.ranges.get(symbol, {})
        low, high = bounds.get("min_val") or 0, bounds.get("max_val")
        # torch reasons as if no dynamic size were 0 or 1, and lets them through all the same.
        low = low if low > 2 else smallest.get(symbol, 0)
        if known[symbol] < low:
            return f"at least {step * low + base}"
        return f"at most {step * high + base}" if high and known[symbol] > high else None

    def _broken_guards(self, shapes: dict[str, Any]) -> Iterator[str]:
        sizes: dict[str, int] = {}
        for path, (shape, _) in shapes.items():
            name, bracket, rest = path.partition("[")
            stem, _, position = name.rpartition("_")  # As `args_0`, for `*args`.
            for source in (f"L[{name!r}]", f"L[{stem!r}][{position}]", f"L['kwargs'][{name!r}]"):
                sizes |= {f"{source}{bracket}{rest}.size()[{i}]": n for i, n in enumerate(shape)}
        for guard in self.guards:
            # One on these sizes alone must hold, even where it is beyond `evaluate`.
            is_on_sizes = guard.count("L[") == sum(map(guard.count, sizes))
            if (holds := evaluate(guard, sizes)) is False or (holds is None and is_on_sizes):
                yield f"it needs {guard}"


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    """The containers around the outputs. A class that has named fields becomes a dict."""
    if tree.kind is None:
        return next(leaves)
    items = [unflatten(child, leaves) for child in tree.children]
    if tree.keys is None:
        return items if tree.kind == "builtins.list" else tuple(items)
    if tree.kind == "collections.namedtuple":
        return record("Output", tuple(tree.keys))(*items)
    return dict(zip(tree.keys, items, strict=True))


def _tree(spec: dict[str, Any], fields: dict[str, Any]) -> Tree:
    children = [_tree(child, fields) for child in spec["children_spec"]]
    keys = spec["context"]
    if spec["type"] == "collections.namedtuple":
        keys = fields.get(keys, {}).get("field_names")
    elif isinstance(keys, str):
        keys = json.loads(keys) if keys.startswith("[") else None
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass also lists the fields that are None.
    named = isinstance(keys, list) and len(keys) == len(children)
    return Tree(spec["type"], keys if named else None, children)


def _expected(value: Any, graph: dict[str, Any]) -> Any:
    if not isinstance(value, Name) or not (meta := graph["tensor_values"].get(value.name)):
        return value
    shape = [n["as_int"] if "as_int" in n else n["as_expr"]["expr_str"] for n in meta["sizes"]]
    return Expected(shape, dtype_numbered(meta["dtype"]))


def _leaves(tree: Tree, value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if tree.kind is None:
        yield path, value
        return
    keys = list(range(len(tree.children))) if tree.keys is None else tree.keys
    if value is _ABSENT:
        value = dict.fromkeys(keys, _ABSENT)
    elif isinstance(value, list | tuple) and len(value) == len(keys):
        value = dict(zip(keys, value, strict=True))
    if not isinstance(value, dict) or value.keys() != set(keys):
        wanted = f"a tuple or list of {len(keys)}" if tree.keys is None else f"a dict of {keys}"
        raise TypeError(f"the input {path} must be {wanted}, as it was in the export")
    for key, child in zip(keys, tree.children, strict=True):
        yield from _leaves(child, value[key], f"{path}[{key!r}]")


def _accepted(path: str, value: Any, expected: Any) -> Any:
    if not isinstance(expected, Expected | Name):
        if value is not _ABSENT and (isinstance(value, Tensor) or value != expected):
            raise ValueError(
                f"the export fixed the input {path} at {expected!r}. Leave it out, or pass that "
                "value as a Python constant, which under jit means a static argument"
            )
        return expected
    if value is _ABSENT:
        raise TypeError(f"the input {path} is missing")
    if isinstance(expected, Name):
        return value
    tensor = as_input(value)
    if expected.dtype == np.int64:
        tensor = tensor.widened()
    elif expected.dtype == np.int32:
        tensor = Tensor.of(narrowed(tensor, f"the input {path}"))
    # Another width of integer may have taken another branch, and wraps elsewhere.
    kinds = (jnp.floating, jnp.complexfloating)
    alike = any(all(jnp.issubdtype(x.dtype, kind) for x in (tensor, expected)) for kind in kinds)
    if tensor.dtype != expected.dtype and not alike:
        raise TypeError(
            f"the input {path} has dtype {narrow_dtype(tensor.dtype)}, but was exported as "
            f"{expected.dtype}. Convert it with astype, or export with an example of its dtype"
        )
    return tensor
