"""Weights of 8 or 4 bits, and products with them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._core.array import NDArray, raw
from jnd._core.dtypes import DType
from jnd._core.host import to_numpy
from jnd._core.shape import Shape
from jnd._kernels import native, product
from jnd._kernels.dispatch import Arrays, ByPosition
from jnd._kernels.packed import PANEL, PackedWeight
from jnd._kernels.transforms import OwnRules, Positions

# The inputs that share a scale.
BLOCK = 32
STORED_ENDS = ("", "_scales", "_layout")
# That of the layout in files.
_VERSION = 1
# The elements that are rounded at once, so that a large weight needs little memory beside it.
_PIECE = 1 << 18


@dataclasses.dataclass(frozen=True)
class Layout:
    """What the arrays of a `QuantizedWeight` stand for."""

    bits: int
    outputs: int
    inputs: int
    dtype: DType

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of the codes and of the scales."""
        tiles = -(-self.outputs // PANEL), -(-self.inputs // BLOCK)
        return (*tiles, PANEL * BLOCK * self.bits // 8), (*tiles, PANEL)


class QuantizedWeight(PackedWeight):
    """An `(out, in)` weight in tiles of 16 outputs by 32 inputs. Files hold it just so.

    `panels` is uint8. A tile's bytes are `(8, 16, 4)`: code `4 * i + k` of output `j` is at
    `[i, j, k]`. With 4 bits they are `(4, 16, 4)`, and the last 16 codes are in the upper halves.
    `scales` is uint16, the bits of a bfloat16 for each output of a tile, and a weight is
    `(code - 2 ** (bits - 1)) * scale`.
    """

    __slots__ = ("layout", "scales")

    layout: Layout
    scales: Any

    def __init__(self, layout: Layout, panels: Any, scales: Any) -> None:
        super().__init__(layout.outputs, panels)
        object.__setattr__(self, "layout", layout)
        object.__setattr__(self, "scales", scales)

    @property
    def shape(self) -> Shape:
        return Shape((*self.panels.shape[:-3], self.outputs, self.layout.inputs))

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def nbytes(self) -> int:
        return int(self.panels.size + 2 * self.scales.size)

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedWeight, (self.layout, self.panels, self.scales)

    def stored(self) -> dict[str, Any]:
        """Its entries in a state dict, by the ends of their keys."""
        layout = np.array([_VERSION, self.layout.bits, self.outputs, self.layout.inputs], np.int32)
        return dict(zip(STORED_ENDS, (self.panels, self.scales, jnp.asarray(layout)), strict=True))

    def unpacked(self) -> jax.Array:
        return _widened(self.layout, self.panels, self.scales).astype(self.dtype)

    def linear(self, x: jax.Array, bias: jax.Array | None) -> jax.Array:
        (y,) = QuantizedProduct(self.layout)(x, self.panels, self.scales)
        return y if bias is None else y + lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)

    def rows(self, index: jax.Array) -> jax.Array:
        panel, lane = divmod(index.clip(0, self.outputs - 1), PANEL)
        codes = self.panels.reshape(*self.panels.shape[:2], -1, PANEL, 4)[panel, :, :, lane]
        return _rows(self.layout, codes, self.scales[panel, :, lane]).astype(self.dtype)


def quantized(x: jax.Array, bits: int) -> QuantizedWeight:
    """`x`, `(..., out, in)`, rounded to this many bits."""
    layout = Layout(bits, x.shape[-2], x.shape[-1], np.dtype(x.dtype))
    panels, scales, is_finite = _rounded(x, layout)
    if not isinstance(is_finite, jax.core.Tracer) and not is_finite:
        raise ValueError("it has a NaN or an infinity, or values too large to quantise")
    return QuantizedWeight(layout, panels, scales)


def from_stored(entries: dict[str, Any], shape: tuple[int, ...], dtype: DType) -> QuantizedWeight:
    """The inverse of `stored`, for the place of an array of this shape and dtype."""
    version, *rest = np.ravel(to_numpy(entries["_layout"])).tolist() or [None]
    if version != _VERSION:
        raise ValueError(
            f"it is quantised in layout {version}, and this jnd reads {_VERSION}: upgrade jnd"
        )
    if rest not in ([4, *shape[-2:]], [8, *shape[-2:]]) or len(shape) < 2:
        raise ValueError(f"the model has shape {shape}, but the bits and the shape are {rest}")
    layout = Layout(rest[0], shape[-2], shape[-1], np.dtype(dtype))
    parts = [raw(entries[end]) for end in STORED_ENDS[:2]]
    for x, tiles, kind in zip(parts, layout.shapes(), ("uint8", "uint16"), strict=True):
        if (x.shape, x.dtype.name) != ((*shape[:-2], *tiles), kind):
            raise ValueError(f"its quantised form is damaged: a part is {x.dtype} {x.shape}")
    return QuantizedWeight(layout, *parts)


@functools.partial(jax.jit, static_argnums=1)
def _rounded(x: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array, jax.Array]:
    def of_panel(rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        blocks = rows.astype(jnp.float32).reshape(PANEL, -1, BLOCK).swapaxes(0, 1)
        codes, scales = (_to_4_bits if layout.bits == 4 else _to_8_bits)(blocks)
        codes = codes.reshape(len(blocks), PANEL, -1, 4).swapaxes(1, 2).reshape(len(blocks), -1)
        is_finite = jnp.isfinite(blocks).all() & jnp.isfinite(scales).all()
        return codes, scales[..., 0].astype(jnp.bfloat16).view(jnp.uint16), is_finite

    ends = [(0, -layout.outputs % PANEL), (0, -layout.inputs % BLOCK)]
    whole = jnp.pad(lax.stop_gradient(x), [(0, 0)] * (x.ndim - 2) + ends)
    panels = whole.reshape(-1, PANEL, whole.shape[-1])
    most = min(max(_PIECE // panels[0].size, 1), len(panels))
    count = next(n for n in range(most, 0, -1) if len(panels) % n == 0)
    codes, scales, is_finite = lax.map(of_panel, panels, batch_size=count)
    shapes = [(*x.shape[:-2], *shape) for shape in layout.shapes()]
    return codes.reshape(shapes[0]), scales.reshape(shapes[1]), is_finite.all()


def _to_8_bits(blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
    # A little more than is needed, so that the rounded scale still reaches the largest.
    scale = _stored(jnp.abs(blocks).max(-1, keepdims=True) * (1.004 / 127))
    codes = jnp.round(blocks / jnp.where(scale == 0, 1, scale)).clip(-127, 127) + 128
    return codes.astype(jnp.uint8), scale


def _to_4_bits(blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The best of a few scales. Large weights count for more, since they matter more to a model."""
    total = functools.partial(jnp.sum, axis=-1, keepdims=True)
    low, high = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)
    # The codes reach further below zero, so the largest weight goes there.
    top = jnp.where(high > -low, high, low)
    units = blocks / jnp.where(top == 0, 1, -top)
    shares = jnp.abs(units) + jnp.sqrt(total(units * units) / BLOCK)
    best, step = jnp.zeros_like(top), jnp.ones_like(top)
    for reach in (8, 7, 7.5, 8.5):
        codes = jnp.round(units * reach).clip(-8, 7)
        along, square = total(shares * codes * units), total(shares * codes * codes).clip(1e-9)
        step = jnp.where(along * along / square > best, along / square, step)
        best = jnp.maximum(along * along / square, best)
    scale = _stored(step * -top)
    codes = jnp.round(blocks / jnp.where(scale == 0, 1, scale)).clip(-8, 7) + 8
    first, last = jnp.split(codes.astype(jnp.uint8), 2, -1)
    return first | last << 4, scale


def _stored(x: jax.Array) -> jax.Array:
    """Rounded to bfloat16. XLA may skip a pair of casts."""
    return lax.reduce_precision(x, 8, 7)


def _rows(layout: Layout, codes: jax.Array, scales: jax.Array) -> jax.Array:
    """Float32 rows, from `(..., blocks, words, 4)` codes and `(..., blocks)` scales."""
    codes = lax.collapse(codes, codes.ndim - 2)
    if layout.bits == 4:
        codes = jnp.concatenate([codes & 15, codes >> 4], -1)
    factors = scales.view(jnp.bfloat16).astype(jnp.float32)[..., None]
    blocks = (codes.astype(jnp.float32) - 2 ** (layout.bits - 1)) * factors
    return lax.collapse(blocks, blocks.ndim - 2)[..., : layout.inputs]


def _widened(layout: Layout, panels: jax.Array, scales: jax.Array) -> jax.Array:
    tiles = panels.shape[:-1]
    codes = jnp.moveaxis(panels.reshape(*tiles, -1, PANEL, 4), -2, -4)
    rows = _rows(layout, codes, scales.mT)
    return lax.collapse(rows, rows.ndim - 3, rows.ndim - 1)[..., : layout.outputs, :]


@dataclasses.dataclass(frozen=True)
class QuantizedProduct(OwnRules):
    """`x @ weight.T`, or `x @ weight` if `backwards`, from `x` and a weight's two arrays.

    It is a kernel so that no gradient keeps the wide weight. Only a value may round `x`.
    """

    layout: Layout
    backwards: bool = False
    rounds: bool = True

    def plain(self, x: jax.Array, panels: jax.Array, scales: jax.Array) -> Arrays:
        if all(isinstance(n, int) and n for n in x.shape):
            # This never holds. Without it, XLA would widen each weight early and once, to keep.
            first = lax.stop_gradient(x[(0,) * x.ndim])
            scales = scales ^ (first > jnp.abs(first)).astype(scales.dtype)
            panels = panels ^ (first > jnp.abs(first)).astype(panels.dtype)
        weight = _widened(self.layout, panels, scales).astype(x.dtype)
        return [product.linear(x, weight.T if self.backwards else weight)]

    def abstract(self, x: jax.Array, *_: jax.Array) -> Arrays:
        length = self.layout.inputs if self.backwards else self.layout.outputs
        return [jnp.broadcast_to(x.sum(-1, keepdims=True), (*x.shape[:-1], length))]

    def native(
        self, x: jax.Array, panels: jax.Array, scales: jax.Array, **epilogue: Any
    ) -> Arrays | None:
        layout = self.layout
        if not native.suits(native.ELEMENT_WORK * layout.outputs * layout.inputs, x):
            return None
        weight = {"codes": panels, "scales": scales, "bits": layout.bits}
        rows = x.reshape(-1, x.shape[-1])
        if self.rounds and not native.is_exact():
            y = native.shaped((len(rows), layout.outputs), x.dtype)
            epilogue = native.NO_EPILOGUE | {"scale": None, "bias": None} | epilogue
            (y,) = native.call("quantized_product", {"y": y}, x=rows, **weight, **epilogue)
            return [y.reshape(*x.shape[:-1], -1)]
        # As in `plain`, the weight waits for `x`.
        wide = native.shaped((panels.shape[1] * BLOCK, len(panels) * PANEL))
        (wide,) = native.call("widen", {"y": wide}, **weight, after=rows)
        y = native.shaped(
            (1, len(rows), layout.inputs if self.backwards else layout.outputs), x.dtype
        )
        wide = wide[None, : layout.inputs, : layout.outputs]
        epilogue = {"a_transposed": False, "b_transposed": self.backwards, "bias": None} | epilogue
        y = product.multiply(rows[None], wide, y, exact=False, **epilogue)
        return [y.reshape(*x.shape[:-1], -1)]

    def tangent(self, operands: Arrays, tangents: ByPosition) -> jax.Array:
        return dataclasses.replace(self, rounds=False)(tangents[0], *operands[1:])[0]

    def transposed(self, operands: Arrays, cotangent: jax.Array, wanted: Positions) -> ByPosition:
        other = QuantizedProduct(self.layout, not self.backwards, rounds=False)
        return {0: other(cotangent, *operands[1:])[0]}

    def mapped(self, operands: Arrays, axes: Sequence[int | None]) -> Arrays | None:
        return None if 0 in axes[1:] else self(*operands)


_KEYS = jax.tree_util.GetAttrKey("panels"), jax.tree_util.GetAttrKey("scales")

jax.tree_util.register_pytree_with_keys(
    QuantizedWeight,
    lambda w: (tuple(zip(_KEYS, (w.panels, w.scales), strict=True)), w.layout),
    lambda layout, leaves: QuantizedWeight(
        layout, *(x.data if isinstance(x, NDArray) else x for x in leaves)
    ),
    lambda w: ((w.panels, w.scales), w.layout),
)
