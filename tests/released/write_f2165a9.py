"""Writes the files in `f2165a9/`. Run it against a checkout of that release alone.

PYTHONPATH=<release> python tests/released/write_f2165a9.py tests/released/f2165a9
"""

import importlib
import pickle
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax

import jnd
from jnd import io, nn, training

KEY = jax.random.key(0)
_rng = np.random.default_rng(0)
X, LABELS = _rng.standard_normal((12, 16, 8, 8), "f"), _rng.integers(3, size=12)
OPTIMIZER = optax.sgd(0.05, momentum=0.9)
FIT = {"batch_size": 4, "progress": False}
PUBLIC = "export fft image io linalg models nn nn.functional porting random training"


def network(n, **key):
    """The same layers from `jnd.nn` or `torch.nn`."""
    return n.Sequential(
        n.Conv2d(16, 16, 3, padding=1, **key),
        n.BatchNorm2d(16),
        n.ReLU(),
        n.MaxPool2d(2),
        n.Conv2d(16, 4, 2, stride=2, **key),
        n.Flatten(),
        n.Linear(16, 3, **key),
    )


def start():
    return training.TrainState.create(network(nn, key=KEY), OPTIMIZER, key=KEY)


def pickled_names():
    """How a pickle refers to each public class and function."""
    modules = [jnd, *(importlib.import_module(f"jnd.{name}") for name in PUBLIC.split())]
    for module in modules:
        for name in module.__all__:
            value = getattr(module, name)
            home = sys.modules.get(getattr(value, "__module__", ""))
            if getattr(home, "__name__", "").startswith("jnd") and (
                getattr(home, getattr(value, "__name__", ""), None) is value
            ):
                yield f"{module.__name__}.{name} {home.__name__} {value.__name__}"


def write(folder):
    import torch

    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps local paths out of the export.
    torch.manual_seed(0)
    theirs, x = network(torch.nn), torch.from_numpy(X)
    theirs(x)  # So that batch norm has statistics of its own.
    theirs.eval()
    model = nn.load_state_dict(network(nn, key=KEY), theirs.state_dict())
    with tempfile.TemporaryDirectory() as scratch:
        torch.export.save(torch.export.export(theirs, (x,)), f"{scratch}/model.pt2")
        torch.jit.script(theirs).save(f"{scratch}/model.pt")
        exported, scripted = (io.load_model(f"{scratch}/model.{end}") for end in ("pt2", "pt"))
    models = {
        "plain": model,
        "frozen": nn.freeze(model),
        "exported": exported,
        "scripted": scripted,
        "nested": nn.Sequential(
            {"body": nn.Remat(model), "same": nn.Scan([nn.Identity()]), "last": nn.functional.relu}
        ),
    }
    for name, each in models.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(each))
    jnd.export.save(folder / "model.jax", model, X)

    state, history = training.fit(
        start(), (X, LABELS), epochs=1, checkpoints=folder / "checkpoints", **FIT
    )
    for note in folder.rglob("commit_success.txt"):  # Orbax writes the local path into these.
        note.write_text(note.read_text().replace(str(folder), ""))
    io.save(folder / "state.safetensors", state)
    (folder / "history.pickle").write_bytes(pickle.dumps(history))
    final, _ = training.fit(start(), (X, LABELS), epochs=2, **FIT)
    np.savez(
        folder / "expected.npz",
        torch=theirs(x).detach().numpy(),
        one_epoch=state.model(X),
        two_epochs=final.model(X),
        loss=history["loss"],
    )
    (folder / "names.txt").write_text("\n".join(pickled_names()) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
