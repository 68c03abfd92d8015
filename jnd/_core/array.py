"""`NDArray`, and the conversion of other things to arrays."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jnd._core.bare_hints import NOT_BARE, is_about_to_refuse
from jnd._core.display import array_html, array_repr
from jnd._core.dtypes import DType, narrow
from jnd._core.fork import check_not_forked
from jnd._core.host import to_numpy
from jnd._core.members import Members
from jnd._core.members import R as R
from jnd._core.serialization import register_export, register_node
from jnd._core.shape import Shape
from jnd._core.torch_spellings import missing_member


class NDArray(Members[R]):
    """An immutable array: a pytree whose one leaf, `data`, is a `jax.Array`.

    It is generic in its rank, and `Rank0` to `Rank5` name the usual ones. Make one with
    `jnd.array`, `jnd.zeros` and the like.
    """

    __slots__ = ("data",)
    # Higher than NumPy's and JAX's, so that `numpy_array + x` calls our `__radd__`.
    __array_priority__ = 200

    data: jax.Array

    def __init__(self, data: "Like[R]") -> None:
        _set_data(self, wrap(raw(data)).data)

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return Shape(self.data.shape)

    @property
    def rank(self) -> int:
        """The number of axes."""
        return self.data.ndim

    @property
    def ndim(self) -> int:
        """The rank, under NumPy's name."""
        return self.data.ndim

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.data.dtype

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.data.size

    @property
    def strides(self) -> tuple[int, ...]:
        """Row-major strides, counted in elements."""
        return self.shape.strides

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self.data.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes in all the elements."""
        return self.size * self.itemsize

    @property
    def device(self) -> Any:
        """The device that holds the array, or its sharding over several; None while traced."""
        return None if isinstance(self.data, jax.core.Tracer) else self.data.device

    def to_device(self, device: Any, /, *, stream: None = None) -> "NDArray[R]":
        """The array on a `jax.Device`, or spread by a `jax.sharding.Sharding`."""
        if stream is not None:
            raise ValueError(f"to_device: JAX has no streams, got stream={stream!r}")
        return wrap(jax.device_put(self.data, device))

    def block_until_ready(self) -> "NDArray[R]":
        """Wait until the values have been computed."""
        self.data.block_until_ready()
        return self

    def item(self) -> Any:
        """The only element, as a Python scalar."""
        if self.size != 1:
            raise ValueError(f"item: the array must have one element, got shape {self.shape}")
        return readable(self.data).item()

    def tolist(self) -> Any:
        """The values as nested lists of Python scalars."""
        return readable(self.data).tolist()

    def tobytes(self) -> bytes:
        """The elements in row-major order, in this machine's byte order."""
        return self.data.tobytes()

    def __len__(self) -> int:
        return len(self.data)

    def __bool__(self) -> bool:
        return bool(self.data)

    def __int__(self) -> int:
        return int(self.data)

    def __float__(self) -> float:
        return float(readable(self.data))

    def __complex__(self) -> complex:
        return complex(self.data)

    def __index__(self) -> int:
        return self.data.__index__()

    def __repr__(self) -> str:
        return array_repr(readable(self.data))

    def __str__(self) -> str:
        if is_about_to_refuse(sys._getframe(1).f_code):
            raise ValueError(NOT_BARE)
        return repr(self)

    def _repr_html_(self) -> str | None:
        return array_html(self.data)

    def __format__(self, spec: str) -> str:
        return format(readable(self.data), spec) if spec else repr(self)

    # Hidden from type checkers, which would otherwise accept any misspelt attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(missing_member(NDArray, name), name=name, obj=self)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"an NDArray is immutable: cannot set {name!r}")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"an NDArray is immutable: cannot delete {name!r}")

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError("an NDArray is immutable: write `x = x.at[i].set(v)`, not `x[i] = v`")

    __hash__ = None  # type: ignore[assignment]  # `==` is elementwise.

    def __reduce__(self) -> tuple[Callable[[Any], "NDArray"], tuple[Any]]:
        return wrap, (self.data,)

    @property
    def __jax_array__(self) -> Callable[[], jax.Array]:
        # JAX's own error would name neither this class nor the fix.
        if is_about_to_refuse(sys._getframe(1).f_code):
            raise ValueError(NOT_BARE)
        return lambda: self.data

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.array(readable(self.data), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.data.__dlpack_device__()  # type: ignore[attr-defined]

    def __array_function__(
        self, func: Callable[..., Any], types: Any, args: Iterable[Any], kwargs: dict[str, Any]
    ) -> Any:
        if func in (np.ndim, np.shape, np.size):  # JAX asks these of arrays that are traced.
            return func(*unwrapped(args), **unwrapped(kwargs))
        # Otherwise `np.sum(x)` would call `x.sum(out=None)`.
        return func(*map(_on_host, args), **{k: _on_host(v) for k, v in kwargs.items()})


Rank0: TypeAlias = NDArray[Literal[0]]
Rank1: TypeAlias = NDArray[Literal[1]]
Rank2: TypeAlias = NDArray[Literal[2]]
Rank3: TypeAlias = NDArray[Literal[3]]
Rank4: TypeAlias = NDArray[Literal[4]]
Rank5: TypeAlias = NDArray[Literal[5]]

# What an op takes where it wants an array of rank R. Only an NDArray's rank is known to mypy.
Like: TypeAlias = NDArray[R] | jax.Array | npt.NDArray[Any] | np.generic | complex | Sequence[Any]
ArrayLike: TypeAlias = Like[Any]

_set_data = NDArray.__dict__["data"].__set__


def wrap(data: Any) -> NDArray:
    """An `NDArray` around `data`, unchecked. Pickles name this function, so it must stay here."""
    x: NDArray = object.__new__(NDArray)
    _set_data(x, data)
    return x


def raw(x: ArrayLike) -> jax.Array:
    """`x` as a bare JAX array. Python scalars stay weakly typed, and 64-bit values must fit."""
    check_not_forked()
    value = operand(x)
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def operand(x: Any, copy: bool = True) -> Any:
    """`x` as something that `jit` takes unharmed: a JAX or NumPy array, or a Python scalar.

    JAX reads host memory after a call has returned, so the caller's is copied. Only code that
    looks at the values and keeps nothing may pass `copy=False`.
    """
    if isinstance(x, NDArray):
        return x.data
    if type(x) in (bool, int, float, complex):
        if not abs(x) < 2**31:
            narrow(np.asarray(x))
        return x
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, list | tuple):
        leaves = jax.tree.leaves(x)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return jnp.asarray(jax.tree.map(operand, x))
    elif x is None or isinstance(x, str | bytes | dict | set):
        raise TypeError(f"expected an array, got {type(x).__name__} {x!r:.60}")
    elif isinstance(x, np.ma.MaskedArray):
        raise TypeError("a NumPy masked array would lose its mask: use jnd.Masked(x.data, x.mask)")
    elif hasattr(x, "__jax_array__"):
        return x.__jax_array__()
    values = to_numpy(x)
    if values.dtype == object and values.ndim == 0 and not isinstance(x, int):
        raise TypeError(f"expected an array, got {type(x).__name__}")
    narrowed = narrow(values)
    return values.copy() if copy and narrowed is values else narrowed


