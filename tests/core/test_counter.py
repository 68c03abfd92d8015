"""Batch norm's count is an integer to its user, and floats to `jax.grad`."""

import pickle

import flax.serialization
import jax
import numpy as np
import optax
import pytest

import jnd
from jnd import io, nn

X = np.float32([[0, 1], [2, 5], [1, 1]])


def counted(count):
    return nn.load_state_dict(
        nn.BatchNorm1d(2), {"num_batches_tracked": np.int64(count)}, strict=False
    )


@pytest.mark.parametrize("count", [0, 127, 2**24 + 1, 2**31 - 2])
def test_every_count_is_exact_even_in_a_model_that_is_cast(count):
    half = jax.tree.map(lambda x: x.astype(jnd.bfloat16), counted(count))
    got = nn.state_dict(jax.jit(nn.train)(half, X)[1])["num_batches_tracked"]
    assert (got.item(), got.dtype, got.shape) == (count + 1, jnd.int32, ())


def test_plain_grad_and_optax_train_a_model_with_batch_norm():
    def loss(model):
        y, model = nn.train(model, X)
        return ((y - 1) ** 2).mean().data, model

    model, optimizer = counted(200), optax.adamw(0.1)
    grads, model = jax.grad(loss, has_aux=True)(model)
    np.testing.assert_allclose(grads.bias, [-1, -1], atol=1e-6)
    model = optax.apply_updates(model, optimizer.update(grads, optimizer.init(model), model)[0])
    assert model.num_batches_tracked == 201 and (model.bias > 0).all()


def test_copies_keep_the_structure(tmp_path):
    model, blank = counted(300), nn.BatchNorm1d(2)
    io.save(tmp_path / "norm.safetensors", model)
    old = model.replace(num_batches_tracked=jnd.array(300))
    for copy in (
        io.load(tmp_path / "norm.safetensors", like=blank),
        flax.serialization.from_bytes(blank, flax.serialization.to_bytes(old)),
        flax.serialization.from_bytes(blank, flax.serialization.to_bytes(model)),
        pickle.loads(pickle.dumps(old)),
        pickle.loads(pickle.dumps(model)),
    ):
        assert jax.tree.structure(copy) == jax.tree.structure(blank)
        assert copy.num_batches_tracked == 300
