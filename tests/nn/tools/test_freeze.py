import pickle
import re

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


def steps(model, x=X):
    """The kernels that a traced call runs, each as what it has taken in."""
    pattern = r"FusedConv\(.*?norm=(\w+).*?adds=(\w+), activation=\(?'?(\w+)"
    return re.findall(pattern, str(jax.make_jaxpr(lambda m: m(x))(model)))


def test_a_users_layer():
    model, frozen = Own(), nn.freeze(Own())
    assert_close(run(frozen, X), model(X), 1e-3)
    assert not steps(model)
    assert steps(frozen) == [("StoredNorm", "False", "None"), ("None", "True", "None")]
    slopes = [jax.jit(jax.grad(lambda x, m=m: m(x).data.sum()))(X) for m in (frozen, model)]
    assert_close(*slopes, 1e-3)
    assert frozen(X.astype(jnd.bfloat16)).dtype == jnd.bfloat16


@pytest.mark.parametrize("name", ["model.pt2", "traced.pt"])
def test_a_loaded_model(name, tmp_path):
    layers = torch.nn.Conv2d(32, 32, 3), torch.nn.BatchNorm2d(32), torch.nn.ReLU6()
    theirs = torch.nn.Sequential(*layers).eval()
    x, path = torch.tensor(X), tmp_path / name
    if name == "model.pt2":
        torch.export.save(torch.export.export(theirs, (x,)), path)
    else:
        torch.jit.trace(theirs, x).save(path)
    loaded = io.load_model(path)
    assert_close(run(nn.freeze(loaded), X), theirs(x), 1e-3)
    assert steps(nn.freeze(loaded)) == [("StoredNorm", "False", "relu6")]


@pytest.mark.parametrize("name", ["relu", "relu6", "silu", "gelu", "hardswish"])
@pytest.mark.parametrize(
    "conv, groups, size",
    [("conv2d", 1, 3), ("conv2d", 1, 1), ("conv2d", 32, 3), ("conv_transpose2d", 2, 3)],
)
def test_a_fused_block_gives_what_torch_gives(name, conv, groups, size):
    def block(f, x, weight, bias, mean, var, scale, shift):
        y = getattr(f, conv)(x, weight, bias, padding=size // 2, groups=groups)
        return getattr(f, name)(x + f.batch_norm(y, mean, var, scale, shift))

    class Block(nn.Layer):
        def __init__(self, arrays):
            self.arrays = arrays

        def __call__(self, x):
            return block(F, x, *self.arrays)

    vectors = [randn(32, seed=seed) for seed in range(5)]
    arrays = [
        randn(32, 32 // groups, size, size) / 8,
        *vectors[:2],
        vectors[2] ** 2 + 0.5,
        *vectors[3:],
    ]
    frozen = nn.freeze(Block(arrays))
    assert steps(frozen) == [("StoredNorm", "True", name)]
    assert_close(run(frozen, X), block(torch.nn.functional, *map(torch.tensor, [X, *arrays])), 1e-3)


def test_what_only_looks_like_the_pattern_is_left_alone():
    @jax.jit
    def relu(x):
        return x + 1

    class Odd(nn.Layer):
        def __init__(self):
            self.conv = nn.Conv2d(32, 32, 3, padding=1, key=KEY)

        def __call__(self, x):
            shared, twice = self.conv(x), self.conv(x + 1)
            return [
                *(F.relu(shared), shared, twice + twice, self.conv(x + 2) + x[:1]),
                *(relu(self.conv(x + 3).data), F.gelu(self.conv(x + 4), "tanh"), "text", None),
                F.hardtanh(self.conv(x + 5)),
            ]

    def arrays(model):
        outputs = model(X)
        assert outputs[6:8] == ["text", None]
        return outputs[:6], outputs[8]

    frozen = nn.freeze(Odd())
    assert "FusedConv" not in str(jax.make_jaxpr(arrays)(frozen))
    jax.tree.map(assert_close, jax.jit(arrays)(frozen), arrays(Odd()))


def test_a_frozen_model_follows_its_leaves_and_can_be_thawed():
    def pruned(model):
        return jax.tree.map(lambda x: x * (abs(x) > 0.03), model)

    def slopes(model):
        return jax.tree.leaves(jax.jit(nn.value_and_grad(lambda m: (m(X) ** 2).mean()))(model))

    assert_close(run(pruned(nn.freeze(Own())), X), run(pruned(Own()), X), 1e-3)
    jax.tree.map(assert_close, slopes(nn.set_trainable(nn.freeze(Own()), True)), slopes(Own()))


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
