"""A convolution's weights together with their packed forms."""

from typing import Any

import jax

from jnd._core.array import NDArray
from jnd._core.serialization import register_node
from jnd._kernels.conv import Packed


class PackedWeight(NDArray):
    """An ordinary array to every op but the convolutions, which read `packed` on a CPU."""

    __slots__ = ("packed",)
    packed: Packed

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return with_packed, (self.data, self.packed)


def with_packed(data: Any, packed: Any) -> PackedWeight:
    """A `PackedWeight`, unchecked. Pickles name this function, so it must stay here."""
    weight = object.__new__(PackedWeight)
    object.__setattr__(weight, "data", data)
    object.__setattr__(weight, "packed", packed)
    return weight


_DATA, _PACKED = map(jax.tree_util.GetAttrKey, ("data", "packed"))
jax.tree_util.register_pytree_with_keys(
    PackedWeight,
    lambda w: (((_DATA, w.data), (_PACKED, w.packed)), None),
    lambda _, leaves: with_packed(*leaves),
    lambda w: ((w.data, w.packed), None),
)
# Only the weights are stored. They come back unpacked, which is slower but never stale.
register_node(PackedWeight, lambda w: w.data, lambda _, state: NDArray(state))
