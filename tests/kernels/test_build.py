"""Building the native library, in processes of their own and from a source of one line."""

import os
import pickle
import shutil
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize

import jnd.nn.functional as F
from jnd._kernels.native import build
from tests.support.shared import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")

BUILD = """
import pathlib, sys
from jnd._kernels.native import build
build._SOURCES = pathlib.Path(sys.argv[1])
build.target.cache_clear()
print(build.built())
"""
DESERIALIZE = """
import pickle, sys, jnd
from jax.experimental.serialize_executable import deserialize_and_load
saved, *inputs = pickle.load(open(sys.argv[1], "rb"))
print(deserialize_and_load(*saved)(*inputs).max())
"""
CONVOLVE = """
import numpy as np, jnd.nn.functional as F
for outputs in (16, 17):
    print(F.conv2d(np.ones((4, 16, 40, 40), "f"), np.ones((outputs, 16, 3, 3), "f")).max().item())
"""


def started(code, *args, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("JND_")}
    env = inherited | {"JAX_PLATFORMS": "cpu"} | {k: str(v) for k, v in settings.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code, *args], cwd=ROOT, env=env, **pipes)


def test_racing_processes_build_once_and_a_new_source_builds_again(tmp_path):
    (tmp_path / "one.cc").write_text("int one() { return 1; }")
    racers = [started(BUILD, tmp_path, XDG_CACHE_HOME=tmp_path) for _ in range(3)]
    paths, notes = zip(*(racer.communicate() for racer in racers), strict=True)
    assert len(set(paths)) == 1 and os.path.exists(paths[0].strip())
    assert "".join(notes).count("\n") == "".join(notes).count("jnd: building") == 1
    (tmp_path / "one.cc").write_text("int one() { return 2; }")
    path, note = started(BUILD, tmp_path, XDG_CACHE_HOME=tmp_path).communicate()
    assert path != paths[0] and "jnd: building" in note


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_library_that_was_cut_off_is_built_again(tmp_path, monkeypatch, kept):
    (tmp_path / "one.cc").write_text("int one() { return 1; }")
    monkeypatch.setattr(build, "_SOURCES", tmp_path)
    monkeypatch.setattr(build, "_path", lambda: tmp_path / "one.so")
    whole = build.built().read_bytes()
    build.built().write_bytes(whole[: int(kept * len(whole))])
    assert build.built().read_bytes() == whole


@pytest.mark.parametrize("form", ["native"], indirect=True)
def test_a_serialised_executable_runs_in_a_new_process(form, tmp_path):
    x, weight = np.ones((2, 4, 8, 8), "f"), np.ones((4, 4, 3, 3), "f")
    lowered = jax.jit(lambda x, weight: F.conv2d(x, weight).data).lower(x, weight)
    assert "@jnd_kernel" in lowered.as_text()
    (tmp_path / "saved").write_bytes(pickle.dumps((serialize(lowered.compile()), x, weight)))
    flags = {"JND_CXXFLAGS": os.environ.get("JND_CXXFLAGS", "")}
    assert started(DESERIALIZE, tmp_path / "saved", **flags).communicate()[0] == "36.0\n"


def test_windows_goes_without_it_and_says_nothing(monkeypatch, caplog):
    monkeypatch.setattr(build, "os", types.SimpleNamespace(name="nt", environ={}))
    monkeypatch.setattr(build, "load", lambda: pytest.fail("it was built"))
    x = np.ones((300, 300), "f")
    assert jax.jit(lambda x: F.linear(x, x).data)(x).min() == 300 and not caplog.text


@pytest.mark.parametrize("fault", ["no compiler", "no cache", "switched off"])
def test_everything_works_without_the_library(fault, tmp_path):
    (tmp_path / "file").touch()
    settings = {
        "no compiler": {"CXX": "no-such-compiler"},
        "no cache": {"XDG_CACHE_HOME": tmp_path / "file"},
        "switched off": {"JND_NATIVE": 0},
    }
    output, note = started(CONVOLVE, **{"XDG_CACHE_HOME": tmp_path} | settings[fault]).communicate()
    assert output.split() == ["144.0", "144.0"]
    assert note.count("slower CPU kernels") == (fault != "switched off")
    assert not list(tmp_path.rglob("*.so"))
