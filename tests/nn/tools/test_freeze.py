import pickle

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd import io, models, nn
from jnd._kernels import native
from tests.support.hub import downloaded
from tests.support.reference import assert_close, randn, torch
from tests.support.torch_models import resnet18

KEY, X = jnd.random.key(0), randn(2, 32, 36, 36)
run = jax.jit(lambda model, x: model(x))


class Own(nn.Layer):
    """Filters that no Conv2d holds, used in three ways, and a weight that is packed."""

    def __init__(self):
        self.filters = jnd.array(randn(32, 32, 3, 3) / 17)
        self.norm = nn.BatchNorm2d(32)
        self.head = nn.Linear(32 * 17 * 17, 20, key=KEY)

    def __call__(self, x, ctx=None):
        y = self.norm(F.conv2d(x, self.filters, padding=1), ctx)
        y = F.conv2d(y, self.filters, stride=2) + F.conv2d(y, 2 * self.filters, stride=2)
        return self.head(y.flatten(1))


def test_resnet_stays_within_a_thousandth_of_torch():
    theirs, x = resnet18().eval(), randn(8, 3, 96, 96)
    theirs.load_state_dict(
        pytest.importorskip("safetensors.torch").load_file(downloaded("timm/resnet18.a1_in1k"))
    )
    frozen = nn.freeze(models.resnet18("timm/resnet18.a1_in1k"))
    np.testing.assert_allclose(run(frozen, x), theirs(torch.tensor(x)).detach(), atol=1e-3)
    assert frozen.preprocessing.filter == "bicubic"


def test_a_frozen_model_follows_its_leaves_and_can_be_thawed():
    def pruned(model):
        return jax.tree.map(lambda x: x * (abs(x) > 0.005), model)

    def grads(model):
        return jax.tree.leaves(jax.jit(nn.value_and_grad(lambda m: (m(X) ** 2).mean()))(model))

    assert_close(run(pruned(nn.freeze(Own())), X), run(pruned(Own()), X), 1e-3)
    jax.tree.map(assert_close, grads(nn.set_trainable(nn.freeze(Own()), True)), grads(Own()))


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


class Tied(nn.Layer):
    def __init__(self):
        self.table = nn.Embedding(1001, 96, key=KEY)
        self.head = nn.Linear(96, 1001, False, key=KEY).replace(weight=self.table.weight)

    def __call__(self, ids):
        y = self.table(ids)
        return self.head(y) + y @ self.head.weight.T


@pytest.mark.parametrize("dtype", [jnd.float32, jnd.bfloat16])
def test_a_packed_weight_acts_as_the_plain_one(dtype):
    model, ids = jax.tree.map(lambda x: x.astype(dtype), Tied()), np.array([[0, 1000, 17]])
    frozen = nn.freeze(model)
    (leaf,) = jax.tree.leaves(frozen)
    assert leaf.ndim == (4 if native.suits(10**9) else 2)
    assert repr(frozen.head) == repr(model.head)
    for name, weight in nn.state_dict(frozen).items():
        np.testing.assert_array_equal(weight, nn.state_dict(model)[name], strict=True)
    tolerance = 1e-3 if dtype == jnd.float32 else 2
    for got in (run(frozen, ids), frozen(ids), jax.vmap(frozen)(ids)):
        np.testing.assert_allclose(np.float32(got), np.float32(model(ids)), atol=tolerance)
    reloaded = nn.load_state_dict(frozen, nn.state_dict(model))
    assert jax.tree.structure(reloaded) == jax.tree.structure(frozen)
    x = jnd.ones((2, 96), dtype)
    grads = [jax.grad(lambda x, m=m: m.head(x).data.sum())(x) for m in (frozen, model)]
    np.testing.assert_allclose(*map(np.float32, grads), atol=tolerance)
