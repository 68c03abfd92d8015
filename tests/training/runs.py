"""A small run with every kind of CPU kernel in it, for tests that compare runs."""

import multiprocessing
import os
import re
import subprocess
import sys

import jax
import numpy as np
import optax

from jnd import nn
from jnd.training import TrainState, fit
from tests.support.shared import ROOT

KEY = jax.random.key(0)
_rng = np.random.default_rng(0)
# In batches of 8, the last has 5: a share that no mesh here divides.
X, LABELS = _rng.standard_normal((21, 16, 8, 8), "f"), _rng.integers(4, size=21)
ROWS = X[:, :, 0, 0]
OPTIMIZER = optax.sgd(0.05, momentum=0.9)
_AS_MAIN = "import runpy, sys; sys.argv = argv; runpy.run_path(argv[0], run_name='__main__')"


def drawn(build):
    """The model with weights from NumPy, since JAX compiles a draw for each shape."""
    rng = np.random.default_rng(1)

    def fill(path, x):
        positive = "running_var" in jax.tree_util.keystr(path)
        return jax.device_put((rng.uniform(-0.3, 0.3, x.shape) + positive).astype(x.dtype))

    return jax.tree.map_with_path(fill, jax.eval_shape(build))


def cnn():
    return nn.Sequential(
        nn.Conv2d(16, 16, 3, padding=1, key=KEY),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, padding=1, groups=16, key=KEY),
        nn.MaxPool2d(3, 2, 1),
        nn.Dropout(0.2),
        nn.Conv2d(16, 12, 1, key=KEY),
        nn.AvgPool2d(2),
        nn.Dropout2d(0.2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(12, 4, key=KEY),
    )


def mlp():
    hidden = nn.Linear(16, 12, key=KEY), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(*hidden, nn.Linear(12, 4, key=KEY))


def linear():
    return nn.Linear(16, 4, key=KEY)


def start(build=mlp, optimizer=OPTIMIZER, key=KEY):
    return TrainState.create(drawn(build), optimizer, key=key)


def run(data=(ROWS, LABELS), state=None, **options):
    size = {} if isinstance(data, list) else {"batch_size": 8}
    options = {"epochs": 3, "progress": False} | size | options
    if options["epochs"] is None:
        del options["epochs"]
    return fit(start() if state is None else state, data, **options)


def in_batches(size=8):
    return [(ROWS[i : i + size], LABELS[i : i + size]) for i in range(0, len(ROWS), size)]


def assert_same_run(got, want, atol=2e-5):
    """The states and the histories agree; with `atol=0`, to the bit."""
    assert list(got[1]) == list(want[1])
    leaves = (jax.tree.leaves((state, dict(history))) for state, history in (got, want))
    for a, b in zip(*leaves, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=atol, equal_nan=False)


def collectives(lowered, kind):
    """The shapes of the arrays that one kind of collective gives, in the compiled program."""
    results = re.findall(rf"= (.*?) {kind}(?:-start)?\(", lowered.compile().as_text())
    found = re.findall(r"\w\[([\d,]*)\]", " ".join(results))
    return [tuple(int(n) for n in shape.split(",") if n) for shape in found]


def python(*args, devices=1):
    """A new process with this many simulated CPU devices."""
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "PYTHONPATH": str(ROOT),
    }
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=ROOT,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def killed(number, path, *args):
    """Run a file as a program, which must die of this signal. Its imports are paid for once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "orbax.checkpoint", "jnd.training"])
    process = context.Process(target=exec, args=(_AS_MAIN, {"argv": [path, *map(str, args)]}))
    process.start()
    process.join(600)
    code = process.exitcode
    process.kill()
    assert code == -number


def finish(*processes, seconds=600):
    """What the processes printed, once all have ended well."""
    try:
        outputs = [process.communicate(timeout=seconds)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [p.returncode for p in processes] == [0] * len(processes), "\n".join(outputs)
    return outputs
