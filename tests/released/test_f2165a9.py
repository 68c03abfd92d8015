"""What release f2165a9 wrote still opens. The files are never rewritten."""

import importlib
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jnd
from jnd import io, nn, training
from tests.released.write_f2165a9 import FIT, LABELS, PUBLIC, X, start
from tests.support.shared import ROOT

FILES = Path(__file__).with_name("f2165a9")
EXPECTED = np.load(FILES / "expected.npz")


def unpickled(name):
    return pickle.loads((FILES / f"{name}.pickle").read_bytes())


def assert_gives(output, name):
    np.testing.assert_allclose(output, EXPECTED[name], atol=1e-4)


@pytest.mark.parametrize("name", ["plain", "frozen", "exported", "scripted"])
def test_a_pickled_model_gives_what_torch_gave(name):
    model = unpickled(name)
    assert_gives(jax.jit(lambda model: model(X))(model), "torch")
    assert list(nn.state_dict(model)) == list(nn.state_dict(unpickled("plain")))
    assert_gives(pickle.loads(pickle.dumps(model))(X), "torch")


def test_a_pickle_of_wrappers_and_functions():
    np.testing.assert_allclose(unpickled("nested")(X), EXPECTED["torch"].clip(0), atol=1e-4)


def test_a_pickle_opens_before_jnd_is_imported():
    code = f"import pickle; print(pickle.load(open({str(FILES / 'scripted.pickle')!r}, 'rb')))"
    assert b"SavedModel" in subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)


def test_every_name_that_a_pickle_can_hold_is_found():
    for line in (FILES / "names.txt").read_text().splitlines():
        public, module, name = line.split()
        home, _, attribute = public.rpartition(".")
        found = pickle.loads(f"c{module}\n{name}\n.".encode())
        assert found is getattr(importlib.import_module(home), attribute), line


@pytest.mark.parametrize("name", ["jnd", *(f"jnd.{name}" for name in PUBLIC.split())])
def test_new_pickles_name_public_classes_by_their_public_module(name):
    module = importlib.import_module(name)
    classes = [each for each in map(vars(module).get, module.__all__) if isinstance(each, type)]
    assert not [c for c in classes if c.__module__.startswith("jnd") and "._" in c.__module__]


def test_an_export_runs():
    assert_gives(jnd.export.load(FILES / "model.jax").call(X), "torch")


def test_a_train_state_and_its_history_open():
    state = io.load(FILES / "state.safetensors", like=start())
    assert_gives(state.model(X), "one_epoch")
    assert state.step == 3
    assert unpickled("history")["loss"] == EXPECTED["loss"].tolist()


def test_a_checkpoint_folder_resumes(tmp_path):
    folder = shutil.copytree(FILES / "checkpoints", tmp_path / "run")
    state, history = training.fit(start(), (X, LABELS), epochs=2, checkpoints=folder, **FIT)
    assert_gives(state.model(X), "two_epochs")
    assert history["loss"][0] == EXPECTED["loss"][0]
    # With no epoch left to run, the weights can only have come from the folder.
    folder = shutil.copytree(FILES / "checkpoints", tmp_path / "again")
    state, _ = training.fit(start(), (X, LABELS), epochs=1, checkpoints=folder, **FIT)
    stored = io.load(FILES / "state.safetensors", like=start())
    jax.tree.map(np.testing.assert_array_equal, state.model, stored.model)
