"""Batch normalisation."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jnd._kernels.layout import elementwise
from jnd._kernels.platform import by_platform, channels_first, channels_last, unfused

# The output, then each channel's mean and biased variance.
Normalized = tuple[jax.Array, jax.Array, jax.Array]


def batch_norm(x: jax.Array, weight: jax.Array, bias: jax.Array, eps: float) -> Normalized:
    """Normalise NC... input over every axis but the channels."""

    def cpu(x: jax.Array, weight: jax.Array, bias: jax.Array) -> Normalized:
        x = channels_last(x)
        y, mean, var = _by_columns(x.reshape(-1, x.shape[-1]), weight, bias, eps)
        return channels_first(y.reshape(x.shape)), mean, var

    return by_platform(x, weight, bias, cpu=cpu, plain=functools.partial(plain_batch_norm, eps=eps))


def by_statistics(
    x: jax.Array, mean: jax.Array, var: jax.Array, weight: jax.Array, bias: jax.Array, eps: float
) -> jax.Array:
    """`batch_norm` with given statistics, as torch has it: one scale and shift for each channel."""

    def folded(*vectors: jax.Array) -> list[jax.Array]:
        mean, var, weight, bias = vectors
        scale = lax.mul(weight, lax.rsqrt(lax.add(var, lax.full_like(var, eps))))
        return [scale, lax.sub(bias, lax.mul(mean, scale))]

    def cpu(*vectors: jax.Array) -> list[jax.Array]:
        # Fused into the loop over `x`, this would be worked out again for every element.
        return jnp.split(unfused(lambda *v: lax.concatenate(folded(*v), 0), *vectors), 2)

    pair = by_platform(mean, var, weight, bias, cpu=cpu, plain=folded)
    scale, shift = (jnp.expand_dims(v, (0, *range(2, x.ndim))) for v in pair)
    return elementwise(lambda x, scale, shift: x * scale + shift, x, scale, shift)


def plain_batch_norm(x: jax.Array, weight: jax.Array, bias: jax.Array, eps: float) -> Normalized:
    """The definition, left to XLA to fuse and to autodiff to differentiate."""
    axes = (0, *range(2, x.ndim))
    spread = functools.partial(jnp.expand_dims, axis=axes)
    mean = x.mean(axes)
    # Two passes: E[x²] - E[x]² cancels to nothing when the mean is large.
    centred = x - spread(mean)
    var = (centred * centred).mean(axes)
    return centred * spread(weight * lax.rsqrt(var + eps)) + spread(bias), mean, var


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _by_columns(x: jax.Array, weight: jax.Array, bias: jax.Array, eps: float) -> Normalized:
    return plain_batch_norm(x, weight, bias, eps)


@_by_columns.defjvp
def _by_columns_jvp(
    eps: float, primals: Normalized, tangents: Normalized
) -> tuple[Normalized, Normalized]:
    # Transposed, this is two column sums and one elementwise pass.
    (x, weight, bias), (dx, dweight, dbias) = primals, tangents
    y, mean, var = _by_columns(x, weight, bias, eps)
    centred = x - mean[None]
    inverse_std = lax.rsqrt(var + eps)
    scale = weight * inverse_std
    dmean = dx.mean(0)
    dvar = 2 * (dx * centred).mean(0)
    dscale = dweight * inverse_std - 0.5 * scale * inverse_std**2 * dvar
    dy = dx * scale[None] + centred * dscale[None] + (dbias - scale * dmean)[None]
    return (y, mean, var), (dy, dmean, dvar)
