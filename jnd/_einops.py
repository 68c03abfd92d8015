"""Lets einops take an `NDArray`. It finds its backends among the subclasses of its base class."""

from typing import Any

from einops._backends import AbstractBackend

from jnd._core.array import NDArray
from jnd._ops import creation, products, reduction, shaping, structure


class JndBackend(AbstractBackend):
    """The steps that einops needs, where `NDArray` has no method for them."""

    framework_name = "jnd"

    arange = staticmethod(creation.arange)
    add_axis = staticmethod(shaping.unsqueeze)
    einsum = staticmethod(products.einsum)
    tile = staticmethod(structure.tile)
    transpose = staticmethod(shaping.permute_dims)

    def is_appropriate_type(self, tensor: Any) -> bool:
        return isinstance(tensor, NDArray)

    def is_float_type(self, x: NDArray) -> bool:
        return x.dtype.kind not in "biu"

    def concat(self, tensors: list[NDArray], axis: int) -> NDArray:
        return structure.concat(tensors, axis)

    def stack_on_zeroth_dimension(self, tensors: list[NDArray]) -> NDArray:
        return structure.stack(tensors)

    def reduce(self, x: NDArray, operation: str, axes: tuple[int, ...]) -> Any:
        return getattr(reduction, operation)(x, axes)
