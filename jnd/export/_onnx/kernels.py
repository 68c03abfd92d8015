"""jnd's kernels and activations as ONNX's own ops, which runtimes have kernels for in turn."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jnd._core.dtypes import enable_x64
from jnd._core.jaxprs import all_equations
from jnd._kernels.activation import Activation
from jnd._kernels.attention import Attention
from jnd._kernels.convolution import Conv, InputGradient
from jnd._kernels.dispatch import Arrays, Kernel, as_called
from jnd._kernels.norm import ChannelNorm, RowNorm, StoredNorm
from jnd._kernels.packed import PANEL
from jnd._kernels.pool import MaxPool, SumPool
from jnd._kernels.quantized import BLOCK, Layout, QuantizedProduct
from jnd._kernels.recurrent import Recurrence
from jnd._kernels.transforms import Mapped
from jnd.export._onnx import windows
from jnd.export._onnx.node import node, nodes

__all__ = ["BLOCK", "blocks_of", "named", "narrow", "recurrence", "tracing_rules", "written"]

_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "relu": lambda x: node("Relu", x.shape, x),
    "relu6": lambda x: node("Clip", x.shape, x, *(jnp.zeros((), x.dtype) + n for n in (0, 6))),
    "gelu": lambda x: node("Gelu", x.shape, x),
    "gelu_tanh": lambda x: node("Gelu", x.shape, x, approximate="tanh"),
    "hardswish": lambda x: node("HardSwish", x.shape, x),
}
# ONNX's op, its order of torch's gates, and its further attributes.
_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "tanh": ("RNN", [0], {}),
    "relu": ("RNN", [0], {"activations": ("Relu",)}),
}
# For the kernels that take each sample alone, the batch axis of the operands that have one.
_BATCH_AXES: dict[type, dict[int, int]] = {
    **{kind: {0: 0} for kind in (Conv, InputGradient, MaxPool, SumPool, StoredNorm)},
    Attention: {0: 0, 1: 0, 2: 0, 4: 0},
    Recurrence: {0: 1, 1: 0, 2: 0, 5: 1},
}


@contextlib.contextmanager
def tracing_rules(is_wide: bool) -> Iterator[None]:
    """The settings for tracing a rule, whose operands may have 64 bits."""
    with as_called(None), enable_x64(True) if is_wide else contextlib.nullcontext():
        yield


def named(call: JaxprEqn) -> Callable[..., Any] | None:
    """The rule for a call of one of jnd's ops, if it has one."""
    package, _, name = str(call.params.get("name")).partition(".")
    ends: list[Any] = [*call.invars, *call.outvars]
    types = [(var.aval.shape, var.aval.dtype) for var in ends]
    if package != "jnd" or len(types) != 2 or types[0] != types[1]:
        return None
    if not (types[0][0] and jnp.issubdtype(types[0][1], jnp.floating)):
        return None
    if name in ("softmax", "log_softmax"):
        (axis,) = next(e.params["axes"] for e in all_equations([call]) if "axes" in e.params)
        return lambda x: node(name.title().replace("_", ""), x.shape, x, axis=axis)
    return _ACTIVATIONS.get(name)


def written(kernel: Kernel, known: Sequence[Any], *operands: jax.Array) -> Arrays:
    """The kernel's outputs. `known` has the values of those operands that are constants."""
    x, *rest = operands
    match kernel:
        case Conv(window, groups):
            return [windows.convolve(x, rest[0], [*rest, None][1], window, groups)]
        case InputGradient(window, groups, lengths):
            bias = [*rest, None][1]
            return [windows.convolve_transposed(x, rest[0], bias, window, groups, lengths)]
        case MaxPool(window) | SumPool(window):
            return [windows.pool("max" if isinstance(kernel, MaxPool) else "sum", x, window)]
        case Activation(name) if name in _ACTIVATIONS:
            return [_ACTIVATIONS[name](x)]
        case RowNorm() | StoredNorm() | ChannelNorm():
            return _norm(kernel, x, *(each.astype(x.dtype) for each in rest))
        case Attention():
            return [_attention(kernel, known[3], *operands), *kernel.abstract(*operands)[1:]]
        case Recurrence():
            return recurrence(kernel, [x, jnp.eye(x.shape[-1], dtype=x.dtype)], *rest)
        case Mapped(inner, axes) if (
            not any(axis == 0 for axis in axes[1:]) and type(inner) is RowNorm
        ):
            return inner(*operands)
        case Mapped(inner, axes):
            return _as_one_batch(inner, axes, operands) or kernel.plain(*operands)
    return kernel.plain(*operands)


