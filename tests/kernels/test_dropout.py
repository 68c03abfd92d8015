"""The native library draws the very bits that JAX does."""

import jax
import numpy as np
import pytest

from jnd._kernels import dropout


@pytest.mark.parametrize("form", ["native", "portable"], indirect=True)
@pytest.mark.parametrize("shape", [(1,), (3, 5, 7), (2, 64), (70, 1001)])
def test_a_mask_has_sixteen_of_jaxs_bits_for_each_element(form, shape):
    key = jax.random.key(sum(shape))
    rows, width = shape[0] if len(shape) > 1 else 1, int(np.prod(shape[len(shape) > 1 :]))
    bits = np.asarray(jax.random.bits(key, (rows, (width + 1) // 2))).view(np.uint16)
    want = (bits[:, :width] >= 2**14).reshape(shape) / np.float32(0.75)
    got = jax.jit(lambda key: dropout.dropout(np.ones(shape, "float32"), key, 0.25, shape))(key)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_folding_in_is_jaxs(form, impl):
    keys, numbers = jax.random.split(jax.random.key(5, impl=impl), 3), np.int32([0, 7, 2**31 - 1])
    got, want = (jax.jit(jax.vmap(f))(keys, numbers) for f in (dropout.fold_in, jax.random.fold_in))
    np.testing.assert_array_equal(*map(jax.random.key_data, (got, want)))
