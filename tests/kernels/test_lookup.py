"""Tables, bags of their rows, and elements by index, against torch."""

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from tests.kernels.compare import check, check_transforms, draws, normal
from tests.support.reference import torch

T = torch.nn.functional


@draws(6)
def test_any_bags(form, seed):
    rng, mode = np.random.default_rng(seed), ("sum", "mean", "max")[seed % 3]
    index, table = rng.integers(11, size=40), normal(rng, 11, rng.choice([1, 8, 37]))
    offsets = np.sort([0, 7, 7, *rng.integers(40, size=3)])
    settings = {"mode": mode, "padding_idx": (None, -2)[seed % 2]}

    def bags(library, convert):
        return lambda table, factors=None: library.embedding_bag(
            convert(index), table, convert(offsets), per_sample_weights=factors, **settings
        )

    arrays = [table, normal(rng, 40)][: 1 + (mode == "sum")]
    check(form, bags(F, np.asarray), bags(T, torch.tensor), *arrays, has_native=mode != "max")


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_traced_index_out_of_range_spoils_its_own_bag(form, mode):
    bags = jax.jit(lambda index: F.embedding_bag(index, jnd.ones((3, 2)), mode=mode).data)
    got = bags(np.array([[0, 3], [1, 2], [-1, 0]]))
    assert np.isnan(got).tolist() == [[True, True], [False, False], [True, True]]


def test_transforms_of_a_table(form):
    rng = np.random.default_rng(0)
    index = rng.integers(6, size=(3, 5))
    check_transforms(
        form,
        lambda table: F.embedding(index, table) * F.embedding_bag(index, table)[:, None],
        lambda table: table[index] * table[index].mean(1, keepdim=True),
        normal(rng, 7, 9),
    )


@draws(6)
def test_any_elements_along_an_axis(form, seed):
    rng, axis = np.random.default_rng(seed), seed % 3
    shapes = [[4, 5, 3], [4, 5, 3]]
    shapes[seed % 2][axis - 1], shapes[1][axis] = 1, 7  # Either one broadcasts.
    x, length = normal(rng, *shapes[0]), shapes[0][axis]
    index = rng.integers(-length, length, shapes[1])
    check(
        form,
        lambda x: jnd.take_along_axis(x, index, axis),
        lambda x: x.take_along_dim(torch.tensor(index % length), axis),
        x,
        has_native=False,
    )


def test_an_element_out_of_range_adds_to_no_gradient(form):
    grad = jax.jit(jax.grad(lambda x, index: jnd.take_along_axis(x, index, 1).data.sum()))
    got = grad(np.ones((2, 2), "f"), np.array([[2, 1], [-3, -1]]))
    assert got.tolist() == [[0, 1], [0, 1]]
