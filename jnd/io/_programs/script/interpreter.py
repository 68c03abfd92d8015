"""Running TorchScript by walking its syntax tree. Only values made here can be reached."""

import ast
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jnd.io._base.errors import LoadError
from jnd.io._programs import aten
from jnd.io._programs.aten.autocast import Autocast
from jnd.io._programs.aten.promotion import dtype_of
from jnd.io._programs.aten.run import TRACED_ERRORS, Run, depends_on_values
from jnd.io._programs.aten.tensor import Tensor, record
from jnd.io._programs.script.code import (
    Class,
    Definitions,
    Function,
    Instance,
    dotted,
    op_called,
    unsupported_syntax,
)
from jnd.io._programs.state import Slot, State

Scope = dict[str, Any]

_NAMED_NUMBERS = {"inf": math.inf, "nan": math.nan}
_CONVERSIONS = {"int": "Int", "float": "Float", "bool": "Bool", "str": "str", "len": "len"}
_IMPLICIT = {"int": "aten::Int", "float": "aten::Float", "number": "aten::item"}
_TYPES: dict[str, Any] = {"Tensor": Tensor, "int": int, "float": float, "bool": bool, "str": str}
_TYPES |= {"List": list, "list": list, "Tuple": tuple, "tuple": tuple, "Dict": dict, "dict": dict}
_TYPES |= {"NoneType": type(None)}
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.USub: "neg",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Is: "__is__",
    ast.IsNot: "__isnot__",
    ast.Not: "__not__",
}
# Functions of torch that only look for a faster way to the same answer.
_SHORTCUTS: dict[str, Callable[..., Any]] = {
    "get_fastpath_enabled": lambda: False,
    "_detect_is_causal_mask": lambda mask, is_causal=None, size=None: is_causal is True,
}


class _Returned(NamedTuple):
    value: Any


