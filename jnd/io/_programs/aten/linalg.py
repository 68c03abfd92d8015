"""Products, distances and linear algebra."""

from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax

from jnd._core.array import raw
from jnd._ops import linalg, products
from jnd.io._programs.aten.pointwise import add, mul
from jnd.io._programs.aten.promotion import cast, dtype_of, promote
from jnd.io._programs.aten.reduction import vector_norm
from jnd.io._programs.aten.table import Function, Kind, aten, define
from jnd.nn import functional as F
from jnd.nn._layers.parametrizations import norm_except_dim, with_norm


def _added_to(product: Function) -> Function:
    def combine(self: Array, a: Array, b: Array, beta: Any = 1, alpha: Any = 1) -> Any:
        result = raw(product(a, b))
        result = result if alpha == 1 else mul(result, cast(alpha, result.dtype))
        beta = int(beta) if result.dtype.kind in "iu" else beta
        return result if beta == 0 else add(result, self, beta)  # torch ignores NaNs at 0.

    return combine


@aten("linalg_norm")
def _norm(
    self: Array, ord: Any = None, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    x = cast(self, dtype_of(dtype))
    if ord in (None, "fro") or len(dim or x.shape) == 1:
        return vector_norm(x, None if ord == "fro" else ord, dim, keepdim)
    return linalg.norm(x, ord, dim or (0, 1), keepdim).data


@aten("cdist _cdist_forward")
def _cdist(x1: Array, x2: Array, p: float = 2, compute_mode: Any = None) -> Array:
    return vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


@aten("renorm")
def _renorm(self: Array, p: float, dim: int, maxnorm: float) -> Array:
    norms = norm_except_dim(self, dim % self.ndim, p).data
    return self * jnp.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


@aten("linalg_solve")
def _solve(a: Array, b: Array, left: bool = True) -> Any:
    if not left:
        return _solve(a.mT, b.mT).mT
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return linalg.solve(a, b[..., None])[..., 0]
    return linalg.solve(a, b)


@aten("linalg_solve_triangular")
def _solve_triangular(
    self: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    batch = jnp.broadcast_shapes(self.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (self, b))
    return lax.linalg.triangular_solve(
        a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


@aten("cholesky_solve")
def _cholesky_solve(self: Array, input2: Array, upper: bool = False) -> Array:
    lower = input2.mT.conj() if upper else input2
    return _solve_triangular(lower.mT.conj(), _solve_triangular(lower, self, False), True)


@aten("linalg_cholesky_ex")
def _cholesky_ex(self: Array, upper: bool = False, check_errors: bool = False) -> Any:
    """A failure is reported as 1, where torch gives the order of the minor that failed."""
    factor = linalg.cholesky(self, upper=upper).data
    return factor, jnp.isnan(factor).any((-2, -1)).astype(jnp.int32)


@aten("logdet")
def _logdet(self: Array) -> Array:
    sign, size = map(raw, linalg.slogdet(self))
    return size + jnp.log(lax.stop_gradient(sign) if sign.dtype.kind == "f" else sign)


@aten("linalg_pinv")
def _pinv(
    self: Array, *args: Any, atol: Any = None, rtol: Any = None, hermitian: bool = False
) -> Any:
    """The overloads take `(rcond, hermitian)` or `(atol, rtol, hermitian)`."""
    if args and isinstance(args[-1], bool):
        args, hermitian = args[:-1], args[-1]
    atol, rtol = (atol, *args) if len(args) == 1 else args or (atol, rtol)
    x = jnp.tril(self) + jnp.tril(self, -1).mT.conj() if hermitian else self
    if atol is not None:
        largest = lax.stop_gradient(linalg.svdvals(x).data).max(-1, initial=0)
        rtol = jnp.maximum(0 if rtol is None else rtol, atol / jnp.where(largest, largest, 1))
    return linalg.pinv(x) if rtol is None else jnp.linalg.pinv(x, rtol=rtol)


@aten("cross")
def _cross(self: Array, other: Array, dim: int | None = None) -> Array:
    return linalg.cross(self, other, axis=self.shape.index(3) if dim is None else dim).data


@aten("tensordot")
def _tensordot(self: Array, other: Array, dims_self: Any, dims_other: Any) -> Any:
    # torch lets an axis of length 1 meet a longer one, which is then summed alone.
    for i, j in zip(dims_self, dims_other, strict=True):
        if 1 in (self.shape[i], other.shape[j]):
            self, other = self.sum(i, keepdims=True), other.sum(j, keepdims=True)
    return products.tensordot(self, other, (dims_self, dims_other))


@aten("_trilinear")
def _trilinear(*args: Any) -> Array:
    a, b, c = (jnp.expand_dims(x, dims) for x, dims in zip(args[:3], args[3:6], strict=True))
    return (a * b * c).sum(tuple(args[6]))


@aten("linalg_svd _linalg_svd")
def _svd(a: Array, full_matrices: bool = True, compute_uv: bool = True, driver: Any = None) -> Any:
    if compute_uv:
        return tuple(linalg.svd(a, full_matrices=full_matrices))
    return jnp.zeros(0, a.dtype), linalg.svdvals(a), jnp.zeros(0, a.dtype)


@aten("svd")
def _older_svd(self: Array, some: bool = True, compute_uv: bool = True) -> Any:
    u, s, vh = map(raw, _svd(self, not (some and compute_uv)))
    return (u, s, vh.mT.conj()) if compute_uv else (jnp.zeros_like(u), s, jnp.zeros_like(vh))


@aten("linalg_eigh _linalg_eigh")
def _eigh(self: Array, UPLO: str = "L", compute_v: bool = True) -> Any:
    return tuple(linalg.eigh(self if UPLO.upper() == "L" else self.mT.conj()))


@aten("linalg_qr")
def _qr(a: Array, mode: str = "reduced") -> Any:
    q, r = linalg.qr(a, mode="reduced" if mode == "r" else mode)
    return jnp.zeros(0, a.dtype) if mode == "r" else q, r


@aten("_grouped_mm transformers::grouped_mm_fallback")
def _grouped_product(
    self: Array, mat2: Array, offs: Array | None = None, bias: Any = None, out_dtype: Any = None
) -> Array:
    """`offs` has the end of each group, along the axis of a matrix that meets a stack of them."""
    if offs is None:
        y = raw(products.matmul(self, mat2))
    elif self.ndim == 3:
        y = _grouped_product(mat2.T, self.mT, offs).T
    elif mat2.ndim == 3:
        y = lax.ragged_dot(self, mat2, jnp.diff(offs, prepend=0).astype(jnp.int32))
    else:  # The groups divide the axis that is summed over, and each gives a matrix.
        groups = jnp.searchsorted(offs, jnp.arange(len(mat2)), side="right")
        y = jnp.where(groups == jnp.arange(len(offs))[:, None, None], self, 0) @ mat2
    if bias is not None:
        raise ValueError("a grouped product takes no bias, in torch as here")
    return cast(y, dtype_of(out_dtype))


define({"matmul linalg_matmul mm bmm mv dot": products.matmul}, Kind.HELD)
define(
    {
        "addmm baddbmm addmv": _added_to(products.matmul),
        "addbmm": _added_to(lambda a, b: products.einsum("bij,bjk->ik", a, b)),
        "addr": _added_to(linalg.outer),
        "outer ger": lambda self, vec2: linalg.outer(*promote(self, vec2)),
        "inner": jnp.inner,
        "vdot": jnp.vdot,
        "kron": jnp.kron,
        "einsum": lambda equation, tensors, path=None: products.einsum(
            equation, *promote(*tensors)
        ),
        "trace": linalg.trace,
        "linalg_vecdot": lambda x, y, dim=-1: products.vecdot(
            *jnp.broadcast_arrays(x, y), axis=dim
        ),
        "linalg_cross": lambda self, other, dim=-1: _cross(self, other, dim),
        "linalg_matrix_norm": lambda self, ord="fro", dim=(-2, -1), keepdim=False, dtype=None: (
            _norm(self, ord, dim, keepdim, dtype)
        ),
        "inverse linalg_inv": linalg.inv,
        "linalg_inv_ex": lambda a, check_errors=False: (
            jnp.linalg.inv(a),
            jnp.zeros(a.shape[:-2], jnp.int32),
        ),
        "det linalg_det": linalg.det,
        "slogdet linalg_slogdet": lambda a: tuple(linalg.slogdet(a)),
        "matrix_power linalg_matrix_power": linalg.matrix_power,
        "linalg_cholesky": lambda a, upper=False: linalg.cholesky(a, upper=upper),
        "cholesky_inverse": lambda self, upper=False: _cholesky_solve(
            jnp.eye(self.shape[-1], dtype=self.dtype), self, upper
        ),
        "pinverse": lambda self, rcond=1e-15: _pinv(self, rcond),
        "mH adjoint matrix_H": lambda self: (self.mT if self.ndim else self).conj(),
        "linalg_multi_dot": jnp.linalg.multi_dot,
        "linalg_svdvals": lambda a, driver=None: linalg.svdvals(a),
        "linalg_eigvalsh": lambda self, UPLO="L": _eigh(self, UPLO)[0],
        "qr": lambda self, some=True: _qr(self, "reduced" if some else "complete"),
        "linalg_matrix_exp matrix_exp": jax.scipy.linalg.expm,
        "dist": lambda self, other, p=2: vector_norm(self - other, p),
        "_weight_norm": with_norm,
        "norm_except_dim": lambda v, pow=2, dim=0: norm_except_dim(v, dim, pow),
        "cosine_similarity": F.cosine_similarity,
        "pairwise_distance": F.pairwise_distance,
        "pdist _pdist_forward": F.pdist,
    }
)
