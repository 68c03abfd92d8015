"""Rotary embedding, the cache and grouped-query attention. tests/models holds them to Llama's."""

import re

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd import nn

KEY = jnd.random.key(0)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_multiplies_pairs_as_complex_numbers(interleaved):
    x, positions = RNG.normal(size=(2, 3, 5, 8)).astype("f"), RNG.integers(99, size=(2, 5))
    first, second = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    angles = positions[:, None, :, None] * 100.0 ** -np.array([[[[0, 1 / 3, 2 / 3]]]])
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    want = x.copy()
    want[..., first], want[..., second] = turned.real, turned.imag
    np.testing.assert_allclose(
        nn.RotaryEmbedding(6, 100, interleaved)(x, positions), want, atol=1e-4
    )


@pytest.mark.parametrize("groups, window", [(4, None), (2, 3), (1, 1)])
def test_pieces_through_a_cache_give_what_the_whole_gives(groups, window):
    rotary = nn.RotaryEmbedding(2)
    layer = nn.GroupedQueryAttention(8, 4, groups, window=window, rotary=rotary, key=KEY)
    x, mask = RNG.normal(size=(2, 7, 8)).astype("f"), np.array([[1] * 9, [1, 0] + [1] * 7])

    @jax.jit
    def both(layer, x):
        cache, pieces = layer.init_cache(2, 9), []
        for start, end in [(0, 3), (3, 4), (4, 7)]:
            y, cache = layer(x[:, start:end], mask, np.arange(start, end), cache)
            pieces.append(y)
        return jnd.concat(pieces, axis=1), layer(x, mask[:, :7])[0]

    np.testing.assert_allclose(*both(layer, x), atol=1e-5)


def test_a_position_beyond_the_cache_is_an_error_or_nan():
    layer = nn.GroupedQueryAttention(4, 2, key=KEY)
    x, cache = np.ones((3, 1, 4), "f"), layer.init_cache(3, 5)
    with pytest.raises(IndexError, match="cache position 5"):
        layer(x, None, np.array([5]), cache)
    y, cache = jax.jit(lambda at: layer(x, None, at, cache))(np.array([[4], [5], [-1]]))
    assert np.isnan(y).all((1, 2)).tolist() == [False, True, True]
    assert not np.asarray(cache.keys)[1:].any()


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: nn.RotaryEmbedding(5), "must be even"),
        (lambda: nn.RotaryEmbedding(8)(jnd.ones((3, 4))), "one entry for each pair"),
        (
            lambda: F.rotary_embedding(jnd.ones((3, 2)), jnd.arange(4), jnd.ones(1)),
            "(T,) or (N, T)",
        ),
        (lambda: nn.GroupedQueryAttention(9, 2, key=KEY), "must divide the width"),
        (lambda: nn.GroupedQueryAttention(8, 2, causal=False, window=2, key=KEY), "causal=True"),
        (
            lambda: nn.KVCache(1, 2, 4, 3).write(*[jnd.ones((1, 1, 1, 3))] * 2, [0]),
            "to fit a cache",
        ),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        mistake()


@pytest.mark.parametrize(
    "queries, held", [("bfloat16", "float32"), ("float32", "bfloat16"), ("float16", "bfloat16")]
)
@pytest.mark.parametrize("tokens", [1, 3])
def test_queries_and_the_cache_may_differ_in_dtype(queries, held, tokens):
    q, k, v = RNG.normal(size=(3, 1, 4, 256, 64)).astype("f")
    cache = nn.KVCache(1, 4, 256, 64, dtype=held).write(k, v, np.arange(256))
    got = jax.jit(nn.KVCache.attend)(
        cache, jnd.array(q[:, :, -tokens:], dtype=queries), np.arange(256)[-tokens:]
    )
    weights = np.tril(np.exp(q @ k.swapaxes(2, 3) / 8))
    assert got.dtype == queries
    np.testing.assert_allclose(
        got.astype("float32"),
        (weights @ v / weights.sum(3, keepdims=True))[:, :, -tokens:],
        atol=0.02,
    )


def test_a_bias_and_a_memory():
    layer = nn.GroupedQueryAttention(4, 2, causal=False, key=KEY)
    x, memory, bias = (RNG.normal(size=s).astype("f") for s in [(1, 3, 4), (1, 5, 4), (2, 3, 5)])
    q, k, v = (
        (each[0] @ np.asarray(f.weight).T).reshape(-1, 2, 2).swapaxes(0, 1)
        for f, each in [(layer.q_proj, x), (layer.k_proj, memory), (layer.v_proj, memory)]
    )
    weights = np.exp(q @ k.swapaxes(1, 2) / 2**0.5 + bias) * [1, 1, 0, 1, 1]
    want = (weights @ v / weights.sum(2, keepdims=True)).swapaxes(0, 1).reshape(3, 4)
    got, _ = jax.jit(lambda: layer(x, np.array([[1, 1, 0, 1, 1]]), bias=bias, memory=memory))()
    np.testing.assert_allclose(got[0], want @ np.asarray(layer.o_proj.weight).T, atol=1e-5)


def test_a_window_cache_cannot_go_back_on_what_it_has_dropped():
    x = np.ones((1, 1, 9, 2), "f")
    _, cache = nn.WindowCache(1, 1, 99, 2, window=3).step(x, x, x, np.arange(9))
    step = jax.jit(lambda at: cache.step(x[:, :, :1], x[:, :, :1], x[:, :, :1], at)[0])
    assert [bool(np.isnan(step(np.array([at]))).any()) for at in (7, 8, 9, 10)] == [
        True,
        False,
        False,
        True,
    ]
