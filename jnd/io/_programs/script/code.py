"""The classes and functions of a TorchScript archive, as syntax trees that are never compiled."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jnd.io._base.errors import LoadError


@dataclass(eq=False)
class Function:
    """A function or a method, under its dotted name."""

    name: str
    tree: ast.FunctionDef
    # The variables around a function that is defined inside another, as `fork` needs.
    closure: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Class:
    """A module, a plain class, an enumeration or a named tuple."""

    name: str
    base: str
    methods: dict[str, Function] = field(default_factory=dict)
    constants: dict[str, ast.expr] = field(default_factory=dict)
    # The attributes, each with its type as text.
    fields: dict[str, str] = field(default_factory=dict)

    def listed(self, name: str) -> list[str]:
        """The names in a list such as `__parameters__`."""
        return ast.literal_eval(self.constants[name]) if name in self.constants else []


@dataclass(eq=False)
class Instance:
    """An object of one of the archive's classes."""

    cls: Class
    attributes: dict[str, Any]


Definitions = dict[str, Class | Function]


def parse(module: str, source: bytes) -> Definitions:
    """What one file of code defines."""
    found: Definitions = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            found[f"{module}.{node.name}"] = Function(f"{module}.{node.name}", node)
        elif isinstance(node, ast.ClassDef):
            found[f"{module}.{node.name}"] = _class(f"{module}.{node.name}", node)
        elif not isinstance(node, ast.Assign):
            raise unsupported_syntax(node)
    return found


def _class(name: str, node: ast.ClassDef) -> Class:
    cls = Class(name, ast.unparse(node.bases[0]) if node.bases else "")
    for item in node.body:
        match item:
            case ast.FunctionDef():
                cls.methods[item.name] = Function(f"{name}.{item.name}", item)
            case ast.AnnAssign(ast.Name(attribute), annotation, None):
                cls.fields[attribute] = ast.unparse(annotation)
            case ast.Assign([ast.Subscript(_, ast.Constant(str(attribute)))], annotation):
                cls.fields[attribute] = ast.unparse(annotation)  # `__annotations__["0"] = ...`
            case ast.AnnAssign(ast.Name(attribute), _, ast.expr() as value) | ast.Assign(
                [ast.Name(attribute)], value
            ):
                cls.constants[attribute] = value
    return cls


def unsupported_syntax(node: ast.AST) -> LoadError:
    """The error for code that torch does not write."""
    return LoadError(f"its code is not TorchScript that jnd can run: {ast.unparse(node)!r:.120}")


def dotted(node: ast.expr) -> str:
    """`"a.b.c"` for that expression, and `""` for anything but names and dots."""
    if isinstance(node, ast.Attribute):
        return f"{owner}.{node.attr}" if (owner := dotted(node.value)) else ""
    return node.id if isinstance(node, ast.Name) else ""


def op_called(name: str) -> str | None:
    """The op that a call of this dotted name means, if it means one."""
    match name.split("."):
        case ["torch", op]:
            return f"aten::{op}"
        case ["ops", space, op]:
            return f"{space}::{op}"
    return None


def functions(definitions: Definitions) -> Iterator[Function]:
    """Every function and method."""
    for definition in definitions.values():
        yield from definition.methods.values() if isinstance(definition, Class) else [definition]
