import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnd.nn.functional as F
from tests.kernels.compare import check, check_transforms, draws, normal
from tests.support.reference import torch


def pair(mask=None, is_causal=False, **settings):
    def ours(q, k, v, bias=mask):
        return F.scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal, **settings)

    def theirs(q, k, v, bias=None):
        if mask is not None:
            bias = torch.tensor(
                np.where(mask, 0, -np.inf) if mask.dtype == bool else np.float64(mask)
            )
        if is_causal:
            hidden = torch.full((q.shape[-2], k.shape[-2]), -np.inf, dtype=q.dtype).triu(1)
            bias = hidden if bias is None else bias + hidden
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, **settings)

    return ours, theirs


@draws(18)
def test_any_attention(form, seed):
    rng = np.random.default_rng(seed)
    batch, groups, share = rng.integers(1, 4, 3)
    queries, keys = rng.choice([4, 7, 64, 65, 130, 203]), rng.choice([1, 5, 96, 97, 250])
    width, values = rng.choice([1, 5, 16, 33, 64], 2)
    shape = [n if rng.random() < 0.6 else 1 for n in (batch, groups * share, queries, keys)]
    mask = [None, rng.random(shape) < 0.6, normal(rng, *shape)][seed % 3]
    if seed % 6 == 2:
        mask[rng.random(shape) < 0.3] = -np.inf
    arrays = (
        normal(rng, batch, groups * share, queries, width),
        normal(rng, batch, groups, keys, width),
        normal(rng, batch, groups, keys, values),
    )
    scale = [None, 0.3][seed % 2]
    check(form, *pair(mask, bool(rng.integers(2)), enable_gqa=True, scale=scale), *arrays)


@pytest.mark.parametrize("causal, mask", [(True, None), (True, (700, 600)), (False, (1, 600))])
@pytest.mark.parametrize("form", ["native", "portable"], indirect=True)
def test_long_sequences_go_in_blocks(form, causal, mask):
    rng = np.random.default_rng(0)
    mask = mask and (rng.random(mask) < 0.7) & (np.arange(600) // 200 != 1)
    check(form, *pair(mask, causal), *(normal(rng, 2, n, 8) for n in (700, 600, 600)))


@pytest.mark.parametrize(
    "shapes",
    [
        [(6, 4), (5, 4), (5, 3)],
        [(2, 3, 2, 6, 4), (3, 1, 5, 4), (2, 1, 2, 5, 3), (3, 1, 6, 5)],
        [(1, 1, 6, 4), (2, 3, 5, 4), (5, 3)],
    ],
)
def test_leading_axes_broadcast(form, shapes):
    rng = np.random.default_rng(0)
    check(form, *pair(), *(normal(rng, *shape) for shape in shapes))


@pytest.mark.parametrize("shapes", [[(0, 2, 4, 3)] * 3, [(2, 4, 3), (2, 0, 3), (2, 0, 3)]])
def test_empty_axes(form, shapes):
    check(form, *pair(), *(np.ones(s, "f") for s in shapes), gradients=False, has_native=False)


def test_a_nan_reaches_its_own_query_and_a_large_mask_loses_nothing(form):
    rng = np.random.default_rng(0)
    q, k, v = (normal(rng, 1, 2, 70, 8) for _ in range(3))
    check(form, *pair(np.full((70, 70), -1024, "f")), q, k, v, tolerance=1e-3)
    q[0, 1, 9, 2] = np.nan
    check(form, *pair(is_causal=True), q, k, v, gradients=False)


def test_transforms(form):
    rng = np.random.default_rng(0)
    arrays = [normal(rng, 2, heads, 6, 4) for heads in (4, 2, 2)]
    check_transforms(form, *pair(is_causal=True, enable_gqa=True), *arrays)


@pytest.mark.parametrize("form", ["native", "portable"], indirect=True)
def test_scratch_memory_is_linear_in_the_length(form):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).data

    def scratch(f):
        x = jax.ShapeDtypeStruct((1, 8, 8192, 64), jnp.float32)
        return jax.jit(f).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes >> 20

    assert scratch(attend) < 256  # All the scores would be 2,048 MiB.
    assert scratch(jax.grad(lambda *x: attend(*x).sum(), (0, 1, 2))) < (
        256 if form == "native" else 512
    )
