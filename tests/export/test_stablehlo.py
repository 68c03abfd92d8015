import collections
import io
import subprocess
import sys

import jax
import numpy as np
import pytest

import jnd
from jnd import export, nn
from tests.training.runs import KEY, X, cnn, drawn

Pair = collections.namedtuple("Pair", "first second")

WITHOUT_JND = """
import sys
sys.modules["jnd"] = None  # Importing it now fails.
import jax, numpy as np
program = jax.export.deserialize(bytearray(open("model.jax", "rb").read()))
x = np.load("x.npy")
outputs = [program.call(x[:n]) for n in (1, 5)]
assert all(isinstance(y, jax.Array) for y in outputs)
np.save("y.npy", np.concatenate(outputs))
"""


def test_plain_jax_runs_the_file_at_any_batch_size(tmp_path):
    model = drawn(cnn)
    export.save(tmp_path / "model.jax", model, jnd.array(X[:2]))
    np.save(tmp_path / "x.npy", X)
    subprocess.run([sys.executable, "-c", WITHOUT_JND], cwd=tmp_path, check=True)
    expected = np.asarray(jax.jit(model)(X[:5]))[[0, 0, 1, 2, 3, 4]]
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-5)
    assert export.load(tmp_path / "model.jax").platforms == ("cpu", "cuda", "tpu")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("shapes", [None, "..."])
def test_accelerators_get_xlas_own_convolution(platform, shapes):
    text = export.lower(drawn(cnn), X[:2], shapes=shapes, platforms=platform).mlir_module()
    assert text.count("stablehlo.convolution") == 3
    assert "stablehlo.while" not in text


def test_several_inputs_and_outputs_cross_in_plain_containers():
    def model(x, more, *, scale):
        total = (x + more["y"]) * scale
        return collections.OrderedDict(pair=Pair(total, None), masked=jnd.Masked(x, x > 0))

    file, x = io.BytesIO(), np.float32([[1, -2], [3, 4], [5, 6]])
    export.save(file, model, jax.ShapeDtypeStruct((1, 2), "f"), {"y": jnd.ones((1, 2))}, scale=1.0)
    result = export.load(io.BytesIO(file.getvalue())).call(x, {"y": x}, scale=np.float32(2))
    assert (type(result), type(result["pair"]), result["pair"][1]) == (dict, tuple, None)
    np.testing.assert_array_equal(result["pair"][0], 4 * x)
    np.testing.assert_array_equal(result["masked"], [x, x > 0])


def test_other_lengths_may_vary():
    model = drawn(lambda: nn.Conv2d(16, 2, 3, key=KEY))
    program = export.lower(model, X, shapes="n, 16, side, side", constraints=["side >= 3"])
    small = X[:2, :, :5, :5]
    np.testing.assert_allclose(program.call(small), model(small), atol=1e-5)
    with pytest.raises(ValueError, match="side >= 3"):
        program.call(X[:, :, :2, :2])


def attention():
    layer = nn.MultiheadAttention(8, 2, batch_first=True, key=KEY)
    return nn.Sequential(nn.LayerNorm(8), SelfAttention(layer))


class SelfAttention(nn.Layer):
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x, x, x)


@pytest.mark.parametrize("build", [attention, lambda: nn.LSTM(8, 3, batch_first=True, key=KEY)])
def test_sequence_models(build):
    model, x = drawn(build), X[:3, 0]
    got, want = export.lower(model, x[:1]).call(x), jax.jit(model)(x)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize("form", ["export", "decomposed", "trace", "script"])
def test_a_saved_torch_model(form):
    from tests.io.programs.saving import EXPORTS, reopen, torch

    t, x = torch.nn, torch.tensor(X)
    module = t.Sequential(
        t.Conv2d(16, 4, 3), t.BatchNorm2d(4), t.ReLU(), t.MaxPool2d(2), t.Flatten(), t.Linear(36, 2)
    ).eval()
    dynamic = {"dynamic_shapes": [{0: torch.export.Dim("n")}]} if form in EXPORTS else {}
    program = export.lower(reopen(module, (x[:2],), form, **dynamic), X[:2])
    np.testing.assert_allclose(program.call(X), module(x).detach(), atol=1e-5)
    if form == "export":  # Saved for one image only, it still takes any number.
        program = export.lower(reopen(module, (x[:1],), form), X[:1], platforms=["cpu", "tpu"])
        np.testing.assert_allclose(program.call(X), module(x).detach(), atol=1e-5)


def test_a_model_that_needs_real_sizes_is_run_by_sample_unless_its_samples_mix():
    def scaled(x, *, by):
        return x * np.ones(tuple(x.shape), "f") * by

    x = X[:4, 0, 0]
    program = export.lower(scaled, 0 * x[:1], by=1.0)
    np.testing.assert_array_equal(program.call(x, by=np.float32(2)), 2 * x)
    with pytest.raises(ValueError, match="samples affect one another"):
        export.lower(lambda x: scaled(x, by=1) - 1e-3 * x.mean(0), 0 * x[:1])
    with pytest.raises(ValueError, match=r"output of shape \(8,\)"):
        export.lower(lambda x: scaled(x, by=1).sum(0), x)


def test_a_failed_export_leaves_the_old_file(tmp_path):
    path = tmp_path / "model.jax"
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=r'shapes="\.\.\."'):
        export.save(path, lambda x: x.reshape(2, 3), np.zeros((3, 2), "f"))
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [b"old"]
    with pytest.raises(ValueError, match=r"not StableHLO from jnd\.export\.save"):
        export.load(path)


def test_mistakes():
    with pytest.raises(TypeError, match="file comes first"):
        export.save(nn.ReLU(), "model.jax", X)
    with pytest.raises(TypeError, match="example of each input"):
        export.lower(nn.ReLU())
    with pytest.raises(ValueError, match="platforms='gpu'"):
        export.lower(nn.ReLU(), X, platforms="gpu")
    with pytest.raises(ValueError, match="do not share a first axis"):
        export.lower(jnd.add, X, X[0])
