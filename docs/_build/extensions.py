"""Griffe extensions for the reference."""

import dataclasses
import inspect
import re

import griffe


class Docstrings(griffe.Extension):
    """Take each docstring as `help` shows it, since shared text is added at import."""

    def on_instance(self, *, obj, **_):
        if not obj.docstring:
            return
        if (obj.is_class or obj.is_function) and obj.parent.is_module:
            value = getattr(griffe.dynamic_import(obj.parent.path), obj.name, None)
            obj.docstring.value = inspect.getdoc(value) or obj.docstring.value
        obj.docstring.value = as_markdown(obj.docstring.value)


class MadeFunctions(griffe.Extension):
    """Ops that a factory makes would pass for mere attributes."""

    def on_module_members(self, *, mod, **_):
        for name, member in list(mod.members.items()):
            if member.is_alias or not member.is_attribute or name.startswith("_"):
                continue
            value = getattr(griffe.dynamic_import(mod.path), name, None)
            if inspect.isfunction(value) and value.__doc__:
                parameters = griffe.Parameters(*map(described, parameters_of(value)))
                docstring = griffe.Docstring(
                    as_markdown(inspect.getdoc(value)),
                    parser="google",
                    parser_options={"warnings": False},
                )
                function = griffe.Function(name, parameters=parameters, docstring=docstring)
                mod.set_member(name, function)


class MadeConstructors(griffe.Extension):
    """Named tuples, and layers that only declare settings, have no `__init__` in their source."""

    def on_class_members(self, *, cls, **_):
        if cls.name.startswith("_") or cls.decorators or "__init__" in cls.members:
            return
        value = griffe.dynamic_import(cls.path)
        if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
            own = griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)
            parameters = griffe.Parameters(own, *map(described, parameters_of(value)))
            cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def as_markdown(doc):
    def as_list(section):
        return "**Inputs:**\n\n" + re.sub(r"^ {4}(\w+):", r"- **`\1`** –", section[1], flags=re.M)

    doc = re.sub(r"^Inputs:\n((?: {4}.*\n?)+)", as_list, doc, flags=re.M)
    # Griffe would make a list of one item, which begins with a dash for the missing type.
    doc = re.sub(r"^(Returns|Yields):\n {4}", r"**\1:** ", doc, flags=re.M)
    # Markdown would take `>>>` for a quotation.
    return re.sub(r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", doc, flags=re.M)


def parameters_of(function):
    return inspect.signature(function).parameters.values()


def described(parameter):
    return griffe.Parameter(
        parameter.name,
        kind=griffe.ParameterKind(parameter.kind.description),
        default=None if parameter.default is parameter.empty else repr(parameter.default),
    )
