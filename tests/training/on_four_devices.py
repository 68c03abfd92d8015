"""Tests that need four devices. test_sharding.py runs them, in a process that has them."""

import math
from contextlib import nullcontext

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jnd
from jnd import io, nn
from jnd.training import Checkpoints, Every, batches, evaluate, make_step, predict
from tests.kernels import test_cudnn_attention as cudnn
from tests.kernels.test_cudnn_attention import imitated, with_cudnn  # noqa: F401
from tests.training import research
from tests.training.data.test_samples import texts
from tests.training.runs import (
    KEY,
    LABELS,
    ROWS,
    X,
    assert_same_run,
    cnn,
    collectives,
    drawn,
    in_batches,
    linear,
    mlp,
    run,
    start,
)

TWO, FOUR = (Mesh(jax.devices()[:n], "batch") for n in (2, 4))
EXPLICIT = jax.make_mesh((4,), ("batch",))
# With no short batch, a run compiles half as much.
EVEN = ROWS[:16], LABELS[:16]
EVEN_DICT = {name: x[:16] for name, x in research.DATA.items()}


@pytest.fixture(scope="module")
def alone():
    return run((X, LABELS), start(cnn), validation=(X, LABELS))


@pytest.mark.parametrize("mesh, fsdp", [(EXPLICIT, False), (FOUR, True)])
def test_the_result_does_not_depend_on_the_devices(alone, mesh, fsdp, caplog):
    with jax.log_compiles():
        spread = run((X, LABELS), start(cnn), validation=(X, LABELS), mesh=mesh, fsdp=fsdp)
    assert caplog.text.count("Compiling jit(train_step)") == 2  # The short batch has its own.
    assert_same_run(spread, alone)


def test_a_mesh_of_one_device_or_of_two_axes_even_if_it_is_set():
    expected = run(EVEN)
    assert_same_run(run(EVEN, mesh=jax.make_mesh((1,), ("x",))), expected)
    with jax.set_mesh(square := jax.make_mesh((2, 2), ("x", "y"))):
        spread = run(EVEN, mesh=square, fsdp=True)
    assert_same_run(spread, expected)


@pytest.mark.parametrize("accumulate, network", [(1, cnn), (2, mlp)])
def test_the_data_parallel_step_gathers_nothing(accumulate, network):
    # With a short batch in the data, the program would hold a second branch for its uneven rows.
    whole = next(batches((X[:16], LABELS[:16]) if network is cnn else EVEN, 8))
    lowered = make_step(mesh=EXPLICIT, accumulate=accumulate).lower(start(network), whole)
    assert collectives(lowered, "all-reduce")
    assert not collectives(lowered, "(?:all-gather|all-to-all|collective-permute)")


def test_the_fully_sharded_step_gathers_only_weights():
    state = start(cnn)
    whole = next(batches((X[:16], LABELS[:16]), 8))
    lowered = make_step(mesh=FOUR, fsdp=True).lower(state, whole)
    gathered = {math.prod(shape) for shape in collectives(lowered, "all-gather")}
    assert gathered and gathered <= {x.size for x in jax.tree.leaves(state.model)}
    assert not collectives(lowered, "all-to-all")


def every_cpu_form():
    return nn.Sequential(
        nn.Conv2d(16, 8, 4, key=KEY),
        nn.MaxPool2d(3, 2),
        nn.Conv2d(8, 32, 3, key=KEY),
        nn.Conv2d(32, 32, 3, padding=1, key=KEY),
        nn.Conv2d(32, 32, 3, 2, 1, groups=32, key=KEY),
        nn.MaxPool2d(3, 2),
    )


@pytest.mark.parametrize("network, side", [(cnn, 64), (every_cpu_form, 100)])
@pytest.mark.parametrize("how", ["auto", "explicit", "in_shardings", "shard_map"])
def test_the_kernels_keep_a_batch_sharded_in_any_jit(how, network, side):
    def gradients(model, x):
        return nn.value_and_grad(lambda m: (nn.train(m, x, key=KEY)[0] ** 2).data.sum())(model)

    model = drawn(network)
    x = np.random.default_rng(0).standard_normal((8, 16, side, side), "f")
    mesh, spec = EXPLICIT if how == "explicit" else FOUR, PartitionSpec("batch")
    f, placed = gradients, jax.device_put(x, NamedSharding(mesh, spec))
    if how == "shard_map":
        whole = PartitionSpec()
        f = jax.shard_map(
            lambda *args: gradients(*args)[1], mesh=mesh, in_specs=(whole, spec), out_specs=whole
        )
    with jax.set_mesh(EXPLICIT) if how == "explicit" else nullcontext():
        if how == "in_shardings":
            lowered = jax.jit(f, in_shardings=(None, placed.sharding)).lower(model, x)
        else:
            lowered = jax.jit(f).lower(model, placed)
    assert collectives(lowered, "all-reduce") and "jnd_kernel" not in lowered.as_text()
    assert not collectives(lowered, "(?:all-gather|all-to-all|collective-permute)")


