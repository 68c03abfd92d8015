"""The samplers of `jnd.random`. Their arguments come in the order of `jax.random`'s."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, Like, NDArray, R, operand, raw, wrap
from jnd._core.bounds import check_probability, concrete
from jnd._core.dtypes import DType, DTypeLike, as_dtype, is_floating
from jnd._core.errors import as_axis, as_int, as_shape, check_broadcast, check_floating, naming
from jnd._core.op import op
from jnd._ops.creation import ShapeLike
from jnd._ops.numerics import inexact, widened


def float_dtype(dtype: DTypeLike) -> DType:
    if not is_floating(as_dtype(dtype)):
        raise TypeError(f"dtype must be a floating dtype, got dtype={as_dtype(dtype)}")
    return as_dtype(dtype)


def shape_for(shape: ShapeLike | None, **parameters: ArrayLike) -> tuple[int, ...]:
    """The shape of a draw, to which the parameters must broadcast; by default, theirs."""
    shapes = {name: raw(value).shape for name, value in parameters.items()}
    if shape is None:
        return check_broadcast(**shapes)
    lengths = as_shape("shape", shape)
    if check_broadcast(**shapes, **{"the result": lengths}) != lengths:
        raise ValueError(f"shape={shape} is too small for parameters of shapes {shapes}")
    return lengths


@naming
def key(seed: int | jax.Array | NDArray) -> jax.Array:
    """A JAX key, from an integer seed.

    Args:
        seed: An integer. The same one always gives the same key.
    """
    if isinstance(seed, int | np.integer) and not -(2**31) <= seed < 2**32:
        operand(seed)  # JAX would drop the high bits, and give two seeds one key.
    return jax.random.key(seed.data if isinstance(seed, NDArray) else seed)


@naming
def uniform(
    key: jax.Array,
    shape: ShapeLike = (),
    dtype: DTypeLike = np.float32,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> NDArray:
    """Floats drawn evenly from `minval` up to, and without, `maxval`."""
    if type(minval) is not float or type(maxval) is not float or minval > maxval:
        bounds = concrete(minval, maxval)
        if bounds and (bounds[0] > bounds[1]).any():
            raise ValueError(f"minval cannot exceed maxval, got minval={minval}, maxval={maxval}")
    return _uniform(key, shape, dtype, minval, maxval)


@op
def _uniform(
    key: jax.Array, shape: ShapeLike, dtype: DTypeLike, minval: ArrayLike, maxval: ArrayLike
) -> NDArray:
    lengths = shape_for(shape, minval=minval, maxval=maxval)
    return wrap(jax.random.uniform(key, lengths, float_dtype(dtype), raw(minval), raw(maxval)))


@op
def normal(key: jax.Array, shape: ShapeLike = (), dtype: DTypeLike = np.float32) -> NDArray:
    """Draws from the normal distribution with mean 0 and variance 1."""
    target = as_dtype(dtype) if as_dtype(dtype).kind == "c" else float_dtype(dtype)
    # Drawn in half precision they would take few values, with short tails and a skewed mean.
    wide = jnp.promote_types(target, jnp.float32)
    return wrap(jax.random.normal(key, as_shape("shape", shape), wide).astype(target))


@naming
def randint(
    key: jax.Array,
    shape: ShapeLike,
    minval: ArrayLike,
    maxval: ArrayLike,
    dtype: DTypeLike = np.int32,
) -> NDArray:
    """Integers drawn evenly from `minval` up to, and without, `maxval`."""
    target = as_dtype(dtype)
    if target.kind not in "iu":
        raise TypeError(f"dtype must be an integer dtype, got dtype={target}")
    if bounds := concrete(minval, maxval):
        (low, high), info = bounds, np.iinfo(target)
        if (low >= high).any():
            raise ValueError(f"minval must be below maxval, got minval={minval}, maxval={maxval}")
        if (low < info.min).any() or (high > info.max + 1).any():
            raise OverflowError(f"minval={minval} to maxval={maxval} does not fit in {target}")
    return _randint(key, shape, minval, maxval, target)


@op
def _randint(
    key: jax.Array, shape: ShapeLike, minval: ArrayLike, maxval: ArrayLike, dtype: DTypeLike
) -> NDArray:
    low, high = raw(minval), raw(maxval)
    if {low.dtype.kind, high.dtype.kind} - set("iu"):
        raise TypeError(f"minval and maxval must be integers, got {low.dtype} and {high.dtype}")
    return wrap(
        jax.random.randint(key, shape_for(shape, minval=low, maxval=high), low, high, dtype)
    )


@naming
def permutation(key: jax.Array, x: int | ArrayLike, axis: int = 0) -> NDArray:
    """The slices of `x` along `axis` in a random order; for an int, the numbers below it.

    Args:
        x: An array, or an int.
    """
    if isinstance(x, int | np.integer):
        return wrap(jax.random.permutation(key, as_int("x", x, 0)))
    data = raw(x)
    return wrap(jax.random.permutation(key, data, as_axis("axis", axis, data.ndim)))


@naming
def bernoulli(
    key: jax.Array, p: ArrayLike = 0.5, shape: ShapeLike | None = None, scale: ArrayLike = 1
) -> NDArray:
    """Floats that are `scale` with probability `p`, else 0. The shape defaults to that of `p`."""
    check_probability("p", p)
    return _bernoulli(key, p, shape, scale)


@op
def _bernoulli(key: jax.Array, p: ArrayLike, shape: ShapeLike | None, scale: ArrayLike) -> NDArray:
    hits = jax.random.bernoulli(key, widened(raw(p)), shape_for(shape, p=p, scale=scale))
    return wrap(jnp.where(hits, raw(scale), 0).astype(inexact(raw(p)).dtype))


@op(check=lambda p: check_probability("p", p))
def uniform_to_bernoulli(u: Like[R], p: ArrayLike) -> NDArray[R]:
    """1 where `u < p`, else 0, in the dtype of `u`.

    Args:
        u: Draws from 0 to 1.
    """
    check_broadcast(u=raw(u).shape, p=raw(p).shape)
    return wrap((raw(u) < raw(p)).astype(raw(u).dtype))


@op
def orthonormal(
    key: jax.Array, shape: ShapeLike, scale: float = 1, dtype: DTypeLike = np.float32
) -> NDArray:
    """A uniformly drawn matrix with orthonormal rows (columns if it is tall), times `scale`.

    Above rank 2, as in `torch.nn.init.orthogonal_`, a row is a slice along the first axis.
    """
    lengths = as_shape("shape", shape)
    if len(lengths) < 2:
        raise ValueError(f"shape must have at least 2 axes, got shape={shape}")
    rows, columns = lengths[0], math.prod(lengths[1:])
    wide = jnp.promote_types(float_dtype(dtype), jnp.float32)
    q, r = jnp.linalg.qr(jax.random.normal(key, (max(rows, columns), min(rows, columns)), wide))
    # QR picks signs by a rule of its own, which would bias the draw.
    q = jnp.where(jnp.diagonal(r)[None] < 0, -q, q)
    return wrap((scale * (q if rows >= columns else q.T)).reshape(lengths).astype(dtype))


def _check_drawable(log_probs: ArrayLike, axis: int) -> None:
    for values in concrete(log_probs) or ():
        along = as_axis("axis", axis, values.ndim)
        if np.isnan(values).any() or not (values > -np.inf).any(along).all():
            raise ValueError(
                f"log_probs holds NaN, or a line along axis={axis} with no possible class"
            )


@op(check=_check_drawable)
def categorical(key: jax.Array, log_probs: Like[R], axis: int = -1, num: int = 1) -> NDArray[R]:
    """`num` class indices drawn with replacement along `axis`, which stays, with length `num`.

    `log_probs` need not be normalised.

    Args:
        log_probs: The logits of the classes.
        axis: The axis of the classes.
        num: How many to draw from each distribution.
    """
    logits = raw(log_probs)
    check_floating("log_probs", logits)
    rows = jnp.moveaxis(widened(logits), as_axis("axis", axis, logits.ndim), -1)
    draws = jax.random.categorical(key, rows, shape=(as_int("num", num, 0), *rows.shape[:-1]))
    return wrap(jnp.moveaxis(draws, 0, axis))
