"""More samplers of `jnd.random`, with the arguments of `jax.random`'s.

Without a `shape`, a draw has that of its parameters.
"""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._core.bounds import check_probability, concrete
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_axis, as_int, as_shape, naming
from jnd._core.op import op
from jnd._ops.creation import ShapeLike
from jnd._ops.lifting import named
from jnd._ops.sampling import float_dtype, shape_for


def _draw(
    f: Callable[..., jax.Array],
    key: jax.Array,
    shape: ShapeLike | None,
    dtype: DTypeLike,
    **parameters: ArrayLike,
) -> NDArray:
    """Floats from one of JAX's samplers. Half precision is drawn in float32, and rounded."""
    wide = jnp.promote_types(float_dtype(dtype), np.float32)
    values = (raw(value).astype(wide) for value in parameters.values())
    return wrap(f(key, *values, shape_for(shape, **parameters), wide).astype(dtype))


def _check_positive(**parameters: ArrayLike) -> None:
    for name, value in parameters.items():
        for values in concrete(value) or ():
            if not (values > 0).all():
                raise ValueError(f"{name} must be above 0, got {name}={values.min()}")


class _Standard(Protocol):
    def __call__(
        self, key: jax.Array, shape: ShapeLike = (), dtype: DTypeLike = np.float32
    ) -> NDArray: ...


def _standard(f: Callable[..., jax.Array], doc: str) -> _Standard:
    def sample(key: jax.Array, shape: ShapeLike = (), dtype: DTypeLike = np.float32) -> NDArray:
        return _draw(f, key, shape, dtype)

    return op(named(sample, f.__name__, doc, "jnd.random"))


cauchy = _standard(jax.random.cauchy, "Draws from the standard Cauchy distribution.")
exponential = _standard(jax.random.exponential, "Exponential draws with mean 1.")
gumbel = _standard(jax.random.gumbel, "Draws from the standard Gumbel distribution.")
laplace = _standard(jax.random.laplace, "Laplace draws around 0, with scale 1.")
logistic = _standard(jax.random.logistic, "Logistic draws around 0, with scale 1.")
rademacher = _standard(jax.random.rademacher, "Floats that are -1 or 1, with even odds.")


@op(check=lambda a: _check_positive(a=a))
def gamma(
    key: jax.Array, a: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = np.float32
) -> NDArray:
    """Gamma draws with mean `a` and scale 1.

    Args:
        a: The shape parameter, above 0.
    """
    return _draw(jax.random.gamma, key, shape, dtype, a=a)


@op(check=lambda a, b: _check_positive(a=a, b=b))
def beta(
    key: jax.Array,
    a: ArrayLike,
    b: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = np.float32,
) -> NDArray:
    """Beta draws, from 0 to 1, with mean `a / (a + b)`.

    Args:
        a: The first parameter, above 0.
        b: The second.

    >>> jnd.random.beta(jax.random.key(0), 0.2, 0.2, (8,)).shape
    (8,)
    """
    return _draw(jax.random.beta, key, shape, dtype, a=a, b=b)


@op(check=lambda df: _check_positive(df=df))
def chisquare(
    key: jax.Array, df: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = np.float32
) -> NDArray:
    """Chi-square draws with `df` degrees of freedom."""
    return _draw(jax.random.chisquare, key, shape, dtype, df=df)


@op(check=lambda df: _check_positive(df=df))
def t(
    key: jax.Array, df: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = np.float32
) -> NDArray:
    """Draws from Student's distribution with `df` degrees of freedom."""
    return _draw(jax.random.t, key, shape, dtype, df=df)


@op
def lognormal(
    key: jax.Array,
    sigma: ArrayLike = 1.0,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = np.float32,
) -> NDArray:
    """`exp` of normal draws with mean 0 and standard deviation `sigma`.

    Args:
        sigma: The standard deviation of the logarithm.
    """
    return _draw(jax.random.lognormal, key, shape, dtype, sigma=sigma)


