"""A live module becomes a layer, and takes its trained weights back."""

import pickle
import subprocess
import sys
import warnings
from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest

import jnd
from jnd import nn, porting, training
from tests.io.programs.saving import Call, arrays, assert_same_outputs, run
from tests.support.reference import assert_close, randn, torch

T = torch.nn
KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Pair(NamedTuple):
    first: torch.Tensor
    nothing: None


class Cache:
    def __init__(self, keys):
        self.keys, self.kind = keys, torch.float32


class Reader(T.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = T.Embedding(7, 4), T.Linear(4, 7)
        self.head.weight = self.embed.weight

    def forward(self, ids, mask=None, *, scale=1):
        y = self.head(self.embed(ids) * mask[..., None]) * scale
        return {"pair": Pair(y, None), "cache": Cache(y[:, -1])}


def test_one_sample_gives_a_dynamic_batch_and_length():
    module = Reader()
    model = porting.from_torch(module, scale=2, mask=jnd.ones((1, 3)), ids=jnd.array([[1, 2, 3]]))
    assert module.training
    assert nn.state_dict(model).keys() == module.state_dict().keys()
    assert len(jax.tree.leaves(model)) == 2
    ids, mask = torch.arange(15).view(3, 5) % 7, torch.rand(3, 5)
    ours, theirs = run(pickle.loads(pickle.dumps(model)), ids, mask), module(ids, mask, scale=2)
    assert_close(ours["pair"].first, theirs["pair"].first)
    assert ours["pair"].nothing is None
    assert list(ours["cache"]) == ["keys"]


def test_a_recurrent_layer_whose_batch_is_its_second_axis():
    module, x, h = T.GRU(3, 2), torch.tensor(randn(6, 3, 3)), torch.tensor(randn(1, 3, 2))
    with warnings.catch_warnings(action="ignore"):
        torch.export.export(module, (x, h))  # An earlier export leaves its traces in torch.
    model = porting.from_torch(module, torch.ones(4, 1, 3), torch.ones(1, 1, 2))
    assert_same_outputs(run(model, x, h), module(x, h))


def test_a_model_that_samples_in_inference_takes_the_key_of_run():
    model = porting.from_torch(Call(torch.randn_like), torch.ones(400), dynamic="none")
    assert 0.8 < nn.run(model, jnd.ones(400), key=KEY)[0].std() < 1.2


def test_both_modes_and_the_way_back():
    torch.manual_seed(0)
    module = T.Sequential(T.Linear(3, 8), T.BatchNorm1d(8), T.Dropout(0.5), T.Linear(8, 2)).eval()
    module[0].bias.requires_grad_(False)
    x, labels, bias = torch.tensor(randn(6, 3)), np.arange(6) % 2, module[0].bias.clone()
    model = porting.from_torch(module, x[:1])
    assert_close(model(arrays(x)), module(x))
    (y, after), (other, _) = (nn.train(model, arrays(x), key=k) for k in jax.random.split(KEY))
    assert not np.allclose(y, other)
    assert module[1].num_batches_tracked == 0
    module.train()(x)
    assert_close(nn.state_dict(after)["1.running_var"], module[1].running_var)

    state = training.TrainState.create(model, optax.sgd(0.1), key=KEY)
    tuned = training.fit(state, (arrays(x), labels), epochs=3, progress=False)[0].model
    weight = module[0].weight
    assert porting.to_torch(tuned, module) is module
    assert module[0].weight is weight and module[1].num_batches_tracked == 3
    assert_close(tuned(arrays(x)), module.eval()(x))
    assert_close(nn.state_dict(tuned)["0.bias"], bias, 0)


@pytest.mark.parametrize("script", [False, True])
def test_a_part_that_was_left_in_eval_mode_stays_in_it(script):
    module, x = T.Sequential(T.BatchNorm1d(3).eval(), T.BatchNorm1d(3)), torch.tensor(randn(4, 3))
    with warnings.catch_warnings(action="ignore"):
        model = porting.from_torch(torch.jit.script(module) if script else module, x)
    y, model = nn.train(model, arrays(x) + 3)
    assert_close(y, module(x + 3))
    assert_same_outputs(dict(nn.state_dict(model)), dict(module.state_dict()))


class Skipping(T.Linear):
    def __init__(self, rate):
        super().__init__(2, 2)
        self.rate = rate

    def forward(self, x, **options):
        return x if self.training and torch.rand([]) < self.rate else super().forward(x)


def test_a_training_mode_that_cannot_be_captured_is_refused_only_to_those_who_train():
    module, x = Skipping(0.5).eval(), torch.ones(2, 2)
    model = porting.from_torch(module, x)
    assert_close(model(arrays(x)), module(x))
    with pytest.raises(ValueError, match="training=False"):
        nn.train(model, arrays(x), key=KEY)
    with pytest.raises(ValueError, match="training mode"):
        porting.from_torch(module, x, training=True)
    assert_close(nn.train(porting.from_torch(module, x, training=False), arrays(x))[0], module(x))
    module.rate = 0.0
    assert_close(nn.train(porting.from_torch(module, x), arrays(x), key=KEY)[0], module.train()(x))


def test_to_torch_changes_nothing_unless_all_fits():
    module = T.Sequential(T.Linear(2, 2), T.Linear(2, 2)).bfloat16()
    before = module[0].weight.clone()
    wrong = nn.Sequential(nn.Linear(2, 2, key=KEY), nn.Linear(2, 3, bias=False, key=KEY))
    with pytest.raises(ValueError, match=r"(?s)1.bias: the model lacks.*1.weight: .*\(3, 2\)"):
        porting.to_torch(wrong, module)
    assert torch.equal(module[0].weight, before)
    layer = nn.Linear(2, 2, dtype=jnd.bfloat16, key=KEY)
    porting.to_torch(layer, T.DataParallel(module[0]))
    assert module[0].weight.tolist() == layer.weight.tolist()
    with pytest.raises(TypeError, match="a jnd layer and then a torch module"):
        porting.to_torch(module, layer)


class Branch(T.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else -x


class Unscriptable(T.Linear):
    def forward(self, x, **options):
        return [super().forward(x) * options["scale"] if x.sum() > 0 else x, None]


def test_it_scripts_and_says_so_but_traces_only_when_asked():
    x = torch.ones(1, 2)
    with pytest.warns(UserWarning, match="(?s)scripted.*Export with dynamic sizes failed"):
        assert_close(porting.from_torch(Branch(), x)(-arrays(x)), x)
    module = Unscriptable(2, 3)
    with pytest.raises(ValueError, match=r"(?s)Scripting failed.*torch\.cond.*trace=True"):
        porting.from_torch(module, x, scale=3)
    with pytest.raises(ValueError, match=r"(?s)numpy.*trace=True"):
        porting.from_torch(Call(lambda x: x / float(x.numpy().max())), x)
    model = porting.from_torch(module, x, scale=3, trace=True)
    assert list(nn.state_dict(model)) == ["weight", "bias"]
    assert_close(run(model, x=x)[0], module(x, scale=3)[0])
    with pytest.raises(ValueError, match="scale at 3"):
        model(arrays(x), scale=4)


def test_a_scripted_module_needs_no_example():
    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.script(T.Linear(2, 2))
    assert_same_outputs(porting.from_torch(module)(jnd.ones(2)), module(torch.ones(2)))
    with pytest.warns(UserWarning, match="scripted"):
        model = porting.from_torch(T.Sequential(module), torch.ones(2))
    assert_same_outputs(model(jnd.ones(2)), module(torch.ones(2)))


def test_refusals():
    class Airy(T.Module):
        def forward(self, x):
            return torch.special.airy_ai(x)

    with pytest.raises(ValueError, match=r"(?s)Export.*airy_ai.*register_op"):
        porting.from_torch(Airy(), torch.ones(2))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        porting.from_torch(T.Linear(3, 2), torch.ones(2))
    with pytest.raises(ValueError, match="an input is a sparse tensor"):
        porting.from_torch(T.Identity(), torch.eye(2).to_sparse())
    with pytest.raises(ValueError, match="call a lazy module once"):
        porting.from_torch(T.LazyLinear(2), torch.ones(2))
    with pytest.raises(TypeError, match=r"io\.load_model"):
        porting.from_torch("model.pt")


def test_importing_porting_leaves_torch_alone():
    code = "import sys, jnd.porting; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_int64_step_under_vmap_and_jit():
    class Last(torch.nn.Module):
        def forward(self, x, ids):
            return x[torch.arange(len(x)), ids.to(torch.int32).argmax(-1)]

    x, ids = torch.randn(3, 2, 4), torch.randint(99, (3, 2, 4))
    model = porting.from_torch(Last(), x[0], ids[0])
    got = jax.jit(jax.vmap(lambda x, ids: model(x, ids)))(x.numpy(), ids.int().numpy())
    np.testing.assert_array_equal(got, x.gather(2, ids.argmax(-1, keepdim=True))[..., 0])
