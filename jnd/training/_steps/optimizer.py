"""Calling an optax optimiser on a model, and reading its learning rate."""

import functools
import inspect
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
    """The model and the optimiser's state after one update."""
    params = nn.parameters(model)
    updates, opt_state = updates_from(optimizer, opt_state, params, grads, loss, loss_of)
    return nn.apply_updates(model, updates), opt_state


def updates_from(
    optimizer: Any, opt_state: Any, params: Any, grads: Any, loss: jax.Array, loss_of: Any
) -> tuple[Any, Any]:
    """`optimizer.update`, with what else it asks for.

    A plateau schedule needs the `loss`, and a line search needs `loss_of(params)` as well.
    """
    extras = {"value": loss, "grad": grads, "value_fn": loss_of}
    if states_of(optax.contrib.HutchinsonState, opt_state):
        extras["obj_fn"] = loss_of
    accepted = inspect.signature(optimizer.update).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
        extras["grad_fn"] = lambda params, _: descent_direction(jax.grad(loss_of)(params))
        extras = {name: value for name, value in extras.items() if name in accepted}
    update = functools.partial(optimizer.update, grads, opt_state, params)
    try:
        result = update(**extras)
    except TypeError as error:
        try:  # A chain passes them all to each of its parts, of which `sam` takes none.
            result = update()
        except TypeError:
            error.add_note(
                "jnd's step gives an optimiser the gradients, the parameters, value=, grad= and "
                "value_fn=. One that needs more needs a step= of your own"
            )
            raise error from None
    updates, opt_state = result
    return updates, opt_state


def states_of(kind: Any, opt_state: Any) -> list[Any]:
    """The parts of an optimiser's state that are of this class."""
    parts = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return [part for part in parts if isinstance(part, kind)]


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

    factor: Any = 1
    for plateau in states_of(optax.contrib.ReduceLROnPlateauState, opt_state):
        factor *= plateau.scale
    return {
        f"learning_rate_{i}" if len(found) > 1 else "learning_rate": rate * factor
        for i, (_, rate) in enumerate(found)
    }
