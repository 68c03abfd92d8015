import re
import subprocess
import sys

import pytest

from jnd import io
from tests.support.shared import ROOT, shared


def train_cnn(*args):
    command = [sys.executable, ROOT / "examples/train_cnn.py", *map(str, args)]
    # As users run it: with the compiler's optimisations on.
    return subprocess.run(command, capture_output=True, text=True, env={"PYTHONPATH": str(ROOT)})


def accuracy(run, images):
    return float(re.search(rf"on {images} held-out images: ([\d.]+)%", run.stdout + run.stderr)[1])


def test_digits(tmp_path):
    pytest.importorskip("sklearn")
    assert accuracy(train_cnn("--epochs", 5, "--save", tmp_path / "cnn.pt"), 360) >= 97
    assert io.inspect(tmp_path / "cnn.pt")["0.weight"].shape == (32, 1, 3, 3)


@pytest.mark.slow
def test_mnist():
    assert accuracy(train_cnn(shared("data/mnist")), 2000) >= 96


def test_a_folder_with_no_images(tmp_path):
    run = train_cnn(tmp_path)
    assert run.returncode and "no file named like" in run.stderr and "Traceback" not in run.stderr
