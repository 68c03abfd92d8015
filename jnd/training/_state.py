"""Everything that a training run carries from one step to the next."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import struct

from jnd import nn

T = TypeVar("T")


class TrainState(struct.PyTreeNode):
    """A model in training. It is a pytree, and `replace(...)` gives a changed copy.

    Attributes:
        model: The model.
        opt_state: The optimiser's state.
        step: How many updates have been made.
        key_data: The run's random key, as plain integers so that any format can store it.
        optimizer: The optax transformation, which is static.
    """

    model: Any
    opt_state: Any
    step: jax.Array
    key_data: jax.Array
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls, model: nn.Layer, optimizer: optax.GradientTransformation, *, key: jax.Array
    ) -> "TrainState":
        """The state before the first step. `key` decides the shuffling and the dropout."""
        if not isinstance(model, nn.Layer):
            raise TypeError(f"model must be an nn.Layer, got {type(model).__name__}")
        if not hasattr(optimizer, "init"):
            raise TypeError(f"optimizer must be one such as optax.adamw(1e-3), got {optimizer!r}")
        if not isinstance(key, jax.Array):
            raise TypeError(f"key must come from jnd.random.key(seed), got key={key!r}")
        opt_state = optimizer.init(nn.parameters(model))
        step = jnp.zeros((), jnp.int32)
        return donatable(cls(model, opt_state, step, jax.random.key_data(key), optimizer))

    @property
    def key(self) -> jax.Array:
        """The key for the coming step."""
        return jax.random.fold_in(jax.random.wrap_key_data(self.key_data), self.step)


def donatable(tree: T) -> T:
    """A copy that a step may consume, so that the caller's arrays stay alive.

    Weak types are dropped too: they would not survive a step, which would then compile twice.
    """
    copy: T = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x), copy=True), tree)
    return copy
