"""Copies of models for inference alone."""

from typing import Any

import jax

from jnd._core.array import NDArray
from jnd._core.dtypes import is_floating
from jnd._kernels.conv import pack
from jnd.nn._base.context import Context, call
from jnd.nn._base.layer import Layer
from jnd.nn._base.pytree import children, with_children
from jnd.nn._layers.conv import _Conv, _ConvTranspose
from jnd.nn._tools.editing import map_layers, set_trainable
from jnd.nn.functional._packed import with_packed

_pack = jax.jit(pack, static_argnums=1)


class Frozen(Layer):
    """What `freeze` returns. It has the keys, the paths and the attributes of the model inside."""

    _wrapped = "model"

    def __init__(self, model: Layer) -> None:
        self.model = model

    def __call__(self, *args: Any, ctx: Context | None = None, **kwargs: Any) -> Any:
        if ctx is not None and ctx.training:
            raise RuntimeError(
                "a model from nn.freeze is for inference only. Train the original, in which "
                "nn.set_trainable can hold parts fixed; or call this one with ctx.inference()"
            )
        return call(self.model, args, kwargs, Context.inference())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "model" not in vars(self):
            raise AttributeError(name)
        return getattr(self.model, name)


def freeze(model: Layer) -> Layer:
    """A faster copy of `model` for inference, which `nn.train` refuses. Call it under `jit`.

    On a CPU the weights of each 2-D convolution are laid out ahead of time, and transformed for
    Winograd's algorithm where that may win; they then take up to six times the memory. Batch norm
    is fused into the pass beside it. On other devices the program is that of `model`.

    >>> conv = nn.freeze(nn.Conv2d(16, 16, 3, key=jax.random.key(0)))
    >>> jax.jit(lambda model, x: model(x))(conv, jnd.ones((1, 16, 18, 18))).shape
    (1, 16, 16, 16)
    """
    if not isinstance(model, Layer):
        raise TypeError(f"nn.freeze: model must be an nn.Layer, got {type(model).__name__}")
    if isinstance(model, Frozen):
        model = model.model
    if jax.default_backend() == "cpu":
        model = map_layers(_packed, model)
    return Frozen(set_trainable(model, False))


def _packed(layer: Layer) -> Layer:
    """Pack whatever looks like filters, so that users' own layers and loaded graphs gain too."""
    if isinstance(layer, _ConvTranspose) or (isinstance(layer, _Conv) and layer.groups > 1):
        return layer
    unit_steps = not isinstance(layer, _Conv) or max(*layer.stride, *layer.dilation) == 1
    return with_children(
        layer,
        {
            name: with_packed(w.data, _pack(w.data, unit_steps))
            for name, w in children(layer).items()
            if isinstance(w, NDArray) and _are_dense_filters(w)
        },
    )


def _are_dense_filters(w: NDArray) -> bool:
    wide = w.rank == 4 and min(w.shape[:2]) > 1
    return wide and 1 < w.shape[2] * w.shape[3] <= 49 and is_floating(w.dtype)
