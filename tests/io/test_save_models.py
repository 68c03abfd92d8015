"""Saving models and other pytrees, and restoring them with `like=`."""

import collections
from io import BytesIO
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors import safe_open

import jnd
import jnd.nn.functional as F
from jnd import io, nn
from tests.io.helpers import assert_same, load, refused, saved
from tests.support.shared import shared

FORMATS = ["safetensors", "pt", "npz"]


def network(seed, width=3):
    first, second = jax.random.split(jax.random.key(seed))
    tied = nn.Linear(width, width, key=second)
    return nn.Sequential(nn.Linear(2, width, key=first), nn.BatchNorm1d(width), tied, F.relu, tied)


def assert_equal_trees(ours, expected):
    assert jax.tree.structure(ours) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        assert type(one) is type(other)
        assert getattr(one, "dtype", None) == getattr(other, "dtype", None)
        assert np.all(one == other)


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_is_its_state_dict(format):
    data = saved(model := network(0), format)
    assert sorted(load(data)) == sorted(nn.state_dict(model))
    assert_equal_trees(load(data, like=network(1)), model)
    assert_equal_trees(load(data, like=jax.eval_shape(lambda: network(1))), model)


def test_a_model_goes_to_torch_and_back(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    x = np.random.default_rng(0).standard_normal((5, 2), np.float32)
    _, model = nn.train(network(0), x, key=jax.random.key(0))
    for name, read in [("x.pt", torch.load), ("x.safetensors", load_file)]:
        tied = torch.nn.Linear(3, 3)
        layers = torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), tied, torch.nn.ReLU(), tied
        theirs = torch.nn.Sequential(*layers).eval()
        io.save(tmp_path / name, model)
        theirs.load_state_dict(read(tmp_path / name))
        np.testing.assert_allclose(theirs(torch.tensor(x)).detach(), model(x), atol=1e-5)
    wrapped = {f"module.{name}": tensor for name, tensor in theirs.state_dict().items()}
    torch.save({"epoch": 1, "state_dict": wrapped}, path := tmp_path / "run.ckpt")
    assert_equal_trees(io.load(path, key="state_dict", like=network(1)), model)
    with pytest.raises(io.LoadError, match=r"(?s)run\.ckpt: .*under the key 'state_dict'.*key="):
        io.load(path, like=model)


Point = collections.namedtuple("Point", ["x", "y"])


def run(seed):
    model = network(seed)
    parameters = nn.parameters(model)
    matrices = jax.tree.map(lambda leaf: leaf.ndim == 2, parameters)
    optimizer = optax.chain(optax.masked(optax.scale_by_rms(), matrices), optax.scale_by_adam())
    return {
        "model": model,
        "opt_state": jax.tree.map(lambda leaf: leaf + seed, optimizer.init(parameters)),
        "keys": [jax.random.key(seed), jax.random.split(jax.random.key(seed, impl="rbg"))],
        "numbers": (2**40 + seed, 0.1 + seed, bool(seed)),
        "host": Point(np.array([2**40 + seed]), np.float64(0.1 + seed)),
        "ordered": collections.OrderedDict(b=jnd.NDArray([seed]), a=None),
        "empty": [(), {}, None],
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", FORMATS)
def test_any_pytree_comes_back_exactly(format):
    data = saved(state := run(1), format)
    assert_equal_trees(load(data, like=run(0)), state)
    assert_equal_trees(load(data, key="model", like=network(0)), state["model"])


def test_like_decides_dtype_and_device():
    device = jax.devices()[-1]
    like = {"x": jax.device_put(jnp.zeros(2, jnp.bfloat16), device)}
    x = load(saved({"x": np.array([1.0, 2.0])}, "safetensors"), like=like)["x"]
    assert (x.tolist(), x.dtype, x.committed, x.device) == ([1, 2], jnp.bfloat16, True, device)


def test_every_misfit_is_reported():
    data = saved({"a": np.zeros(2), "b": 0.5}, "safetensors")
    refused(
        data,
        r"(?s)missing: 'c'.*unexpected: 'b'.*a: .*\(3,\).*\(2,\)",
        like={"a": np.zeros(3), "c": 0},
    )
    refused(data, "a: .*int32.*float64", like={"a": jnp.zeros(2, int), "b": 0.0})
    refused(saved(network(0), "safetensors"), r"0\.weight.*shape", like=network(0, width=4))


def test_the_format_has_a_version(tmp_path):
    io.save(path := tmp_path / "x.safetensors", {"x": np.zeros(1), "step": 1})
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert metadata == {"format": "pt", "jnd_format_version": "1", "jnd_numbers": '["step"]'}


def test_a_file_of_version_1_still_opens():
    """Never write this file again: it stands for the ones that users have."""
    data = Path(__file__).with_name("version_1.safetensors").read_bytes()
    model = nn.Sequential(nn.Linear(2, 3, key=jax.random.key(0)), nn.BatchNorm1d(3))
    like = {"model": model, "key": jax.random.key(0), "history": [0, 0.0]}
    restored = load(data, like=like)
    state = nn.state_dict(restored["model"])
    assert_same(state["0.weight"], np.arange(6.0).reshape(3, 2))
    assert_same(state["1.num_batches_tracked"], 9)
    assert restored["key"] == jax.random.key(7)
    assert restored["history"] == [12, 0.1]
    assert load(data, key="history.1") == 0.1
    assert io.inspect(BytesIO(data))["model.1.running_var"] == ((3,), np.float32)


class Mnist(nn.Layer):
    def __init__(self, key):
        self.conv1 = nn.Conv2d(1, 8, 3, key=key)
        self.conv2 = nn.Conv2d(8, 16, 3, key=key)
        self.conv3 = nn.Conv2d(16, 24, 3, key=key)
        self.norm1 = nn.BatchNorm2d(24)
        self.fc1 = nn.Linear(24 * 22 * 22, 32, key=key)
        self.fc2 = nn.Linear(32, 10, key=key)
        self.norm2 = nn.BatchNorm1d(10)

    def __call__(self, x):
        x = self.norm1(F.relu(self.conv3(F.relu(self.conv2(F.relu(self.conv1(x)))))))
        return self.norm2(self.fc2(F.relu(self.fc1(jnd.reshape(x, (len(x), -1))))))


def test_a_public_checkpoint_classifies_mnist():
    like = jax.eval_shape(Mnist, jax.random.key(0))
    model = jax.jit(io.load(shared("data/torch/burn/mnist.pt"), like=like))
    images = np.asarray(io.load(shared("data/mnist/t10k-images-idx3-ubyte.gz"), dtype="float32"))
    labels = np.asarray(io.load(shared("data/mnist/t10k-labels-idx1-ubyte.gz")))
    batches = ((images / 255 - 0.1307) / 0.3081).reshape(-1, 200, 1, 28, 28)
    guesses = np.concatenate([np.asarray(model(batch)).argmax(axis=1) for batch in batches])
    assert (guesses == labels).mean() >= 0.98
