"""Counts and sums, in values and in gradients, are not kept in half precision."""

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from tests.nn.functional.test_public_ops import CASES as NETWORK
from tests.nn.functional.test_public_ops import RANDOM
from tests.ops import everyday
from tests.ops.test_public_ops import CASES as OPS
from tests.support.half_sums import half_sums_of

# float16 ends at 65,504, and stops counting at 2,048. bfloat16 stops at 256.
MANY, SOME = np.zeros(70_000, int), np.zeros(5_000, int)


def gradient(f):
    return jnd.grad(lambda x: f(x).astype(jnd.float32).sum())


def spread(x):
    return x * jnd.ones(len(MANY), x.dtype)


# Functions of a (1, 1) array that holds 1, and the first element of the result.
CASES = {
    "broadcast": (gradient(lambda x: spread(x).mean()), 1),
    "expand": (gradient(lambda x: x.expand(5_000, 1)), 5_000),
    "tied maxima": (gradient(lambda x: spread(x).max()), 1),
    "index": (gradient(lambda x: x[SOME]), 5_000),
    "take": (gradient(lambda x: x.take(SOME)), 5_000),
    "take_along_axis": (gradient(lambda x: jnd.take_along_axis(x, SOME[None])), 5_000),
    "repeat": (gradient(lambda x: jnd.repeat(x.tile(2), [5_000, 0], 1)), 5_000),
    "embedding": (gradient(lambda x: F.embedding(SOME, x)), 5_000),
    "by frequency": (gradient(lambda x: F.embedding(MANY, x, scale_grad_by_freq=True)), 1),
    "max_norm": (lambda x: F.embedding(SOME[:1], x * 300, max_norm=2.0), 2),
    "bag mean": (lambda x: F.embedding_bag(MANY[None], x), 1),
    "bag sum": (lambda x: F.embedding_bag(SOME[None], x, mode="sum"), 5_000),
    "at[].add": (lambda x: x.at[SOME].add(1), 5_001),
    "fold": (lambda x: F.fold(x.expand(900, 900), (59, 59), 30)[0, 29, 29], 900),
    "over a count": (lambda x: x * 700 / len(MANY), 0.01),
    "over an array of counts": (lambda x: x * 700 / jnd.array(len(MANY)), 0.01),
    "times a count": (lambda x: x / 100 * len(MANY), 700),
    "linspace": (lambda x: jnd.linspace(0 * x, x, len(MANY))[-2], 1),
}


@pytest.mark.parametrize("dtype", [jnd.float16, jnd.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_case(name, dtype):
    f, expected = CASES[name]
    result = jax.jit(f)(jnd.ones((1, 1), dtype))
    assert result.dtype == dtype
    assert float(result.flatten()[0]) == pytest.approx(expected, rel=0.01)


BROADCASTING = """add atan2 clip concat divide fmax full hypot kron lerp logaddexp
masked_fill maximum minimum multiply outer polyval pow remainder scale select stack subtract
take where"""
CALLS = {name: args for name, args, _ in everyday.NUMPY + everyday.TORCH} | OPS


@pytest.mark.parametrize("name", BROADCASTING.split())
def test_no_gradient_of_an_op_is_summed_in_half_precision(name):
    assert not half_sums_of(getattr(jnd, name), *CALLS[name])


# These add up only the few windows that overlap.
@pytest.mark.parametrize("name", [n for n in NETWORK if "max_pool" not in n and n != "unfold"])
def test_no_gradient_of_a_network_op_is_summed_in_half_precision(name):
    key = {"key": jax.random.key(0)} if name in RANDOM else {}
    assert not half_sums_of(getattr(F, name), *NETWORK[name], **key)


def test_the_search_for_half_sums_can_fail():
    assert half_sums_of(lambda x, b: x.data + b.data, *np.ones((2, 3), "f")) == ["reduce_sum"]
