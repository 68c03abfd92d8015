import copy
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import jnd
import jnd.nn.functional as F
from jnd import nn

KEY = jnd.random.key(0)
X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)


class Net(nn.Layer):
    def __init__(self, key=KEY):
        self.sizes = [3, 3]
        self.activation = F.relu
        self.blocks = [nn.Linear(3, 3, key=k) for k in jnd.random.split(key)]
        self.heads = {"values": nn.BatchNorm1d(3), "keys": nn.Identity()}
        self.scale = jnp.full(3, 2.0, jnp.float32)
        self.table = nn.buffer(np.ones(3), persistent=False)

    def __call__(self, x, ctx=None):
        for block in self.blocks:
            x = self.activation(block(x))
        return self.heads["values"](x, ctx) * self.scale + self.table


def same_leaves(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(np.testing.assert_array_equal, a, b)


def test_leaves_are_all_arrays_and_the_rest_is_static():
    net = Net()
    assert [leaf.shape for leaf in jax.tree.leaves(net)].count((3, 3)) == 2
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(net))
    assert jax.tree.map(lambda x: None, net).sizes == [3, 3]
    assert list(net.heads.keys()) == ["values", "keys"]


def test_transforms():
    net = Net()
    expected = np.asarray(net(X))
    np.testing.assert_allclose(jax.jit(net)(X), expected, atol=1e-6)
    np.testing.assert_allclose(jax.jit(lambda m: m(X))(net), expected, atol=1e-6)
    ensemble = jax.vmap(Net)(jnp.stack([jnd.random.key(1), KEY]))
    np.testing.assert_allclose(jax.vmap(lambda m: m(X))(ensemble)[1], expected, atol=1e-6)
    _, scanned = jax.lax.scan(lambda _, m: (None, m(X)), None, ensemble)
    np.testing.assert_allclose(scanned[1], expected, atol=1e-6)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(clone):
    same_leaves(clone(Net()), Net())


def test_flax_serialization():
    saved = serialization.to_bytes(Net())
    same_leaves(serialization.from_bytes(Net(jnd.random.key(1)), saved), Net())
    with pytest.raises(ValueError, match="were saved"):
        serialization.from_bytes(nn.Linear(3, 3, key=KEY), saved)


def test_frozen():
    net = Net()
    with pytest.raises(AttributeError, match=r"replace\(scale="):
        net.scale = 1
    with pytest.raises(AttributeError, match="frozen"):
        del net.scale
    with pytest.raises(TypeError, match="frozen"):
        net.sizes.append(1)


def test_replace():
    net = Net()
    changed = net.replace(activation=nn.PReLU(), sizes=[1])
    assert "activation.weight" in nn.state_dict(changed)
    assert (changed.sizes, net.sizes) == ([1], [3, 3])
    assert list(nn.state_dict(net.blocks[0].replace(bias=None))) == ["weight"]
    with pytest.raises(AttributeError, match="no attribute 'scael'"):
        net.replace(scael=1)


def test_models_from_one_constructor_share_a_structure():
    def make(gradient):
        return nn.Sequential(nn.PReLU(), lambda x: F.leaky_relu(x, gradient))

    structures = [jax.tree.structure(make(gradient)) for gradient in (0.1, 0.1, 0.2)]
    assert structures[0] == structures[1] != structures[2]


def test_masks_can_stand_in_for_arrays():
    params = nn.parameters(Net())
    mask = jax.tree.map(lambda x: x.ndim > 1, params)
    decay = optax.add_decayed_weights(1.0, mask=lambda _: mask)
    updates, _ = decay.update(jax.tree.map(jnp.zeros_like, params), decay.init(params), params)
    np.testing.assert_array_equal(updates.blocks[0].weight, params.blocks[0].weight)
    assert not np.any(updates.scale)
    assert "True" in repr(mask)


def test_a_layer_held_twice_is_tied():
    layer = nn.Linear(3, 3, key=KEY)
    model = nn.Sequential(layer, layer)
    assert len(jax.tree.leaves(model)) == 2
    assert list(nn.state_dict(model)) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    _, grads = nn.value_and_grad(lambda m: m(X).sum())(model)
    expected = jax.grad(lambda one: one(one(X)).data.sum())(layer)
    np.testing.assert_allclose(grads[1].weight, expected.weight, atol=1e-6)


def test_weights_that_would_go_stale_are_refused():
    layer = nn.Linear(3, 3, key=KEY)
    with pytest.raises(ValueError, match=r"at both '0' and '1\.0'"):
        nn.Sequential(layer, nn.Sequential(layer))
    with pytest.raises(ValueError, match="function that refers to a Linear"):
        nn.Sequential(lambda x: x + layer(x))

    class Bound(nn.Layer):
        def __init__(self):
            self.layer = layer
            self.run = self.__call__

    with pytest.raises(ValueError, match=r"Bound\.run is a function"):
        Bound()


@pytest.mark.parametrize(
    "x, error, message",
    [
        (np.zeros((2, 8, 8, 3), "f"), ValueError, r"'1\.0' \(Conv2d\).*3 channels.*got 8.*NHWC"),
        (np.zeros((2, 3, 8, 8), "uint8"), TypeError, r"'1\.0' \(Conv2d\).*uint8.*255"),
        (np.zeros((8, 8), "f"), ValueError, r"'1\.0' \(Conv2d\).*rank 3 or 4, got rank 2"),
        (np.zeros((3, 8, 8), "f"), ValueError, r"'1\.1' \(BatchNorm2d\).*rank 4"),
        (np.zeros((1, 3, 9, 9), "f"), ValueError, r"'3' \(Linear\).*72 features.*got 98"),
    ],
)
def test_errors_give_the_path(x, error, message):
    features = nn.Sequential(nn.Conv2d(3, 2, 3, key=KEY), nn.BatchNorm2d(2))
    model = nn.Sequential(nn.Identity(), features, nn.Flatten(), nn.Linear(72, 1, key=KEY))
    with pytest.raises(error, match=message):
        jax.jit(lambda m, x: m(x))(model, x)


def test_mistakes_in_construction():
    class Torchlike(nn.Layer):
        def forward(self, x):
            return x

    with pytest.raises(TypeError, match="rename `forward`"):
        Torchlike()(X)
    with pytest.raises(TypeError, match=r"write ReLU\(\)"):
        nn.Sequential(nn.ReLU)
    with pytest.raises(TypeError, match=r"jnd\.random\.key.*key=0"):
        nn.Linear(1, 1, key=0)
    with pytest.raises(ValueError, match="groups=2 must divide"):
        nn.Conv2d(3, 4, 1, groups=2, key=KEY)
    with pytest.raises(ValueError, match=r"p=1\.5"):
        nn.Dropout(1.5)


def test_sequential():
    model = nn.Sequential({"first": nn.PReLU(), "act": F.tanh, "last": nn.PReLU()})
    assert (len(model), model[1], model["last"]) == (3, F.tanh, model[-1])
    assert list(nn.state_dict(model[1:])) == ["last.weight"]
    assert nn.Sequential()(X) is X


def test_help_shows_the_constructor():
    assert list(inspect.signature(nn.LeakyReLU).parameters) == ["negative_slope"]
