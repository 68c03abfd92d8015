"""Arrays that come from NumPy and torch, and `NDArray`s that go to JAX and optax."""

import jax
import numpy as np
import optax
import pytest

import jnd
from jnd import nn


def test_host_memory_is_not_read_after_the_call():
    class Plain(nn.Layer):
        def __call__(self, x):
            return jax.device_put(x, may_alias=True)

    # JAX adopts a buffer that is aligned like this one, rather than copy it.
    block = np.zeros(80, np.uint8)
    buffer = block[-block.ctypes.data % 64 :][:16].view(np.float32)
    calls = jnd.NDArray, jnd.asarray, jnd.positive, nn.Flatten(0), Plain(), jnd.ones(4).minimum
    results = [call(buffer) for call in calls]
    buffer[:] = 1
    assert not np.any(results)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_buffer_can_be_refilled_for_the_next_call(library):
    buffer = pytest.importorskip(library).zeros((400, 400), dtype=None)
    buffer = buffer.astype("f") if library == "numpy" else buffer
    layer = nn.Linear(400, 400, key=jax.random.key(0)).replace(weight=jnd.eye(400), bias=None)
    results = []
    for i in range(10):
        buffer[:] = i
        results.append(layer(buffer))
    assert [(y.min().item(), y.max().item()) for y in results] == [(i, i) for i in range(10)]


@pytest.mark.parametrize(
    "name", ["bool", "int64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"]
)
def test_torch_tensors_of_any_dtype(name):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([[0.0, 1.0], [3.0, 1.0]], requires_grad=True).to(getattr(torch, name)).T
    for x in (jnd.array(tensor), jnd.NDArray(tensor), jnd.reshape(tensor, 2, 2)):
        assert x.dtype == jax.dtypes.canonicalize_dtype(jax.numpy.dtype(name))
        assert x.tolist() == tensor.tolist()
    assert jnd.array(list(tensor), jnd.complex64).tolist() == tensor.tolist()


def test_torch_tensors_of_other_kinds():
    torch = pytest.importorskip("torch")
    assert jnd.array(torch.eye(2).to_sparse()).tolist() == [[1, 0], [0, 1]]
    assert jnd.array(torch.tensor([1j]).conj()).tolist() == [-1j]
    assert (jnd.ones(1) - torch.nn.Parameter(torch.ones(1) * 3)).tolist() == [-2]
    theirs = torch.nn.Linear(2, 2).bfloat16()
    ours = nn.load_state_dict(nn.Linear(2, 2, key=jax.random.key(0)), theirs.state_dict())
    assert ours.bias.tolist() == theirs.bias.tolist()


def test_tree_map_with_a_jnd_op_keeps_the_structure():
    class Mixed(nn.Layer):
        def __init__(self):
            self.wrapped, self.bare = jnd.ones(2), np.ones(2)

    for tree in (Mixed(), {"w": jnd.ones(2)}):
        clipped = jax.tree.map(lambda p: jnd.clip(p, 0, 0.5), tree)
        assert jax.tree.structure(clipped) == jax.tree.structure(tree)
        assert all(leaf.tolist() == [0.5, 0.5] for leaf in jax.tree.leaves(clipped))


def test_jacobians_and_hessians_are_one_array():
    x = jnd.array([1.0, 2.0])
    for transform in (jax.jacfwd, jax.jacrev):
        assert transform(lambda v: v**2)(x).data.tolist() == [[2, 0], [0, 4]]
    assert jax.hessian(lambda v: (v**3).sum())(x).data.tolist() == [[6, 0], [0, 12]]


@pytest.mark.parametrize(
    "name", ["softmax_cross_entropy", "cosine_distance", "poly_loss_cross_entropy", "kl_divergence"]
)
def test_optax_losses(name):
    loss, (x, y) = getattr(optax.losses, name), np.random.default_rng(0).random((2, 2, 3), "f")
    np.testing.assert_allclose(loss(jnd.array(x), jnd.array(y)), loss(x, y), rtol=1e-5)
    where = y > 0.3
    ours = loss(*map(jnd.array, (x, y)), where=jnd.array(where))
    np.testing.assert_allclose(ours, loss(x, y, where=where), rtol=1e-5)
