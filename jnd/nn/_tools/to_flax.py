"""Handing a layer to Flax NNX."""

from typing import TYPE_CHECKING

import jax

from jnd.nn._base.layer import Layer

if TYPE_CHECKING:
    from jnd.nn._tools.nnx_module import NNXModule


def to_nnx(layer: Layer, *, key: jax.Array | None = None) -> "NNXModule":
    """`layer` as a `flax.nnx.Module`, which takes and returns bare JAX arrays.

    Each parameter becomes an `nnx.Param` and each buffer an `nnx.BatchStat`. Like Flax's own
    layers it starts in training mode; `eval()` and `train()` switch. `to_layer()` goes back.

    Args:
        layer: The layer or model.
        key: Seeds the module's dropout. Without one, a call may pass `rngs=`.

    >>> nn.to_nnx(nn.Linear(3, 2, key=jax.random.key(0)))(np.ones(3, "f")).shape
    (2,)
    """
    # Importing NNX takes longer than importing all of jnd.
    from jnd.nn._tools.nnx_module import NNXModule

    if not isinstance(layer, Layer):
        raise TypeError(f"nn.to_nnx: layer must be an nn.Layer, got {type(layer).__name__}")
    return NNXModule(layer, key)
