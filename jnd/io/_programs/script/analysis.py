"""What can be told of TorchScript code without running it."""

import ast
from collections.abc import Iterator

from jnd.io._programs import aten
from jnd.io._programs.script.code import Class, Definitions, Function, dotted, functions, op_called

_TORCH_ITSELF = "__torch__.torch."
# The arguments that a frozen model's constants fill without being weights to train.
_NOT_TRAINED = {
    "torch.batch_norm": (3, 4),
    "torch.instance_norm": (3, 4),
    "torch.scaled_dot_product_attention": (3,),
}


def unsupported_ops(definitions: Definitions) -> Iterator[str]:
    """The ops that the code mentions and jnd lacks.

    torch's own functions are saved whole, with branches for settings that the model does not use.
    Those are left out.
    """
    for function in functions(definitions):
        for node in _nodes(function.tree, not function.name.startswith(_TORCH_ITSELF)):
            if (op := _op(node)) and not aten.is_supported(op):
                yield op


def certain_ops(definitions: Definitions, method: Function) -> Iterator[str]:
    """The ops outside any branch, in `method` and in what it calls outside any branch."""
    pending, seen = [method], {method}
    while pending:
        function = pending.pop()
        # The class of each variable that holds a module, as the types of the fields give it.
        classes = {"self": definitions.get(function.name.rpartition(".")[0])}
        for node in _nodes(function.tree, branches=False):
            callee = None
            match node:
                case ast.Assign([ast.Name(name)], value):
                    owner, field = _attribute_read(value)
                    if isinstance(cls := classes.get(owner), Class):
                        classes[name] = definitions.get(cls.fields.get(field, ""))
                case ast.Call(ast.Attribute(ast.Name(owner), name)) if isinstance(
                    cls := classes.get(owner), Class
                ):
                    callee = cls.methods.get(name)
                case ast.Attribute() if isinstance(
                    found := definitions.get(dotted(node)), Function
                ):
                    callee = found
            if op := _op(node):
                yield op
            if callee is not None and callee not in seen:
                seen.add(callee)
                pending.append(callee)


def not_trained(definitions: Definitions) -> set[str]:
    """The constants of a frozen model that are statistics or masks."""
    return {
        dotted(node.args[i])
        for function in functions(definitions)
        for node in ast.walk(function.tree)
        if isinstance(node, ast.Call)
        for i in _NOT_TRAINED.get(dotted(node.func), ())
        if i < len(node.args)
    }


def written_attributes(definitions: Definitions) -> set[str]:
    """A tensor under one of these names may be state, so it cannot be built into the program."""
    written = set()
    for function in functions(definitions):
        origins: dict[str, str] = {}
        for node in _nodes(function.tree, branches=True):
            match node:
                case ast.Attribute(_, name, ast.Store()):
                    written.add(name)
                case ast.Assign([ast.Name(name)], value):
                    origins[name] = _origin(value, origins)
                case ast.Call(_, [first, *_]) if (op := _op(node)) and (
                    op == "aten::_set_item" or aten.writes(op)
                ):
                    written.add(_origin(first, origins))
    return written


def read_attributes(definitions: Definitions) -> set[str]:
    """The names of the attributes that the code reads. Any other is only a record."""
    return {
        node.attr if isinstance(node, ast.Attribute) else _attribute_read(node)[1]
        for function in functions(definitions)
        for node in ast.walk(function.tree)
        if isinstance(node, ast.Call)
        or (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load))
    }


def _origin(node: ast.expr, origins: dict[str, str]) -> str:
    """The attribute that a value is, or is a part or a view of; otherwise `""`."""
    match node:
        case ast.Name(name):
            return origins.get(name, "")
        case ast.Subscript(whole):
            return _origin(whole, origins)
        case ast.Call(_, [first, *_]) if (op := _op(node)) and aten.may_alias(op):
            return _origin(first, origins)
    return _attribute_read(node)[1]


def _attribute_read(node: ast.expr) -> tuple[str, str]:
    match node:
        case ast.Attribute(ast.Name(owner), name) | ast.Call(
            ast.Name("getattr"), [ast.Name(owner), ast.Constant(str(name))]
        ):
            return owner, name
    return "", ""


def _nodes(tree: ast.AST, branches: bool) -> Iterator[ast.AST]:
    """Every node, in the order of the source."""
    pending = [tree]
    while pending:
        yield (node := pending.pop())
        closed = not branches and isinstance(node, ast.If | ast.IfExp | ast.While | ast.For)
        inner = list(ast.iter_child_nodes(node))
        pending += inner[:1] if closed else reversed(inner)


def _op(node: ast.AST) -> str | None:
    return op_called(dotted(node.func)) if isinstance(node, ast.Call) else None
