import jax
import numpy as np
import optax
import pytest

import jnd
from jnd import io, nn, training

KEY = jnd.random.key(0)
IDS = np.arange(12).reshape(3, 4) % 7


class Mixed(nn.Layer):
    """A weight of each kind: tied, read by other code, in a convolution, and plain."""

    def __init__(self):
        keys = jnd.random.split(KEY, 5)
        self.embed = nn.Embedding(7, 4, key=keys[0])
        self.block = nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True, key=keys[1])
        self.conv = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1, key=keys[2]), nn.BatchNorm1d(4))
        self.head = nn.Linear(4, 7, key=keys[3])
        nn.tie(self, "embed.weight", "head.weight")

    def features(self, ids, ctx=None):
        return self.conv(self.block(self.embed(ids), ctx=ctx), ctx)

    def __call__(self, ids, ctx=None):
        return self.head(self.features(ids, ctx))


@pytest.fixture(scope="module")
def base():
    return jax.jit(Mixed)()


def disturbed(model):
    rng = np.random.default_rng(0)
    new = jax.tree.map(lambda p: rng.normal(size=p.shape).astype("f") / 3, nn.parameters(model))
    return nn.merge(model, new)


def test_every_weight_acts_as_itself_plus_the_product(base):
    fresh = nn.lora(base, "*", rank=2, alpha=3, key=KEY)
    model, state = disturbed(fresh), nn.state_dict(base)
    adapters = {k.replace("lora.", ""): v for k, v in nn.state_dict(nn.parameters(model)).items()}
    names = {name[:-2] for name in adapters}
    assert names == {k for k, v in state.items() if v.ndim > 1} - {"head.weight"}
    for name in names:
        change = 1.5 * np.asarray(adapters[f"{name}.B"]) @ np.asarray(adapters[f"{name}.A"])
        state[name] = np.asarray(state[name]) + change.reshape(state[name].shape)
    want = nn.load_state_dict(base, state | {"head.weight": state["embed.weight"]})
    run = jax.jit(lambda model: (model(IDS), model.features(IDS)))
    merged = nn.merge_lora(model)
    assert jax.tree.structure(merged) == jax.tree.structure(base)
    for ours, theirs in [(fresh, base), (model, want), (merged, want)]:
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), run(ours), run(theirs)
        )


def test_fit_trains_the_adapters_alone_and_they_are_saved_alone(base, tmp_path):
    def adapt(key):
        return nn.lora(base, "*.linear1", "conv", rank=2, dropout=0.1, key=key)

    state = training.TrainState.create(adapt(KEY), optax.adam(0.05), key=KEY)
    targets = np.zeros((3, 4, 7), "f")
    state, _ = training.fit(
        state, [(IDS, targets)], loss=nn.functional.mse_loss, steps=30, progress=False
    )
    run = jax.jit(lambda model: model(IDS))
    assert (run(state.model) ** 2).mean() < 0.8 * (run(base) ** 2).mean()
    for name, old in nn.state_dict(base).items():
        np.testing.assert_array_equal(nn.state_dict(state.model)[name], old)
    io.save(tmp_path / "adapters.safetensors", nn.parameters(state.model))
    assert len(io.inspect(tmp_path / "adapters.safetensors")) == 4
    again = adapt(jnd.random.key(1))
    again = nn.merge(again, io.load(tmp_path / "adapters.safetensors", like=nn.parameters(again)))
    np.testing.assert_array_equal(run(again), run(state.model))


def test_a_saved_model_gets_torchs_gradients(tmp_path):
    torch = pytest.importorskip("torch")
    theirs = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    x = torch.randn(3, 4)
    torch.export.save(torch.export.export(theirs, (x,)), tmp_path / "net.pt2")
    model = disturbed(nn.lora(io.load_model(tmp_path / "net.pt2"), "0", rank=2, key=KEY))
    a, b = (torch.tensor(np.array(p), requires_grad=True) for p in jax.tree.leaves(model.lora))
    want = torch.func.functional_call(theirs, {"0.weight": theirs[0].weight + b @ a}, x).sum()
    want.backward()
    got, grads = nn.value_and_grad(lambda model: model(x.numpy()).sum())(model)
    for ours, their in zip([got, *jax.tree.leaves(grads)], [want, a.grad, b.grad], strict=True):
        np.testing.assert_allclose(ours, their.detach(), atol=1e-5)
    np.testing.assert_allclose(nn.merge_lora(model)(x.numpy()).sum(), got, atol=1e-5)


def test_a_tied_head_changes_alone(base):
    model = disturbed(nn.lora(base, "head", rank=2, key=KEY))
    a, b = map(np.asarray, jax.tree.leaves(nn.parameters(model)))
    hidden = np.asarray(base.features(IDS))
    merged = nn.merge_lora(model)
    assert len(jax.tree.leaves(model)) == len(jax.tree.leaves(base)) + 2
    for each in (model, merged):
        np.testing.assert_array_equal(each.embed.weight, base.embed.weight)
        np.testing.assert_allclose(each(IDS), base(IDS) + hidden @ (b @ a).T, atol=1e-5)


@pytest.mark.parametrize("globs", [("head", "*.linear1"), ("*",)])
def test_adapters_that_are_off_leave_the_very_weights(base, globs):
    off = nn.without_lora(disturbed(nn.lora(base, *globs, rank=2, key=KEY)))
    pairs = zip(jax.tree.leaves(off), jax.tree.leaves(base), strict=True)
    assert all(ours is theirs for ours, theirs in pairs)
    np.testing.assert_array_equal(off(IDS), base(IDS))


def test_a_quantised_model_trains_and_merges_into_a_plain_one(base):
    small = nn.quantize(base, bits=4)
    pair = [nn.lora(m, "head", "*.linear?", rank=2, key=KEY) for m in (small, nn.dequantize(small))]
    narrow, wide = map(disturbed, pair)
    step = jax.jit(nn.value_and_grad(lambda model: (model(IDS) ** 2).mean()))
    for got, want in zip(*(jax.tree.leaves(step(m)) for m in (narrow, wide)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)
    merged = nn.merge_lora(narrow)
    assert {x.dtype.name for x in jax.tree.leaves(nn.parameters(merged))} == {"float32"}
    np.testing.assert_allclose(merged(IDS), wide(IDS), atol=1e-4)


def test_mistakes(base):
    with pytest.raises(ValueError, match="matches nothing"):
        nn.lora(base, "*.q_proj", rank=2, key=KEY)
    with pytest.raises(ValueError, match="names no weight with two or more axes"):
        nn.lora(base, "*.norm1", rank=2, key=KEY)
    with pytest.raises(ValueError, match="rank"):
        nn.lora(base, rank=0, key=KEY)
    with pytest.raises(ValueError, match="has adapters already"):
        nn.lora(nn.lora(base, rank=1, key=KEY), rank=1, key=KEY)
    with pytest.raises(ValueError, match="has no adapters"):
        nn.merge_lora(base)
