"""Steps on bare arrays that many ops share, with torch's accuracy and its gradients at kinks."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jnd._core.dtypes import is_floating, is_half

F = TypeVar("F", bound=Callable[..., Any])


def inexact(x: jax.Array) -> jax.Array:
    """`x`, with integers and booleans turned into floats."""
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)


def widened(x: jax.Array) -> jax.Array:
    """`x` as floats of at least 32 bits, in which long sums keep their accuracy."""
    return x.astype(jnp.promote_types(inexact(x).dtype, jnp.float32))


def wide_gradients(f: F) -> F:
    """`f`, differentiated in float32 where its arrays are of half precision.

    It is for an op that may read an element many times, as broadcasting and `vmap` do. The gradient
    of that element is a long sum, which stalls in half precision. `f` may close over no tracer.
    """

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        traced = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}
        if not any(is_half(x.dtype) for x in traced.values()):
            return f(*args, **kwargs)
        unflatten = functools.partial(jax.tree.unflatten, tree)
        constants = [None if i in traced else x for i, x in enumerate(leaves)]

        def of_tracers(given: dict[int, jax.Array]) -> Any:
            args, kwargs = unflatten(given.get(i, x) for i, x in enumerate(constants))
            return f(*args, **kwargs)

        whole = jax.custom_jvp(of_tracers)
        whole.defjvp(functools.partial(_wide_jvp, of_tracers), symbolic_zeros=True)
        return whole(traced)

    return cast(F, call)


def _wide_jvp(f: Callable[[Any], Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    def widen(arrays: dict[int, jax.Array]) -> dict[int, jax.Array]:
        return {i: widened(x) if is_half(x.dtype) else x for i, x in arrays.items()}

    def narrow(y: jax.Array, dy: jax.Array) -> jax.Array:
        return dy.astype(y.dtype) if is_floating(y.dtype) else dy

    y, wide = f(*primals), widen(primals[0])
    varied = widen({i: dx for i, dx in tangents[0].items() if not isinstance(dx, SymbolicZero)})
    dy = jax.jvp(lambda some: f(wide | some), ({i: wide[i] for i in varied},), (varied,))[1]
    return y, jax.tree.map(narrow, y, dy)


@jax.custom_jvp
def _real_abs(x: jax.Array) -> jax.Array:
    return lax.abs(x)


_real_abs.defjvps(lambda dx, _, x: dx * lax.sign(x))


def magnitude(x: jax.Array) -> jax.Array:
    """`|x|`, with gradient 0 at 0, where JAX has 1."""
    return _real_abs(x) if is_floating(x.dtype) else jnp.abs(x)


def root(x: jax.Array, p: float = 2) -> jax.Array:
    """The `p`-th root, with gradient 0 at 0, as torch has it in `std` and the norms."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if p == 2 else safe ** (1 / p))


def at_least(x: jax.Array, floor: jax.Array | float) -> jax.Array:
    """`maximum`, but the gradient goes whole to `x` on a tie."""
    return jnp.where((x < floor) | jnp.isnan(floor), floor, x)


def at_most(x: jax.Array, ceiling: jax.Array | float) -> jax.Array:
    """`minimum`, but the gradient goes whole to `x` on a tie."""
    return jnp.where((x > ceiling) | jnp.isnan(ceiling), ceiling, x)


def extreme(
    f: Callable[..., jax.Array], x: jax.Array, axes: tuple[int, ...], **options: Any
) -> jax.Array:
    """`f`, which is `jnp.max` or `jnp.min`. On a CPU those lose NaN in all but small arrays."""
    if not is_floating(x.dtype):
        return f(x, axes, **options)
    y = f(widened(x), axes, **options).astype(x.dtype)  # The gradient counts the ties.
    total = jnp.abs(widened(lax.stop_gradient(x))).sum(axes)  # Far quicker than `any`.
    return jnp.where(jnp.isnan(total).reshape(y.shape), jnp.nan, y)


def p_norm(x: jax.Array, p: float, axes: tuple[int, ...], keepdims: bool = False) -> jax.Array:
    """The `p`-norm, with gradient 0 where it has none. `p=0` counts what is not zero."""
    sizes = magnitude(x)
    if math.isinf(p):
        f, initial = (jnp.max, None if x.size else 0) if p > 0 else (jnp.min, None)
        return extreme(f, sizes, axes, keepdims=keepdims, initial=initial)
    if p in (0, 1):
        return (sizes if p else sizes != 0).sum(axes, sizes.dtype, keepdims=keepdims)
    if p == 2:
        return root((sizes * sizes).sum(axes, keepdims=keepdims))
    powers = jnp.where(sizes == 0, 0 if p > 0 else math.inf, jnp.where(sizes == 0, 1, sizes) ** p)
    total = powers.sum(axes, keepdims=keepdims)
    return root(total, p) if p > 0 else total ** (1 / p)
