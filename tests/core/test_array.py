"""`NDArray` under JAX's transforms, and with the libraries around JAX."""

import copy
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnd
from tests.ops.samples import assert_same

A = np.float32([[1, 2, 3], [4, 5, 6]])
X = jnd.array(A)


def test_attributes():
    assert (X.rank, X.size, X.dtype, X.strides, len(X)) == (2, 6, jnd.float32, (3, 1), 2)
    assert isinstance(X.data, jax.Array)
    assert X.to_device(jax.devices()[0]).device == jax.devices()[0]
    assert (int(X[0, 1]), float(X[1, 0]), f"{X[0, 0]:.1f}", bool(X[0, 0] > 1)) == (
        2,
        4,
        "1.0",
        False,
    )
    with pytest.raises(ValueError, match="ambiguous"):
        bool(X)


def test_shape():
    shape = jnd.zeros((2, 3, 4)).shape
    assert {(2, 3, 4): "found"}[shape] == "found"
    assert (shape.rank, shape.size, shape.strides, shape[1:].size) == (3, 24, (12, 4, 1), 12)
    assert shape.insert(1, 9).delete(0).append(5).reversed() == (5, 4, 3, 9)
    with pytest.raises(IndexError, match="i=3"):
        shape.delete(3)


def test_it_is_immutable():
    with pytest.raises(TypeError, match=r"\.at\["):
        X[0] = 1
    with pytest.raises(AttributeError, match="immutable"):
        X.data = A
    y = X
    y += 1
    assert_same(X, A)


def test_repr():
    assert repr(X[0]) == "NDArray([1., 2., 3.], shape=(3,), rank=1, dtype=float32)"
    assert len(repr(jnd.zeros((500, 500)))) < 500
    assert repr(jax.tree.map(lambda _: "spec", X)) == "NDArray('spec')"
    seen = []
    jax.eval_shape(lambda x: seen.append(repr(x)), X)
    assert seen == ["NDArray(<traced>, shape=(2, 3), rank=2, dtype=float32)"]


def test_derivatives():
    def f(x):
        return (x**3).sum()

    assert_same(jax.jit(jnd.grad(f))(X), 3 * A**2)
    assert_same(jax.grad(lambda x: f(x).data)(X), 3 * A**2)
    assert_same(jax.jvp(f, (X,), (jnd.ones_like(X),))[1], (3 * A**2).sum())
    assert jnd.grad(jnd.grad(f))(jnd.array(2.0)).item() == 12
    (value, aux), grads = jnd.value_and_grad(lambda a, x: (a * f(x), x), (0, 1), True)(2.0, X)
    assert (value, grads[0]) == (2 * (A**3).sum(), (A**3).sum())
    assert_same(aux, A)


def test_rank_and_dtype_follow_the_leaf():
    assert_same(jax.vmap(lambda row: row * row.rank, 1, 1)(X), A)
    total, rows = jax.lax.scan(lambda total, row: (total + row, total), jnd.zeros(3), X)
    assert_same(total, A.sum(0))
    assert rows.rank == 2
    assert jax.tree.map(lambda x: x.astype(jnp.int8), X).dtype == jnd.int8
    abstract = jax.eval_shape(lambda x: x.T @ x, X)
    assert (abstract.shape, abstract.rank, abstract.dtype) == ((3, 3), 2, jnd.float32)


def test_donation():
    x = jnd.array(A)
    kept = x.copy()
    assert_same(jax.jit(lambda x: x + 1, donate_argnums=0)(x), A + 1)
    assert "donated" in repr(x)
    assert_same(kept, A)


def test_pickle_and_copy():
    for y in (pickle.loads(pickle.dumps(X)), copy.deepcopy(X), copy.copy(X)):
        assert_same(y, A)


def test_numpy_and_jax_take_it():
    assert np.sum(X) == jnp.sum(X) == 21
    assert np.concatenate([X, X]).shape == (4, 3)
    assert_same(A + X, 2 * A)


def test_optax():
    import optax

    params, tx = {"w": X}, optax.adam(0.5)
    grads = jax.grad(lambda p: optax.l2_loss(p["w"], jnd.zeros_like(X)).sum())(params)
    updates, _ = jax.jit(tx.update)(grads, tx.init(params))
    assert_same(optax.apply_updates(params, updates)["w"], A - 0.5)


def test_flax_serialization():
    from flax import serialization

    saved = serialization.to_bytes({"w": X})
    assert_same(serialization.from_bytes({"w": jnd.zeros_like(X)}, saved)["w"], A)
    with pytest.raises(ValueError, match="shape"):
        serialization.from_bytes({"w": jnd.zeros(3)}, saved)


def test_export():
    pytest.importorskip("flatbuffers")
    exported = jax.export.export(jax.jit(lambda x: (x * 2).sum(1)))(X)
    assert_same(jax.export.deserialize(exported.serialize()).call(X), 2 * A.sum(1))


def test_export_with_a_symbolic_batch():
    def f(x):
        y = jnd.concat([x, jnd.zeros(x.shape)], 1).relu().reshape(x.shape[0], 2, -1)
        return y[:, 0].flatten(1).softmax(-1).mean(0)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), jnp.float32)
    exported = jax.export.export(jax.jit(f))(jax.tree.map(lambda _: spec, X))
    assert_same(exported.call(X), f(X))


def test_import_is_light_and_the_rest_comes_on_demand():
    script = """
import sys, jnd
assert not {"flax", "optax", "PIL", "torch", "jnd.nn", "jnd.io"} & set(sys.modules)
assert jnd.io.load and not hasattr(jnd, "nonsense")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "setup",
    [
        "from flax import serialization; x = jnd.ones(2) + 1",
        "x = jnd.nn.PReLU(); assert 'flax' not in sys.modules; from flax import serialization",
        "import optax; key = jnd.random.key(0)\n"
        "x = jnd.training.TrainState.create(jnd.nn.PReLU(), optax.sgd(1), key=key)\n"
        "assert 'flax' not in sys.modules; from flax import serialization",
    ],
)
def test_flax_is_told_whenever_it_is_imported(setup):
    script = f"""
import sys, jnd
{setup}
assert type(serialization.from_bytes(x, serialization.to_bytes(x))) is type(x)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