def unwrapped(tree: Any) -> Any:
    """A pytree with each `NDArray` as its bare array."""

    def is_array(x: Any) -> bool:
        return isinstance(x, NDArray)

    return jax.tree.map(lambda x: x.data if is_array(x) else x, tree, is_leaf=is_array)


def readable(x: Any) -> Any:
    """Under `jax.disable_jit()`, the value of an array that is being differentiated. Else `x`."""
    is_debugged = isinstance(x, jax.core.Tracer) and jax.config.values["jax_disable_jit"]
    return jax.lax.stop_gradient(x) if is_debugged else x


def _on_host(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(map(_on_host, x))
    return np.asarray(x) if isinstance(x, NDArray) else x


def _unflatten(_: None, leaves: Any) -> NDArray:
    # `tree.map` with a jnd op, and `jax.hessian`, hand back a leaf that is already wrapped.
    (leaf,) = leaves
    return leaf if isinstance(leaf, NDArray) else wrap(leaf)


_DATA = jax.tree_util.GetAttrKey("data")

# No aux data: a rank or dtype kept there would go stale under `vmap` and `tree.map`.
jax.tree_util.register_pytree_with_keys(
    NDArray,
    lambda x: (((_DATA, x.data),), None),
    _unflatten,
    lambda x: ((x.data,), None),
)
register_export(NDArray, "jnd.NDArray")


def restore(target: NDArray, state: Any) -> NDArray:
    """What `flax.serialization` saved of an array like `target`."""
    if not isinstance(state, np.ndarray | np.generic | jax.Array | NDArray):
        return wrap(state)
    expected = getattr(target.data, "shape", state.shape)
    if state.shape != expected:
        raise ValueError(f"expected an array of shape {expected}, but {state.shape} was saved")
    return NDArray(state)


register_node(NDArray, lambda x: x.data, restore)