class Interpreter:
    """One call of a TorchScript model."""

    def __init__(self, run: Run, state: State, definitions: Definitions, constants: Any) -> None:
        self._run, self._state, self._definitions = run, state, definitions
        self._made: dict[int, Any] = {}
        self._constants = self.instantiate(constants)

    def instantiate(self, saved: Any) -> Any:
        """This call's own copy of a saved value, with tensors in the place of slots."""
        if isinstance(saved, Slot):
            return self._state[saved]
        if id(saved) not in self._made:
            made = saved
            if isinstance(saved, Instance):
                made = Instance(saved.cls, self.instantiate(saved.attributes))
            elif isinstance(saved, dict):
                made = {key: self.instantiate(item) for key, item in saved.items()}
            elif isinstance(saved, list | tuple):
                made = type(saved)(map(self.instantiate, saved))
            self._made[id(saved)] = made
        return self._made[id(saved)]

    def call(self, function: Function, args: Sequence[Any], kwargs: Scope) -> Any:
        """The result of one of the archive's functions."""
        if function.name.startswith("__torch__.torch.") and function.tree.name in _SHORTCUTS:
            return _SHORTCUTS[function.tree.name](*args, **kwargs)
        with self._run.deeper():
            scope = function.closure | self.bind(function, args, kwargs)
            returned = self._block(function.tree.body, scope)
        return returned and returned.value

    def bind(self, function: Function, args: Sequence[Any], kwargs: Scope) -> Scope:
        """The value of each parameter."""
        signature = function.tree.args
        names = [parameter.arg for parameter in signature.args]
        defaults = dict(zip(reversed(names), reversed(signature.defaults), strict=False))
        rest = names[len(args) :]
        missing = [name for name in rest if name not in kwargs and name not in defaults]
        if missing or len(args) > len(names) or kwargs.keys() - rest:
            own = int(names[:1] == ["self"])
            raise TypeError(
                f"{function.tree.name} takes the inputs ({', '.join(names[own:])}), but got "
                f"{len(args) - own} by position and {list(kwargs)} by keyword"
            )
        left_out = {name: self._value(defaults[name], {}) for name in rest if name not in kwargs}
        scope = dict(zip(names, args, strict=False)) | kwargs | left_out
        return {name: scope[name] for name in names}

    def _block(self, body: list[ast.stmt], scope: Scope) -> _Returned | None:
        for statement in body:
            self._run.spend(1)
            if returned := self._statement(statement, scope):
                return returned
        return None

    def _statement(self, node: ast.stmt, scope: Scope) -> _Returned | None:
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value, scope), scope)
            case ast.Expr(value):
                self._value(value, scope)
            case ast.Return(value):
                return _Returned(value and self._value(value, scope))
            case ast.If(test, body, otherwise):
                return self._block(body if self._holds(test, scope) else otherwise, scope)
            case ast.For(target, ast.Call(ast.Name("range"), bounds), body):
                for i in range(*(self._known(bound, scope, operator.index) for bound in bounds)):
                    self._assign(target, i, scope)
                    if returned := self._block(body, scope):
                        return returned
            case ast.While(test, body):
                while self._holds(test, scope):
                    if returned := self._block(body, scope):
                        return returned
            case ast.With([ast.withitem(manager, target)], body):
                context = self._value(manager, scope)
                entered = self._method(context, "__enter__", [], {})
                if target:
                    self._assign(target, entered, scope)
                with self._run.autocasting(*_autocast_settings(context)):
                    returned = self._block(body, scope)
                self._method(context, "__exit__", [None] * 3, {})
                return returned
            case ast.Delete([ast.Subscript(container, key)]):
                del self._value(container, scope)[self._value(key, scope)]
            case ast.FunctionDef(name):
                scope[name] = Function(name, node, scope)
            case ast.Pass():
                pass
            case _:
                raise unsupported_syntax(node)
        return None

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope[name] = value
            case ast.Tuple(targets):
                if len(value) != len(targets):
                    raise ValueError(
                        f"the model's code unpacks {len(targets)} values, but this input gives "
                        f"{len(value)}. A trace keeps each count as it was for the example"
                    )
                for one, part in zip(targets, value, strict=True):
                    self._assign(one, part, scope)
            case ast.Attribute(owner, name) if isinstance(
                it := self._value(owner, scope), Instance
            ):
                it.attributes[name] = value
            case _:
                raise unsupported_syntax(target)

    def _holds(self, test: ast.expr, scope: Scope) -> bool:
        return self._known(test, scope, bool)  # type: ignore[no-any-return]

    def _known(self, node: ast.expr, scope: Scope, convert: Callable[[Any], Any]) -> Any:
        """A value that decides which code runs."""
        value = self._value(node, scope)
        try:
            return convert(value)
        except TRACED_ERRORS:
            raise depends_on_values(f"the control flow at `{ast.unparse(node)[:120]}`") from None

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Name(name) if name in scope:
                return scope[name]
            case ast.Name(name) if name in _NAMED_NUMBERS:
                return _NAMED_NUMBERS[name]
            case ast.Constant(value):
                return value
            case ast.Call(callee, args, keywords):
                return self._call(callee, args, keywords, scope)
            case ast.Attribute(ast.Name("CONSTANTS"), name) if name in self._constants:
                return self._constants[name]
            case ast.Attribute(owner, name):
                found = self._definitions.get(dotted(node))
                return found or self._attribute(self._value(owner, scope), name)
            case ast.List(items):
                return [self._value(item, scope) for item in items]
            case ast.Tuple(items):
                return tuple(self._value(item, scope) for item in items)
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                return {self._value(k, scope): self._value(v, scope) for k, v in pairs if k}
            case ast.Subscript(container, key):
                return self._value(container, scope)[self._known(key, scope, _as_key)]
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return self._op(f"aten::{_OPERATORS[type(op)]}", self._value(operand, scope))
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                operands = self._value(a, scope), self._value(b, scope)
                return self._op(f"aten::{_OPERATORS[type(op)]}", *operands)
            case ast.BoolOp(op, tests):
                return (all if isinstance(op, ast.And) else any)(
                    self._holds(t, scope) for t in tests
                )
            case ast.IfExp(test, chosen, otherwise):
                return self._value(chosen if self._holds(test, scope) else otherwise, scope)
        raise unsupported_syntax(node)

    def _op(self, name: str, *args: Any) -> Any:
        return aten.apply(self._run, name, args, {})

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Instance):
            if name == "training" and owner.cls.base == "Module":
                return self._run.training and owner.attributes.get(name, True)
            if name in owner.attributes:
                return owner.attributes[name]
            owner = owner.cls
        if isinstance(owner, Class) and name in owner.constants:
            return self._value(owner.constants[name], {})
        if name == "value" and isinstance(owner, int | float | str):
            return owner  # A member of an enumeration is kept as its value.
        if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return getattr(owner, name)
        kind = owner.name if isinstance(owner, Class) else type(owner).__name__
        raise LoadError(f"its code reads {name!r:.80}, which a {kind} does not have")

    def _call(self, callee: ast.expr, nodes: list[ast.expr], keywords: Any, scope: Scope) -> Any:
        name = dotted(callee)
        # These take a type, which is not a value.
        match name, nodes:
            case "uninitialized", _:
                return None
            case (("annotate" | "unchecked_cast"), [kind, node]):
                value = self._value(node, scope)
                implicit = isinstance(value, Tensor) and _IMPLICIT.get(dotted(kind))
                return self._op(implicit, value) if implicit else self.named(value, dotted(kind))
            case "isinstance", [node, kind]:
                return self._is_instance(self._value(node, scope), kind)
        args = [self._value(node, scope) for node in nodes]
        kwargs = {keyword.arg: self._value(keyword.value, scope) for keyword in keywords}
        if name.partition(".")[0] not in scope:
            if op := op_called(name):
                return aten.apply(self._run, op, args, kwargs)
            if name in _CONVERSIONS:
                return self._op(f"aten::{_CONVERSIONS[name]}", *args)
            if name == "getattr":
                return self._attribute(*args)
            if name == "print":
                return None
            if name == "fork":
                return self._invoke(args[0], args[1:], kwargs)
        if isinstance(callee, ast.Attribute) and name not in self._definitions:
            return self._method(self._value(callee.value, scope), callee.attr, args, kwargs)
        return self._invoke(self._value(callee, scope), args, kwargs)

    def _invoke(self, target: Any, args: list[Any], kwargs: Scope) -> Any:
        if isinstance(target, Function):
            return self.call(target, args, kwargs)
        if isinstance(target, Class) and target.base == "NamedTuple":
            return self.named(tuple(args), target.name)
        raise LoadError(f"its code calls a {type(target).__name__}, which is not a function")

    def _method(self, owner: Any, name: str, args: list[Any], kwargs: Scope) -> Any:
        if isinstance(owner, Class) and name == "__new__":
            return Instance(owner, {})
        if isinstance(owner, Instance) and name in owner.cls.methods:
            return self.call(owner.cls.methods[name], [owner, *args], kwargs)
        if isinstance(owner, Tensor) and name == "tolist":
            return self._op("prim::tolist", owner)
        raise LoadError(f"its code calls the method {name!r:.80}, which it does not define")

    def named(self, value: Any, kind: str) -> Any:
        """`value` with the names of its fields, if the type `kind` is a named tuple."""
        cls = self._definitions.get(kind)
        if isinstance(cls, Class) and cls.base == "NamedTuple" and isinstance(value, tuple):
            return record(kind.rpartition(".")[2], tuple(cls.fields))(*value)
        return value

    def _is_instance(self, value: Any, kind: ast.expr) -> bool:
        match kind:
            case ast.Tuple(kinds):
                return any(self._is_instance(value, one) for one in kinds)
            case ast.Subscript(ast.Name("Optional"), inner):
                return value is None or self._is_instance(value, inner)
            case ast.Subscript(ast.Name("List"), inner):
                return type(value) is list and all(self._is_instance(v, inner) for v in value)
            case ast.Subscript(outer):
                return self._is_instance(value, outer)
        if isinstance(value, Instance):
            return value.cls.name == dotted(kind)
        return (tuple if isinstance(value, tuple) else type(value)) is _TYPES.get(dotted(kind))


def _autocast_settings(context: Instance) -> tuple[bool, Any]:
    """Whether this is autocast for the CPU, where a script runs, and its region if it is on."""
    settings = context.attributes
    if not context.cls.name.startswith("__torch__.torch.") or "fast_dtype" not in settings:
        return False, None
    region = Autocast("cpu", dtype_of(settings["fast_dtype"])) if settings["_enabled"] else None
    return settings["device"] == "cpu", region


def _as_key(key: Any) -> Any:
    return key if isinstance(key, str | float) else operator.index(key)
