"""In a forked process, as in a DataLoader's worker, an op raises where it would hang."""

import os
import subprocess
import sys

import pytest

from tests.support.shared import ROOT

CODE = """
import os, signal, sys, numpy as np, jnd
import jnd.nn.functional as F

def in_child(code):
    if not (child := os.fork()):
        signal.alarm(8)
        try:
            eval(code)
            print("ran", flush=True)
        except RuntimeError as error:
            print("refused" if "multiprocessing_context" in str(error) else error, flush=True)
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        print("hung", code, flush=True)

host, path = np.zeros((3, 300, 300), "f"), sys.argv[1]
in_child("(jnd.array(host) + 1).sum().item()")  # JAX has not started yet.
x = jnd.array(host).block_until_ready()
jnd.io.save_image(path + ".png", x)
in_child("np.asarray(x) + np.asarray(jnd.io.load_image(path + '.png'))")
for code in sys.argv[2:]:
    in_child(f"np.asarray({code})")
"""
OPS = [
    "x-0.5",
    "x.exp()",
    "x[0]",
    "x.sum()",
    "x.at[0].set(1)",
    "list(x)",
    "F.relu(host)",
    "jnd.array(host)",
    "jnd.NDArray(host)",
    "jnd.image.resize(host,(9,9))",
    "jnd.random.key(0)",
    "jnd.zeros((300,300))",
]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_ops_are_refused_only_once_jax_has_started(tmp_path):
    command = [sys.executable, "-c", CODE, tmp_path / "a", *OPS]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert lines == ["ran", "ran", *["refused"] * len(OPS)]
