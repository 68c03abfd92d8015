import copy
import pickle

import jax
import numpy as np
import optax
import pytest

import jnd
from jnd import io, nn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEYS = jax.random.split(jax.random.key(0), 3)
X = jnd.iota((4, 2))


def network():
    blocks = [nn.Sequential(nn.Linear(2, 2, key=key), nn.BatchNorm1d(2)) for key in KEYS[:2]]
    return nn.Sequential(blocks[0], nn.Remat(blocks[1]), nn.Dropout(0.5))


def chosen(flags):
    return [name for name, flag in nn.state_dict(flags).items() if flag.data]


def test_globs_work_wherever_paths_do():
    model = network()
    assert list(nn.get_at(model, "*.0.weight")) == ["0.0.weight", "1.0.weight"]
    assert list(nn.get_at(model, "?")) == ["0", "1", "2"]
    assert set(nn.get_at(nn.set_at(model, "*.momentum", 0.5), "*.momentum").values()) == {0.5}
    frozen = nn.set_trainable(model, False, "*.1", "0.*")
    assert list(nn.state_dict(nn.parameters(frozen))) == ["1.0.weight", "1.0.bias"]
    assert chosen(nn.mask(model, "*.weight", exclude="*.1")) == ["0.0.weight", "1.0.weight"]
    for use in (nn.get_at, nn.mask, lambda m, glob: nn.set_trainable(m, False, glob)):
        with pytest.raises(ValueError, match=r"'\*.wieght' matches nothing"):
            use(model, "*.wieght")


@pytest.mark.parametrize("labelled", [False, True])
def test_optax_takes_masks_and_labels(labelled):
    params, flags = nn.parameters(model := network()), nn.mask(network(), "*.0.weight")
    assert jax.tree.structure(flags) == jax.tree.structure(params) and "True" in repr(flags)
    tx = optax.add_decayed_weights(0.5, flags)
    if labelled:
        parts = {"True": optax.add_decayed_weights(0.5), "False": optax.identity()}
        tx = optax.multi_transform(parts, jax.tree.map(str, flags))
    updates, _ = tx.update(jax.tree.map(jnd.zeros_like, params), tx.init(params), params)
    for name, update in nn.state_dict(updates).items():
        decay = 0.5 * name.endswith("0.weight")
        np.testing.assert_array_equal(update, nn.get_at(model, name) * decay)


def test_parameters_are_not_a_model_until_merged():
    model = network()
    for part in (model, nn.set_trainable(model[0][0], False, "bias")):
        with pytest.raises(TypeError, match=r"nn\.merge"):
            jax.jit(lambda m: m(X))(nn.parameters(part))
        np.testing.assert_array_equal(nn.merge(part, nn.parameters(part))(X), part(X))
    with pytest.raises(ValueError, match="the model comes first"):
        nn.merge(nn.parameters(model), model)


def test_maps():
    model, names = nn.set_trainable(network(), False, "0.0"), []
    halved = nn.map_parameters(lambda name, p: names.append(name) or p.data / 2, model)
    assert names == list(nn.state_dict(nn.parameters(network())))
    assert jax.tree.structure(halved) == jax.tree.structure(model)
    assert (halved[0][1].weight.tolist(), halved[0][1].running_var.tolist()) == ([0.5] * 2, [1] * 2)
    plain = nn.map_layers(lambda m: nn.Identity() if isinstance(m, nn.BatchNorm1d) else m, model)
    np.testing.assert_allclose(plain(X), model[1].layer[0](model[0][0](X)), rtol=1e-6)
    with pytest.raises(TypeError, match="returned None"):
        nn.map_layers(lambda layer: None, model)


class Language(nn.Layer):
    def __init__(self, key):
        self.body = nn.Sequential(nn.Embedding(5, 2, key=key), nn.BatchNorm1d(2))
        self.head = nn.Sequential(nn.BatchNorm1d(2), nn.Remat(nn.Linear(2, 5, False, key=key)))
        nn.tie(self, "body.0.weight", "head.1.weight")

    def __call__(self, ids, ctx=None):
        return self.head(self.body(ids, ctx), ctx)


def is_tied(model):
    return nn.get_at(model, "head.1.weight") is model.body[0].weight


def test_tied_weights_train_as_torchs_do():
    torch = pytest.importorskip("torch")
    model, ids, layers = Language(KEYS[0]), np.array([0, 3, 3, 1]), torch.nn
    theirs = layers.ModuleDict(
        {
            "body": layers.Sequential(layers.Embedding(5, 2), layers.BatchNorm1d(2)),
            "head": layers.Sequential(layers.BatchNorm1d(2), layers.Linear(2, 5, False)),
        }
    )
    theirs.head[1].weight = theirs.body[0].weight
    model = nn.load_state_dict(model, theirs.state_dict())

    def loss(model):
        y, model = nn.train(model, ids)
        return y.sin().sum(), model

    (_, model), grads = jax.jit(nn.value_and_grad(loss, has_aux=True))(model)
    model = nn.apply_updates(model, jax.tree.map(jnd.negative, grads))
    theirs.head(theirs.body(torch.tensor(ids))).sin().sum().backward()
    torch.optim.SGD(theirs.parameters(), 1.0).step()
    assert list(nn.state_dict(model)) == list(theirs.state_dict())
    for name, value in theirs.state_dict().items():
        np.testing.assert_allclose(nn.get_at(model, name), value, atol=1e-3, err_msg=name)
    assert nn.summary(model, ids).parameters == sum(p.numel() for p in theirs.parameters())


