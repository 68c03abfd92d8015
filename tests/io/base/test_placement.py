"""`device=` on one device. tests/training/on_four_devices.py has the shards."""

import jax
import numpy as np
import pytest

from jnd import io, nn
from jnd.io._base import materialize

X = np.arange(6, dtype=np.float32).reshape(2, 3)
CPU = jax.local_devices(backend="cpu")[0]
ROWS = jax.NamedSharding(jax.sharding.Mesh([CPU], "x"), jax.P("x"))


@pytest.fixture
def path(tmp_path):
    io.save(tmp_path / "run.pt", {"epoch": 3, "net": {"w": X, "n": np.array(5)}, "m": [X + 1]})
    return tmp_path / "run.pt"


@pytest.mark.parametrize("device", ["cpu", CPU, ROWS])
def test_an_array_is_committed_to_its_place(path, device):
    x = io.load(path, key="net.w", device=device).data
    assert x.committed and x.devices() == {CPU} and (x.sharding == ROWS) == (device is ROWS)
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("held", [1, 30, 2**30])
def test_a_function_chooses_by_name_and_shape_however_much_is_read_at_once(path, held, monkeypatch):
    monkeypatch.setattr(materialize, "_HELD_BYTES", held)
    asked = {}

    def choose(name, shape):
        asked[name] = shape
        return ROWS if name == "net.w" else None

    run = io.load(path, device=choose)
    assert asked == {"net.w": (2, 3), "net.n": (), "m.0": (2, 3)}
    assert run["net"]["w"].data.sharding == ROWS and not run["m"][0].data.committed
    assert (run["epoch"], int(run["net"]["n"]), run["m"][0].tolist()) == (3, 5, (X + 1).tolist())


def test_mistakes(path):
    with pytest.raises(ValueError, match=r"'net.n' has shape \(\), which cannot be split"):
        io.load(path, device=ROWS)
    with pytest.raises(ValueError, match="device='cuda:0' is no platform"):
        io.load(path, device="cuda:0")
    with pytest.raises(TypeError, match="Wrap it in a NamedSharding"):
        io.load(path, device=lambda name, shape: jax.P())
    with pytest.raises(TypeError, match="device must be a JAX device"):
        io.load(path, device=0)
    with pytest.raises(ValueError, match="like= already gives devices"):
        io.load(path, like=nn.ReLU(), device="cpu")
