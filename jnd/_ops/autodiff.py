"""JAX's gradients, for functions that return a scalar `NDArray`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jnd._core.array import NDArray, raw, wrap


def stop_gradient(x: Any, /) -> Any:
    """The same values, through which no gradient passes. A model or other pytree stays one.

    >>> jnd.grad(lambda x: x * jnd.stop_gradient(x))(jnd.array(3.0)).item()
    3.0
    """
    if isinstance(x, NDArray) or not jax.tree_util.all_leaves([x]):
        return jax.lax.stop_gradient(x)
    return wrap(jax.lax.stop_gradient(raw(x)))


def _unwrapping(f: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    def bare(value: Any) -> Any:
        return value.data if isinstance(value, NDArray) else value

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        result = f(*args, **kwargs)
        if has_aux and isinstance(result, tuple | list) and len(result) == 2:
            return bare(result[0]), result[1]
        return bare(result)

    return call


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, **options: Any
) -> Callable[..., Any]:
    """`jax.grad`, except that `f` may return an `NDArray` of rank 0.

    Args:
        f: A function that returns a scalar.

    >>> jnd.grad(lambda x: (x * x).sum())(jnd.array([1.0, 2.0])).tolist()
    [2.0, 4.0]
    """
    return jax.grad(_unwrapping(f, has_aux), argnums, has_aux, **options)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, **options: Any
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad`, except that `f` may return an `NDArray`. The value comes out bare.

    Args:
        f: A function that returns a scalar.
    """
    return jax.value_and_grad(_unwrapping(f, has_aux), argnums, has_aux, **options)
