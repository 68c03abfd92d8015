"""What jnd compiles for the user reads today's values, and is compiled once for each program."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jnd
from jnd import nn
from jnd._core import programs
from jnd._core.programs import Program

X = np.float32([[1, -2], [3, 4]])


class Setting:
    value = 0


def applied(model, x):
    return model(x)


class Scaled(nn.Layer):
    def __call__(self, x):
        return x * Setting.value


READERS = {
    "directly": lambda x: x * Setting.value,
    "in an op": lambda x: jnd.multiply(x, Setting.value),
    "in an inner jit": lambda x: jax.jit(lambda x: x * Setting.value)(x),
    "in a branch": lambda x: lax.cond(x[0, 0] > 0, lambda: x * Setting.value, lambda: x),
    "in a custom rule": lambda x: (
        jax.grad(lambda x: (jnp.abs(x) * x * Setting.value).sum())(x) * jnp.sign(x) / 2
    ),
    "in a Scan": nn.Scan(Scaled()),
    "in a Remat": nn.Remat(Scaled()),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("kind", [float, np.float32, lambda n: np.full(2, n), jnp.float32])
def test_a_changed_value_is_read(name, kind, monkeypatch):
    for value in (2, 3, 2):
        monkeypatch.setattr(Setting, "value", kind(value))
        np.testing.assert_array_equal(Program(applied, READERS[name])(X), X * value)


def test_an_array_that_is_written_to_and_the_sign_of_zero(monkeypatch):
    monkeypatch.setattr(Setting, "value", np.ones(2, "f"))
    for name in ("directly", "in an inner jit"):
        for value in (2, 3):
            Setting.value[0] = value
            np.testing.assert_array_equal(Program(applied, READERS[name])(X), X * [value, 1])
    for zero in (0.0, -0.0):
        monkeypatch.setattr(Setting, "value", zero)
        np.testing.assert_array_equal(
            np.signbit(Program(applied, Scaled())(X)), np.signbit(X * zero)
        )


def test_other_arrays_share_an_executable_which_does_not_keep_them(caplog):
    def shared(x):
        return jax.nn.relu(teacher(x).data)

    held = []
    with jax.log_compiles():
        for seed in range(3):
            teacher = nn.Linear(2, 2, False, key=jax.random.key(seed))
            expected = np.maximum(X @ np.asarray(teacher.weight).T, 0)
            np.testing.assert_allclose(Program(shared)(X), expected, atol=1e-6)
            held.append(weakref.ref(teacher.weight.data))
    assert caplog.text.count("Compiling jit(shared)") == 1
    gc.collect()
    assert held[0]() is None


def test_a_model_of_jnds_own_is_traced_once_unless_something_of_it_changes(monkeypatch):
    def traced(model):
        return Program(nn.Sequential.__call__, model).traced(X)

    model = nn.Sequential(nn.LeakyReLU(0.5))
    first = traced(model)
    assert traced(nn.Sequential(nn.LeakyReLU(0.5))) is first
    assert traced(nn.Sequential(nn.LeakyReLU(0.25))) is not first
    with jax.default_matmul_precision("bfloat16"):
        assert traced(model) is not first
    monkeypatch.setattr(nn.LeakyReLU, "__call__", Scaled.__call__)
    for value in (2, 3):
        monkeypatch.setattr(Setting, "value", value)
        np.testing.assert_array_equal(jnd.training.predict(model, X), X * value)


def test_the_cache_is_bounded(monkeypatch, caplog):
    def bounded(x):
        return x + step

    monkeypatch.setattr(programs, "_executables", programs._Recent())
    monkeypatch.setattr(programs, "_MOST_PROGRAMS", 2)
    with jax.log_compiles():
        for step in (1, 2, 1, 3, 1, 2):  # The 3 takes the place of the 2.
            np.testing.assert_array_equal(Program(bounded)(X), X + step)
    assert caplog.text.count("Compiling jit(bounded)") == 4


def test_each_callback_is_its_own_and_jit_can_be_turned_off():
    for _ in range(2):
        seen = []
        Program(lambda x, seen=seen: jax.debug.callback(seen.append, x))(X)
        jax.effects_barrier()
        np.testing.assert_array_equal(seen, [X])
    with jax.disable_jit():
        assert Program(lambda x: float(x.sum()))(X) == 6
