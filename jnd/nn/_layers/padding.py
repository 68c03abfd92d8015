"""Padding as layers."""

from collections.abc import Sequence
from typing import ClassVar

from jnd._core.array import Like, NDArray, R
from jnd._core.docstrings import documented
from jnd._core.errors import as_int
from jnd.nn import functional as F
from jnd.nn._base.context import Context
from jnd.nn._base.function_layer import Applied
from jnd.nn.functional._arguments import Ints

_PADDING = """
Args:
    padding: One width for every side, or `before, after` for the last axis, then for the one before
        it, and so on. A negative width crops.
    value: What to fill with.

Inputs:
    input: `(N, C, <size>)`, or `(C, <size>)` without a batch.

Returns:
    `(N, C, <out>)`, with each axis longer by its two widths.
"""


class _Pad(Applied):
    _how: ClassVar[tuple[str, int]]
    padding: Ints

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        mode, dims = self._how
        widths = self.padding
        if not isinstance(widths, Sequence):
            widths = (as_int("padding", widths),) * 2 * dims
        return F.pad(x, widths, mode, getattr(self, "value", None))


@documented(_PADDING, dims=1)
class ZeroPad1d(_Pad):
    """Pad the last axis with zeros.

    >>> nn.ZeroPad1d(1)(jnd.ones((2, 3, 4))).shape
    (2, 3, 6)
    """

    _how = "constant", 1


@documented(_PADDING, dims=2)
class ZeroPad2d(_Pad):
    """Pad the last two axes with zeros.

    >>> nn.ZeroPad2d(1)(jnd.ones((2, 3, 4, 4))).shape
    (2, 3, 6, 6)
    """

    _how = "constant", 2


@documented(_PADDING, dims=3)
class ZeroPad3d(_Pad):
    """Pad the last three axes with zeros.

    >>> nn.ZeroPad3d(1)(jnd.ones((2, 3, 4, 4, 4))).shape
    (2, 3, 6, 6, 6)
    """

    _how = "constant", 3


@documented(_PADDING, dims=1)
class ConstantPad1d(_Pad):
    """Pad the last axis with a constant.

    >>> nn.ConstantPad1d(1, value=9.0)(jnd.ones((2, 3, 4))).shape
    (2, 3, 6)
    """

    _how = "constant", 1
    value: float


@documented(_PADDING, dims=2)
class ConstantPad2d(_Pad):
    """Pad the last two axes with a constant.

    >>> nn.ConstantPad2d(1, value=9.0)(jnd.ones((2, 3, 4, 4))).shape
    (2, 3, 6, 6)
    """

    _how = "constant", 2
    value: float


@documented(_PADDING, dims=3)
class ConstantPad3d(_Pad):
    """Pad the last three axes with a constant.

    >>> nn.ConstantPad3d(1, value=9.0)(jnd.ones((2, 3, 4, 4, 4))).shape
    (2, 3, 6, 6, 6)
    """

    _how = "constant", 3
    value: float


@documented(_PADDING, dims=1)
class ReflectionPad1d(_Pad):
    """Pad the last axis by reflection, so that `1 2 3` becomes `2 1 2 3 2`.

    >>> nn.ReflectionPad1d(1)(jnd.ones((2, 3, 4))).shape
    (2, 3, 6)
    """

    _how = "reflect", 1


@documented(_PADDING, dims=2)
class ReflectionPad2d(_Pad):
    """Pad the last two axes by reflection, so that `1 2 3` becomes `2 1 2 3 2`.

    >>> nn.ReflectionPad2d(1)(jnd.ones((2, 3, 4, 4))).shape
    (2, 3, 6, 6)
    """

    _how = "reflect", 2


@documented(_PADDING, dims=3)
class ReflectionPad3d(_Pad):
    """Pad the last three axes by reflection, so that `1 2 3` becomes `2 1 2 3 2`.

    >>> nn.ReflectionPad3d(1)(jnd.ones((2, 3, 4, 4, 4))).shape
    (2, 3, 6, 6, 6)
    """

    _how = "reflect", 3


@documented(_PADDING, dims=1)
class ReplicationPad1d(_Pad):
    """Pad the last axis by repeating the edge, so that `1 2 3` becomes `1 1 2 3 3`.

    >>> nn.ReplicationPad1d(1)(jnd.ones((2, 3, 4))).shape
    (2, 3, 6)
    """

    _how = "replicate", 1


@documented(_PADDING, dims=2)
class ReplicationPad2d(_Pad):
    """Pad the last two axes by repeating the edge, so that `1 2 3` becomes `1 1 2 3 3`.

    >>> nn.ReplicationPad2d(1)(jnd.ones((2, 3, 4, 4))).shape
    (2, 3, 6, 6)
    """

    _how = "replicate", 2


@documented(_PADDING, dims=3)
class ReplicationPad3d(_Pad):
    """Pad the last three axes by repeating the edge, so that `1 2 3` becomes `1 1 2 3 3`.

    >>> nn.ReplicationPad3d(1)(jnd.ones((2, 3, 4, 4, 4))).shape
    (2, 3, 6, 6, 6)
    """

    _how = "replicate", 3


@documented(_PADDING, dims=1)
class CircularPad1d(_Pad):
    """Pad the last axis by wrapping around, so that `1 2 3` becomes `3 1 2 3 1`.

    >>> nn.CircularPad1d(1)(jnd.ones((2, 3, 4))).shape
    (2, 3, 6)
    """

    _how = "circular", 1


@documented(_PADDING, dims=2)
class CircularPad2d(_Pad):
    """Pad the last two axes by wrapping around, so that `1 2 3` becomes `3 1 2 3 1`.

    >>> nn.CircularPad2d(1)(jnd.ones((2, 3, 4, 4))).shape
    (2, 3, 6, 6)
    """

    _how = "circular", 2


@documented(_PADDING, dims=3)
class CircularPad3d(_Pad):
    """Pad the last three axes by wrapping around, so that `1 2 3` becomes `3 1 2 3 1`.

    >>> nn.CircularPad3d(1)(jnd.ones((2, 3, 4, 4, 4))).shape
    (2, 3, 6, 6, 6)
    """

    _how = "circular", 3
