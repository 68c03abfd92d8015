"""The functions of `jnd.special`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy import special

from jnd._core.array import ArrayLike, Like, NDArray, R, raw, wrap
from jnd._core.errors import as_int
from jnd._core.op import op
from jnd._ops import lifting
from jnd._ops.numerics import inexact, magnitude, widened
from jnd._ops.reduction import Axes, reduced_axes


def _of_floats(f: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`f` for any real dtype. Half precision, which some lack, is worked in float32."""

    def call(*operands: jax.Array) -> jax.Array:
        dtype = inexact(jnp.zeros((), jnp.result_type(*operands))).dtype
        return f(*(widened(x.astype(dtype)) for x in operands)).astype(dtype)

    return call


def _unary(f: Callable[..., jax.Array], doc: str) -> lifting.Unary:
    return lifting.unary(f.__name__.lstrip("_"), _of_floats(f), doc, __name__)


def _binary(f: Callable[..., jax.Array], doc: str) -> lifting.Binary:
    return lifting.binary(f.__name__, _of_floats(f), doc, widen=True, module=__name__)


def _digamma(x: jax.Array) -> jax.Array:
    """JAX's is NaN at 0, and its gradient is wrong below that, so those values are reflected."""
    below = x < 0
    turn = jnp.pi / jnp.tan(jnp.pi * jnp.where(below, x - jnp.round(x), 0.5))
    y = special.digamma(jnp.where(below, 1 - x, x)) - jnp.where(below, turn, 0)
    return jnp.where(x == 0, -1 / x, jnp.where(below & (x == jnp.round(x)), jnp.nan, y))


def _i0(x: jax.Array) -> jax.Array:
    return jnp.exp(magnitude(x)) * special.i0e(x)  # JAX's has gradient 1 at 0.


digamma = _unary(_digamma, "The derivative of `gammaln`.")
entr = _unary(special.entr, "`-x * log(x)`, which is 0 at 0.")
erfc = _unary(special.erfc, "`1 - erf(x)`, accurate for large `x`.")
erfinv = _unary(special.erfinv, "The inverse of `erf`.")
expit = _unary(special.expit, "The sigmoid, `1 / (1 + exp(-x))`.")
factorial = _unary(special.factorial, "`gamma(x + 1)`, as floats.")
gamma = _unary(special.gamma, "The gamma function.")
gammaln = _unary(special.gammaln, "`log(abs(gamma(x)))`.")
i0 = _unary(_i0, "The modified Bessel function of the first kind, of order 0.")
i0e = _unary(special.i0e, "`i0(x) * exp(-abs(x))`.")
i1 = _unary(special.i1, "The modified Bessel function of the first kind, of order 1.")
i1e = _unary(special.i1e, "`i1(x) * exp(-abs(x))`.")
log_ndtr = _unary(special.log_ndtr, "`log(ndtr(x))`, accurate in the tails.")
logit = _unary(special.logit, "The inverse of `expit`.")
ndtr = _unary(special.ndtr, "The standard normal distribution function.")
ndtri = _unary(special.ndtri, "The inverse of `ndtr`.")

beta = _binary(special.beta, "The beta function.")
betaln = _binary(special.betaln, "`log(abs(beta(x1, x2)))`.")
gammainc = _binary(special.gammainc, "The regularised lower incomplete gamma function.")
gammaincc = _binary(special.gammaincc, "`1 - gammainc(x1, x2)`.")
kl_div = _binary(special.kl_div, "`rel_entr(x1, x2) - x1 + x2`.")
rel_entr = _binary(special.rel_entr, "`x1 * log(x1 / x2)`, which is 0 where `x1` is.")
xlog1py = _binary(special.xlog1py, "`x1 * log1p(x2)`, which is 0 where `x1` is.")
xlogy = _binary(special.xlogy, "`x1 * log(x2)`, which is 0 where `x1` is.")
zeta = _binary(special.zeta, "Hurwitz's zeta function: the sum of `(k + x2) ** -x1` from `k = 0`.")


@op
def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> NDArray:
    """The regularised incomplete beta function.

    Args:
        a: The first parameter, above 0.
        b: The second.
        x: The upper end of the integral, from 0 to 1.
    """
    return wrap(_of_floats(special.betainc)(raw(a), raw(b), raw(x)))


@op
def polygamma(n: int, x: Like[R]) -> NDArray[R]:
    """The `n`-th derivative of `digamma`.

    Args:
        n: Which derivative: integers from 0 up.
    """

    def derivative(order: int, x: jax.Array) -> jax.Array:
        if not order:
            return _digamma(x)
        grad: jax.Array = jax.jvp(lambda x: derivative(order - 1, x), [x], [jnp.ones_like(x)])[1]
        return grad

    return wrap(_of_floats(lambda x: derivative(as_int("n", n, 0), x))(raw(x)))


def _over_axes(f: Callable[..., jax.Array], x: ArrayLike, axis: Axes) -> NDArray:
    return wrap(_of_floats(lambda x: f(x, reduced_axes(axis, x.ndim)))(raw(x)))


@op
def softmax(x: Like[R], /, axis: Axes = None) -> NDArray[R]:
    """`exp(x)`, scaled to sum to 1 over `axis`. As in SciPy, None means the whole array.

    Args:
        axis: One axis or several. With None, all of them.

    >>> jnd.special.softmax(jnd.zeros((2, 2)), -1).tolist()
    [[0.5, 0.5], [0.5, 0.5]]
    """
    return _over_axes(jax.nn.softmax, x, axis)


@op
def log_softmax(x: Like[R], /, axis: Axes = None) -> NDArray[R]:
    """`log(softmax(x))`, without overflow.

    Args:
        axis: One axis or several. With None, all of them.
    """
    return _over_axes(jax.nn.log_softmax, x, axis)
