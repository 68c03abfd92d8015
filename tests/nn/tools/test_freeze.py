import pickle

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd import io, models, nn
from tests.support.hub import downloaded
from tests.support.reference import assert_close, randn, torch
from tests.support.torch_models import resnet18

KEY, X = jnd.random.key(0), randn(2, 32, 36, 36)
run = jax.jit(lambda model, x: model(x))


class Own(nn.Layer):
    """Filters that no Conv2d holds, used in three ways."""

    def __init__(self):
        self.filters = jnd.array(randn(32, 32, 3, 3) / 17)
        self.norm = nn.BatchNorm2d(32)

    def __call__(self, x, ctx=None):
        y = self.norm(F.conv2d(x, self.filters, padding=1), ctx)
        return F.conv2d(y, self.filters, stride=2) + F.conv2d(y, 2 * self.filters, stride=2)


def test_resnet_stays_within_a_thousandth_of_torch():
    theirs, x = resnet18().eval(), randn(8, 3, 96, 96)
    theirs.load_state_dict(
        pytest.importorskip("safetensors.torch").load_file(downloaded("timm/resnet18.a1_in1k"))
    )
    frozen = nn.freeze(models.resnet18("timm/resnet18.a1_in1k"))
    np.testing.assert_allclose(run(frozen, x), theirs(torch.tensor(x)).detach(), atol=1e-3)
    assert frozen.preprocessing.filter == "bicubic"


def transforms_weights(model):
    return "f32[36,1024]" in str(jax.make_jaxpr(lambda m: m(X))(model))


def test_a_users_layer():
    model, frozen = Own(), nn.freeze(Own())
    assert_close(run(frozen, X), model(X), 1e-3)
    assert transforms_weights(model) and not transforms_weights(frozen)
    slopes = [jax.jit(jax.grad(lambda x, m=m: m(x).data.sum()))(X) for m in (frozen, model)]
    assert_close(*slopes, 1e-3)
    assert frozen(X.astype(jnd.bfloat16)).dtype == jnd.bfloat16


@pytest.mark.parametrize("name", ["model.pt2", "traced.pt"])
def test_a_loaded_model(name, tmp_path):
    theirs = torch.nn.Sequential(torch.nn.Conv2d(32, 32, 3), torch.nn.BatchNorm2d(32)).eval()
    x, path = torch.tensor(X), tmp_path / name
    if name == "model.pt2":
        torch.export.save(torch.export.export(theirs, (x,)), path)
    else:
        torch.jit.trace(theirs, x).save(path)
    loaded = io.load_model(path)
    assert_close(run(nn.freeze(loaded), X), theirs(x), 1e-3)
    assert transforms_weights(loaded) and not transforms_weights(nn.freeze(loaded))


def test_training_is_refused():
    frozen = nn.freeze(Own())
    for model in (frozen, nn.Sequential(frozen)):
        with pytest.raises(RuntimeError, match=r"nn\.freeze is for inference only"):
            nn.train(model, X, key=KEY)


def test_new_weights_leave_no_stale_copy(tmp_path):
    frozen, other = nn.freeze(Own()), nn.set_at(Own(), "filters", jnd.array(randn(32, 32, 3, 3)))
    io.save(tmp_path / "other.safetensors", other)
    io.save(tmp_path / "frozen.safetensors", nn.freeze(other))
    for changed in [
        nn.load_state_dict(frozen, nn.state_dict(other)),
        nn.set_at(frozen, "filters", other.filters),
        io.load(tmp_path / "other.safetensors", like=frozen),
        io.load(tmp_path / "frozen.safetensors", like=Own()),
        pickle.loads(pickle.dumps(nn.freeze(other))),
    ]:
        assert_close(changed(X), other(X), 1e-2)
