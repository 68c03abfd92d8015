"""Elementwise functions of bare arrays, made into ops by a shorter path than `op`'s."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, overload

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, R, operand, wrap
from jnd._core.dtypes import is_half
from jnd._core.errors import check_broadcast, name_op
from jnd._core.fork import check_not_forked
from jnd._ops.scalars import beside, check_promotion

F = TypeVar("F", bound=Callable[..., Any])


class Unary(Protocol):
    """An elementwise op of one array."""

    def __call__(self, x: Like[R], /) -> NDArray[R]: ...


class Binary(Protocol):
    """An elementwise op of two arrays, which broadcast."""

    @overload
    def __call__(self, x1: NDArray[R], x2: complex, /) -> NDArray[R]: ...
    @overload
    def __call__(self, x1: ArrayLike, x2: ArrayLike, /) -> NDArray: ...


def unary(name: str, f: Callable[[jax.Array], jax.Array], doc: str, module: str = "jnd") -> Unary:
    """The op `name` that applies `f`."""
    compiled = _compiled_later(lambda x: f(jnp.asarray(x)), name, doc)

    def call(x: ArrayLike, /) -> NDArray:
        check_not_forked()
        try:
            return wrap(compiled()(x.data if type(x) is NDArray else operand(x)))
        except Exception as error:
            name_op(error, name)
            raise

    return named(call, name, doc, module)


def binary(
    name: str,
    f: Callable[[jax.Array, jax.Array], jax.Array],
    doc: str,
    *,
    widen: bool = False,
    module: str = "jnd",
) -> Binary:
    """The op `name` that applies `f`. With `widen`, a Python int need not fit the other's dtype."""
    compiled = _compiled_later(lambda a, b: _combine(f, jnp.asarray(a), jnp.asarray(b)), name, doc)

    def call(x1: ArrayLike, x2: ArrayLike, /) -> NDArray:
        check_not_forked()
        try:
            a = x1.data if type(x1) is NDArray else beside(x1, x2, widen)
            b = x2.data if type(x2) is NDArray else beside(x2, a, widen)
            return wrap(compiled()(a, b))
        except Exception as error:
            name_op(error, name)
            raise

    return named(call, name, doc, module)


def _compiled_later(f: Callable[..., jax.Array], name: str, doc: str) -> Callable[[], Any]:
    """A function that gives `jax.jit(f)`. Making that on first use keeps imports quick."""
    return functools.cache(lambda: jax.jit(named(f, f"jnd.{name}", doc)))


def _combine(
    f: Callable[[jax.Array, jax.Array], jax.Array], a: jax.Array, b: jax.Array
) -> jax.Array:
    """The traced body of every binary elementwise op."""
    check_broadcast(x1=a.shape, x2=b.shape)
    if not (a.weak_type or b.weak_type):
        check_promotion(a.dtype, b.dtype)
    dtype = jnp.result_type(a, b)
    if is_half(dtype) and f is not jnp.nextafter and jax.eval_shape(f, a, b).dtype == dtype:
        # As in torch. So a factor or a count need not fit in half precision, and the gradient of
        # a broadcast is summed accurately.
        return f(a.astype(jnp.float32), b.astype(jnp.float32)).astype(dtype)
    y = f(a, b)
    # JAX leaves `ints * 0.5` weakly typed, and the next bfloat16 operand would then narrow it.
    return y if a.weak_type and b.weak_type else jax.lax.convert_element_type(y, y.dtype)


def named(f: F, name: str, doc: str, module: str = "jnd") -> F:
    """`f`, which a factory made, under the name by which `help` and `pickle` should know it."""
    f.__name__ = f.__qualname__ = name
    f.__module__ = module
    f.__doc__ = doc
    return f
