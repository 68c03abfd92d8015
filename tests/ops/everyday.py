"""Calls of the functions that follow NumPy, SciPy, torch or `jax.lax` by name."""

import numpy as np

rng = np.random.default_rng(0)
X, Y = rng.uniform(0.1, 0.9, (2, 3, 4)).astype(np.float32)
CUBE = rng.normal(size=(2, 3, 4)).astype(np.float32)
HOLES = np.where(np.eye(3, 4), np.nan, X)
V, W = np.float32([0.2, 0.5, 0.7]), np.float32([3, -1, 2])
N = np.int32([[1, 0, 2, 2], [2, 2, 1, 0], [0, 1, 1, 2]])
ONE = np.array(1, np.int32)
SQUARE = np.float32([[4, 1, 0], [2, 3, 1], [0, 1, 2]])


def call(*args, **kwargs):
    return args, kwargs


def table(calls):
    return [(name, *each) for names, each in calls for name in names.split()]


NUMPY = table(
    [
        ("angle cbrt deg2rad exp2 rad2deg rint sinc ravel fliplr flipud rot90", call(CUBE * 3)),
        ("isneginf isposinf", call(np.float32([np.inf, 1, -np.inf]))),
        ("atleast_1d atleast_2d atleast_3d diag i0", call(V)),
        ("diag diagonal trace corrcoef cov amax amin ptp average cumsum cumprod median", call(X)),
        ("diagonal trace", call(CUBE, 1, 2, 1)),
        ("amax amin ptp average median", call(CUBE, (0, 2), keepdims=True)),
        ("cumsum cumprod", call(N, 1)),
        ("fmax fmin heaviside", call(HOLES - 0.5, Y - 0.5)),
        ("fmod logaddexp2 inner vdot kron append", call(X - 0.5, Y)),
        ("gcd lcm", call(N * 6 - 4, N.T.reshape(3, 4) * 4)),
        ("modf frexp", call(CUBE * 3)),
        ("divmod", call(CUBE * 3, X)),
        ("vander", call(W, 2)),
        ("insert", call(X, (0, -1), Y[:, :2], 1)),
        ("apply_along_axis", call(lambda line: line[:2] * line.sum(), 1, CUBE)),
        ("ldexp", call(X, N)),
        ("dot", call(X, CUBE.swapaxes(1, 2))),
        ("dot cross convolve correlate polyval trapezoid", call(V, W)),
        ("cov", call(X, Y, False)),
        ("average", call(X, 0, V)),
        ("median nanmedian nansum nanprod nanmean nanvar nanstd nanmax nanmin", call(HOLES, 1)),
        ("nanargmax nanargmin nancumsum nancumprod", call(HOLES, 0)),
        ("nanvar", call(HOLES, ddof=1)),
        ("quantile nanquantile", call(HOLES, V, 0, keepdims=True)),
        ("percentile nanpercentile", call(CUBE, 30, (0, 2))),
        *[("quantile", call(CUBE, 0.5, 2, method=m)) for m in ("nearest", "lower", "midpoint")],
        ("histogram", call(X, 3)),
        ("histogram", call(X, 4, (0.2, 0.8), True, Y)),
        ("histogram", call(N, (0, 1, 2))),
        ("digitize", call(X, V)),
        ("hstack vstack dstack column_stack", call([X, Y])),
        ("concatenate", call([X, Y], axis=1)),
        ("split array_split", call(CUBE, (1, -1, 9), 2)),
        ("split vsplit", call(X, 3)),
        ("array_split", call(X, 3, 1)),
        ("hsplit", call(X, 2)),
        ("delete", call(X, (0, -1), 1)),
        ("swapaxes", call(CUBE, 0, -1)),
        ("pad", call(X, ((1, 2), (0, 3)), mode="reflect")),
        ("pad", call(X, 2)),
        ("select", call([X > 0.7, Y > 0.5], [X, Y], -1.0)),
        ("lexsort", call([N[0], N[1]])),
        ("partition argpartition", call(V[:2] * -1, 1)),
        ("unravel_index", call(N * 2, (2, 3))),
        ("ravel_multi_index", call([N[0], N[1]], (3, 2), "wrap")),
        ("interp", call(X, (0.2, 0.5, 0.7), W)),
        ("gradient", call(X, 0.5)),
        ("unwrap", call(X * 20)),
        ("polyfit", call(V, W, 1)),
        ("logspace", call(V, W, 3)),
        ("linalg.norm fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2", call(CUBE)),
        ("linalg.norm", call(CUBE, "nuc", (2, 0), True)),
        ("linalg.norm", call(CUBE, 1, 1)),
        ("linalg.cond", call(SQUARE)),
        ("linalg.lstsq", call(X.T, Y.T)),
        ("linalg.multi_dot", call([V, X, Y.T])),
    ]
)
# These take no array, or the result's shape depends on the values.
NUMPY_EAGER = table(
    [
        ("bartlett blackman hamming hanning identity", call(5)),
        ("tri tril_indices triu_indices", call(3, k=1)),
        ("indices", call((2, 3))),
        ("geomspace", call(1.0, 100.0, 4)),
        ("argwhere flatnonzero unique", call(N)),
        ("unique", call(N.T, return_index=True, return_inverse=True, return_counts=True, axis=0)),
        ("union1d intersect1d setdiff1d", call(N, N[0] * 2)),
        ("bincount", call(N[0], X[0], 5)),
    ]
)
SCIPY = table(
    [
        (
            """digamma entr erf erfc erfinv expit factorial gamma gammaln i0 i0e i1 i1e log_ndtr
            logit ndtr ndtri softmax log_softmax logsumexp""",
            call(X),
        ),
        ("beta betaln gammainc gammaincc kl_div rel_entr xlog1py xlogy zeta", call(X + 1, Y)),
        ("betainc", call(X, X + 1, Y)),
        ("polygamma", call(2, X * 4 - 2)),
    ]
)
TORCH = table(
    [
        ("cummax cummin logcumsumexp softmax log_softmax", call(CUBE, dim=1)),
        ("sigmoid relu lgamma linalg.matrix_exp", call(SQUARE / 4 - 0.1)),
        ("chunk", call(CUBE, 3, dim=2)),
        ("split_with_sizes", call(CUBE, (1, 3), dim=-1)),
        ("unflatten", call(CUBE, 2, (-1, 2))),
        ("narrow", call(CUBE, 2, 1, 2)),
        ("gather", call(X, 1, N[:2, :3])),
        ("scatter", call(X, 1, np.int32([[1, 3], [2, 0]]), Y)),
        ("scatter_add", call(X, 0, N, Y)),
        ("index_select", call(X, 1, N[0])),
        ("index_add", call(X, 1, N[0], Y)),
        ("masked_fill", call(X, Y[0] > 0.5, -2.0)),
        ("lerp", call(X, Y, 0.7)),
        ("repeat_interleave", call(X, 2, dim=1)),
        ("linalg.solve_triangular", call(SQUARE, X, upper=False)),
    ]
)
LAX = table(
    [
        ("stop_gradient", call(X)),
        ("dynamic_slice", call(X, [ONE, -3], (2, 2))),
        ("dynamic_slice_in_dim", call(X, ONE, 2, 1)),
        ("dynamic_update_slice", call(X, Y[:2, :1], [ONE, 3])),
        ("dynamic_update_slice_in_dim", call(X, Y[:1], -ONE, 0)),
    ]
)
# Each sampler's parameters, and SciPy's distribution with its own.
SAMPLERS = {
    "beta": ((0.5, 2.0), "beta", (0.5, 2)),
    "binomial": ((9.0, 0.3), "binom", (9, 0.3)),
    "cauchy": ((), "cauchy", ()),
    "chisquare": ((3.0,), "chi2", (3,)),
    "choice": ((4,), "randint", (0, 4)),
    "dirichlet": ((V,), "beta", (0.2, 1.2)),
    "exponential": ((), "expon", ()),
    "gamma": ((2.5,), "gamma", (2.5,)),
    "geometric": ((0.3,), "geom", (0.3,)),
    "gumbel": ((), "gumbel_r", ()),
    "laplace": ((), "laplace", ()),
    "logistic": ((), "logistic", ()),
    "lognormal": ((0.5,), "lognorm", (0.5,)),
    "multivariate_normal": (((3.0, 0.0), ((4.0, 1.0), (1.0, 2.0))), "norm", (3, 2)),
    "poisson": ((4.0,), "poisson", (4,)),
    "rademacher": ((), "randint", (-1, 3)),
    "t": ((3.0,), "t", (3,)),
    "truncated_normal": ((-0.5, 2.0), "truncnorm", (-0.5, 2)),
}
NAMES = {
    "put_along_axis",
    *(name for name, *_ in NUMPY + NUMPY_EAGER + TORCH + LAX),
    *(f"special.{name}" for name, *_ in SCIPY),
    *(f"random.{name}" for name in SAMPLERS),
}
