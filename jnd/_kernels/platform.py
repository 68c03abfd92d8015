"""The choice between a CPU form and the plain one."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import export, lax
from jax.experimental.xla_metadata import set_xla_metadata

T = TypeVar("T")


def by_platform(*operands: Any, cpu: Callable[..., T], plain: Callable[..., T]) -> T:
    """Run `cpu` where the program is lowered for a CPU, and `plain` elsewhere."""
    types = [jax.typeof(x) for x in jax.tree.leaves(operands)]
    # CPU forms are chosen by size, which an exported symbolic axis does not have.
    if any(export.is_symbolic_dim(n) for x in types for n in x.shape):
        return plain(*operands)
    choose: Callable[..., T] = functools.partial(lax.platform_dependent, cpu=cpu, default=plain)
    # A mesh's explicit axes refuse reshapes and weight gradients, so here the compiler decides.
    if any(any(x.sharding.spec) for x in types):
        shardings = jax.tree.map(lambda y: y.sharding, jax.eval_shape(plain, *operands))
        choose = jax.sharding.auto_axes(choose, out_sharding=shardings)
    return choose(*operands)


def unfused(f: Callable[..., T], *operands: Any) -> T:
    """`f(*operands)`, compiled apart from its neighbours. `f` must call no jitted function.

    On CPU XLA fuses a step into whatever reads it, even where that repeats the work or stops the
    loop from vectorising, and it drops `optimization_barrier` before it does so.
    """
    with set_xla_metadata(inlineable="false"):
        result: T = jax.jit(f)(*operands)
    return result


def channels_last(x: jax.Array) -> jax.Array:
    """NC... to N...C. XLA cancels this against the `channels_first` of the layer before."""
    return lax.transpose(x, (0, *range(2, x.ndim), 1))


def channels_first(x: jax.Array) -> jax.Array:
    """N...C to NC...."""
    return lax.transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))
