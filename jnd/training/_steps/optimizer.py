"""Calling an optax optimiser on a model, and reading its learning rate."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jnd import nn
from jnd.nn._base.call_wrapper import observer


@contextlib.contextmanager
def label_trees_allowed() -> Iterator[None]:
    """Have a model whose leaves are labels answer a call with those labels.

    optax takes labels as a tree, or as a function that gives the tree. A tree in the shape of a
    model is callable, so optax takes it for the function.
    """

    def observe(layer: nn.Layer, call: Callable[[], Any]) -> Any:
        leaves = jax.tree.leaves(layer)
        are_labels = leaves and not any(hasattr(leaf, "dtype") for leaf in leaves)
        return nn.parameters(layer) if are_labels else call()

    token = observer.set(observe)
    try:
        yield
    finally:
        observer.reset(token)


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
    update = optax.with_extra_args_support(optimizer).update
    with label_trees_allowed():
        updates, opt_state = update(
            grads, opt_state, nn.parameters(model), value=loss, grad=grads, value_fn=loss_of
        )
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