def _check_order(lower: ArrayLike, upper: ArrayLike) -> None:
    if (bounds := concrete(lower, upper)) and not (bounds[0] < bounds[1]).all():
        raise ValueError(f"lower must be below upper, got lower={lower} and upper={upper}")


@op(check=_check_order)
def truncated_normal(
    key: jax.Array,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = np.float32,
) -> NDArray:
    """Standard normal draws that lie between `lower` and `upper`.

    Args:
        lower: The least value.
        upper: The greatest.
    """
    return _draw(jax.random.truncated_normal, key, shape, dtype, lower=lower, upper=upper)


@op(check=lambda p: check_probability("p", p))
def binomial(
    key: jax.Array,
    n: ArrayLike,
    p: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = np.float32,
) -> NDArray:
    """The successes, as floats, in `n` trials that each succeed with probability `p`.

    Args:
        n: The number of trials.
    """
    return _draw(jax.random.binomial, key, shape, dtype, n=n, p=p)


@op(check=lambda p: check_probability("p", p))
def geometric(key: jax.Array, p: ArrayLike, shape: ShapeLike | None = None) -> NDArray:
    """The trials, as integers, up to and with the first that succeeds with probability `p`."""
    return wrap(jax.random.geometric(key, raw(p), shape_for(shape, p=p)))


def _check_rate(lam: ArrayLike) -> None:
    for values in concrete(lam) or ():
        if not (values >= 0).all():
            raise ValueError(f"lam cannot be negative or NaN, got lam={values.min()}")


@op(check=_check_rate)
def poisson(key: jax.Array, lam: ArrayLike, shape: ShapeLike | None = None) -> NDArray:
    """Counts, as integers, with mean `lam`.

    Args:
        lam: The mean.
    """
    return wrap(jax.random.poisson(key, raw(lam), shape_for(shape, lam=lam)))


def _batch(shape: ShapeLike | None) -> Any:
    return None if shape is None else as_shape("shape", shape)


@op(check=lambda alpha: _check_positive(alpha=alpha))
def dirichlet(
    key: jax.Array, alpha: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = np.float32
) -> NDArray:
    """Vectors that sum to 1, with mean `alpha / alpha.sum()`. `shape` leaves out their axis.

    Args:
        alpha: The concentrations, above 0, along the last axis.
    """
    return wrap(jax.random.dirichlet(key, raw(alpha), _batch(shape), float_dtype(dtype)))


@op
def multivariate_normal(
    key: jax.Array, mean: ArrayLike, cov: ArrayLike, shape: ShapeLike | None = None
) -> NDArray:
    """Normal vectors; NaN unless `cov` is positive definite. `shape` leaves out their axis.

    Args:
        mean: `(..., D)`.
        cov: `(..., D, D)`.
    """
    return wrap(jax.random.multivariate_normal(key, raw(mean), raw(cov), _batch(shape)))


@naming
def choice(
    key: jax.Array,
    a: int | ArrayLike,
    shape: ShapeLike = (),
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: int = 0,
) -> NDArray:
    """Slices of `a` along `axis`, or numbers below the int `a`, with the relative odds `p`.

    Args:
        a: An array, or an int.
        shape: The shape of the draws, which takes the place of `axis`.
        replace: Whether one slice can be drawn twice.
        p: The odds of each slice. By default they are even.

    >>> jnd.random.choice(jax.random.key(0), [5, 7], 3, p=[0, 1]).tolist()
    [7, 7, 7]
    """
    pool = jnp.arange(as_int("a", a, 1)) if isinstance(a, int | np.integer) else raw(a)
    lengths, along = as_shape("shape", shape), as_axis("axis", axis, pool.ndim)
    for odds in () if p is None else concrete(p) or ():
        if not (odds >= 0).all() or (odds > 0).sum() < (1 if replace else np.prod(lengths)):
            raise ValueError("p has a negative value or NaN, or too few values above 0 to draw")
    return wrap(
        jax.random.choice(key, pool, lengths, replace, None if p is None else raw(p), along)
    )
