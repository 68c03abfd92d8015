"""Copies of models for inference alone."""

import functools
from typing import Any

from jnd.nn._base.call_wrapper import observer
from jnd.nn._base.context import Context, call
from jnd.nn._base.layer import Layer
from jnd.nn._tools.editing import set_trainable
from jnd.nn._tools.fusion import with_fused_convolutions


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
        run = functools.partial(call, self.model, args, kwargs, ctx or Context.inference())
        # Fusion is skipped when `nn.capture` needs each layer's output, or when state is updated.
        return run() if observer.get() or (ctx and ctx.stateful) else with_fused_convolutions(run)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "model" not in vars(self):
            raise AttributeError(name)
        return getattr(self.model, name)


def freeze(model: Layer) -> Layer:
    """`model` for inference alone, which `nn.train` refuses. Call it under `jit`.

    On a CPU, each convolution then applies the batch norm, the residual sum and the activation that
    follow it as it writes its output. That holds in your own layers and in loaded models too. The
    weights are those of `model`, not copies. On other devices the program is that of `model`.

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
    return Frozen(set_trainable(model, False))
