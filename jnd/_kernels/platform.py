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


def unfused(f: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    """`f(*operands)`, compiled apart from its neighbours. `f` must call no jitted function.

    On CPU XLA fuses a step into whatever reads it, even where that repeats the work or stops the
    loop from vectorising, and it drops `optimization_barrier` before it does so.
    """
    shape: tuple[int, ...] = ()

    # An axis of length 1 gets any place in the layout, and XLA then copies the array to move it.
    def squeezed(x: jax.Array) -> jax.Array:
        return lax.squeeze(x, [axis for axis, n in enumerate(x.shape) if n == 1])

    def apart(*arrays: jax.Array) -> jax.Array:
        nonlocal shape
        y = f(*(lax.reshape(a, x.shape) for a, x in zip(arrays, operands, strict=True)))
        shape = y.shape
        return squeezed(y)

    arrays = list(map(squeezed, operands))
    with set_xla_metadata(inlineable="false"):
        # Autodiff would otherwise move the constants of `f` out, broadcast to their full size.
        result = jax.jit(jax.checkpoint(apart, prevent_cse=False))(*arrays)
    return lax.reshape(result, shape)


def channels_last(x: jax.Array) -> jax.Array:
    """NC... to N...C. XLA cancels this against the `channels_first` of the layer before."""
    return lax.transpose(x, (0, *range(2, x.ndim), 1))


def channels_first(x: jax.Array) -> jax.Array:
    """N...C to NC...."""
    return lax.transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))
