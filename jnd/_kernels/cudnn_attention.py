"""cuDNN's fused attention, through `jax.nn.dot_product_attention`."""

import functools
import logging
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jnd._core.mesh_axes import HEADS_AXIS
from jnd._kernels.dispatch import Arrays

# Shorter sequences have too few scores to gain from fusion.
_LEAST_LENGTH = 16
# cuDNN takes a mask as a number for each query and key. A padding mask is not spread over more.
_MOST_BIAS = 2048 * 2048

_log = logging.getLogger("jnd")


def attend(
    devices: int, causal: bool, operands: Arrays, cotangent: jax.Array | None = None
) -> Arrays | None:
    """The output of `Attention`, or with its `cotangent` the gradients of the query, key and value.

    None if cuDNN cannot take these operands, on this many devices.
    """
    q, k, v, scale, *masks = operands
    mesh = _mesh(devices, q)
    rows = tuple(name for name in mesh.axis_names if name != HEADS_AXIS)
    heads = HEADS_AXIS if HEADS_AXIS in mesh.axis_names else None
    ways = mesh.shape.get(HEADS_AXIS, 1)
    divides = len(q) % (devices // ways) == k.shape[1] % ways == 0
    if mesh.explicit_axes or not divides or not _is_eligible(causal, q, k, v, masks):
        return None
    if not _compiles(causal, q.dtype, q.shape[1:], k.shape[1:], bool(masks)):
        return None

    def split(x: jax.Array) -> PartitionSpec:
        pairs = zip((rows or None, heads), x.shape, strict=False)
        return PartitionSpec(*(name if n > 1 else None for name, n in pairs))

    # JAX's own rule for sharding this call needs the devices, which a kernel's lowering lacks.
    given: list[Any] = [q, k, v, scale, masks, cotangent]
    each_shard = jax.shard_map(
        functools.partial(_fused, causal),
        mesh=mesh,
        in_specs=tuple(jax.tree.map(split, given)),
        out_specs=[split(x) for x in ([q] if cotangent is None else [q, k, v])],
        check_vma=False,
    )
    results: Arrays = each_shard(*given)
    return results


def sees_a_key(causal: bool, queries: int, mask: jax.Array) -> jax.Array:
    """For each query, whether a boolean `mask` of rank 4 leaves it any key."""
    last = jnp.arange(queries) if causal else mask.shape[3]
    return mask.any(3) & (mask.argmax(3) <= last)


def _mesh(devices: int, x: jax.Array) -> Any:
    known = (jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh)
    by_rows = AbstractMesh((devices,), ("rows",), (AxisType.Auto,))
    return next((mesh for mesh in known if not mesh.empty), by_rows)


def _is_eligible(causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, masks: Arrays) -> bool:
    queries, keys = q.shape[2], k.shape[2]
    return (
        q.dtype in (jnp.bfloat16, jnp.float16)
        and q.size > 0
        and k.shape == v.shape
        and q.shape[3] % 8 == 0
        and min(queries, keys) >= _LEAST_LENGTH
        and (queries == keys or not causal)
        # A float mask would be rounded to half precision, and an infinity in it could give NaN.
        and all(mask.dtype == bool and queries % 2 == keys % 2 == 0 for mask in masks)
        and os.environ.get("JND_CUDNN") != "0"
    )


@functools.cache
def _compiles(
    causal: bool, dtype: Any, query: tuple[int, ...], key: tuple[int, ...], is_masked: bool
) -> bool:
    """Whether this machine's GPU and cuDNN can do it. Only compiling tells for certain."""
    device = jax.local_devices()[0]
    # The kernels need Ampere or later, which JAX does not check. Colab's T4 is older.
    if device.platform != "gpu" or float(device.compute_capability) < 8:
        return False
    q, k = (jax.ShapeDtypeStruct((1, *shape), dtype) for shape in (query, key))
    masks = [jax.ShapeDtypeStruct((1, 1, 1, key[1]), bool)] * is_masked
    try:
        jax.jit(_fused, static_argnums=0).lower(causal, q, k, k, 1.0, masks, q).compile()
    except Exception as error:  # JAX, XLA and cuDNN each refuse in a way of their own.
        _log.warning("jnd: cuDNN cannot fuse this attention, so it runs in blocks: %.300s", error)
        return False
    return True


def _wider(x: jax.Array, feature: Any) -> jax.Array:
    """With this feature after the others, and zeros up to cuDNN's multiple of 8."""
    more = jnp.broadcast_to(feature, (*x.shape[:3], 1)).astype(x.dtype)
    return jnp.concatenate([x, more, jnp.zeros((*x.shape[:3], 7), x.dtype)], 3)


def _fused(
    causal: bool,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: jax.Array,
    masks: Arrays,
    cotangent: jax.Array | None,
) -> Arrays:
    width, usual, mask, sees = q.shape[3], q.shape[3] ** -0.5, None, jnp.array(True)
    is_long = q.shape[2] * k.shape[2] > _MOST_BIAS
    in_keys = is_long and any(m.shape[2] == 1 and m.shape[1] in (1, k.shape[1]) for m in masks)
    if masks:
        sees = sees_a_key(causal, q.shape[2], masks[0])[..., None]
    if masks and not in_keys:
        mask = jnp.broadcast_to(masks[0], (*masks[0].shape[:2], q.shape[2], k.shape[2]))
        # cuDNN hides by a huge bias, which in a whole row could overflow the backward pass.
        mask |= ~sees

    def f(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        # cuDNN's scale is a constant. This factor is exactly 1 unless the caller gave a scale.
        q = (q * (scale / jnp.float32(usual))).astype(q.dtype)
        if in_keys:  # One more feature, whose product sinks the score of each hidden key.
            q, k, v = (
                _wider(q, 2.0**12),
                _wider(k, jnp.where(masks[0], 0, -(2.0**15)).mT),
                _wider(v, 0),
            )
        y = jax.nn.dot_product_attention(
            q.swapaxes(1, 2),
            k.swapaxes(1, 2),
            v.swapaxes(1, 2),
            mask=mask,
            scale=usual,
            is_causal=causal,
            implementation="cudnn",
        )
        return jnp.where(sees, y.swapaxes(1, 2)[..., :width], 0)

    # The forward pass is written as for training in both cases, so that XLA can merge the two.
    y, pull_back = jax.vjp(f, q, k, v)
    return [y] if cotangent is None else list(pull_back(cotangent))
