import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jnd
import jnd.nn.functional as F
from jnd import io, nn, training

KEY = jax.random.key(0)
IDS = np.array([[3, 1, 36, 0], [7, 7, 2, 20]])


def language_model(dtype=jnp.float32):
    a, b, c = jax.random.split(KEY, 3)
    layers = nn.Embedding(37, 40, key=a), nn.Linear(40, 40, key=b), nn.GELU()
    model = nn.tie(nn.Sequential(*layers, nn.Linear(40, 37, False, key=c)), "0.weight", "3.weight")
    return nn.map_parameters(lambda _, p: p.astype(dtype), model)


def assert_same_bits(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(a), jax.tree.leaves(b))


@pytest.mark.parametrize("bits", [8, 4])
def test_the_stored_layout_is_the_documented_one(bits):
    layer = nn.Linear(70, 21, key=KEY)
    small = nn.quantize(layer, bits=bits)
    state = {key: np.asarray(x) for key, x in nn.state_dict(small).items()}
    assert state["weight_layout"].tolist() == [1, bits, 21, 70]
    factors = (state["weight_scales"].astype(np.uint32) << 16).view("f")
    read = np.empty((21, 70), "f")
    for row, column in np.ndindex(read.shape):
        (panel, j), (block, i) = divmod(row, 16), divmod(column, 32)
        byte = int(state["weight"][panel, block].reshape(-1, 16, 4)[i // 4 % bits, j, i % 4])
        code = byte if bits == 8 else byte >> 4 if i >= 16 else byte & 15
        read[row, column] = (code - 2 ** (bits - 1)) * factors[panel, block, j]
    np.testing.assert_allclose(nn.dequantize(small).weight, read, atol=1e-7)
    # Uniform rounding errs by a step over the root of 12.
    step = np.ptp(np.asarray(layer.weight)) / (2**bits - 1)
    assert np.std(read - layer.weight) < 1.1 * step / 12**0.5


def test_a_tied_table_stays_tied_at_8_bits_and_globs_choose():
    small = nn.quantize(language_model(), bits=4)
    bits = {k: int(x[1]) for k, x in nn.state_dict(small).items() if k.endswith("_layout")}
    assert bits == {"0.weight_layout": 8, "1.weight_layout": 4, "3.weight_layout": 8}
    assert len(jax.tree.leaves(small)) == 5
    np.testing.assert_allclose(small(IDS), nn.dequantize(small)(IDS), atol=0.03)
    np.testing.assert_array_equal(small[0](IDS), np.asarray(small[0].weight)[IDS])
    assert len(jax.tree.leaves(nn.quantize(language_model(), "1", bits=4))) == 4
    summary = nn.summary(small, IDS)
    assert (summary.parameters, summary.flops) == (37 * 40 + 41 * 40, 2 * 8 * 40 * 77)


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "m.npz"])
def test_files_hold_it_narrow_and_give_it_back_bit_for_bit(tmp_path, name):
    plain = language_model()
    small = nn.quantize(plain, bits=4)
    io.save(tmp_path / name, small)
    assert io.inspect(tmp_path / name)["1.weight"].dtype == np.uint8
    for like in (plain, nn.quantize(plain, bits=8)):
        assert_same_bits(io.load(tmp_path / name, like=like), small)
    assert_same_bits(nn.load_state_dict(small, nn.state_dict(plain)), small)
    assert_same_bits(pickle.loads(pickle.dumps(small)), small)


def test_adapters_train_and_resume_but_the_weights_do_not(tmp_path):
    small = nn.quantize(language_model(jnp.bfloat16), bits=4)
    with pytest.raises(ValueError, match=r"nn\.lora"):
        training.TrainState.create(small, optax.sgd(0.1), key=KEY)
    state = training.TrainState.create(nn.lora(small, rank=4, key=KEY), optax.adam(0.02), key=KEY)
    options = {
        "loss": lambda y, t: F.cross_entropy(y.mT, t),
        "metrics": {},
        "batch_size": 2,
        "checkpoints": training.Checkpoints(tmp_path),
    }
    trained, history = training.fit(state, (IDS, IDS[::-1]), epochs=8, **options)
    assert history["loss"][-1] < 0.7 * history["loss"][0]
    assert_same_bits(trained.model[0].weight, small[0].weight)
    assert_same_bits(options["checkpoints"].restore(state).model, trained.model)
    io.save(tmp_path / "state.safetensors", trained)
    assert_same_bits(io.load(tmp_path / "state.safetensors", like=state).model, trained.model)


def test_in_a_scan_under_vmap_and_exported():
    stack = nn.Scan([nn.Linear(33, 33, key=key) for key in jax.random.split(KEY, 3)])
    small, x = nn.quantize(stack, bits=8), np.random.default_rng(0).standard_normal((5, 33), "f")
    assert jnp.uint8 in [leaf.dtype for leaf in jax.tree.leaves(small)]
    want = stack(x)
    np.testing.assert_allclose(jax.jit(jax.vmap(small))(x), want, atol=0.01)
    np.testing.assert_allclose(jnd.export.lower(small, x[:2]).call(x), want, atol=0.01)


def test_mistakes():
    layer = nn.Linear(40, 3, key=KEY)
    for value in (np.nan, np.inf):
        broken = nn.Sequential(layer.replace(weight=layer.weight.at[1, 39].set(value)))
        with pytest.raises(ValueError, match=r"0\.weight: it has a NaN or an infinity"):
            nn.quantize(broken, bits=8)
    with pytest.raises(ValueError, match="bits must be 8 or 4"):
        nn.quantize(layer, bits=2)
    with pytest.raises(ValueError, match="no weight of a linear layer"):
        nn.quantize(nn.Conv1d(2, 2, 1, key=KEY), bits=8)
    state = nn.state_dict(nn.quantize(layer, bits=4))
    with pytest.raises(ValueError, match=r"layout 2.*upgrade"):
        nn.load_state_dict(layer, state | {"weight_layout": np.int32([2, 4, 3, 40])})
    with pytest.raises(ValueError, match="damaged"):
        nn.load_state_dict(layer, state | {"weight": state["weight"][:, :1]})
    with pytest.raises(ValueError, match=r"the model has shape \(3, 41\)"):
        nn.load_state_dict(nn.Linear(41, 3, key=KEY), state)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_weights_of_any_size(bits, size):
    layer = nn.Linear(40, 3, key=KEY)
    layer = layer.replace(weight=layer.weight * size)
    got = np.asarray(nn.quantize(layer, bits=bits).weight)
    np.testing.assert_allclose(got, layer.weight, atol=0.3 * size / 2**bits)


def test_a_module_from_torch_is_quantised_and_torch_refuses_the_narrow_state():
    from tests.support.reference import torch

    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Embedding(37, 40), torch.nn.Linear(40, 9)).eval()
    model = jnd.porting.from_torch(module, torch.tensor(IDS), training=False)
    small = nn.quantize(model, bits=8)
    state = {key: torch.tensor(np.asarray(x)) for key, x in nn.state_dict(small).items()}
    assert state["0.weight"].dtype == state["1.weight"].dtype == torch.uint8
    np.testing.assert_allclose(small(IDS), module(torch.tensor(IDS)).detach(), atol=0.03)
    with pytest.raises(RuntimeError, match="size mismatch"):
        module.load_state_dict(state, strict=False)
