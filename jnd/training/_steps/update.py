"""An update of a train state that may be passed over."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd import nn
from jnd._core.programs import is_eager
from jnd.training._state import TrainState, weights_of

_MOST_WATCHED = 2**18


class Update:
    """The change that `make` computes to `old`. It is traced once, however often it is used."""

    def __init__(self, make: Callable[[], TrainState], old: TrainState, has_mesh: bool) -> None:
        self._old, self._before = old, jax.tree.leaves(old)
        self._structure: Any = None

        def changes() -> dict[int, jax.Array]:
            leaves, self._structure = jax.tree.flatten(make())
            is_alike = len(leaves) == len(self._before)
            return {i: x for i, x in enumerate(leaves) if not is_alike or x is not self._before[i]}

        # A CPU copies the optimiser's state in order to select from it. An accelerator does not,
        # and would have to wait for the host in order to branch.
        self._branches = jax.default_backend() == "cpu" and not has_mesh and not is_eager()
        self._changes: Callable[[], dict[int, jax.Array]]
        if self._branches:
            self._changes = jax.jit(changes)
            self._shapes = jax.eval_shape(self._changes)
        else:
            self._shapes = computed = changes()
            self._changes = lambda: computed

    def applied_if(self, is_wanted: jax.Array) -> TrainState:
        """The new state or the old, in the structure and the dtypes of the new."""
        before, shapes = self._before, self._shapes
        if self._structure.num_leaves != len(before) or any(
            jnp.shape(x) != jnp.shape(before[i]) for i, x in shapes.items()
        ):
            return self._with(self._changes())  # An optimiser that builds its state as it begins.
        kept = {i: jnp.asarray(before[i], jnp.result_type(x)) for i, x in shapes.items()}
        if self._branches:
            return self._with(lax.cond(is_wanted, self._changes, lambda: kept))
        return self._with(jax.tree.map(functools.partial(jnp.where, is_wanted), shapes, kept))

    def leaves_nan(self, grads: Any) -> jax.Array:
        """Whether `grads` would put NaN in a few small parameters at either end of the model.

        A gradient's NaN flows back to the first layers. Looking at all would slow every step.
        """

        def look() -> jax.Array:
            states = self._with(self._changes()), self._old
            pairs = zip(
                *(_watched(nn.parameters(weights_of(each))) for each in states), strict=True
            )
            return jnp.array([(jnp.isnan(a) & ~jnp.isnan(b)).any() for a, b in pairs], bool).any()

        if not self._branches:
            return look()
        # The optimiser may be one that mends such gradients.
        is_suspect = jnp.array([~jnp.isfinite(x).all() for x in _watched(grads)], bool).any()
        found: jax.Array = lax.cond(is_suspect, look, lambda: jnp.array(False))
        return found

    def _with(self, changes: dict[int, jax.Array]) -> TrainState:
        count = self._structure.num_leaves
        leaves = [changes[i] if i in changes else self._before[i] for i in range(count)]
        state: TrainState = jax.tree.unflatten(self._structure, leaves)
        return state


def _watched(parameters: Any) -> list[jax.Array]:
    small = [x for x in jax.tree.leaves(parameters) if x.size <= _MOST_WATCHED]
    return small[:4] + small[4:][-2:]
