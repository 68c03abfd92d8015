"""Arrays with hidden elements."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import ArrayLike, NDArray, restore, wrap
from jnd._core.dtypes import DType, DTypeLike, is_floating
from jnd._core.errors import naming
from jnd._core.serialization import register_export, register_node
from jnd._core.shape import Shape
from jnd._ops import activation, creation, dtypes, elementwise, indexing, reduction, shaping
from jnd._ops.elementwise import where
from jnd._ops.numerics import widened
from jnd._ops.reduction import Axes


def _following(f: Callable[..., NDArray]) -> Callable[..., "Masked"]:
    """A method that moves data and mask alike."""

    def method(self: "Masked", *args: Any, **kwargs: Any) -> "Masked":
        return _pair(f(self.data, *args, **kwargs), f(self.mask, *args, **kwargs))

    method.__doc__ = f.__doc__.partition("\n")[0] if f.__doc__ else None
    return method


def _operator(
    f: Callable[[Any, Any], NDArray], reflected: bool = False
) -> Callable[[Any, Any], "Masked"]:
    """An operator whose result is hidden wherever an operand is."""

    def method(self: "Masked", other: Any) -> "Masked":
        mask = self.mask | other.mask if isinstance(other, Masked) else self.mask

        def harmless(x: Any) -> Any:
            # What is hidden becomes 1 beforehand, so that it cannot spoil a gradient.
            if isinstance(x, int | float | complex):
                return x
            return where(mask, True, x.data if isinstance(x, Masked) else x)

        a, b = harmless(self), harmless(other)
        return Masked(f(b, a) if reflected else f(a, b), mask)

    return method


class Masked:
    """An array and a boolean mask in which True hides an element, as in `numpy.ma`. A pytree.

    The mask follows indexing, reshaping, arithmetic and copies. Reductions skip what is hidden and
    return plain arrays. Nothing under the mask, not even NaN, reaches a value or a gradient.

    Args:
        data: The array.
        mask: Booleans that broadcast to it.

    >>> jnd.Masked([1.0, jnd.nan, 3.0], [False, True, False]).mean().item()
    2.0
    """

    __slots__ = ("data", "mask")
    __array_priority__ = 300  # Higher than NDArray's, so that `x + masked` is masked.
    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]  # `==` is elementwise.

    data: NDArray
    mask: NDArray

    def __init__(self, data: ArrayLike, mask: ArrayLike) -> None:
        values, flags = creation.asarray(data), creation.asarray(mask).data
        if flags.dtype.kind not in "biu":
            raise TypeError(f"Masked: mask must hold booleans, got dtype {flags.dtype}")
        try:
            hidden = jnp.broadcast_to(flags.astype(bool), values.shape)
        except ValueError:
            raise ValueError(
                f"Masked: mask of shape {flags.shape} does not fit data of shape {values.shape}"
            ) from None
        _fill(self, values, wrap(hidden))

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self.data.shape

    @property
    def rank(self) -> int:
        """The number of axes."""
        return self.data.rank

    ndim = rank

    @property
    def size(self) -> int:
        """The number of elements, hidden or not."""
        return self.data.size

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.data.dtype

    @property
    def T(self) -> "Masked":
        """The array with its axes reversed."""
        return self.transpose()

    def filled(self, value: ArrayLike = 0) -> NDArray:
        """A plain array with `value` in place of what is hidden."""
        return where(self.mask, indexing.storable("value", value, self.dtype), self.data)

    def astype(self, dtype: DTypeLike) -> "Masked":
        """The data cast to `dtype`, under the same mask."""
        return _pair(dtypes.astype(self.data, dtype), self.mask)

    @naming
    def count(self, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
        """How many elements are visible."""
        return reduction.sum(~self.mask, axis, keepdims=keepdims)

    @naming
    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
        """The sum of what is visible; 0 where nothing is."""
        return reduction.sum(self.filled(), axis, keepdims=keepdims)

    @naming
    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
        """The mean of what is visible; NaN where nothing is."""
        wide = self._widened()
        mean = _ratio(wide.sum(axis, keepdims=keepdims), self.count(axis, keepdims=keepdims))
        return dtypes.astype(mean, dtypes.result_type(self.dtype, 1.0))

    @naming
    def var(self, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> NDArray:
        """The variance of what is visible; NaN where no more than `correction` elements are."""
        wide = self._widened()
        squares = abs(wide - wide.mean(axis, keepdims=True)) ** 2
        count = self.count(axis, keepdims=keepdims) - correction
        variance = _ratio(squares.sum(axis, keepdims=keepdims), count)
        return dtypes.astype(variance, self.dtype) if is_floating(self.dtype) else variance

    @naming
    def min(self, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
        """The smallest visible element. Where there is none: NaN, or the largest integer."""
        smallest = reduction.min(self.filled(_limits(self.dtype)[1]), axis, keepdims=keepdims)
        return self._or_nan(smallest, axis, keepdims)

    @naming
    def max(self, axis: Axes = None, *, keepdims: bool = False) -> NDArray:
        """The largest visible element. Where there is none: NaN, or the smallest integer."""
        largest = reduction.max(self.filled(_limits(self.dtype)[0]), axis, keepdims=keepdims)
        return self._or_nan(largest, axis, keepdims)

    @naming
    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> NDArray:
        """The first index of the smallest visible element; 0 where there is none."""
        return self._first(self.min(axis, keepdims=True), axis, keepdims)

    @naming
    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> NDArray:
        """The first index of the largest visible element; 0 where there is none."""
        return self._first(self.max(axis, keepdims=True), axis, keepdims)

    @naming
    def softmax(self, axis: int = -1) -> NDArray:
        """The softmax of what is visible along an axis, with 0 for what is hidden."""
        floor = where(reduction.all(self.mask, axis, keepdims=True), 0.0, -np.inf)
        logits = where(self.mask, floor, self.data)
        weights = where(self.mask, 0, activation.softmax(logits, axis))
        return dtypes.astype(weights, dtypes.result_type(self.dtype, 1.0))

    def _widened(self) -> "Masked":
        return _pair(wrap(widened(self.data.data)), self.mask)

    def _or_nan(self, y: NDArray, axis: Axes, keepdims: bool) -> NDArray:
        empty = reduction.all(self.mask, axis, keepdims=keepdims)
        return where(empty, np.nan, y) if is_floating(self.dtype) else y

    def _first(self, best: NDArray, axis: int | None, keepdims: bool) -> NDArray:
        hits = ((self.data == best) | elementwise.isnan(self.data)) & ~self.mask
        return reduction.argmax(hits, axis, keepdims=keepdims)

    copy = _following(creation.array)
    expand = _following(shaping.expand)
    flatten = _following(shaping.flatten)
    permute = _following(shaping.permute)
    reshape = _following(shaping.reshape)
    squeeze = _following(shaping.squeeze)
    transpose = _following(shaping.transpose)
    unsqueeze = _following(shaping.unsqueeze)

    __add__, __radd__ = _operator(elementwise.add), _operator(elementwise.add, True)
    __sub__, __rsub__ = _operator(elementwise.subtract), _operator(elementwise.subtract, True)
    __mul__, __rmul__ = _operator(elementwise.multiply), _operator(elementwise.multiply, True)
    __truediv__ = _operator(elementwise.divide)
    __rtruediv__ = _operator(elementwise.divide, True)
    __floordiv__ = _operator(elementwise.floor_divide)
    __rfloordiv__ = _operator(elementwise.floor_divide, True)
    __mod__, __rmod__ = _operator(elementwise.remainder), _operator(elementwise.remainder, True)
    __pow__, __rpow__ = _operator(elementwise.pow), _operator(elementwise.pow, True)
    __lt__, __le__ = _operator(elementwise.less), _operator(elementwise.less_equal)
    __gt__, __ge__ = _operator(elementwise.greater), _operator(elementwise.greater_equal)
    __eq__ = _operator(elementwise.equal)  # type: ignore[assignment]
    __ne__ = _operator(elementwise.not_equal)  # type: ignore[assignment]

    def __neg__(self) -> "Masked":
        return _pair(-self.data, self.mask)

    def __abs__(self) -> "Masked":
        return _pair(abs(self.filled()), self.mask)

    def __getitem__(self, index: Any) -> "Masked":
        # A traced index out of range reads True, and the NaN that it gives must stay visible.
        return _pair(self.data[index], ~(~self.mask)[index])

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator["Masked"]:
        return map(_pair, self.data, self.mask)

    def __bool__(self) -> bool:
        return bool(self.filled())

    def __repr__(self) -> str:
        return f"Masked(data={self.data!r},\n       mask={self.mask!r})"

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a Masked is immutable: cannot set {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Masked, (self.data, self.mask)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("a Masked would lose its mask here: use its methods, or .filled(value)")


def _fill(x: Masked, data: Any, mask: Any) -> Masked:
    object.__setattr__(x, "data", data)
    object.__setattr__(x, "mask", mask)
    return x


def _pair(data: Any, mask: Any) -> Masked:
    """A `Masked` of these parts, unchecked."""
    return _fill(object.__new__(Masked), data, mask)


def _ratio(total: NDArray, count: NDArray) -> NDArray:
    """`total / count`; NaN, with gradient 0, where there is no count."""
    return where(count > 0, total / where(count > 0, count, 1), np.nan)


def _limits(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _restore(target: Masked, state: dict[str, Any]) -> Masked:
    return _pair(restore(target.data, state["data"]), restore(target.mask, state["mask"]))


_DATA, _MASK = map(jax.tree_util.GetAttrKey, ("data", "mask"))
jax.tree_util.register_pytree_with_keys(
    Masked, lambda x: (((_DATA, x.data), (_MASK, x.mask)), None), lambda _, parts: _pair(*parts)
)
register_export(Masked, "jnd.Masked")
register_node(Masked, lambda x: {"data": x.data.data, "mask": x.mask.data}, _restore)
