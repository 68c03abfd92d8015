"""Padding as layers. `padding` is one width for every side, or widths in the order of `F.pad`."""

from collections.abc import Sequence
from typing import ClassVar

from jnd._core.array import Like, NDArray, R
from jnd._core.errors import as_int
from jnd.nn import functional as F
from jnd.nn._base.context import Context
from jnd.nn._base.function_layer import Applied
from jnd.nn.functional._arguments import Ints


class _Pad(Applied):
    _how: ClassVar[tuple[str, int]]
    padding: Ints

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        mode, dims = self._how
        widths = self.padding
        if not isinstance(widths, Sequence):
            widths = (as_int("padding", widths),) * 2 * dims
        return F.pad(x, widths, mode, getattr(self, "value", None))


class ZeroPad1d(_Pad):
    """Pad the last axis with zeros."""

    _how = "constant", 1


class ZeroPad2d(_Pad):
    """Pad the last two axes with zeros."""

    _how = "constant", 2


class ZeroPad3d(_Pad):
    """Pad the last three axes with zeros."""

    _how = "constant", 3


class ConstantPad1d(_Pad):
    """Pad the last axis with `value`."""

    _how = "constant", 1
    value: float


class ConstantPad2d(_Pad):
    """Pad the last two axes with `value`."""

    _how = "constant", 2
    value: float


class ConstantPad3d(_Pad):
    """Pad the last three axes with `value`."""

    _how = "constant", 3
    value: float


class ReflectionPad1d(_Pad):
    """Pad the last axis by reflection."""

    _how = "reflect", 1


class ReflectionPad2d(_Pad):
    """Pad the last two axes by reflection."""

    _how = "reflect", 2


class ReflectionPad3d(_Pad):
    """Pad the last three axes by reflection."""

    _how = "reflect", 3


class ReplicationPad1d(_Pad):
    """Pad the last axis by repeating the edge."""

    _how = "replicate", 1


class ReplicationPad2d(_Pad):
    """Pad the last two axes by repeating the edge."""

    _how = "replicate", 2


class ReplicationPad3d(_Pad):
    """Pad the last three axes by repeating the edge."""

    _how = "replicate", 3


class CircularPad1d(_Pad):
    """Pad the last axis by wrapping around."""

    _how = "circular", 1


class CircularPad2d(_Pad):
    """Pad the last two axes by wrapping around."""

    _how = "circular", 2


class CircularPad3d(_Pad):
    """Pad the last three axes by wrapping around."""

    _how = "circular", 3
