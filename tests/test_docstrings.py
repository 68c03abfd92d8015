"""Public names describe their arguments, and the examples in docstrings run."""

import doctest
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jnd

MODULES = [m.name for m in pkgutil.walk_packages(jnd.__path__, "jnd.")]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


class Finder(doctest.DocTestFinder):
    """A public class names its public module, and its methods name the private one."""

    def _from_module(self, module, value):
        return (getattr(value, "__module__", None) or "jnd").partition(".")[0] == "jnd"


def examples():
    found = {}
    for name in MODULES:
        for test in Finder().find(importlib.import_module(name), globs={}):
            if test.examples:
                found.setdefault(test.docstring, pytest.param(test, id=test.name))
    return found.values()


@pytest.mark.parametrize("example", list(examples()))
def test_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs.update(jax=jax, np=np, jnd=jnd)
    for alias, module in {"nn": "jnd.nn", "F": "jnd.nn.functional", "io": "jnd.io"}.items():
        example.globs[alias] = importlib.import_module(module)
    assert doctest.DocTestRunner(optionflags=FLAGS).run(example).failed == 0


def public(*modules):
    """The functions and classes that these modules define and export, by their full names."""
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            value = getattr(module, name)
            is_code = inspect.isfunction(value) or inspect.isclass(value)
            if is_code and value.__module__.startswith("jnd"):
                yield f"{module.__name__}.{name}", value


def undescribed(value):
    """The arguments that have no entry in the docstring."""
    if inspect.isclass(value) and not any(map(inspect.isfunction, [value.__init__, value.__new__])):
        return []
    if getattr(value, "_is_protocol", False):  # It is never called.
        return []
    entries = re.findall(r"^    \**(\w+): \S", inspect.cleandoc(value.__doc__), re.M)
    return [name for name in inspect.signature(value).parameters if name not in entries]


def test_layers_and_training_describe_every_argument_and_give_an_example():
    names = dict(public("jnd.nn", "jnd.nn.functional", "jnd.nn.init", "jnd.training"))
    assert len(names) > 290
    assert {name: left for name, value in names.items() if (left := undescribed(value))} == {}
    assert [name for name, value in names.items() if ">>> " not in value.__doc__] == []
    assert [name for name, value in names.items() if re.search(r"<\w+>", value.__doc__)] == []


def test_array_functions_describe_every_argument():
    names = public("jnd", *(f"jnd.{m}" for m in ["fft", "image", "linalg", "random", "special"]))
    functions = {name: value for name, value in names if inspect.isfunction(value)}
    assert len(functions) > 400
    assert {name: left for name, value in functions.items() if (left := undescribed(value))} == {}


def test_jnd_imports_where_python_drops_docstrings():
    subprocess.run([sys.executable, "-OO", "-c", "import jnd.models, jnd.training"], check=True)
