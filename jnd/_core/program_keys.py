"""Keys that are equal only for programs that compute the same.

`traced_key` is that of a traced program. `source_key` is that of a function and its settings, which
saves the tracing where no code of the user's can run.
"""

import contextlib
import enum
import functools
import hashlib
import marshal
import sys
import weakref
from collections.abc import Hashable
from types import FunctionType, MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import Mesh, PartitionSpec

from jnd._core.jaxprs import Body, inner_jaxprs, is_jaxpr, opened

# The functions of these packages read nothing but their arguments and what they close over.
_PURE_PACKAGES = frozenset({"jnd", "jax", "optax"})
_CLASS_MAKERS = _PURE_PACKAGES | {"flax"} | sys.stdlib_module_names
_PLAIN = frozenset({type(None), int, str, bytes, type(...), range})
_inner_keys: "weakref.WeakKeyDictionary[Any, Key]" = weakref.WeakKeyDictionary()
_members: dict[type, tuple[dict[str, Any], "Key"]] = {}


class Key:
    """A tuple that is hashed once, however often it is looked up."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, *parts: Any) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self._hash == other._hash and self._parts == other._parts


class _Identity:
    """Compares an object by identity, and keeps it alive so that no other takes its place."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def traced_key(body: Body) -> Key:
    """The key of a program, whatever its inputs hold."""
    numbers = {var: i for i, var in enumerate(body.inputs)}

    def read(var: Any) -> Hashable:
        return (var.aval, array_key(var.val)) if isinstance(var, Literal) else numbers[var]

    steps, count = [], len(numbers)
    for equation in body.equations:
        operands = tuple(map(read, equation.invars))
        steps.append((equation.primitive, equation.ctx, operands, _parameters_key(equation)))
        numbers.update(zip(equation.outvars, range(count, sys.maxsize), strict=False))
        count += len(equation.outvars)
    return Key(tuple(var.aval for var in body.inputs), tuple(steps), tuple(map(read, body.outputs)))


def array_key(x: Any) -> Hashable:
    """The key of an array's contents. One that is on a device cannot change, so is its own."""
    if isinstance(x, jax.core.Tracer):  # Left in an inner jaxpr that is given it as an input.
        return None
    if isinstance(x, jax.Array) and x.ndim:
        return _Identity(x)
    is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    values = np.asarray(jax.random.key_data(x) if is_key else x)
    data = values.tobytes()
    return values.dtype, values.shape, data if len(data) <= 32 else hashlib.sha256(data).digest()


def _parameters_key(equation: JaxprEqn) -> Hashable:
    parameters = equation.params.items()
    if any(True for _ in inner_jaxprs(equation)):
        # Functions beside a jaxpr are rules for transforms, which a finished program is past.
        return tuple((name, _value_key(x)) for name, x in parameters if not _is_rule(x))
    return tuple((name, _value_key(x)) for name, x in parameters)


def _is_rule(value: Any) -> bool:
    is_function = isinstance(value, FunctionType | MethodType | functools.partial)
    return is_function or hasattr(value, "call_wrapped")


def _value_key(value: Any) -> Hashable:
    if type(value) in _PLAIN:
        return (value,)
    if isinstance(value, tuple | list):
        return type(value), tuple(map(_value_key, value))
    if is_jaxpr(value):
        if (key := _inner_keys.get(value)) is None:
            body, constants = opened(value)
            key = _inner_keys[value] = Key(traced_key(body), *map(array_key, constants))
        return key
    if isinstance(value, float | np.ndarray | np.generic | jax.Array):
        return array_key(value)
    try:
        return Key(type(value), value)
    except TypeError:
        return _Identity(value)


def source_key(*values: Any) -> Key | None:
    """A key for all that these functions and settings can read; None if that cannot be known.

    It is known for plain values, and for the objects and functions of jnd, JAX and optax that hold
    only such. Any other code may read a global, a file or the time.
    """
    try:
        return Key(_Contents().of(values))
    except (_Unknown, RecursionError):
        return None


class _Unknown(Exception):
    """Ends the search for a key."""


class _Contents:
    """The keys of some values, of which each is worked out once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Hashable]] = {}

    def of(self, value: Any) -> Hashable:
        kind = type(value)
        if kind in _PLAIN:
            return (value,)
        if id(value) in self._known:
            return self._known[id(value)][1]
        if kind in (bool, float, complex):
            return repr(value)  # Apart from the int that it equals; and NaN equals NaN.
        if kind in (tuple, list):
            return kind, *map(self.of, value)
        if kind is dict:
            return kind, *map(self.of, value), *map(self.of, value.values())
        if kind in (set, frozenset):
            return frozenset(map(self.of, value))
        self._known[id(value)] = value, len(self._known)  # For a value that holds itself.
        self._known[id(value)] = value, (key := Key(self._of_object(value)))
        return key

    def _of_object(self, value: Any) -> Hashable:
        if isinstance(value, jax.tree_util.PyTreeDef):
            nodes: list[Any] = [value]
            for node in nodes:
                nodes += node.children()
            held = (each for node in nodes for each in node.node_data() or ())
            return tuple(node.num_nodes for node in nodes), *map(self.of, held)
        if isinstance(value, type):
            return self._of_class(value)
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, functools.partial):
            return self.of((value.func, value.args, value.keywords))
        if isinstance(value, np.dtype | enum.Enum | Mesh | PartitionSpec):
            return Key(type(value), value)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return Key(type(value), array_key(value))
        if _package(type(value).__module__) not in ("jnd", "optax"):
            raise _Unknown
        if hasattr(value, "__dataclass_fields__"):
            # A quick way for the many that hold only built-in values, as most layers' settings do.
            with contextlib.suppress(ValueError):
                return self.of(type(value)), marshal.dumps(value.__getstate__(), 2)
        try:  # An object is what a pickle of it would hold.
            _, *parts = value.__reduce_ex__(2)
        except TypeError:
            raise _Unknown from None
        return self.of((type(value), *parts[:2], *(list(items or ()) for items in parts[2:])))

    def _of_class(self, cls: type) -> Hashable:
        package = _package(cls.__module__)
        if package in ("jax", "ml_dtypes", "numpy") or cls in (tuple, list, dict, type(None)):
            return cls
        if package not in _PURE_PACKAGES:
            raise _Unknown
        return cls, *map(_members_key, cls.__mro__[:-1])

    def _of_function(self, f: FunctionType) -> Hashable:
        if not _is_from(f, _PURE_PACKAGES):
            raise _Unknown
        if getattr(sys.modules.get(f.__module__), f.__qualname__, None) is f:
            return Key(f)
        try:
            cells = [cell.cell_contents for cell in f.__closure__ or ()]
        except ValueError:  # A variable that was never assigned.
            raise _Unknown from None
        return f.__code__, self.of((cells, f.__defaults__, f.__kwdefaults__))


def _members_key(cls: type) -> Hashable:
    """A method or a default of a class may be replaced, by one of the user's too."""
    if cls not in _members or _members[cls][0] != vars(cls):
        members = dict(vars(cls))
        methods = [x for x in members.values() if type(x) is FunctionType]
        if not all(_is_from(f, _CLASS_MAKERS) for f in methods):
            raise _Unknown
        defaults = (x for x in members.values() if isinstance(x, int | float | str))
        _members[cls] = members, Key(*methods, *defaults)
    return _members[cls][1]


def _is_from(f: FunctionType, packages: frozenset[str]) -> bool:
    # A wrapper has its own globals, and the `__module__` of what it wraps.
    return (
        _package(f.__globals__.get("__name__")) in packages and _package(f.__module__) in packages
    )


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]
