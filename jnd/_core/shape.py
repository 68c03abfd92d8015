"""The shape of an array."""

import math
from typing import SupportsIndex, overload


class Shape(tuple[int, ...]):
    """The lengths of an array's axes: a tuple, with methods that return changed copies.

    >>> jnd.Shape((2, 3)).append(4).strides
    (12, 4, 1)
    """

    __slots__ = ()

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self)

    @property
    def strides(self) -> tuple[int, ...]:
        """Row-major strides, counted in elements."""
        return tuple(math.prod(self[i + 1 :]) for i in range(len(self)))

    def insert(self, i: int, n: int) -> "Shape":
        """Add an axis of length `n`, which becomes axis `i` of the result."""
        if n < 0:
            raise ValueError(f"Shape.insert: a length cannot be negative, got n={n}")
        i = self._position("insert", i, len(self) + 1)
        return Shape((*self[:i], n, *self[i:]))

    def delete(self, i: int) -> "Shape":
        """Drop axis `i`."""
        i = self._position("delete", i, len(self))
        return Shape((*self[:i], *self[i + 1 :]))

    def append(self, n: int) -> "Shape":
        """Add a last axis of length `n`."""
        return self.insert(len(self), n)

    def reversed(self) -> "Shape":
        """The axes in the opposite order."""
        return self[::-1]

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> "Shape": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "int | Shape":
        if isinstance(index, slice):
            return Shape(super().__getitem__(index))
        return super().__getitem__(index)

    def _position(self, method: str, i: int, count: int) -> int:
        if not -count <= i < count:
            raise IndexError(f"Shape.{method}: i={i} is out of range for shape {self}")
        return i % count
