"""Model files that need no torch: public TorchScript archives, and ChAI folders."""

import json
import re

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd import io, nn
from tests.support.shared import shared

X, Y = np.float32([1, 2]), np.float32([3, 5])


def public(name, **options):
    return io.load_model(shared(f"data/torch/{name}"), **options)


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("tch_2022/foo.pt", (X, Y), [[47, 51]]),
        ("tch_2022/foo1.pt", (X, Y), [[5, 9]]),
        ("gotch/foo1.gt", (X, Y), [[5, 9]]),
        ("tch_2022/foo2.pt", (X, Y), [[5, 9], [-2, -3]]),
        ("gotch/foo2.gt", (X, Y), [[5, 9], [-2, -3]]),
        ("tch_2022/foo3.pt", (np.float32([1, 2, 3, 4, 5]),), [120]),
        ("tch_2022/foo6.pt", (X,), [[1, 2]]),
    ],
)
def test_public_torchscript(name, args, expected):
    outputs = jax.tree.leaves(jax.jit(public(name))(*args))
    assert [y.tolist() for y in outputs] == expected


@pytest.mark.parametrize("year", ["2019_12", "2022"])
def test_numbers_and_strings(year):
    assert public(f"tch_{year}/foo4.pt")((2.0, 3.0, 4)) == 14
    assert public(f"tch_{year}/foo5.pt")(["foo", "quux"]) == ["fo", "quu"]


def test_other_methods():
    with pytest.raises(io.LoadError, match="method= one of 'generate'"):
        public("tch_2022/foo8.pt")
    _, bar = public("tch_2022/foo8.pt", method="generate")({"foo": X, "bar": Y})
    assert bar.tolist() == Y.tolist()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("tch_2019_05/foo.pt", "2019"), ("gotch/file.pt", "io.load"), ("burn/mnist.pt", "io.load")],
)
def test_refusals(name, cause):
    with pytest.raises(io.LoadError, match=cause):
        public(name)


def node(kind, children=None, **attributes):
    return {
        "layerType": kind,
        "attributes": {name: str(value).lower() for name, value in attributes.items()},
        "subModules": dict(sorted((children or {}).items())),
        "subModuleOrder": list(children or {}),
    }


@pytest.fixture
def folder(tmp_path):
    features = {
        "z": node("Conv2d", in_channels=1, out_channels=2, kernel_size=3, stride=1, padding=1),
        "relu": node("ReLU", inplace=False),
        "pool": node("MaxPool2d", kernel_size=2, stride=2, ceil_mode=True),
    }
    layers = {
        "features": node("Block", features),
        "drop": node("Dropout", p=0.25),
        "flatten": node("Flatten", start_dim=1, end_dim=-1),
        "fc": node("Linear", in_features=24, out_features=3),
        "out": node("LogSoftmax", dim=1),
    }
    (tmp_path / "specification.json").write_text(json.dumps(node("Net", layers)))
    shapes = {"features.z.weight": (2, 1, 3, 1), "features.z.bias": (2,), "fc.weight": (3, 24)}
    for key, shape in shapes.items():
        io.save(tmp_path / f"{key}.chdata", np.random.default_rng(0).normal(size=shape))
    return tmp_path


def test_a_chai_folder(folder):
    with pytest.raises(io.LoadError, match=r"'Net', whose forward.*guess=True"):
        io.load_model(folder)
    model, specification = io.load_model(folder, guess=True), folder / "specification.json"
    specification.write_text(re.sub('"(Net|Block)"', '"Sequential"', specification.read_text()))
    with pytest.raises(io.LoadError, match=r"kernel of shape \(3, 1\).*guess=True"):
        io.load_model(folder)
    x = jnd.random.normal(jax.random.key(0), (2, 1, 5, 5))
    state = nn.state_dict(model)
    assert list(state) == ["features.z.weight", "features.z.bias", "fc.weight"]
    y = F.relu(F.conv2d(x, state["features.z.weight"], state["features.z.bias"], padding=1))
    y = F.linear(F.max_pool2d(y, 2, ceil_mode=True).reshape(2, -1), state["fc.weight"])
    np.testing.assert_allclose(jax.jit(model)(x), F.log_softmax(y, 1), atol=1e-5)
    np.testing.assert_allclose(model(x[1]), F.log_softmax(y, 1)[1], atol=1e-5)


def test_a_chai_folder_that_cannot_be_run(folder):
    (folder / "fc.weight.chdata").unlink()
    with pytest.raises(io.LoadError, match=r"fc\.weight\.chdata.* missing"):
        io.load_model(folder, guess=True)
    unknown = node("Net", {"a": node("Wavelet"), "b": node("Fold")})
    (folder / "specification.json").write_text(json.dumps(unknown))
    with pytest.raises(io.UnsupportedOps, match="Fold, Wavelet"):
        io.load_model(folder)
    (folder / "specification.json").unlink()
    with pytest.raises(io.LoadError, match=r"no specification\.json"):
        io.load_model(folder)


@pytest.mark.filterwarnings("error")
def test_adaptive_pooling_in_a_plain_sequence(tmp_path):
    layers = {"pool": node("AdaptiveAvgPool2d", output_size=1), "flat": node("Flatten")}
    (tmp_path / "specification.json").write_text(json.dumps(node("Sequential", layers)))
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.testing.assert_allclose(io.load_model(tmp_path)(x), x.mean((1, 2)))


@pytest.mark.parametrize("version", ["2.8", "2.9"])
def test_exports_from_older_releases(version):
    sample = io.load(shared(f"data/torch_export/torch_{version}_io.pt"))
    model = io.load_model(shared(f"data/torch_export/torch_{version}.pt2"))
    np.testing.assert_allclose(model(sample["x"]), sample["y"], atol=1e-4)
