"""Random arrays. The key is every sampler's first argument; the same key gives the same draw."""

from jax.random import fold_in, split

from jnd._ops.sampling import (
    bernoulli,
    categorical,
    key,
    normal,
    orthonormal,
    permutation,
    randint,
    uniform,
    uniform_to_bernoulli,
)

__all__ = [
    "bernoulli",
    "categorical",
    "fold_in",
    "key",
    "normal",
    "orthonormal",
    "permutation",
    "randint",
    "split",
    "uniform",
    "uniform_to_bernoulli",
]
