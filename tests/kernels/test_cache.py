import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jnd import models, nn
from tests.kernels.compare import check, check_transforms, draws, normal
from tests.support.reference import torch


def pair(positions, window=None, mask=None, dtype=jnp.float32):
    """One new token for each row, written among older keys and values, and attending to them."""

    def ours(q, keys, values, k, v):
        cache = nn.KVCache(*keys.shape).replace(
            keys=keys.astype(dtype), values=values.astype(dtype)
        )
        return cache.write(k, v, positions).attend(q, positions, window=window, mask=mask)

    def theirs(q, keys, values, k, v):
        behind = torch.tensor(positions - np.arange(keys.shape[2]))[:, None, None]
        keys, values = (torch.where(behind.mT == 0, *each) for each in [(k, keys), (v, values)])
        seen = (behind >= 0) & (behind < (window or 10**6))
        seen = seen if mask is None else seen & torch.tensor(mask)[:, None, None]
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(
                q, keys, values, seen, enable_gqa=True
            )

    return ours, theirs


def arrays(rng, batch, groups, share, slots, width):
    shapes = [(groups * share, 1), (groups, slots), (groups, slots), (groups, 1), (groups, 1)]
    # bfloat16 holds these exactly.
    return [np.float32(normal(rng, batch, *s, width).astype(jnp.bfloat16)) for s in shapes]


@draws(8)
def test_one_step(form, seed):
    rng = np.random.default_rng(seed)
    (batch, groups), share = rng.integers(1, 4, 2), rng.integers(1, 7)
    slots, width = rng.choice([1, 9, 40, 131]), rng.choice([1, 6, 16, 35, 64])
    mask = rng.random((batch, slots)) < 0.5 if seed % 3 == 2 else None
    dtype = [jnp.float32, jnp.bfloat16][seed % 2]
    both = pair(rng.integers(slots, size=(batch, 1)), [None, 1, 7][rng.integers(3)], mask, dtype)
    check(form, *both, *arrays(rng, batch, groups, share, slots, width), gradients=not seed % 2)


@pytest.mark.parametrize("form", ["native"], indirect=True)
def test_transforms_and_nan(form):
    both, given = pair(np.array([[2], [4]])), arrays(np.random.default_rng(0), 2, 1, 2, 5, 3)
    check_transforms(form, *both, *given)
    given[1][1, 0, 0, 0] = np.nan
    check(form, *both, *given, gradients=False)


@pytest.mark.parametrize("form", ["native"], indirect=True)
def test_a_cache_that_is_not_donated_is_left_alone(form):
    cache, new = nn.KVCache(3, 1, 5, 4), np.ones((3, 1, 2, 4), "f")
    keys = jax.jit(nn.KVCache.write)(cache, new, new, np.array([[3, 0], [5, 4], [-1, 1]])).keys
    assert np.argwhere(np.asarray(keys).any((1, 3))).tolist() == [[0, 0], [0, 3], [1, 4], [2, 1]]
    assert not np.asarray(cache.keys).any()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("form", ["native"], indirect=True)
def test_a_step_of_decoding_copies_neither_the_cache_nor_a_weight(form, dtype):
    config = models.LlamaConfig(
        vocab_size=256, hidden_size=256, intermediate_size=256, num_hidden_layers=1
    )
    model = jax.eval_shape(lambda: models.Llama(config, key=jax.random.key(0), dtype=dtype))
    cache, one = jax.eval_shape(lambda: model.init_cache(1, 256)), np.zeros((1, 1), np.int32)
    step = jax.jit(models.Llama.decode, donate_argnames="cache")
    memory = step.lower(model, one, one, cache).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 256 * 256 / 2
    assert memory.alias_size_in_bytes == sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)
    )
