"""Seeded arrays that are full of awkward cases, and a strict comparison."""

import jax
import numpy as np

import jnd

SPECIAL = np.float32(
    [0, -0.0, 1, -1, 0.5, -0.5, 2, -2.5, 3, -3, 6, 40, -40, np.inf, -np.inf, np.nan, -np.nan]
)


def awkward(shape, dtype, seed=0):
    """Few distinct values, so that ties abound; floats include NaN and the infinities."""
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind == "f":
        odds = np.where(np.isfinite(SPECIAL), 4, 1)
        return np.asarray(rng.choice(SPECIAL, shape, p=odds / odds.sum()), dtype)
    return np.asarray(rng.integers(0 if np.dtype(dtype).kind in "ub" else -3, 4, shape)).astype(
        dtype
    )


def assert_same(ours, theirs, what="", dtype=True, tol=1e-5):
    """`ours` is an `NDArray` with the shape, values and narrowed dtype of a NumPy result."""
    assert isinstance(ours, jnd.NDArray), what
    theirs = np.asarray(theirs)
    assert ours.shape == theirs.shape, what
    assert not dtype or ours.dtype == jax.dtypes.canonicalize_dtype(
        theirs.dtype.newbyteorder("=")
    ), what
    np.testing.assert_allclose(np.asarray(ours), theirs, tol, tol, err_msg=str(what))
