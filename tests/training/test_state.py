from typing import Any

import jax
import numpy as np
import optax
import pytest

from jnd import io, nn
from jnd.training import Every, TrainState
from tests.training.runs import KEY, OPTIMIZER, ROWS, drawn, linear, mlp, run, start


def test_the_average_follows_its_definition_and_is_a_whole_model(tmp_path):
    seen = [drawn(mlp)]
    before = TrainState.create(seen[0], OPTIMIZER, key=KEY, ema=0.9)
    state, _ = run(state=before, callbacks=[Every(1, lambda state: seen.append(state.model))])
    expected = np.asarray(seen[0][0].weight, float)
    for model in seen[1:]:
        expected = 0.9 * expected + 0.1 * np.asarray(model[0].weight)
    np.testing.assert_allclose(state.ema[0].weight, expected, atol=1e-6)
    np.testing.assert_array_equal(state.ema[1].running_var, state.model[1].running_var)
    io.save(tmp_path / "state.safetensors", state)
    loaded = io.load(tmp_path / "state.safetensors", like=before)
    np.testing.assert_array_equal(loaded.ema(ROWS), state.ema(ROWS))


def test_the_average_of_half_precision_weights_moves():
    model = jax.tree.map(lambda x: x.astype("bfloat16"), drawn(linear))
    state, _ = run(state=TrainState.create(model, optax.sgd(0.1), key=KEY, ema=0.999))
    assert state.model.weight.dtype == "bfloat16"
    assert (np.asarray(state.ema.weight) != np.asarray(model.weight, "f")).mean() > 0.9


def test_a_state_without_an_average_and_subclasses():
    class Mine(TrainState):
        ema: Any
        more: Any

    assert start().ema is None
    assert Mine(*"abcde", "ema", "more").ema == "ema"
    with pytest.raises(TypeError, match=r"must subclass training\.AveragedTrainState"):
        Mine.create(nn.Identity(), OPTIMIZER, key=KEY, ema=0.9)
    for decay in (1, True, -0.1, float("nan")):
        with pytest.raises(ValueError, match="ema must be a decay"):
            TrainState.create(nn.Identity(), OPTIMIZER, key=KEY, ema=decay)


def test_a_subclass_may_declare_its_fields_with_flax():
    from flax import serialization, struct

    class Named(TrainState):
        name: str = struct.field(pytree_node=False, default="a", kw_only=True)
        best: float = struct.field(default=1.5, kw_only=True)

    key = jax.random.key(0)
    state = Named.create(nn.PReLU(), optax.sgd(1), key=key)
    changed = jax.jit(lambda state: state.replace(name="b", best=state.best * 2))(state)
    assert (changed.name, changed.best) == ("b", 3)
    read = serialization.from_bytes(state, serialization.to_bytes(changed))
    assert (read.name, read.best) == ("a", 3)