def _as_one_batch(kernel: Kernel, axes: Any, operands: Arrays) -> Arrays | None:
    """A kernel under `vmap`, with the mapped axis joined to its batch."""
    is_by_sample = isinstance(kernel, ChannelNorm) and kernel.groups
    batch_axes = {0: 0} if is_by_sample else _BATCH_AXES.get(type(kernel), {})
    if any(axis == 0 and i not in batch_axes for i, axis in enumerate(axes)):
        return None
    count, first = operands[axes.index(0)].shape[0], batch_axes[0]
    batch = operands[0].shape[first + (axes[0] == 0)]

    def joined(i: int, x: jax.Array) -> jax.Array:
        at = batch_axes[i]
        x = jnp.expand_dims(x, at) if axes[i] is None else jnp.moveaxis(x, 0, at)
        x = jnp.broadcast_to(x, (*x.shape[:at], count, batch, *x.shape[at + 2 :]))
        return lax.collapse(x, at, at + 2)

    outputs = kernel(*(joined(i, x) if i in batch_axes else x for i, x in enumerate(operands)))
    split = (y.reshape(*y.shape[:first], count, batch, *y.shape[first + 1 :]) for y in outputs)
    return [jnp.moveaxis(y, first, 0) for y in split]


def _norm(kernel: RowNorm | StoredNorm | ChannelNorm, x: jax.Array, *vectors: jax.Array) -> Arrays:
    op = functools.partial(node, epsilon=float(kernel.eps))
    *statistics, weight, bias = vectors
    if isinstance(kernel, StoredNorm):
        return [op("BatchNormalization", x.shape, x, weight, bias, *statistics)]
    if isinstance(kernel, RowNorm) and kernel.centred:
        return [op("LayerNormalization", x.shape, x, weight, bias, axis=-weight.ndim)]
    if isinstance(kernel, RowNorm):
        return [op("RMSNormalization", x.shape, x, weight, axis=-weight.ndim) + bias]
    y, *statistics = kernel.plain(x, weight, bias)
    if kernel.groups == x.shape[1] and x.ndim > 2:
        y = op("InstanceNormalization", x.shape, x, weight, bias)
    elif kernel.groups:
        y = op("GroupNormalization", x.shape, x, weight, bias, num_groups=kernel.groups)
    return [y, *statistics]


def _attention(kernel: Attention, factor: Any, *operands: jax.Array) -> Any:
    q, k, v, scale, *masks = operands
    if factor is None or factor <= 0:
        q, factor = q * scale.astype(q.dtype), 1
    # ONNX Runtime broadcasts a mask only over the batch and the heads.
    masks = [jnp.broadcast_to(m, (*m.shape[:2], q.shape[2], k.shape[2])) for m in masks]
    masks = [m if m.dtype == bool else m.astype(q.dtype) for m in masks]
    settings = {"scale": float(factor), "is_causal": int(kernel.causal)}
    return node("Attention", (*q.shape[:3], v.shape[3]), q, k, v, *masks, **settings)


def recurrence(kernel: Recurrence, factors: Arrays, *operands: jax.Array) -> Arrays:
    """The kernel, for an input's share of the gates that is `x @ weight`, perhaps with a bias."""
    (x, of_input, *shift), (h, c, weight, bias, live, *projection) = factors, operands
    if projection or kernel.keeps:  # ONNX's LSTM has no projection.
        return kernel.plain(sum(shift, x @ of_input), *operands)
    op, order, settings = _CELLS[kernel.cell]

    def gates(array: jax.Array) -> jax.Array:
        parts = jnp.split(array, len(order))
        return jnp.concatenate([parts[i] for i in order])[None]

    biases = [sum((b.reshape(-1) for b in shift), jnp.zeros_like(bias)), bias]
    weights = gates(of_input.T), gates(weight), jnp.concatenate(list(map(gates, biases)), 1)
    first = [h, c] if kernel.cell == "lstm" else [h]
    shapes = [(x.shape[0], 1, *h.shape), *[(1, *h.shape)] * len(first)]
    y, *last = nodes(
        op,
        [(shape, x.dtype) for shape in shapes],
        x,
        *weights,
        lengths := live.sum(0, jnp.int32),
        *(each[None] for each in first),
        hidden_size=h.shape[1],
        direction="reverse" if kernel.reverse else "forward",
        **settings,
    )
    last = [jnp.where(lengths[:, None] > 0, new, old) for new, old in zip(last, first, strict=True)]
    y = jnp.where(live[..., None], y[:, 0], h[None] if kernel.reverse else last[0])
    # ONNX gives only the last `c`, and no layer reads another.
    return [y, jnp.broadcast_to([*last, c][1], (x.shape[0], *c.shape))]


def blocks_of(layout: Layout, panels: Any, scales: Any) -> tuple[Any, Any]:
    """A quantised weight's signed codes, `(in, out)`, and float32 scales, `(in / 32, out)`."""
    codes = panels.reshape(*panels.shape[:2], -1, PANEL, 4).transpose(1, 2, 4, 0, 3)
    if layout.bits == 4:
        codes = np.concatenate([codes & 15, codes >> 4], 1)
    codes = codes.reshape(-1, len(panels) * PANEL)[: layout.inputs, : layout.outputs]
    signed = (codes.astype(np.int16) - 2 ** (layout.bits - 1)).astype(f"int{layout.bits}")
    factors = scales.view(jnp.bfloat16).swapaxes(0, 1).reshape(-1, len(panels) * PANEL)
    return signed, factors[:, : layout.outputs].astype(np.float32)


def narrow(kernel: QuantizedProduct, x: jax.Array, weight: jax.Array) -> jax.Array:
    """The product with a weight from `blocks_of`."""
    return (x @ (weight.T if kernel.backwards else weight)).astype(x.dtype)