@pytest.mark.parametrize("mesh", [FOUR, EXPLICIT])
def test_a_sequence_model_keeps_its_batch_sharded(mesh):
    def loss(table, x, labels):
        heads = jnd.nn.functional.layer_norm(x, 8)[:, None]
        y = jnd.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return jnd.nn.functional.linear_cross_entropy(y.reshape(-1, 8), table, labels.ravel())

    rng = np.random.default_rng(0)
    table, x = rng.standard_normal((4096, 8), "f"), rng.standard_normal((4, 640, 8), "f")
    batch, f = (x, rng.integers(4096, size=(4, 640))), jax.jit(jax.value_and_grad(loss, (0, 1)))
    want, placed = (
        f(table, *batch),
        jax.device_put(batch, NamedSharding(mesh, PartitionSpec("batch"))),
    )
    with jax.set_mesh(mesh):
        lowered, got = f.lower(table, *placed), f(table, *placed)
    assert "jnd_kernel" not in lowered.as_text()
    assert not collectives(lowered, "(?:all-gather|all-to-all)")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, want)


def test_each_shard_has_a_dropout_mask_of_its_own():
    ones = np.ones((4, 256), "f")
    drop = jax.jit(lambda x: nn.train(nn.Dropout(0.5), x, key=KEY)[0].data)
    masks = drop(jax.device_put(ones, NamedSharding(FOUR, PartitionSpec("batch"))))
    assert len({np.asarray(shard.data).tobytes() for shard in masks.addressable_shards}) == 4
    np.testing.assert_array_equal(masks, drop(ones))


def test_fully_sharded_each_device_holds_a_quarter_and_the_model_is_usable(tmp_path):
    state, _ = run(state=start(optimizer=optax.adamw(1e-2)), mesh=EXPLICIT, fsdp=True)
    leaves = jax.tree.leaves((state.model, state.opt_state))
    for i in range(4):
        held = sum(x.addressable_shards[i].data.nbytes for x in leaves)
        assert held / sum(x.nbytes for x in leaves) == pytest.approx(0.25, abs=0.01)

    io.save(tmp_path / "model.pt", state.model)
    model = nn.load_state_dict(start().model, io.load(tmp_path / "model.pt"))
    np.testing.assert_allclose(state.model(ROWS), model(ROWS), atol=1e-5)
    exported = jnd.export.lower(state.model, ROWS)
    assert exported.nr_devices == 1
    np.testing.assert_allclose(exported.call(ROWS), model(ROWS), atol=1e-5)
    expected = pytest.approx(evaluate(model, (ROWS, LABELS)), rel=1e-5)
    for mesh in (None, TWO, FOUR):
        assert evaluate(state.model, (ROWS, LABELS), batch_size=7, mesh=mesh) == expected
    assert evaluate(state.model, in_batches(7), mesh=FOUR) == expected


def test_a_step_by_hand_accumulation_and_iterables():
    assert_same_run(run(in_batches(), mesh=FOUR), run(in_batches()))
    assert_same_run(run(mesh=FOUR, fsdp=True, accumulate=2), run(accumulate=2))
    step, state = make_step(mesh=EXPLICIT, fsdp=True), start()
    for batch in in_batches()[:2]:
        state, _ = step(state, batch)
    assert_same_run((state, {}), (run(in_batches()[:2], epochs=1)[0], {}))


@pytest.mark.parametrize(
    "f, options",
    [
        (research.with_objective, {"accumulate": 2, "data": EVEN_DICT, "validation": EVEN_DICT}),
        (research.with_own_step, {}),
    ],
)
def test_every_feature_agrees_with_one_device_and_resumes(f, options, tmp_path):
    spread = options | {"mesh": FOUR, "fsdp": True}
    whole = f(tmp_path / "whole", **spread)
    assert_same_run(whole, f(tmp_path / "alone", **options))
    f(tmp_path / "resumed", steps=5, **spread)
    assert_same_run(f(tmp_path / "resumed", **spread), whole, atol=0)