def test_a_tie_outlasts_copies_edits_and_files(tmp_path):
    model = Language(KEYS[0])
    io.save(tmp_path / "m.safetensors", model)
    state = {k: v for k, v in nn.state_dict(model).items() if k != "body.0.weight"}
    copies = [
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        io.load(tmp_path / "m.safetensors", like=Language(KEYS[1])),
        nn.load_state_dict(Language(KEYS[1]), state),
        jax.tree.map(lambda x: x[0], jax.vmap(Language)(KEYS)),
        nn.set_at(model, "head.1.weight", jnd.copy(model.body[0].weight)),
        nn.set_at(nn.Sequential(model), "0.body.0.weight", model.body[0].weight + 0)[0],
        nn.map_parameters(lambda name, p: p + 0, model),
        nn.map_layers(
            lambda m: m.replace(weight=m.weight + 0) if "weight" in vars(m) else m, model
        ),
        nn.set_trainable(nn.set_trainable(model, False, "head"), True, "body", "head.0"),
    ]
    for each in copies:
        assert is_tied(each) and jax.tree.structure(each) == jax.tree.structure(model)
        np.testing.assert_array_equal(each.body[0].weight, model.body[0].weight)
    assert "body.0.weight" not in nn.state_dict(
        nn.parameters(nn.set_trainable(model, False, "head"))
    )
    with pytest.raises(ValueError, match="to which the model ties it"):
        nn.load_state_dict(model, state | {"body.0.weight": jnd.ones((5, 2))})


def test_untying_is_never_silent():
    model, head = Language(KEYS[0]), nn.Linear(2, 3, key=KEYS[1])
    with pytest.raises(ValueError, match=r"nn\.untie\(model, 'head.1.weight'\)"):
        nn.set_at(model, "head.1.layer", head)
    for end in ("head", "body.0.weight"):
        parted = nn.untie(nn.Sequential(model), f"0.{end}")[0]
        assert len(jax.tree.leaves(parted)) == len(jax.tree.leaves(model)) + 1
        np.testing.assert_array_equal(parted(np.arange(5)), model(np.arange(5)))
        assert nn.get_at(nn.set_at(parted, "head.1.layer", head), "head.1.weight") is head.weight
    with pytest.raises(AttributeError, match=r"nn\.tie"):
        head.weight = model.body[0].weight
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        nn.tie(model, "body.0.weight", "head.0.bias")


def test_a_tied_table_can_grow_be_replaced_or_be_wrapped():
    model, table = Language(KEYS[0]), nn.Embedding(7, 2, key=KEYS[1])
    for path in ("body.0", "body.0.weight", "head.1.weight"):
        grown = nn.set_at(model, path, table.weight if "weight" in path else table)
        assert is_tied(grown) and grown(np.arange(7)).shape == (7, 7)
    wrapped = nn.set_at(model, "body.0", nn.Sequential(model.body[0]))
    assert len(jax.tree.leaves(wrapped)) == len(jax.tree.leaves(model))


class Twice(nn.Layer):
    def __init__(self, hold):
        self.first = nn.Linear(2, 2, False, key=KEYS[0])
        self.again = hold(self.first.weight)


@pytest.mark.parametrize(
    "hold",
    [
        lambda w: w,
        lambda w: w.data,
        lambda w: {"a": [w, w]},
        lambda w: nn.Linear(2, 2, False, key=KEYS[1]).replace(weight=w),
    ],
)
def test_one_array_under_several_names_is_one_parameter(hold):
    def loss(model):
        return sum(w.sum() for w in nn.state_dict(model).values())

    model = pickle.loads(pickle.dumps(Twice(hold)))
    names = len(nn.state_dict(model))
    (grad,) = jax.tree.leaves(jax.jit(nn.value_and_grad(loss))(model)[1])
    assert names > 1 and (grad == names).all()


def test_equal_values_are_not_tied():
    model = nn.Sequential(*(nn.Linear(2, 2, key=key) for key in KEYS[:2]))
    state = nn.state_dict(model)
    pair = nn.Sequential(nn.load_state_dict(model, state), nn.load_state_dict(model, state))
    assert len(jax.tree.leaves(pair)) == 8
    assert len(jax.tree.leaves(nn.set_at(model, "*.bias", jnd.zeros(2)))) == 4
    assert len(jax.tree.leaves(nn.Sequential(model, nn.set_trainable(model, False)))) == 8
    with pytest.raises(ValueError, match=r"nn\.tie\(model, '0.bias', '1.bias'\)"):
        nn.set_at(model, "1.bias", model[0].bias)
