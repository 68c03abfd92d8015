"""The functions of `jnd.linalg`. A matrix is the last two axes; any before them are a batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jnd._core.array import ArrayLike, Like, NDArray, R, Rank2, raw, wrap
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_int, check_choice, naming
from jnd._core.op import op
from jnd._core.overflow import watched
from jnd._ops import products, reduction
from jnd._ops.numerics import inexact, magnitude, p_norm, wide_gradients, widened
from jnd._ops.reduction import Axes, reduced_axes
from jnd._ops.structure import matrices

P = ParamSpec("P")


class Eig(NamedTuple):
    """Eigenvalues, and their eigenvectors as columns."""

    eigenvalues: NDArray
    eigenvectors: NDArray


class QR(NamedTuple):
    """Orthonormal columns and an upper triangle."""

    Q: NDArray
    R: NDArray


class SVD(NamedTuple):
    """The factors of `U @ diag(S) @ Vh`."""

    U: NDArray
    S: NDArray
    Vh: NDArray


class Slogdet(NamedTuple):
    """A determinant's sign, and the logarithm of its size."""

    sign: NDArray
    logabsdet: NDArray


class Lstsq(NamedTuple):
    """A least-squares solution, its squared errors, and the matrix's rank and singular values."""

    solution: NDArray
    residuals: NDArray
    rank: NDArray
    singular_values: NDArray


def _square(x: ArrayLike) -> jax.Array:
    data = matrices(x)
    if data.shape[-1] != data.shape[-2]:
        raise ValueError(f"x must hold square matrices, got shape {data.shape}")
    return data


@jax.custom_jvp
def _from_lower(x: jax.Array) -> jax.Array:
    """The Hermitian matrix with the lower triangle of `x`; JAX would average the two triangles."""
    return jnp.tril(x) + jnp.tril(x, -1).mT.conj()


# As in torch, a gradient is shared between the triangles, so a step keeps the matrix Hermitian.
_from_lower.defjvps(lambda dx, _, x: (dx + dx.mT.conj()) / 2)


def _failing(reason: str) -> Callable[[Callable[P, NDArray]], Callable[P, NDArray]]:
    """Raise, as NumPy does, where concrete and finite matrices gave NaN or infinity."""

    def decorate(f: Callable[P, NDArray]) -> Callable[P, NDArray]:
        @functools.wraps(f)
        def call(*args: P.args, **kwargs: P.kwargs) -> NDArray:
            y = f(*args, **kwargs)
            failed = not isinstance(y.data, jax.core.Tracer) and not np.isfinite(y.data).all()
            if failed and reduction.is_valid(args):
                raise np.linalg.LinAlgError(f"{f.__name__}: {reason}")
            return y

        return call

    return decorate


@_failing("x is not positive definite")
@op
def cholesky(x: ArrayLike, /, *, upper: bool = False) -> NDArray:
    """The lower `L` with `L @ L.mT == x`, or its transpose. Only that triangle of `x` is read.

    Args:
        upper: Whether to give the transpose.
    """
    data = inexact(_square(x))
    lower = jnp.linalg.cholesky(_from_lower(data.mT.conj() if upper else data))
    return wrap(lower.mT.conj() if upper else lower)


@watched("x1", "x2")
@op
@wide_gradients
def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> NDArray:
    """The cross products of the vectors of length 3 along `axis`."""
    return wrap(jnp.linalg.cross(raw(x1), raw(x2), axis=axis))


@op
def det(x: ArrayLike, /) -> NDArray:
    """The determinant."""
    data = _square(x)
    return wrap(
        jnp.linalg.det(data) if data.size else jnp.ones(data.shape[:-2], inexact(data).dtype)
    )


@op
def slogdet(x: ArrayLike, /) -> Slogdet:
    """The determinant as `(sign, logabsdet)`, which does not overflow."""
    return Slogdet(*map(wrap, jnp.linalg.slogdet(_square(x))))


@op
def diagonal(x: ArrayLike, /, *, offset: int = 0) -> NDArray:
    """The diagonal that lies `offset` above the main one."""
    return wrap(jnp.linalg.diagonal(matrices(x), offset=offset))


@naming
def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> NDArray:
    """The sum of `diagonal`."""
    return reduction.sum(diagonal(x, offset=offset), -1, dtype=dtype)


