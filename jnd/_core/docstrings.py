"""Sharing the text of docstrings: among like functions, and between a function and its layer.

Docstrings have Google's sections. In shared text, `<size>` and the like stand for what differs
among the 1d, 2d and 3d forms of an op.
"""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_HEADING = re.compile(r"^(Args|Inputs|Attributes|Returns|Yields|Raises):\n((?: {4}.*\n?)+)", re.M)
_ENTRY = re.compile(r"^ {4}\**(\w+):.*(?:\n {5,}.*)*", re.M)
_ORDER = ("Args", "Inputs", "Attributes", "Returns", "Yields", "Raises")
_AXES = {1: ["L"], 2: ["H", "W"], 3: ["D", "H", "W"]}


@dataclasses.dataclass
class Docstring:
    """Its prose, the body of each section by heading, and its example."""

    text: str
    sections: dict[str, str]
    example: str

    @classmethod
    def parse(cls, doc: str | None) -> "Docstring":
        """From the text of one."""
        body, prompt, example = inspect.cleandoc(doc or "").partition(">>> ")
        sections = {name: lines.rstrip() for name, lines in _HEADING.findall(body)}
        return cls(_HEADING.sub("", body).strip(), sections, prompt + example)

    def entries(self, heading: str = "Args") -> dict[str, str]:
        """The lines about each argument in a section."""
        return {found[1]: found[0] for found in _ENTRY.finditer(self.sections.get(heading, ""))}

    def __str__(self) -> str:
        sections = [f"{name}:\n{self.sections[name]}" for name in _ORDER if self.sections.get(name)]
        return "\n\n".join(filter(None, [self.text, *sections, self.example])) + "\n"


def documented(*shared: str, dims: int = 0, like: Any = None) -> Callable[[T], T]:
    """A decorator that completes a docstring with whatever it lacks.

    Args:
        *shared: Docstrings to draw on, the first before the others. Their prose is added, and
            their sections and the entries for this object's arguments fill the gaps.
        dims: The number of spatial axes. For 2, `<size>` becomes `H, W`, `<out>` `H', W'`,
            `<kernel>` `kH, kW`, `<n>` `2`, and a number such as `<8>` becomes `8, 8`.
        like: For a layer, the function that it applies. Its prose comes first, its arguments without
            defaults are the layer's inputs, and its example is turned into one of the layer.
    """

    def decorate(target: T) -> T:
        if target.__doc__ is not None:  # `python -OO` drops them all.
            doc = _completed(target, [*map(Docstring.parse, (target.__doc__, *shared))], like)
            target.__doc__ = _in_dims(str(doc), dims) if dims else str(doc)
        return target

    return decorate


def describe_arguments(namespace: Mapping[str, Any], meanings: Mapping[str, str]) -> None:
    """Give the functions that a public module exports the entries of `meanings` that they lack."""
    for name in namespace["__all__"]:
        if inspect.isfunction(function := namespace.get(name)) and function.__doc__:
            if "Args:" not in function.__doc__:
                names = [each for each in _arguments(function) if each in meanings]
                doc = Docstring.parse(function.__doc__)
                doc.sections["Args"] = "\n".join(f"    {each}: {meanings[each]}" for each in names)
                function.__doc__ = str(doc)


def _completed(target: Any, sources: list[Docstring], function: Any) -> Docstring:
    names = _arguments(target)
    texts, example = [doc.text for doc in sources], next((d.example for d in sources if d.example), "")
    if function is not None:
        applied = Docstring.parse(function.__doc__)
        required = [p.name for p in inspect.signature(function).parameters.values() if p.default is p.empty]
        inputs = [applied.entries()[name] for name in required if name not in names]
        applied.sections["Inputs"] = "\n".join(inputs)
        sources, texts = [*sources, applied], [applied.text, *texts]
        example = example or _as_layer(applied.example, function.__name__, target.__name__, names)
    sections = {k: body for doc in reversed(sources) for k, body in doc.sections.items()}
    entries = {k: lines for doc in reversed(sources) for k, lines in doc.entries().items()}
    sections["Args"] = "\n".join(entries[name] for name in names if name in entries)
    return Docstring("\n\n".join(filter(None, texts)), sections, example)


def _arguments(target: Any) -> tuple[str, ...]:
    """Their names. `inspect.signature` would be a large part of the time that importing takes."""
    is_class = isinstance(target, type)
    function = inspect.unwrap(target.__init__ if is_class else target)
    if (code := getattr(function, "__code__", None)) is None:
        return ()
    starred = bool(code.co_flags & inspect.CO_VARARGS), bool(code.co_flags & inspect.CO_VARKEYWORDS)
    plain, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    found: tuple[str, ...] = code.co_varnames[: named + sum(starred)]
    many = found[named : named + starred[0]]
    return (*found[is_class:plain], *many, *found[plain:named], *found[named + starred[0] :])


def _as_layer(example: str, function: str, layer: str, settings: tuple[str, ...]) -> str:
    """`F.f(x, p=2)` becomes `nn.Layer(p=2)(x)`. The keywords that the layer takes move to it."""
    lines = example.split("\n")
    for i, line in enumerate(lines):
        if line.startswith(">>> ") and f"F.{function}(" in line:
            source = line[4:]
            calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
            call = next(node for node in calls if getattr(node.func, "attr", "") == function)
            own = [source[k.col_offset : k.end_col_offset] for k in call.keywords if k.arg in settings]
            rest = [*call.args, *(k for k in call.keywords if k.arg not in settings)]
            inputs = [source[node.col_offset : node.end_col_offset] for node in rest]
            made = f"nn.{layer}({', '.join(own)})({', '.join(inputs)})"
            lines[i] = f">>> {source[: call.col_offset]}{made}{source[call.end_col_offset :]}"
    return "\n".join(lines)


def _in_dims(text: str, dims: int) -> str:
    def spelt(found: re.Match[str]) -> str:
        form = {"size": "{}", "out": "{}'", "kernel": "k{}"}.get(found[1], found[1])
        return str(dims) if form == "n" else ", ".join(map(form.format, _AXES[dims]))

    return re.sub(r"<(size|out|kernel|n|\d+)>", spelt, text)
