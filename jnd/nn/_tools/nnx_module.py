"""The `nnx.Module` that `nn.to_nnx` makes."""

from typing import Any

import jax
from flax import nnx

from jnd._core.array import unwrapped
from jnd.nn._base.context import train
from jnd.nn._base.layer import Layer
from jnd.nn._base.parameters import parameters


class NNXModule(nnx.Module):
    """A jnd layer, with one NNX variable for each of its leaves."""

    def __init__(self, layer: Layer, key: jax.Array | None) -> None:
        leaves = jax.tree.leaves_with_path(layer)
        self._tree = jax.tree.structure(layer)
        trained = {path for path, _ in jax.tree.leaves_with_path(parameters(layer))}
        self._names = tuple(_name(path) for path, _ in leaves)
        # Before Flax 0.12, a plain dict holds variables.
        self.variables = getattr(nnx, "Dict", dict)(
            {
                _name(path): (nnx.Param if path in trained else nnx.BatchStat)(x)
                for path, x in leaves
            }
        )
        self.rngs = nnx.data(None if key is None else nnx.Rngs(dropout=key))
        # The attribute that `nnx.Module.train` and `eval` set.
        self.deterministic = False

    def __call__(self, *args: Any, rngs: nnx.Rngs | None = None, **kwargs: Any) -> Any:
        layer = self.to_layer()
        if self.deterministic:
            return unwrapped(layer(*args, **kwargs))
        rngs = self.rngs if rngs is None else rngs
        output, layer = train(layer, *args, key=None if rngs is None else rngs.dropout(), **kwargs)
        for name, leaf in zip(self._names, jax.tree.leaves(layer), strict=True):
            if isinstance(variable := self.variables[name], nnx.BatchStat):
                variable[...] = leaf
        return unwrapped(output)

    def to_layer(self) -> Layer:
        """The jnd layer, with the weights and statistics as they are now."""
        layer: Layer = jax.tree.unflatten(self._tree, [self.variables[k][...] for k in self._names])
        return layer


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".data")