@op
def eig(x: ArrayLike, /) -> Eig:
    """The complex eigenvalues and right eigenvectors, in no fixed order."""
    return Eig(*map(wrap, jnp.linalg.eig(_square(x))))


@op
def eigvals(x: ArrayLike, /) -> NDArray:
    """The eigenvalues of `eig`."""
    return wrap(jnp.linalg.eigvals(_square(x)))


@op
def eigh(x: ArrayLike, /) -> Eig:
    """Rising eigenvalues and the eigenvectors of a Hermitian matrix, from its lower triangle."""
    return Eig(*map(wrap, jnp.linalg.eigh(_from_lower(inexact(_square(x))))))


@op
def eigvalsh(x: ArrayLike, /) -> NDArray:
    """The eigenvalues of `eigh`."""
    return wrap(jnp.linalg.eigvalsh(_from_lower(inexact(_square(x)))))


@_failing("x is singular")
@op
def inv(x: ArrayLike, /) -> NDArray:
    """The inverse."""
    return wrap(jnp.linalg.inv(_square(x)))


@_failing("x1 is singular")
@op
def solve(x1: ArrayLike, x2: ArrayLike, /) -> NDArray:
    """The `y` with `x1 @ y == x2`. `x2` is a vector only if its rank is 1.

    Args:
        x1: Square matrices.
        x2: The right-hand sides.
    """
    a, b = _square(x1), raw(x2)
    if b.ndim == 0 or b.shape[-2 if b.ndim > 1 else 0] != a.shape[-1]:
        raise ValueError(f"x2 must have a row for each of x1, got shapes {a.shape} and {b.shape}")
    return wrap(jnp.linalg.solve(a, b))


def _tolerance(x: jax.Array, rtol: Any) -> npt.NDArray[Any]:
    eps = jnp.finfo(x.dtype).eps
    return np.asarray(max(x.shape[-2:]) * eps if rtol is None else rtol, type(eps))


# JAX cannot differentiate a pseudo-inverse whose tolerance is traced.
@op(static_argnames="rtol")
def pinv(x: Like[R], /, *, rtol: ArrayLike | None = None) -> NDArray[R]:
    """The pseudo-inverse. Singular values count as zero as in `matrix_rank`."""
    data = inexact(matrices(x))
    return wrap(jnp.linalg.pinv(data, rtol=_tolerance(data, rtol)))


