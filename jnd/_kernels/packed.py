"""A weight in the layout that the native product reads."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import NDArray
from jnd._core.dtypes import DType
from jnd._core.shape import Shape
from jnd._kernels import native, product
from jnd._kernels.dispatch import Arrays
from jnd._kernels.transforms import Composite

# The outputs in a panel: `kPanel` in product.h.
PANEL = 16


class PackedWeight(NDArray):
    """An `(out, in)` weight whose one leaf is `panels`, `(out / 16, in / n, 16, n)`.

    `n` elements make 32 bits, so each cache line has the next terms of 16 outputs. The layout is
    the same on every processor. `F.linear` and `F.embedding` read it as it is, and to all other
    code it is the plain array.
    """

    __slots__ = ("outputs", "panels")

    outputs: int
    panels: Any

    def __init__(self, outputs: int, panels: Any) -> None:
        object.__setattr__(self, "outputs", outputs)
        object.__setattr__(self, "panels", panels)

    @property
    def data(self) -> Any:  # type: ignore[override]
        """The plain array, which is made anew each time."""
        if isinstance(self.panels, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(self.shape, self.dtype)
        return self.unpacked()

    @property
    def shape(self) -> Shape:
        *mapped, _, words, _, terms = self.panels.shape
        return Shape((*mapped, self.outputs, words * terms))

    @property
    def dtype(self) -> DType:
        dtype: DType = np.dtype(self.panels.dtype)
        return dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedWeight, (self.outputs, self.panels)

    def unpacked(self) -> jax.Array:
        """The plain array."""
        return _unpacked(self.panels, self.outputs)

    def linear(self, x: jax.Array, bias: jax.Array | None) -> jax.Array:
        """`x @ self.T + bias`."""
        return PackedLinear(self.outputs)(x, self.panels, *([] if bias is None else [bias]))[0]

    def rows(self, index: jax.Array) -> jax.Array:
        """`self[index]`, with the indices clipped to the range."""
        index = index.clip(0, self.outputs - 1)
        picked: jax.Array = self.panels[index // PANEL, :, index % PANEL]
        return picked.reshape(*index.shape, self.shape[-1])


def packed(weight: NDArray) -> NDArray:
    """`weight` packed, if the native product would then read it. Otherwise `weight` itself."""
    if isinstance(weight, PackedWeight) or weight.ndim != 2 or len(weight) < PANEL:
        return weight
    x = weight.data
    is_spread = not isinstance(x, jax.core.Tracer) and len(x.devices()) > 1
    if is_spread or not _has_words(x.dtype, 4 // min(x.itemsize, 4)) or x.shape[1] * x.itemsize % 4:
        return weight
    return (
        PackedWeight(len(x), _panels(x)) if native.suits(product.READ_WORK * x.size, x) else weight
    )


def _has_words(dtype: DType, terms: int) -> bool:
    return (dtype, terms) in ((jnp.float32, 1), (jnp.bfloat16, 2))


@jax.jit
def _panels(x: jax.Array) -> jax.Array:
    terms, x = 4 // x.itemsize, jnp.pad(x, ((0, -len(x) % PANEL), (0, 0)))
    return x.reshape(-1, PANEL, x.shape[1] // terms, terms).swapaxes(1, 2)


def _unpacked(panels: jax.Array, outputs: int) -> jax.Array:
    *mapped, count, words, _, terms = panels.shape
    return panels.swapaxes(-3, -2).reshape(*mapped, count * PANEL, words * terms)[..., :outputs, :]


@dataclasses.dataclass(frozen=True)
class PackedLinear(Composite):
    """Takes the input, a packed weight's panels, and perhaps a bias."""

    outputs: int

    def steps(self, x: jax.Array, panels: jax.Array, bias: Any = None) -> Arrays:
        return [product.linear(x, _unpacked(panels, self.outputs), bias)]

    def native(
        self, x: jax.Array, panels: jax.Array, bias: Any = None, **epilogue: Any
    ) -> Arrays | None:
        vectors = [each for each in (bias, epilogue.get("scale")) if each is not None]
        if not _has_words(panels.dtype, panels.shape[-1]) or any(v.ndim != 1 for v in vectors):
            return None
        if not native.suits(product.READ_WORK * panels.size, x, *vectors):
            return None
        rows = x.reshape(1, -1, x.shape[-1])
        y = native.shaped((*rows.shape[:2], self.outputs), x.dtype)
        layout = {"a_transposed": False, "b_transposed": False, "exact": False}
        y = product.multiply(rows, panels, y, bias=bias, **layout, **epilogue)
        return [y.reshape(*x.shape[:-1], self.outputs)]

    def mapped(self, operands: Arrays, axes: Sequence[int | None]) -> Arrays | None:
        return super().mapped(operands, axes) if 0 in axes[1:] else self(*operands)


_PANELS = jax.tree_util.GetAttrKey("panels")

jax.tree_util.register_pytree_with_keys(
    PackedWeight,
    lambda w: (((_PANELS, w.panels),), w.outputs),
    # `tree.map` with a jnd op hands back a leaf that is wrapped.
    lambda outputs, leaves: PackedWeight(
        outputs, *(x.data if isinstance(x, NDArray) else x for x in leaves)
    ),
    lambda w: ((w.panels,), w.outputs),
)
