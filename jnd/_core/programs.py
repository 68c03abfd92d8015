"""Compiling for a user who never called `jit`, and so must not meet its stale values."""

import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jnd._core.allocator import release_freed
from jnd._core.faults import may_fail, run_watched
from jnd._core.jaxprs import Body, opened
from jnd._core.program_keys import Key, array_key, source_key, traced_key

T = TypeVar("T")
_MOST_PROGRAMS = 128
# With this many elements in its arguments, a program may set the peak of memory.
_LARGE = 1 << 24
_ARRAYS = (jax.Array, np.ndarray)


class _Recent(Generic[T]):
    """The values that were last asked for."""

    def __init__(self) -> None:
        self._values: collections.OrderedDict[Hashable, T] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
                return value
        value = make()
        with self._lock:
            self._values[key] = value
            while len(self._values) > _MOST_PROGRAMS:
                self._values.popitem(last=False)
        return value


class Traced(NamedTuple):
    """A function as it was traced for some shapes.

    Attributes:
        run: The executable. It takes the constants, and then the leaves of the arguments.
        constants: The arrays that the function closed over.
        shapes: Those of its result.
        structure: The tree of its result.
        may_fail: Whether `first_fault` can give a fault in it.
    """

    run: Callable[..., Sequence[Any]]
    constants: list[Any]
    shapes: Any
    structure: Any
    may_fail: bool


_executables: _Recent[Callable[..., Sequence[Any]]] = _Recent()
_traces: _Recent[Traced] = _Recent()


def is_eager() -> bool:
    """Whether `jax.disable_jit()` is on, under which the user's code must never be traced."""
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


class Program:
    """A compiled `partial(f, *fixed)`, made for one call of `fit`, `predict` or the like.

    Each `Program` traces `f` anew, once for each shape, and so reads today's globals and
    attributes. It compiles only if no recent trace was the same program; arrays that `f` closes
    over are arguments of the executable. If `f` and `fixed` hold no code of the user's, nothing
    could have changed, and the tracing is saved too.

    In `f`, `first_fault()` tells of indices out of range.

    Args:
        f: The function.
        fixed: Its first arguments. The arrays in them are traced, and all else is static.
        donate: The position, after those, of an argument whose memory the program may reuse.
    """

    def __init__(self, f: Callable[..., Any], *fixed: Any, donate: int | None = None) -> None:
        leaves, structure = jax.tree.flatten(fixed)
        self._arrays = [x for x in leaves if isinstance(x, _ARRAYS)]
        self._static = structure, [None if isinstance(x, _ARRAYS) else x for x in leaves]
        self._f, self._donate = f, donate
        self.forget()

    def __call__(self, *args: Any) -> Any:
        """The result of `f`."""
        if is_eager():
            return self._apply(self._arrays, *args)
        leaves, structure = jax.tree.flatten(args)
        traced = self._find(args, leaves, structure)
        return traced.structure.unflatten(traced.run(*traced.constants, *self._arrays, *leaves))

    def traced(self, *args: Any) -> Traced:
        """The trace for such arguments, which raises any mistake in a shape."""
        return self._find(args, *jax.tree.flatten(args))

    @property
    def may_fail(self) -> bool:
        """Whether the last call can have given a fault. If not, nothing need wait to see."""
        return self._last is not None and self._last[1].may_fail

    def forget(self) -> None:
        """Trace again, since something that `f` reads may have changed."""
        self._by_signature: _Recent[Traced] = _Recent()
        self._last: tuple[Any, Traced] | None = None

    def _apply(self, arrays: list[Any], *args: Any) -> Any:
        given, (structure, static) = iter(arrays), self._static
        fixed = jax.tree.unflatten(structure, [next(given) if x is None else x for x in static])
        return self._f(*fixed, *args)

    def _find(self, args: tuple[Any, ...], leaves: list[Any], structure: Any) -> Traced:
        # Most calls are like the last, which it is quicker to see than to find their types.
        glance = (context := _context()), structure, list(map(_glance, leaves))
        if self._last is not None and self._last[0] == glance:
            return self._last[1]
        types = tuple(map(jax.typeof, leaves))

        def trace() -> Traced:
            if (source := source_key(self._f, self._static, self._donate, structure)) is None:
                return self._trace(args)
            key = Key(source, context, types, *map(jax.typeof, self._arrays))
            return _traces.get(key, lambda: self._trace(args))

        traced = self._by_signature.get((context, structure, types), trace)
        self._last = glance, traced
        return traced

    def _trace(self, args: tuple[Any, ...]) -> Traced:
        # JAX remembers a trace by the function's identity, so this is a new function.
        def fresh(fixed: list[Any], *args: Any) -> Any:
            return self._apply(fixed, *args)

        fresh.__name__ = name = self._f.__name__.lstrip("_")
        jaxpr, shapes = jax.make_jaxpr(fresh, return_shape=True)(self._arrays, *args)
        body, constants = opened(jaxpr)
        # An argument of 64 bits would be narrowed, so such a constant stays in the program.
        built_in = {i: x for i, x in enumerate(constants) if _is_wide(x)}
        constants = [x for i, x in enumerate(constants) if i not in built_in]
        donated: Sequence[int] = ()
        if self._donate is not None:
            first = len(jax.tree.leaves((constants, self._arrays, args[: self._donate])))
            donated = range(first, first + len(jax.tree.leaves(args[self._donate])))
        key = Key(
            name, traced_key(body), donated, *((i, array_key(x)) for i, x in built_in.items())
        )
        run = _executables.get(key, lambda: _jitted(name, body, built_in, donated))
        given = jax.tree.leaves((self._arrays, args))
        if sum(x.size for x in given if isinstance(x, _ARRAYS)) >= _LARGE:
            release_freed()
        constants = _beside(constants, given)
        return Traced(run, constants, shapes, jax.tree.structure(shapes), may_fail(body))


@jax.tree_util.register_static
class _Context:
    """Stands for JAX's settings, such as the precision of products, on which a trace depends."""


# `jit` remembers one result for each combination of them.
_context: Callable[[], _Context] = jax.jit(lambda: _Context())


def _jitted(
    name: str, body: Body, built_in: dict[int, Any], donated: Sequence[int]
) -> Callable[..., Sequence[Any]]:
    def run(*leaves: Any) -> Sequence[Any]:
        given = iter(leaves)
        inputs = [built_in[i] if i in built_in else next(given) for i in range(len(body.inputs))]
        return run_watched(body, inputs)

    run.__name__ = name
    return jax.jit(run, donate_argnums=tuple(donated))


def _glance(x: Any) -> Any:
    """Something that two arguments share only if they have the same type."""
    if type(x) is np.ndarray:
        return x.shape, x.dtype
    try:
        return x.aval, x.sharding
    except AttributeError:
        return jax.typeof(x)


def _is_wide(x: Any) -> bool:
    return bool(x.dtype != jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True))


def _beside(constants: list[Any], arguments: list[Any]) -> list[Any]:
    """The constants as they are now, on the devices of the arguments."""
    if not constants:
        return []
    home = next((x.sharding for x in arguments if _is_committed(x)), None)
    if isinstance(home, NamedSharding):
        home = NamedSharding(home.mesh, PartitionSpec())

    def placed(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            x = np.array(x)  # Its owner may write to it.
        elif isinstance(x, jax.core.Tracer) or home is None or x.devices() == home.device_set:
            return x
        elif not home.is_fully_addressable and x.is_fully_addressable:
            x = jax.device_get(x)
        return jax.device_put(x, home)

    with jax.ensure_compile_time_eval():
        return list(map(placed, constants))


def _is_committed(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed
