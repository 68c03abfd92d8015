"""Convolutions, normalisation and embeddings."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnd._core.array import NDArray, raw
from jnd.io._programs.aten.run import Run
from jnd.io._programs.aten.table import Function, Kind, aten, define
from jnd.io._programs.aten.tensor import Tensor, bare, held, tensors
from jnd.nn import functional as F


def per_axis(values: Any) -> Any:
    """A window's setting. A list of one number stands for every axis, and of none for no value."""
    if not isinstance(values, list | tuple):
        return values
    return values[0] if len(values) == 1 else tuple(values) or None


def with_lists(f: Function) -> Function:
    """`f`, for settings that come as torch's lists."""
    return lambda *args, **kwargs: f(
        *map(per_axis, args), **{name: per_axis(value) for name, value in kwargs.items()}
    )


@aten("convolution _convolution", Kind.HELD)
def _convolution(input: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups = map(per_axis, settings[:6])
    if transposed:
        transpose = getattr(F, f"conv_transpose{weight.ndim - 2}d")
        return transpose(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(F, f"conv{weight.ndim - 2}d")(
        input, weight, bias, stride, padding, dilation, groups
    )


@aten("_convolution_mode", Kind.HELD)
def _convolution_mode(
    input: Any, weight: Any, bias: Any, stride: Any, padding: str, dilation: Any, groups: int
) -> Any:
    return _convolution(input, weight, bias, stride, padding, dilation, False, 0, groups)


@aten("convolution_backward")
def _convolution_backward(grad: Array, input: Array, weight: Array, sizes: Any, *rest: Any) -> Any:
    *settings, wanted = rest
    bias = jnp.zeros(grad.shape[1], grad.dtype)
    return _pull(lambda *args: _convolution(*args, *settings), grad, (input, weight, bias), wanted)


def _pull(f: Function, grad: Array, inputs: Sequence[Any], wanted: Sequence[bool]) -> Any:
    """What one of torch's `_backward` ops gives: the gradients of `f` that are wanted."""
    gradients = jax.vjp(lambda *args: raw(f(*args)), *inputs)[1](grad)
    return tuple(g if want else None for g, want in zip(gradients, wanted, strict=True))


def _normalise(f: Function, run: Run, x: Tensor, *args: Any) -> Any:
    """Batch or instance norm, with the running statistics updated in their memory."""
    weight, bias, mean, var, training, momentum, eps = args[:7]
    if training and mean is not None and mean.memory.fixed and f is F.batch_norm:
        training = False
    result = f(*held((x, mean, var, weight, bias)), training, momentum, eps)
    if isinstance(result, tuple):
        result, *updated = result
        for tensor, new in zip((mean, var), updated, strict=True):
            if tensor is not None:
                tensor.write(lax.stop_gradient(raw(new)))
                tensor.memory.unread = True  # In this mode, the batch's own statistics are used.
    return tensors(result if run.grad_enabled else lax.stop_gradient(result))


@aten("native_batch_norm _native_batch_norm_legit", Kind.DIRECT)
def _native_batch_norm(run: Run, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """The output, and the batch's mean and inverse deviation, which are empty in inference."""
    *running, training, momentum, eps = rest
    mean, var = running or (None, None)
    y = _normalise(F.batch_norm, run, x, weight, bias, mean, var, training, momentum, eps)
    if not training:
        return y, *tensors([jnp.zeros(0, x.dtype)] * 2)
    return y, *tensors([s.ravel() for s in _statistics(bare(x), [0, *range(2, len(x.shape))], eps)])


@aten("_native_batch_norm_legit_functional", Kind.DIRECT)
def _functional_batch_norm(run: Run, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    copies = tensors(held(rest[:2]))
    copies[0].memory.fixed = rest[0].memory.fixed
    outputs = _native_batch_norm(run, x, weight, bias, *copies, *rest[2:])
    rest[0].memory.unread = rest[1].memory.unread = True
    return *outputs, *copies


@aten("_native_batch_norm_legit_no_training", Kind.DIRECT)
def _inference_batch_norm(run: Run, *args: Any) -> Any:
    return _native_batch_norm(run, *args[:5], False, *args[5:])


@aten("_batch_norm_no_update", Kind.DIRECT)
def _batch_norm_no_update(run: Run, *args: Any) -> Any:
    return *_inference_batch_norm(run, *args), None


def _statistics(x: Array, axes: Sequence[int], eps: float) -> tuple[Array, Array]:
    over = tuple(axes)
    return x.mean(over, keepdims=True), lax.rsqrt(x.var(over, keepdims=True) + eps)


@aten("layer_norm", Kind.HELD)
def _layer_norm(
    input: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: Any = 0
) -> NDArray:
    return F.layer_norm(input, shape, weight, bias, eps)


@aten("native_layer_norm")
def _native_layer_norm(input: Array, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    y = F.layer_norm(input, shape, weight, bias, eps)
    return y, *_statistics(input, range(-len(shape), 0), eps)


@aten("native_layer_norm_backward")
def _layer_norm_backward(grad: Array, input: Array, shape: Any, *rest: Any) -> Any:
    _, rstd, weight, bias, wanted = rest
    over = tuple(range(-len(shape), 0))

    def forward(x: Array, weight: Any, bias: Any) -> Any:
        return _restandardised(x, over, rstd) * (1 if weight is None else weight) + (
            0 if bias is None else bias
        )

    return _pull(forward, grad, (input, weight, bias), wanted)


@aten("native_group_norm_backward")
def _group_norm_backward(grad: Array, input: Array, mean: Array, rstd: Array, *rest: Any) -> Any:
    weight, batch, channels, _, groups, wanted = rest
    weight = jnp.ones(channels, input.dtype) if weight is None else weight

    def forward(x: Array, weight: Array, bias: Array) -> Any:
        y = _restandardised(x.reshape(batch, groups, -1), (2,), rstd[..., None])
        return (y.reshape(batch, channels, -1) * weight[:, None] + bias[:, None]).reshape(x.shape)

    return _pull(forward, grad, (input, weight, jnp.zeros_like(weight)), wanted)


def _restandardised(x: Array, axes: tuple[int, ...], rstd: Array) -> Array:
    """`x` normalised with the `eps` that gave `rstd`, which a backward op is not told."""
    variance = x.var(axes, keepdims=True)
    eps = lax.stop_gradient(rstd**-2 - variance)
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(variance + eps)


@aten("group_norm", Kind.HELD)
def _group_norm(
    input: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: Any = 0
) -> NDArray:
    return F.group_norm(input, groups, weight, bias, eps)


@aten("native_group_norm")
def _native_group_norm(input: Array, weight: Any, bias: Any, *settings: Any) -> Any:
    batch, _, _, groups, eps = settings
    grouped = input.reshape(batch, groups, math.prod(input.shape[1:]) // groups)
    y = F.group_norm(input, groups, weight, bias, eps)
    return y, *(s[..., 0] for s in _statistics(grouped, [2], eps))


@aten("embedding", Kind.HELD)
def _embedding(
    weight: Any, indices: Any, padding_idx: int = -1, by_frequency: bool = False, sparse: Any = 0
) -> NDArray:
    padding = None if padding_idx < 0 else padding_idx
    return F.embedding(indices, weight, padding, scale_grad_by_freq=by_frequency)


@aten("embedding_renorm")
def _embedding_renorm(self: Array, indices: Array, max_norm: float, norm_type: float) -> Array:
    rows = indices.ravel()
    return self.at[rows].set(raw(F.embedding(rows, self, None, max_norm, norm_type)))


@aten("embedding_dense_backward")
def _embedding_backward(grad: Array, indices: Array, rows: int, *settings: Any) -> Any:
    table = jnp.zeros((rows, grad.shape[-1]), grad.dtype)
    return _pull(lambda weight: _embedding(weight, indices, *settings), grad, [table], [True])[0]


@aten("embedding_bag _embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    bags = F.embedding_bag(
        *(indices, weight, offsets),
        scale_grad_by_freq=scale_grad_by_freq,
        mode=("sum", "mean", "max")[mode],
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
        padding_idx=None if padding_idx == -1 else padding_idx,
    )
    return bags, None, None, None  # The others serve only torch's own backward pass.


def backward_of(f: Function) -> Function:
    """The op that takes a gradient and then the arguments of `f`, and gives that of the first."""
    return lambda grad, x, *args: _pull(lambda x: f(x, *args), grad, [x], [True])[0]


for _rank in (1, 2, 3):
    for _name in (f"conv{_rank}d", f"conv_transpose{_rank}d"):
        define({_name: with_lists(getattr(F, _name))}, Kind.HELD)

define({name: getattr(F, name) for name in ("linear", "bilinear", "rms_norm", "glu")}, Kind.HELD)
define(
    {
        "batch_norm": lambda *args: _normalise(F.batch_norm, *args),
        "instance_norm": lambda *args: _normalise(F.instance_norm, *args),
    },
    Kind.DIRECT,
)
