"""Calling an optax optimiser on a model, and reading its learning rate."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jnd import nn


def descent_direction(grads: Any) -> Any:
    """JAX's gradient of a complex weight is the conjugate of the one that optimisers subtract."""
    return jax.tree.map(jnp.conj, grads)


def updated(
    optimizer: optax.GradientTransformation,
    opt_state: Any,
    model: nn.Layer,
    grads: Any,
    loss: jax.Array,
    loss_of: Callable[[Any], jax.Array],
) -> tuple[nn.Layer, Any]:
    """The model and the optimiser's state after one update.

    A plateau schedule needs the `loss`, and a line search needs `loss_of(parameters)` as well.
    """
    update = functools.partial(optimizer.update, grads, opt_state, nn.parameters(model))
    result = None
    try:
        result = update(value=loss, grad=grads, value_fn=loss_of)
    except TypeError as error:
        # Its class does not say whether it takes these: `sam` refuses, and `MultiSteps` accepts.
        if "unexpected keyword argument" not in str(error):
            raise
    updates, opt_state = result or update()
    return nn.apply_updates(model, updates), opt_state


def learning_rates(opt_state: Any) -> dict[str, jax.Array]:
    """The rates of the last update, times the factor of any `reduce_on_plateau`."""
    found = optax.tree.get_all_with_path(
        opt_state, "learning_rate", filtering=lambda _, value: hasattr(value, "dtype")
    )
    if not found:
        raise ValueError(
            "the learning rate cannot be logged, since this optimiser does not keep it in its "
            "state. Make it as optax.inject_hyperparams(optax.adamw)(learning_rate=...)"
        )

    def is_plateau(node: Any) -> bool:
        return isinstance(node, optax.contrib.ReduceLROnPlateauState)

    factor: Any = 1
    for plateau in filter(is_plateau, jax.tree.leaves(opt_state, is_leaf=is_plateau)):
        factor *= plateau.scale
    return {
        f"learning_rate_{i}" if len(found) > 1 else "learning_rate": rate * factor
        for i, (_, rate) in enumerate(found)
    }
