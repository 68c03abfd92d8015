"""The public names and signatures are pinned in public_api.txt.

A line may be added to that file, or grow an optional argument. Any other change breaks programs.
To write it again: python -m tests.test_public_api
"""

import importlib
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jnd.nn import Layer

PINNED = Path(__file__).with_name("public_api.txt")
SUBMODULES = (
    "export fft image io linalg models nn nn.functional nn.init porting random special training"
)
MODULES = ["jnd", *(f"jnd.{name}" for name in SUBMODULES.split())]


def signature(f):
    """Names, kinds and defaults. Annotations are left out, since they may be tightened."""
    try:
        found = inspect.signature(f)
    except ValueError:
        return ""
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    text = str(inspect.Signature(bare))
    return re.sub(r"<(?:function|class) '?(?:[\w.]+\.)?(\w+)[^>]*>", r"\1", text)


def is_ours(value):
    return getattr(value, "__module__", "").startswith("jnd")


def lines(module):
    for name in sorted(module.__all__):
        value, full = getattr(module, name), f"{module.__name__}.{name}"
        yield full + (signature(value) if callable(value) and is_ours(value) else "")
        if inspect.isclass(value) and is_ours(value):
            own = {k for cls in value.__mro__ if is_ours(cls) for k in vars(cls)}
            for member in sorted(k for k in own if k[0] != "_" or k == "__call__"):
                found = getattr(value, member, None)
                if found is not Layer.replace or value is Layer:
                    if inspect.isroutine(found):
                        yield f"{full}.{member}{signature(found)}"
                    elif inspect.isdatadescriptor(found):
                        yield f"{full}.{member}"


def surface():
    return [line for name in MODULES for line in lines(importlib.import_module(name))]


def test_the_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text().splitlines()


@pytest.mark.parametrize("name", MODULES)
def test_everything_public_is_documented(name):
    module = importlib.import_module(name)
    public = [getattr(module, each) for each in module.__all__]
    defined = [each for each in public if inspect.isclass(each) or inspect.isfunction(each)]
    assert not [each for each in defined if is_ours(each) and not each.__doc__]


@pytest.mark.parametrize("name", MODULES)
def test_a_public_class_has_its_source_and_its_pickle(name):
    module = importlib.import_module(name)
    for each in map(vars(module).get, module.__all__):
        if isinstance(each, type) and is_ours(each) and not issubclass(each, BaseException):
            assert f"class {each.__name__}" in inspect.getsource(each)
            assert pickle.loads(pickle.dumps(each)) is each


def test_a_fresh_process_reads_such_a_pickle():
    pickled = pickle.dumps(importlib.import_module("jnd.nn").ReLU())
    script = "import pickle, sys; assert pickle.load(sys.stdin.buffer)(-1.0) == 0"
    subprocess.run([sys.executable, "-c", script], input=pickled, check=True)


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
