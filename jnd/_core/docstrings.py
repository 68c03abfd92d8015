"""Sharing the text of docstrings: among like functions, and between a function and its layer.

Docstrings have Google's sections. In shared text, `<size>` and the like stand for what differs
among the 1d, 2d and 3d forms of an op.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_HEADING = re.compile(r"^(Args|Inputs|Attributes|Returns|Yields|Raises):\n((?: {4}.*\n?)+)", re.M)
_ENTRY = re.compile(r"^ {4}\**(\w+):.*(?:\n {5,}.*)*", re.M)
_ORDER = ("Args", "Inputs", "Attributes", "Returns", "Yields", "Raises")
# `python -OO` drops all docstrings.
_KEPT = sys.flags.optimize < 2
_AXES = {1: ["L"], 2: ["H", "W"], 3: ["D", "H", "W"]}


class Docstring(NamedTuple):
    """Its prose, each section by its heading, the lines on each argument, and its example."""

    text: str
    sections: Mapping[str, str]
    entries: Mapping[str, str]
    example: str

    def with_arguments(self, names: Iterable[str], entries: Mapping[str, str]) -> "Docstring":
        """With a section that has the entries for these arguments, in their order."""
        lines = "\n".join(entries[name] for name in names if name in entries)
        return self._replace(sections={**self.sections, "Args": lines})

    def __str__(self) -> str:
        sections = [f"{name}:\n{self.sections[name]}" for name in _ORDER if self.sections.get(name)]
        return "\n\n".join(filter(None, [self.text, *sections, self.example])) + "\n"


@functools.lru_cache(16)  # Shared text is asked for many times in a row.
def _parsed(doc: str) -> Docstring:
    body, prompt, example = (inspect.cleandoc(doc) if "\n" in doc else doc).partition(">>> ")
    sections = {name: lines.rstrip() for name, lines in _HEADING.findall(body)}
    entries = {found[1]: found[0] for found in _ENTRY.finditer(sections.get("Args", ""))}
    return Docstring(_HEADING.sub("", body).strip(), sections, entries, prompt + example)


def documented(*shared: str, dims: int = 0, like: Any = None) -> Callable[[T], T]:
    """A decorator that completes a docstring with whatever it lacks.

    Args:
        *shared: Docstrings to draw on, the first before the others. Their prose is added, and
            their sections and the entries for this object's arguments fill the gaps.
        dims: The number of spatial axes. For 2, `<size>` becomes `H, W`, `<out>` `H', W'`,
            `<kernel>` `kH, kW`, `<n>` `2`, and a number such as `<8>` becomes `8, 8`.
        like: For a layer, the function that it applies. Its prose comes first, its arguments
            without defaults are the layer's inputs, and its example is turned into one of the
            layer.
    """

    def decorate(target: T) -> T:
        if _KEPT:
            doc = _completed(target, [*map(_parsed, (target.__doc__ or "", *shared))], like)
            target.__doc__ = _in_dims(str(doc), dims) if dims else str(doc)
        return target

    return decorate


def describe_arguments(
    namespace: Mapping[str, Any], meanings: Mapping[str, str], reducing: Mapping[str, str]
) -> None:
    """Fill in the arguments that the docstrings of a public module's own functions leave out.

    For a function that takes `keepdims`, `reducing` comes before `meanings`.
    """
    for function in map(namespace.get, namespace["__all__"] if _KEPT else ()):
        if inspect.isfunction(function) and function.__module__.startswith("jnd"):
            doc, names = _parsed(function.__doc__), _arguments(function)
            usual = {**meanings, **reducing} if "keepdims" in names else meanings
            entries = {name: f"    {name}: {usual[name]}" for name in names if name in usual}
            function.__doc__ = str(doc.with_arguments(names, {**entries, **doc.entries}))


def _completed(target: Any, sources: list[Docstring], function: Any) -> Docstring:
    names, texts = _arguments(target), [doc.text for doc in sources]
    example = next((doc.example for doc in sources if doc.example), "")
    sections = {}
    if function is not None:
        applied, plain = _parsed(function.__doc__), inspect.unwrap(function)
        required = _arguments(plain)[: plain.__code__.co_argcount - len(plain.__defaults__ or ())]
        sections["Inputs"] = "\n".join(applied.entries[n] for n in required if n not in names)
        sources, texts = [*sources, applied], [applied.text, *texts]
        example = example or _as_layer(applied.example, function.__name__, target.__name__, names)
    sections |= {name: body for doc in reversed(sources) for name, body in doc.sections.items()}
    entries = {name: lines for doc in reversed(sources) for name, lines in doc.entries.items()}
    text = "\n\n".join(filter(None, texts))
    return Docstring(text, sections, entries, example).with_arguments(names, entries)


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
    before, _, rest = example.partition(f"F.{function}(")
    given, depth = [""], 0
    for at, char in enumerate(rest):
        depth += (char in "([") - (char in ")]")
        if depth < 0:
            own = [each for each in given if each.partition("=")[0] in settings and "=" in each]
            inputs = [each for each in given if each not in own]
            return f"{before}nn.{layer}({', '.join(own)})({', '.join(inputs)}{rest[at:]}"
        if char == "," and not depth:
            given.append("")
        else:
            given[-1] = (given[-1] + char).lstrip()
    return example


def _in_dims(text: str, dims: int) -> str:
    def spelt(found: re.Match[str]) -> str:
        form = {"size": "{}", "out": "{}'", "kernel": "k{}"}.get(found[1], found[1])
        return str(dims) if form == "n" else ", ".join(map(form.format, _AXES[dims]))

    return re.sub(r"<(size|out|kernel|n|\d+)>", spelt, text)
