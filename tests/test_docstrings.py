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


def examples():
    for name in MODULES:
        for test in doctest.DocTestFinder().find(importlib.import_module(name), globs={}):
            if test.examples:
                yield pytest.param(test, id=test.name)


@pytest.mark.parametrize("example", list(examples()))
def test_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs.update(jax=jax, np=np, jnd=jnd)
    for alias, module in {"nn": "jnd.nn", "F": "jnd.nn.functional", "io": "jnd.io"}.items():
        example.globs[alias] = importlib.import_module(module)
    assert doctest.DocTestRunner(optionflags=FLAGS).run(example).failed == 0
