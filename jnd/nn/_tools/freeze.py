"""Copies of models for inference alone."""

from typing import Any

from jnd._core.array import NDArray
from jnd._kernels.packed import packed
from jnd.nn._base.context import Context, call
from jnd.nn._base.layer import Layer
from jnd.nn._base.pytree import follow, with_child_at
from jnd.nn._tools.editing import set_trainable
from jnd.nn._tools.paths import declared, own_place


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
        return call(self.model, args, kwargs, ctx or Context.inference())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "model" not in vars(self):
            raise AttributeError(name)
        return getattr(self.model, name)


def freeze(model: Layer) -> Layer:
    """`model` for inference alone, which `nn.train` refuses. Call it under `jit`.

    On a CPU, the weights of its linear layers are packed once, into the layout that the product
    reads, which is otherwise done in every call. They take the place of the plain ones, and act as
    those in the state dict and in all other code. On other devices the program is that of `model`.

    Args:
        model: The model. To stop training a part of one, see `set_trainable` instead.

    >>> conv = nn.freeze(nn.Conv2d(16, 16, 3, key=jax.random.key(0)))
    >>> jax.jit(lambda model, x: model(x))(conv, jnd.ones((1, 16, 18, 18))).shape
    (1, 16, 16, 16)
    """
    if not isinstance(model, Layer):
        raise TypeError(f"nn.freeze: model must be an nn.Layer, got {type(model).__name__}")
    if isinstance(model, Frozen):
        model = model.model
    model = set_trainable(model, False)
    places = declared(model, lambda layer: layer._linear_weights())
    for route in dict.fromkeys(own_place(model, route) for route in places):
        if isinstance(weight := follow(model, route), NDArray):
            model = with_child_at(model, route, packed(weight))
    return Frozen(model)
