"""Models in shards. test_sharding.py runs these tests, in a process with four or eight devices."""

import contextlib
import functools

import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jnd.nn.functional as F
from benchmarks.sharded_memory import step_bytes
from jnd import io, nn, training
from jnd.training import TrainState, make_step
from tests.training.runs import (
    KEY,
    LABELS,
    OPTIMIZER,
    ROWS,
    assert_same_run,
    collectives,
    drawn,
    linear,
    run,
    start,
)

LINE = jax.make_mesh((jax.device_count(),), ("batch",))
GRID = jax.make_mesh((2, jax.device_count() // 2), ("batch", "model"))
RULES = {"*.fc1.*": P("model"), "*.fc2.weight": P(None, "model")}


class Perceptron(nn.Layer):
    def __init__(self, width):
        self.fc1, self.fc2 = (
            nn.Linear(width, 2 * width, key=KEY),
            nn.Linear(2 * width, width, key=KEY),
        )
        self.norm, self.dropout = nn.BatchNorm1d(width), nn.Dropout(0.1)

    def __call__(self, x, ctx=None):
        return x + self.dropout(self.fc2(F.tanh(self.fc1(self.norm(x, ctx)))), ctx)


def tower():
    """It has buffers, dropout, a tied weight, a `Scan` and a `Remat`."""
    blocks = nn.Scan(Perceptron(16), Perceptron(16)), nn.Remat(Perceptron(16))
    model = nn.Sequential(*blocks, nn.Linear(16, 4, key=KEY))
    return nn.tie(model, "0.0.fc1.weight", "1.fc1.weight")


def held(tree):
    """The largest share of the bytes of `tree` that one device holds."""
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)


@pytest.mark.parametrize("accumulate", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_both_kinds_of_sharding_match_one_device(accumulate, gathered_in_groups):
    data, split = (ROWS[:16], LABELS[:16]), {"mesh": GRID, "fsdp": True, "rules": RULES}
    options = {"accumulate": accumulate, "validation": data, "batch_size": 16}
    state, history = run(data, start(tower), **options, **split)
    assert_same_run((state, history), run(data, start(tower), **options))
    for weights in (state.model, state.opt_state[0].trace):
        assert weights[0][1].fc2.weight.data.sharding.spec == P("batch", "model")


def test_masters_are_sharded_and_resume_on_one_device(gathered_in_groups, tmp_path):
    def build():
        model = nn.Sequential(Perceptron(16).replace(norm=nn.Identity()), linear())
        return jax.tree.map(lambda x: x.astype("bfloat16"), model)

    def fit(state, **options):
        return run((ROWS[:16], LABELS[:16]), state, batch_size=16, **options)[0]

    split = {"mesh": GRID, "fsdp": True, "rules": RULES}
    whole = TrainState.create(build, OPTIMIZER, key=KEY)
    state = TrainState.create(build, OPTIMIZER, key=KEY, **split)
    state = fit(state, epochs=2, checkpoints=tmp_path, **split)
    assert held(state) < 0.3 and held(state.model) < 0.3 and state.model[1].bias.dtype == "bfloat16"
    assert_same_run((fit(whole, checkpoints=tmp_path), {}), (fit(whole), {}), atol=1e-3)


def test_an_index_out_of_range_in_one_shard_is_named_and_gathers_nothing():
    state = TrainState.create(nn.Embedding(4, 4, key=KEY), OPTIMIZER, key=KEY)
    data = np.int32([0] * 7 + [5]), LABELS[:8]
    assert not collectives(make_step(mesh=LINE).lower(state, data), "all-gather")
    with pytest.raises(IndexError, match="index 5 is out of range"):
        run(data, state, mesh=LINE)


def test_each_weight_is_gathered_only_while_it_is_used():
    def layers():
        return nn.Scan([nn.Linear(128, 128, bias=False, key=KEY) for _ in range(24)])

    batch = np.zeros((8, 128), jax.numpy.bfloat16), np.zeros(8, "i")
    used, weights = step_bytes(layers, batch, mesh=LINE, fsdp=True), 24 * 128 * 128 * 4
    # Three quarters are the state, and as much again the copy that a CPU makes to update it.
    assert used < 2 * weights


def test_tensor_parallelism_gathers_nothing():
    state = start(lambda: nn.Sequential(Perceptron(16)))
    lowered = make_step(mesh=GRID, rules=RULES).lower(state, (ROWS[:8], LABELS[:8]))
    assert not collectives(lowered, "(?:all-gather|all-to-all|collective-permute)")


def test_a_state_is_created_and_loaded_in_shards_and_trained_in_place(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(16, 64, key=KEY))

    split = {"mesh": GRID, "fsdp": True, "rules": {"0.weight": P("model")}}
    state = TrainState.create(build, optax.adam(0.1), key=KEY, ema=0.9, **split)
    assert held(state) == pytest.approx(1 / 4, abs=0.02)
    np.testing.assert_allclose(state.model[0].weight, build()[0].weight, atol=1e-7)
    io.save(path := tmp_path / "model.safetensors", state.model)
    loaded = io.load(path, device=training.placement(**split))
    assert loaded["0.weight"].data.sharding == state.model[0].weight.data.sharding
    np.testing.assert_allclose(
        training.predict(state.model, ROWS[:8], **split), build()(ROWS[:8]), atol=1e-5
    )
    on_devices = [jax.device_put((ROWS[:8], LABELS[:8]), jax.NamedSharding(LINE, P("batch")))]
    kept, _ = run(on_devices, state, **split)
    assert_same_run((kept, {}), (run(on_devices, state, donate=True, **split)[0], {}), atol=0)
    assert state.model[0].weight.data.is_deleted() and held(kept) < 0.27


def test_an_axis_that_does_not_divide_and_a_factored_optimiser_stay_whole():
    def build():
        return nn.Sequential(nn.Linear(16, 5, key=KEY), nn.Linear(5, 4, key=KEY))

    optimizer, rules = (
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        {"*.weight": P("model", None)},
    )
    state = TrainState.create(drawn(build), optimizer, key=KEY, mesh=GRID, rules=rules)
    assert [layer.weight.data.sharding.spec for layer in state.model] == [P(), P("model")]


@pytest.mark.parametrize(
    "rules, error, text",
    [
        ({"*.fc1.weight": P("heads")}, ValueError, "names the axis 'heads', but the mesh has"),
        (RULES | {"*.fc3.*": P("model")}, ValueError, r"the rule for '\*.fc3.\*' matches no array"),
        ({"*.fc1.*": P(None, "model")}, ValueError, "'0.0.fc1.bias' has 2 axes, but its shape is"),
        ({"*.fc1.*": "model"}, TypeError, r"must map globs to jax.P"),
        (training.transformer_rules, TypeError, "rules must be a dict"),
    ],
)
def test_mistakes_in_rules(rules, error, text):
    state = start(tower)
    for call in (
        functools.partial(training.shard, state.model),
        functools.partial(run, state=state),
    ):
        with pytest.raises(error, match=text):
            call(mesh=GRID, rules=rules)
    with pytest.raises(ValueError, match="no rule matches an array"):
        training.shard(nn.Sequential(nn.LayerNorm(2)), GRID, rules=training.transformer_rules())


@pytest.mark.parametrize("is_set", [False, True])
def test_a_scan_over_the_compiled_step(is_set):
    stacked = ROWS[:16].reshape(2, 8, 16), LABELS[:16].reshape(2, 8)

    def scanned(**split):
        state = TrainState.create(drawn(linear), OPTIMIZER, key=KEY, **split)
        return jax.lax.scan(make_step(**split), state, stacked)

    with jax.set_mesh(GRID) if is_set else contextlib.nullcontext():
        got = scanned(mesh=GRID, fsdp=True, rules={"weight": P("model")})
    assert_same_run(got, scanned())


@pytest.mark.parametrize("options", [{"mesh": LINE, "fsdp": True}, {"mesh": GRID, "rules": RULES}])
def test_adapters_on_quantised_shards_match_one_device(options):
    def adapted():
        model = nn.Sequential(
            nn.Linear(16, 128, key=KEY), Perceptron(128), nn.Linear(128, 4, key=KEY)
        )
        return nn.lora(nn.quantize(model, bits=4), rank=2, key=KEY)

    batch = ROWS[:8], LABELS[:8]
    with jax.default_matmul_precision("highest"):
        got, want = (make_step(**each)(start(adapted), batch)[0] for each in (options, {}))
    assert held(got.model[1].fc1.layer.weight) <= (0.5 if "rules" in options else 1)
    for a, b in zip(*(jax.tree.leaves(nn.parameters(s.model)) for s in (got, want)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)
