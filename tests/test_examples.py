import functools
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from jnd import io
from tests.support.hub import downloaded
from tests.support.shared import ROOT, shared


def example(name, *args):
    command = [sys.executable, ROOT / f"examples/{name}.py", *map(str, args)]
    # As users run it: with the compiler's optimisations on.
    return subprocess.run(command, capture_output=True, text=True, env={"PYTHONPATH": str(ROOT)})


train_cnn = functools.partial(example, "train_cnn")


def accuracy(run, images):
    return float(re.search(rf"on {images} held-out images: ([\d.]+)%", run.stdout + run.stderr)[1])


def test_digits(tmp_path):
    pytest.importorskip("sklearn")
    assert accuracy(train_cnn("--epochs", 5, "--save", tmp_path / "cnn.pt"), 360) >= 97
    assert io.inspect(tmp_path / "cnn.pt")["0.weight"].shape == (32, 1, 3, 3)


@pytest.mark.slow
def test_mnist():
    assert accuracy(train_cnn(shared("data/mnist")), 2000) >= 96


def resemblance(picture):
    """How far a grid's 64 samples are from their nearest real digits, and those digits' classes."""
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    cells = np.asarray(io.load_image(picture, "L"))[0, 2:, 2:].reshape(8, 34, 8, 34)
    samples = cells[:, :32:4, :, :32:4].transpose(0, 2, 1, 3).reshape(64, 1, 64)
    distances = np.linalg.norm(samples - digits.data / 16, axis=2)
    return np.median(distances.min(1)), set(digits.target[distances.argmin(1)])


@pytest.mark.parametrize(
    "name, steps, picture",
    [
        pytest.param("train_diffusion", 5, "samples-00005.png", marks=pytest.mark.end_to_end),
        pytest.param("train_gan", 5, "samples.png", marks=pytest.mark.end_to_end),
        pytest.param("train_diffusion", 4000, "samples-04000.png", marks=pytest.mark.slow),
        pytest.param("train_gan", 6000, "samples.png", marks=pytest.mark.slow),
    ],
)
def test_generative_models(name, steps, picture, tmp_path):
    pytest.importorskip("sklearn")
    run = example(name, "--steps", steps, "--out", tmp_path)
    assert run.returncode == 0, run.stderr
    assert {str(steps), "log.csv", picture} <= {path.name for path in tmp_path.iterdir()}
    if steps > 5:
        distance, classes = resemblance(tmp_path / picture)
        # A real digit is 1.0 from the nearest other one, and the mean of them all is 1.5.
        assert distance < 1.3 and len(classes) >= 9


def test_a_folder_with_no_images(tmp_path):
    run = train_cnn(tmp_path)
    assert run.returncode and "no file named like" in run.stderr and "Traceback" not in run.stderr


@pytest.mark.slow
def test_a_text_classifier():
    downloaded("sentence-transformers/all-MiniLM-L6-v2")
    command = [sys.executable, ROOT / "examples/classify_text.py"]
    settings = {k: v for k, v in os.environ.items() if k != "XLA_FLAGS"} | {"PYTHONPATH": str(ROOT)}
    run = subprocess.run(command, capture_output=True, text=True, env=settings)
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"held-out texts: ([\d.]+)", run.stdout)[1]) > 0.7


@pytest.mark.slow
def test_gpt():
    run = example("train_gpt")
    assert run.returncode == 0, run.stderr
    # Guessing each character by its frequency alone would cost over 4 bits.
    assert float(re.search(r"held out: ([\d.]+) bits", run.stdout)[1]) < 1.9


@pytest.mark.slow
def test_preferences(tmp_path):
    downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    run = example("tune_preferences", "--out", tmp_path)
    assert run.returncode == 0, run.stderr
    assert "after:  ['Rome.', 'Berlin.', 'Moscow.']" in run.stdout
    assert (tmp_path / "adapter_model.safetensors").exists()