def test_predict_and_a_short_batch_by_hand():
    model = start().model
    np.testing.assert_allclose(
        predict(model, ROWS, batch_size=7, mesh=FOUR), model(ROWS), atol=1e-6
    )
    short = list(batches((ROWS, LABELS), 8))[-1]
    assert_same_run(*(make_step(mesh=mesh)(start(linear), short) for mesh in (FOUR, None)))
    short = list(batches(research.DATA, 8))[-1]
    steps = (make_step(objective=research.objective, mesh=mesh) for mesh in (FOUR, None))
    assert_same_run(*(step(start(linear), short) for step in steps))


def test_data_smaller_than_a_batch():
    assert_same_run(*(run(state=start(linear), batch_size=64, mesh=m) for m in (FOUR, None)))


def test_resuming_on_another_number_of_devices(tmp_path):
    saving, seen = Checkpoints(tmp_path, every=2), []
    run(EVEN, epochs=1, mesh=FOUR, fsdp=True, checkpoints=saving)
    run(EVEN, epochs=2, checkpoints=saving)
    resumed = run(EVEN, mesh=TWO, fsdp=True, checkpoints=saving, callbacks=[Every(1, seen.append)])
    assert_same_run(resumed, run(EVEN))
    assert len(seen) == 2


def test_a_batch_that_does_not_divide():
    text = "batch of 6 samples does not divide among 4 devices.*such as 8"
    with pytest.raises(ValueError, match=text):
        run(batch_size=6, mesh=FOUR)
    with pytest.raises(ValueError, match=text):
        run(in_batches(6), mesh=FOUR)
    with pytest.raises(ValueError, match=text):
        make_step(mesh=FOUR)(start(), in_batches(6)[0])
    with pytest.raises(ValueError, match="among 4 devices and into accumulate=4 parts"):
        run(mesh=FOUR, accumulate=4)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_file_is_read_straight_into_shards(dtype, tmp_path, monkeypatch):
    model, rows = start(linear).model, NamedSharding(FOUR, PartitionSpec("batch"))
    saved = {name: np.asarray(x, dtype) for name, x in nn.state_dict(model).items()}
    io.save(path := tmp_path / "model.safetensors", saved)
    like, put, places = jax.device_put(model, rows), jax.device_put, []
    monkeypatch.setattr(jax, "device_put", lambda x, to, **k: places.append(to) or put(x, to, **k))
    by_name = nn.load_state_dict(jax.eval_shape(linear), io.load(path, device=rows))
    for loaded in (by_name, io.load(path, like=like)):
        for name, x in nn.state_dict(loaded).items():
            assert x.data.sharding == rows and x.dtype == np.float32
            np.testing.assert_array_equal(x, saved[name])
    assert set(jax.tree.leaves(places, is_leaf=lambda to: to is None)) == {rows}
    with pytest.raises(ValueError, match=r"has shape \(4,\), which cannot be split"):
        io.load(path, device=NamedSharding(FOUR, PartitionSpec(None, "batch")))


def test_samples_of_any_length_are_sharded():
    def build():
        config = jnd.models.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2)
        return jnd.models.GPT2(config, key=KEY)

    rows = [{"input_ids": row["input_ids"]} for row in texts(7)]
    alone, spread = (run(rows, start(build), epochs=1, mesh=mesh) for mesh in (None, FOUR))
    assert_same_run(spread, alone)
    model = alone[0].model
    np.testing.assert_allclose(predict(model, rows, mesh=FOUR), predict(model, rows), atol=1e-5)


@pytest.mark.parametrize(
    "names, shard", [(("batch", "model"), (2, 32, 2)), (("x", "y"), (1, 32, 4))]
)
def test_each_device_fuses_its_own_part_of_attention(imitated, names, shard):  # noqa: F811
    mesh = Mesh(FOUR.devices.reshape(2, 2), tuple(names))
    spec = PartitionSpec(*names) if "model" in names else PartitionSpec(tuple(names))
    arrays = jax.device_put(cudnn.operands(batch=4), NamedSharding(mesh, spec))
    cudnn.assert_follows_the_definition(arrays, is_causal=True, mask=np.arange(32) > 2)
    assert {shape[:3] for shape in imitated} == {shard}
    lowered = jax.jit(cudnn.with_gradients(cudnn.attend)).lower(*arrays)
    assert not collectives(lowered, "(?:all-gather|all-to-all|all-reduce)")


@pytest.mark.parametrize("mesh", [FOUR, EXPLICIT])
def test_cudnn_is_called_in_a_sharded_program(with_cudnn, mesh):  # noqa: F811
    arrays = jax.device_put(cudnn.operands(batch=4), NamedSharding(mesh, PartitionSpec("batch")))
    with jax.set_mesh(mesh) if mesh is EXPLICIT else nullcontext():
        assert "SoftmaxBackward" in cudnn.cudnn_calls(cudnn.with_gradients(cudnn.attend), *arrays)