@op(static_argnames="rtol")
def matrix_rank(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> NDArray:
    """How many singular values exceed `rtol` times the largest; by default `max(m, n) * eps`."""
    data = inexact(matrices(x))
    values = jnp.linalg.svdvals(data)
    return wrap((values > _tolerance(data, rtol)[..., None] * values[..., :1]).sum(-1))


@naming
def matrix_power(x: Like[R], n: int, /) -> NDArray[R]:
    """The product of `n` copies of `x`, or of `-n` copies of its inverse.

    Args:
        n: The power, an integer.
    """
    return _matrix_power(inv(x) if as_int("n", n) < 0 else x, abs(n))


@watched("x")
@op
def _matrix_power(x: ArrayLike, n: int) -> NDArray:
    return wrap(jnp.linalg.matrix_power(_square(x), n))


@op
def outer(x1: Like[Literal[1]], x2: Like[Literal[1]], /) -> Rank2:
    """The outer product of two vectors. `jnd.outer` takes any ranks."""
    return products.outer(x1, x2)


@op
def qr(x: ArrayLike, /, *, mode: str = "reduced") -> QR:
    """The factors of `Q @ R`. With `mode="complete"`, `Q` is square.

    Args:
        mode: "reduced" or "complete".
    """
    check_choice("mode", mode, ("reduced", "complete"))
    return QR(*map(wrap, jnp.linalg.qr(matrices(x), mode)))


@op
def svd(x: ArrayLike, /, *, full_matrices: bool = True) -> SVD:
    """The singular value decomposition. With `full_matrices`, `U` and `Vh` are square.

    Args:
        full_matrices: With False, `U` and `Vh` have one vector for each singular value.
    """
    return SVD(*map(wrap, jnp.linalg.svd(matrices(x), full_matrices=full_matrices)))


@op
def svdvals(x: ArrayLike, /) -> NDArray:
    """The singular values, largest first."""
    return wrap(jnp.linalg.svdvals(matrices(x)))


@op(static_argnames="ord")
def vector_norm(
    x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> NDArray:
    """`sum(abs(x) ** ord) ** (1 / ord)`, with gradient 0 at 0. `ord=0` counts what is not zero.

    Args:
        x: The array.
    """
    data = inexact(raw(x))
    axes = reduced_axes(axis, data.ndim)
    norm = p_norm(widened(data), ord, axes, keepdims)
    return wrap(norm.astype(data.real.dtype))


@op(static_argnames="ord")
def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> NDArray:
    """The Frobenius norm, the nuclear norm ("nuc"), or the norm that 1, 2 or infinity induces.

    A negative `ord` takes the smallest column sum, singular value or row sum, not the largest.
    """
    check_choice("ord", ord, ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf))
    data = inexact(matrices(x))
    wide = widened(data)
    if isinstance(ord, str):
        norm = p_norm(wide, 2, (-2, -1)) if ord == "fro" else jnp.linalg.svdvals(wide).sum(-1)
    else:
        lines = (
            jnp.linalg.svdvals(wide)
            if abs(ord) == 2
            else magnitude(wide).sum(-2 if abs(ord) == 1 else -1)
        )
        norm = p_norm(lines, np.inf if ord > 0 else -np.inf, (-1,))
    return wrap((norm[..., None, None] if keepdims else norm).astype(data.real.dtype))


@op(static_argnames="ord")
def norm(
    x: ArrayLike, /, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> NDArray:
    """`vector_norm` along one axis, or `matrix_norm` over two. With no `ord`, the 2-norm over any.

    Args:
        x: The array.

    >>> jnd.linalg.norm([[3.0, 4.0]], axis=1).tolist()
    [5.0]
    """
    data = raw(x)
    axes = reduced_axes(axis, data.ndim)
    if len(axes) == 2 and ord is not None:
        norms = matrix_norm(jnp.moveaxis(data, axes, (-2, -1)), ord=ord).data
        return wrap(jnp.expand_dims(norms, axes) if keepdims else norms)
    if isinstance(ord, str) or (ord is not None and len(axes) != 1):
        raise ValueError(
            f"ord={ord!r} does not fit {len(axes)} axes of shape {data.shape}: name one axis or "
            "two, or use jnd.linalg.vector_norm"
        )
    return vector_norm(data, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)


@op(static_argnames="rcond")
def lstsq(a: Like[Literal[2]], b: Like[Literal[1, 2]], rcond: float | None = None) -> Lstsq:
    """The shortest `x` that brings `a @ x` nearest to `b`. The residuals are always given.

    Singular values below `rcond` times the largest count as zero.

    Args:
        a: A matrix `(M, N)`.
        b: `(M,)` or `(M, K)`.
        rcond: The least singular value that counts, as a share of the largest.

    >>> jnd.linalg.lstsq([[1.0], [1.0]], [1.0, 3.0]).solution.round(3).tolist()
    [2.0]
    """
    return Lstsq(*map(wrap, jnp.linalg.lstsq(raw(a), raw(b), rcond)))


@op(static_argnames="p")
def cond(x: ArrayLike, /, p: float | str | None = None) -> NDArray:
    """The condition number in `matrix_norm`'s norm of order `p`; by default, the 2-norm.

    Args:
        p: Which norm.
    """
    return wrap(jnp.linalg.cond(matrices(x), p))


@watched("arrays")
@op
def multi_dot(arrays: Sequence[ArrayLike]) -> NDArray:
    """The product of matrices, in the cheapest order. The first and last may be vectors."""
    return wrap(jnp.linalg.multi_dot(list(map(raw, arrays))))


@op
def matrix_exp(x: Like[R], /) -> NDArray[R]:
    """The matrix exponential."""
    from jax.scipy import linalg  # Importing it takes a third as long as all of jnd.

    return wrap(linalg.expm(inexact(_square(x))))


@_failing("a is singular")
@op
def solve_triangular(a: ArrayLike, b: ArrayLike, /, *, upper: bool) -> NDArray:
    """`solve`, reading only the upper or the lower triangle of `a`.

    Args:
        a: Square matrices.
        b: The right-hand sides.
        upper: Which triangle to read.
    """
    from jax.scipy import linalg

    return wrap(linalg.solve_triangular(_square(a), raw(b), lower=not upper))
