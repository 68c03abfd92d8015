import jax
import numpy as np
import pytest

import jnd.nn.functional as F
from tests.support.reference import randn, same_as_torch, torch


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_many_rows_give_what_torch_gives(reduction):
    labels = np.random.default_rng(0).integers(-1, 20_000, 523)
    labels[::7] = -1
    options = {"ignore_index": -1, "label_smoothing": 0.1, "reduction": reduction}
    weight = abs(randn(20_000))

    def ours(x, w, b, t):
        return F.linear_cross_entropy(x, w, t, linear_bias=b, weight=weight, **options)

    def theirs(x, w, b, t):
        return torch.nn.functional.cross_entropy(x @ w.T + b, t, torch.tensor(weight), **options)

    same_as_torch(ours, theirs, randn(523, 6), randn(20_000, 6), randn(20_000), labels, tol=1e-3)


def test_it_never_holds_all_the_logits():
    x, w = jax.ShapeDtypeStruct((8192, 64), "f"), jax.ShapeDtypeStruct((32_000, 64), "f")
    f = jax.jit(jax.value_and_grad(F.linear_cross_entropy, (0, 1)))
    memory = f.lower(x, w, jax.ShapeDtypeStruct((8192,), "i")).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8192 * 32_000 * 4 / 8
