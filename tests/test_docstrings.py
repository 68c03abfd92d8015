"""The examples in docstrings run, with the usual imports made."""

import doctest
import importlib
import pkgutil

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
