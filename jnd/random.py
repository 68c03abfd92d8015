"""Random arrays. The key is every sampler's first argument; the same key gives the same draw."""

from jax.random import fold_in, split

from jnd._core.docstrings import describe_arguments as _describe_arguments
from jnd._ops import argument_texts as _texts
from jnd._ops.distributions import (
    beta,
    binomial,
    cauchy,
    chisquare,
    choice,
    dirichlet,
    exponential,
    gamma,
    geometric,
    gumbel,
    laplace,
    logistic,
    lognormal,
    multivariate_normal,
    poisson,
    rademacher,
    t,
    truncated_normal,
)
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
    "beta",
    "binomial",
    "categorical",
    "cauchy",
    "chisquare",
    "choice",
    "dirichlet",
    "exponential",
    "fold_in",
    "gamma",
    "geometric",
    "gumbel",
    "key",
    "laplace",
    "logistic",
    "lognormal",
    "multivariate_normal",
    "normal",
    "orthonormal",
    "permutation",
    "poisson",
    "rademacher",
    "randint",
    "split",
    "t",
    "truncated_normal",
    "uniform",
    "uniform_to_bernoulli",
]
_describe_arguments(globals(), _texts.RANDOM, _texts.REDUCING)
