"""optax's schedule-free optimisers, whose gradient is not taken at the point that is evaluated.

optax holds `y = b1 * x + (1 - b1) * z` as the parameters, where `x` is the model to use. Between
steps a train state holds `x`, and 1 for `b1`, so `schedule_free_eval_params` gives `x` of it too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jnd import nn
from jnd.nn._base.parameters import overlay
from jnd.training._state import TrainState, model_of
from jnd.training._state_tree import masters_of


def at_evaluation_point(state: Any) -> Any:
    """A `TrainState` with the model to use. Any other state is returned as it is."""
    if not isinstance(state, TrainState) or not (nodes := _nodes(state.opt_state)):
        return state
    return _moved(state, [jnp.ones_like(node.b1) for node in nodes])


def model_to_score(state: Any) -> Any:
    """`model_of(state)`, also where a step of the user's has left it at the training point."""
    is_at_rest = not isinstance(state, TrainState) or all(
        np.asarray(node.b1) == 1 for node in _nodes(state.opt_state)
    )
    return model_of(state if is_at_rest else at_evaluation_point(state))


def at_training_point(state: TrainState) -> TrainState:
    """`state` with the parameters that its optimiser expects."""
    if not _nodes(state.opt_state):
        return state
    first = state.optimizer.init(nn.parameters(masters_of(state).model))
    return _moved(state, [node.b1 for node in _nodes(first)])


def _moved(state: TrainState, momenta: Sequence[jax.Array]) -> TrainState:
    """`state` with these values of `b1`, and the parameters that go with them."""
    masters = masters_of(state)
    named, structure = jax.tree.flatten_with_path(nn.parameters(masters.model))
    parameters = dict(named)
    for node, b1 in zip(_nodes(state.opt_state), momenta, strict=True):
        for path, z in jax.tree.leaves_with_path(node.z):  # Under `partition`, it has only some.
            if path not in parameters:
                raise ValueError(
                    "a schedule-free optimiser must see the parameters in their own tree: take "
                    "optax.flatten or the like from around it"
                )
            y = parameters[path]
            moved = jnp.where(b1 == node.b1, y, z + (y - z) * (b1 / node.b1))
            parameters[path] = moved.astype(y.dtype)
    model = overlay(masters.model, jax.tree.unflatten(structure, parameters.values()))
    new = iter(momenta)
    opt_state = _mapped(lambda node: node._replace(b1=next(new)), state.opt_state)
    return state.replace(model=masters._replace(model=model), opt_state=opt_state)


def _is_node(node: Any) -> bool:
    return isinstance(node, optax.contrib.ScheduleFreeState)


def _nodes(opt_state: Any) -> list[Any]:
    return list(filter(_is_node, jax.tree.leaves(opt_state, is_leaf=_is_node)))


def _mapped(f: Callable[[Any], Any], opt_state: Any) -> Any:
    return jax.tree.map(lambda x: f(x) if _is_node(x) else x, opt_state, is_leaf=_is_node)
