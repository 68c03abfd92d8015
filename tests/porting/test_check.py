import re

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd import nn, porting
from tests.support.reference import randn, torch
from tests.support.shared import ROOT

KEY, X = jnd.random.key(0), randn(2, 3, 6, 6)


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """A torch model's weights, and its activations as the manual says to record them."""
    monkeypatch.chdir(tmp_path)
    t, relu = torch.nn, torch.nn.ReLU(inplace=True)
    inner = t.Sequential(t.BatchNorm2d(4), t.GELU())
    model = t.Sequential(t.Conv2d(3, 4, 3), relu, inner, relu, t.AvgPool2d(2))
    page = (ROOT / "docs/pytorch.md").read_text()
    exec(
        re.search(r"```py\n(import torch.*?)```", page, re.S)[1],
        {"model": model, "x": torch.tensor(X)},
    )
    return model.state_dict(), tmp_path / "activations.pt"


def port(state):
    inner = nn.Sequential(nn.BatchNorm2d(4), nn.GELU())
    model = nn.Sequential(nn.Conv2d(3, 4, 3, key=KEY), F.relu, inner, F.relu, nn.AvgPool2d(2))
    return nn.load_state_dict(model, state)


def test_a_right_port(recorded):
    report = porting.check(port(recorded[0]), X, recorded[1])
    assert report.first is None and "All 6 outputs match" in str(report)
    assert report.unmatched == ("1",)


def test_the_first_layer_to_diverge_is_named_with_its_error(recorded):
    state, path = recorded
    report = porting.check(port(state | {"2.0.bias": torch.full((4,), 0.25)}), X, path)
    assert report.first.layer == "2.0" and report.first.absolute == pytest.approx(0.25, abs=1e-5)
    assert "'2.0': by up to 0.25" in str(report) and "last to match is '0'" in str(report)


def test_shapes_and_nans(recorded):
    state, path = recorded
    report = porting.check(nn.set_at(port(state), "4.padding", 1), X, path)
    assert "'4': its shapes are [(2, 4, 3, 3)], and torch's [(2, 4, 2, 2)]" in str(report)
    assert porting.check(port(state), X * np.nan, path).first.layer == "0"


def test_nothing_to_compare_is_an_error():
    with pytest.raises(ValueError, match="no layer has a recorded name"):
        porting.check(nn.ReLU(), X, {"features.0": X})


def test_a_device_that_rounds_its_products_does_not_fail_a_right_port():
    def rounded_by_default(x):
        is_full = jax.config.jax_default_matmul_precision == "highest"
        return x if is_full else jax.lax.reduce_precision(x, 8, 7)

    with jax.default_matmul_precision("default"):
        report = porting.check(nn.Sequential(rounded_by_default), X, {"": X}, tolerance=1e-6)
    assert report.first is None
