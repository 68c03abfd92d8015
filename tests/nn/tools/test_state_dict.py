import numpy as np
import pytest

import jnd
from jnd import nn
from tests.support.reference import assert_close, randn, torch

KEY = jnd.random.key(0)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 2, key=KEY), nn.ReLU(), nn.BatchNorm1d(2))


@pytest.fixture
def theirs():
    return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU(), torch.nn.BatchNorm1d(2))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_torchs_state_loads(model, theirs, prefix):
    loaded = nn.load_state_dict(model, theirs.state_dict(prefix=prefix))
    assert list(nn.state_dict(loaded)) == list(theirs.state_dict())
    assert_close(loaded(randn(4, 3)), theirs.eval()(torch.tensor(randn(4, 3))))


def test_a_compiled_part_loads(model, theirs):
    state = {k.replace("0.", "0._orig_mod."): v for k, v in theirs.state_dict().items()}
    assert_close(nn.load_state_dict(model, state)[0].weight, theirs[0].weight)


def test_a_child_really_named_module(model):
    outer = nn.Sequential({"module": model})
    state = {f"module.{k}": v + 1 for k, v in nn.state_dict(outer).items()}
    assert_close(nn.load_state_dict(outer, state).module[0].bias, model[0].bias + 1)


def test_loaded_weights_do_not_follow_torchs(model, theirs):
    loaded, before = nn.load_state_dict(model, theirs.state_dict()), theirs[0].weight.clone()
    torch.nn.init.zeros_(theirs[0].weight)
    assert_close(loaded[0].weight, before)


def test_every_problem_is_reported_at_once(model):
    state = nn.state_dict(model)
    del state["0.bias"], state["2.running_var"]
    state |= {"0.weight": np.zeros((3, 2)), "extra": 1, "2.num_batches_tracked": 0.5, "2.bias": "x"}
    with pytest.raises(ValueError) as caught:
        nn.load_state_dict(model, state)
    for problem in [
        "missing keys: 0.bias, 2.running_var",
        "unexpected keys: extra",
        "0.weight: the model has shape (2, 3), got (3, 2). It looks transposed",
        "2.num_batches_tracked: the model has dtype int32",
        "2.bias: is not an array",
    ]:
        assert problem in str(caught.value)


def test_weights_one_step_away_are_pointed_to(model):
    state = nn.state_dict(model)
    with pytest.raises(ValueError, match=r"pass state\['state_dict'\]"):
        nn.load_state_dict(model, {"epoch": 3, "state_dict": state})
    with pytest.raises(ValueError, match=r"removeprefix\('net\.'\)"):
        nn.load_state_dict(model, {f"net.{k}": v for k, v in state.items()})
    with pytest.raises(TypeError, match=r"io\.load"):
        nn.load_state_dict(model, "weights.pt")


def test_not_strict(model):
    loaded = nn.load_state_dict(model, {"0.bias": np.ones(2), "extra": 1}, strict=False)
    assert_close(loaded[0].bias, np.ones(2))
    with pytest.raises(ValueError, match="no key fits"):
        nn.load_state_dict(model, {"extra": 1}, strict=False)


def test_values_that_do_not_fit_are_refused(model):
    for key, value in {"0.bias": np.full(2, 1e300), "2.num_batches_tracked": 2**40}.items():
        with pytest.raises(ValueError, match="does not fit"):
            nn.load_state_dict(model, nn.state_dict(model) | {key: value})


def test_tied_keys_must_agree():
    layer = nn.PReLU()
    tied = nn.Sequential(layer, layer)
    assert nn.load_state_dict(tied, {"1.weight": [2.0]})[0].weight.tolist() == [2]
    with pytest.raises(ValueError, match=r"1\.weight: differs from 0\.weight"):
        nn.load_state_dict(tied, {"0.weight": [1.0], "1.weight": [2.0]})
