"""Float32 masters of a model's half-precision parameters, which keep the smallest updates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jnd import nn
from jnd._core.dtypes import is_half
from jnd.nn._base.parameters import overlay


class Masters(NamedTuple):
    """A model as its optimiser sees it.

    Attributes:
        model: The model, with each of its half-precision parameters in float32.
        dtypes: The dtype that each of those had, by its position among the leaves.
    """

    model: Any
    dtypes: tuple[tuple[int, Any], ...] = ()

    @classmethod
    def of(cls, model: Any) -> "Masters":
        """Masters that hold just what `model` does."""
        leaves = jax.tree.leaves(model)
        if not any(map(_is_half, leaves)):
            return cls(model)
        wide = jax.tree.map(
            lambda x: _cast(x, jnp.float32) if _is_half(x) else x, nn.parameters(model)
        )
        wide = overlay(model, wide)
        pairs = enumerate(zip(leaves, jax.tree.leaves(wide), strict=True))
        return cls(wide, tuple((i, old.dtype) for i, (old, new) in pairs if old is not new))

    def rounded(self) -> Any:
        """The model in its own dtypes."""
        if not self.dtypes:
            return self.model
        leaves, structure = jax.tree.flatten(self.model)
        for i, dtype in self.dtypes:
            leaves[i] = _cast(leaves[i], dtype)
        return jax.tree.unflatten(structure, leaves)

    def following(self, model: Any) -> "Masters":
        """The masters of `model`, which keep their lower bits wherever a weight has not changed."""
        new = Masters.of(model)
        leaves, structure = jax.tree.flatten(new.model)
        if not new.dtypes or (new.dtypes, structure) != (
            self.dtypes,
            jax.tree.structure(self.model),
        ):
            return new
        before = jax.tree.leaves(self.model)
        for i, dtype in new.dtypes:
            old, x = before[i], leaves[i]
            if _lie_together(old, x):
                leaves[i] = jnp.where(old.astype(dtype) == x.astype(dtype), old, x)
        return Masters(jax.tree.unflatten(structure, leaves), new.dtypes)


def _is_half(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and is_half(x.dtype)


def _cast(x: Any, dtype: Any) -> Any:
    """`astype`, for a tree that may hold shapes or shardings where its arrays were."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(dtype=dtype)
    return x.astype(dtype) if hasattr(x, "astype") else x


def _lie_together(a: Any, b: Any) -> bool:
    """Whether these are arrays of one shape that an op can take together."""
    if not (isinstance(a, jax.Array) and isinstance(b, jax.Array)) or a.shape != b.shape:
        return False
    is_traced = isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer)
    return is_traced or not (a.committed and b.committed) or a.devices() == b.devices()
