import numpy as np

import jnd.nn.functional as F
from tests.kernels.compare import check, draws, normal
from tests.support.reference import torch


@draws(8)
def test_any_distances_with_near_and_equal_rows(form, seed):
    rng, p = np.random.default_rng(seed), 1 + seed % 2
    x = 100 + normal(rng, rng.choice([3, 33, 70]), rng.choice([1, 3, 20]))
    x[1], x[2, 0] = x[0], x[0, 0] + 1e-3
    check(form, lambda x: F.pdist(x, p), lambda x: torch.pdist(x, p), x)
