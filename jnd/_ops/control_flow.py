"""JAX's loops and branches, for code in which `NDArray`s and bare arrays mix."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from jnd._core.array import ArrayLike, NDArray, wrap

T = TypeVar("T")


def cond(
    pred: ArrayLike, true_fun: Callable[..., T], false_fun: Callable[..., T], /, *operands: Any
) -> T:
    """`true_fun(*operands)` if `pred` holds, and else `false_fun(*operands)`, as `lax.cond`.

    Args:
        pred: A scalar, which may be traced.
        true_fun: It returns an array, or a pytree of them.
        false_fun: It returns the same shapes and dtypes. Where either gives an `NDArray`, the
            result has one.
        *operands: Arrays of either kind, or pytrees of them.

    >>> x = jnd.array([1.0, -3.0])
    >>> jnd.cond(x.sum() > 0, lambda x: x, lambda x: -x.data, x).tolist()
    [-1.0, 3.0]
    """
    kinds: list[list[bool]] = []

    def branch(f: Callable[..., T]) -> Callable[..., Any]:
        def run(*operands: Any) -> Any:
            result = f(*operands)
            kinds.append(list(map(_is_wrapped, jax.tree.leaves(result, is_leaf=_is_wrapped))))
            return _bare(result)

        return run

    result = lax.cond(_bare(pred), branch(true_fun), branch(false_fun), *operands)
    leaves, structure = jax.tree.flatten(result)
    pairs = zip(leaves, map(any, zip(*kinds, strict=True)), strict=True)
    chosen: T = jax.tree.unflatten(structure, [wrap(x) if was else x for x, was in pairs])
    return chosen


def while_loop(cond_fun: Callable[[T], ArrayLike], body_fun: Callable[[T], Any], init_val: T) -> T:
    """`value = body_fun(value)` for as long as `cond_fun(value)` holds, as `lax.while_loop`.

    Args:
        cond_fun: From the value to a boolean scalar, of either kind.
        body_fun: From the value to the next, in the same shapes and dtypes.
        init_val: An array or a pytree. Each array keeps its kind, whichever `body_fun` returns.

    >>> jnd.while_loop(lambda x: x.sum() < 10, lambda x: 2 * x, jnd.ones(2)).tolist()
    [8.0, 8.0]
    """
    dressed = _dressing(init_val)
    last = lax.while_loop(
        lambda value: _bare(cond_fun(dressed(value))),
        lambda value: _bare(body_fun(dressed(value))),
        _bare(init_val),
    )
    return dressed(last)


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Callable[[Any, T], Any],
    init_val: T,
    *,
    unroll: int | bool | None = None,
) -> T:
    """`value = body_fun(i, value)` for each `i` of `range(lower, upper)`, as `lax.fori_loop`.

    Args:
        lower: The first `i`.
        upper: One more than the last. If either is traced, `grad` cannot go through the loop.
        body_fun: It returns the next value, in the same shapes and dtypes.
        init_val: An array or a pytree. Each array keeps its kind, whichever `body_fun` returns.
        unroll: How many turns to compile as one.

    >>> x = jnd.array([1.0, 2.0, 4.0])
    >>> float(jnd.fori_loop(0, 3, lambda i, total: total + x[i], 0.0))
    7.0
    """
    dressed = _dressing(init_val)

    def turn(i: Any, value: Any) -> Any:
        return _bare(body_fun(i, dressed(value)))

    return dressed(lax.fori_loop(_bare(lower), _bare(upper), turn, _bare(init_val), unroll=unroll))


def scan(
    f: Callable[[T, Any], tuple[Any, Any]],
    init: T,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[T, Any]:
    """`carry, y = f(carry, x)` for each `x` along the first axis of `xs`, as `lax.scan`.

    Args:
        f: It returns the next carry, in the same shapes and dtypes, and an output.
        init: An array or a pytree. Each array keeps its kind, whichever `f` returns.
        xs: An array `(length, ...)`, a pytree of such, or None.
        length: The number of turns, if there are no `xs`.
        reverse: Whether to go from the last `x` to the first.
        unroll: How many turns to compile as one.

    Returns:
        The last carry, and the outputs stacked as `(length, ...)`.

    >>> total, sums = jnd.scan(lambda total, x: (x + total,) * 2, 0.0, jnd.array([1.0, 2.0, 4.0]))
    >>> float(total), sums.tolist()
    (7.0, [1.0, 3.0, 7.0])
    """
    dressed = _dressing(init)

    def turn(carry: Any, x: Any) -> Any:
        result = f(dressed(carry), x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"scan: f must return the carry and an output, got {result!r:.80}")
        return _bare(result[0]), result[1]

    last, ys = lax.scan(turn, _bare(init), xs, length, reverse, unroll)
    return dressed(last), ys


def _is_wrapped(x: Any) -> bool:
    return type(x) is NDArray  # A subclass has a leaf of another shape than its data.


def _bare(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.data if _is_wrapped(x) else x, tree, is_leaf=_is_wrapped)


def _dressing(like: T) -> Callable[[Any], T]:
    """The inverse of `_bare`, for trees such as `like`."""
    structure = jax.tree.structure(like)
    return lambda tree: jax.tree.unflatten(structure, jax.tree.leaves(tree))
