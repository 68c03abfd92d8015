"""The decorator that makes an op."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import jax
import numpy as np

from jnd._core import annotations
from jnd._core.array import NDArray, operand, raw, wrap
from jnd._core.errors import check_rank, name_op
from jnd._core.fork import check_not_forked
from jnd._core.torch_spellings import KEYWORDS, respelled

P = ParamSpec("P")
T = TypeVar("T")
_Kind = inspect.Parameter
_PLAIN = frozenset({int, bool, float, str, type(None)})


@overload
def op(f: Callable[P, T], /) -> Callable[P, T]: ...
@overload
def op(
    *,
    static_argnames: str | Iterable[str] = (),
    check: Callable[..., None] | None = None,
    inline: bool = False,
) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def op(
    f: Callable[..., Any] | None = None,
    /,
    *,
    static_argnames: str | Iterable[str] = (),
    check: Callable[..., None] | None = None,
    inline: bool = False,
) -> Any:
    """Compile a function with `jax.jit`, as its annotations direct, and keep its signature.

    An argument annotated as an `NDArray` arrives as one, whatever kind of array was passed. Its
    rank, and the result's, is checked while tracing, so a cached call pays nothing for that.
    Arguments annotated as `int`, `bool`, `str`, a dtype, a callable or sequences of those are
    static. All others, floats among them, are traced. Errors start with the function's name.

    Args:
        f: The function.
        static_argnames: Further arguments to make static.
        check: Called before every call, outside `jit`, with those arguments of `f` that it names.
            It can look at concrete values, such as labels.
        inline: As for `jax.jit`: whether its steps become the caller's own, inside another `jit`.

    >>> @jnd.op
    ... def diagonal_sum(x: jnd.Rank2, offset: int = 0) -> jnd.Rank0:
    ...     return jnd.array(x.data.trace(offset))
    >>> diagonal_sum(jnd.ones(3))
    Traceback (most recent call last):
    ValueError: diagonal_sum: x must have rank 2, got rank 1 with shape (3,)...
    """
    static = {static_argnames} if isinstance(static_argnames, str) else set(static_argnames)
    if f is None:
        return functools.partial(op, static_argnames=static, check=check, inline=inline)
    return _make_op(f, static, check, inline)


def _make_op(
    f: Callable[P, T], static: set[str], check: Callable[..., None] | None, inline: bool
) -> Callable[P, T]:
    name = getattr(f, "__name__", "op").lstrip("_")
    compiled: _Compiled | None = None

    # This runs on every eager call, so it avoids helper calls and comprehensions.
    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal compiled
        check_not_forked()
        try:
            # Built on first use: that keeps imports quick, and lets annotations refer forward.
            if compiled is None:
                compiled = _compile(f, name, static, check, inline)
            # The usual call, of one array and plain settings, has nothing to convert.
            usual = compiled.begins_with_array and len(args) == 1 and type(args[0]) is NDArray
            for key in kwargs:
                usual = usual and key in compiled.static and type(kwargs[key]) in _PLAIN
            if usual:
                result = compiled.jitted(args[0].data, **kwargs)
            else:
                jitted, prepare, converters, passages = compiled[:4]
                if kwargs and not KEYWORDS.keys().isdisjoint(kwargs):
                    kwargs = respelled(f, kwargs)
                if prepare is not None:
                    args = prepare(args, kwargs)
                if len(args) > len(converters):
                    most = len(converters)
                    raise TypeError(f"takes at most {most} positional arguments, got {len(args)}")
                for key, value in kwargs.items():
                    passage = passages.get(key, _OTHER)
                    if not passage.static or type(value) not in _PLAIN:
                        kwargs[key] = passage.outside(value)
                bare: list[Any] = []
                for arg in args:
                    convert = converters[len(bare)]
                    plain = type(arg) is NDArray and convert is _array_outside
                    bare.append(arg.data if plain else convert(arg))
                result = jitted(*bare, **kwargs)
            return wrap(result) if compiled.returns_array else result
        except Exception as error:
            name_op(error, name)
            raise

    return call


class _Passage(NamedTuple):
    """How an argument crosses into `jit`. Arrays cross bare, which keeps dispatch in C++."""

    outside: Callable[[Any], Any]
    inside: Callable[[Any], Any]
    static: bool = False


class _Compiled(NamedTuple):
    """What a call needs. `prepare` runs the check, and gathers variadic arguments into one."""

    jitted: Callable[..., Any]
    prepare: Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...]] | None
    converters: list[Callable[[Any], Any]]
    passages: dict[str, _Passage]
    returns_array: bool
    begins_with_array: bool
    static: frozenset[str]


def _compile(
    f: Callable[..., Any],
    name: str,
    static: set[str],
    check: Callable[..., None] | None,
    inline: bool,
) -> _Compiled:
    signature = inspect.signature(f)
    parameters = signature.parameters.values()
    if unknown := static - set(signature.parameters):
        raise TypeError(f"static_argnames has {sorted(unknown)}, which are not arguments")
    passages = {
        p.name: _passage(p, annotations.resolve(p.annotation, f), p.name in static)
        for p in parameters
        if p.kind is not _Kind.VAR_KEYWORD
    }
    positional = [passages[p.name] for p in parameters if p.kind <= _Kind.VAR_POSITIONAL]
    # Variadic arguments cross as one tuple, in the last position.
    variadic = any(p.kind is _Kind.VAR_POSITIONAL for p in parameters)
    named = len(positional) - variadic
    returns = annotations.resolve(signature.return_annotation, f)
    returns_array = annotations.is_only_array(returns)
    check_result = _array_inside("the result", returns)
    checked_names = list(inspect.signature(check).parameters) if check else []

    def traced(*args: Any, **kwargs: Any) -> Any:
        values = [passage.inside(arg) for passage, arg in zip(positional, args, strict=False)]
        if len(values) > named:
            values += values.pop()
        result = f(*values, **{k: passages.get(k, _OTHER).inside(v) for k, v in kwargs.items()})
        return check_result(raw(result)).data if returns_array else result

    # Fusion knows jnd's ops by these names.
    is_own = str(getattr(f, "__module__", None)).startswith("jnd.")
    traced.__name__ = traced.__qualname__ = "jnd." * is_own + name
    jitted = jax.jit(
        traced,
        inline=inline,
        static_argnums=[i for i, passage in enumerate(positional) if passage.static],
        static_argnames=[key for key, passage in passages.items() if passage.static],
    )

    def prepare(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if check is not None:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            check(*(bound.arguments[key] for key in checked_names))
        return (*args[:named], args[named:]) if variadic and len(args) > named else args

    converters = [passage.outside for passage in positional]
    needed = prepare if check or variadic else None
    begins_with_array = needed is None and converters[:1] == [_array_outside]
    settings = frozenset(key for key, passage in passages.items() if passage.static)
    return _Compiled(
        jitted, needed, converters, passages, returns_array, begins_with_array, settings
    )


def _passage(parameter: inspect.Parameter, annotation: Any, static: bool) -> _Passage:
    name = parameter.name
    if static or annotations.is_static(annotation):
        return _Passage(functools.partial(_hashable, name), _unchanged, static=True)
    if parameter.kind is _Kind.VAR_POSITIONAL:
        annotation = tuple[annotation, ...]
    if annotations.is_array(annotation):
        optional = type(None) in annotations.options(annotation)
        outside = _optional_array_outside if optional else _array_outside
        return _Passage(outside, _array_inside(name, annotation))
    if (element := annotations.array_element(annotation)) is not None:
        inside = _array_inside(f"{name}[i]", element)
        return _Passage(
            lambda xs: None if xs is None else [_optional_array_outside(x) for x in xs],
            lambda xs: None if xs is None else tuple(map(inside, xs)),
        )
    return _OTHER


def _array_outside(x: Any) -> Any:
    if type(x) is NDArray:
        return x.data
    return x if isinstance(x, NDArray) else operand(x)  # A packed weight stays packed.


def _optional_array_outside(x: Any) -> Any:
    return None if x is None else _array_outside(x)


def _array_inside(name: str, annotation: Any) -> Callable[[Any], Any]:
    ranks = annotations.ranks(annotation)

    def convert(x: Any) -> NDArray | None:
        if x is None:
            return None
        # With jit disabled, host values arrive as they are.
        array = x if isinstance(x, NDArray) else wrap(raw(x))
        if ranks is not None:
            check_rank(name, array.shape, ranks)
        return array

    return convert


def _hashable(name: str, value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return tuple([item if type(item) is int else _hashable(name, item) for item in value])
    if isinstance(value, NDArray | jax.Array | np.ndarray | np.generic):
        if isinstance(getattr(value, "data", value), jax.core.Tracer):
            raise TypeError(
                f"{name} must be known at trace time, but it is traced. Pass a Python value, "
                "and mark it static in the enclosing jit"
            )
        return _hashable(name, np.asarray(value).tolist())
    return value


def _other_outside(x: Any) -> Any:
    return operand(x) if isinstance(x, (int, np.ndarray, np.generic)) else x


def _unchanged(x: Any) -> Any:
    return x


_OTHER = _Passage(_other_outside, _unchanged)
