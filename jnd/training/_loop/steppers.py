"""The two kinds of step that the loop drives: jnd's own, and the user's."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jnd._core.array import operand
from jnd.training._data.trees import FlatBatch, map_arrays
from jnd.training._sharding import Sharding
from jnd.training._state import TrainState
from jnd.training._steps.compiled import Augment, Recipe, augmented, guarded_step
from jnd.training._steps.objective import Goal
from jnd.training._steps.scores import Scores, Term

# Called as `f(state, batch)`, it returns the next state and a dict of scalars.
StepFunction: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]
# A step's terms, the value and the weight of each, and the value of its loss.
Fetched: TypeAlias = tuple[Sequence[Term], Sequence[Sequence[float]], float]


class OwnStepper:
    """jnd's compiled step, which leaves the state as it was from the first bad loss on."""

    def __init__(self, recipe: Recipe) -> None:
        self.goal: Goal | None = recipe.goal
        self._step = guarded_step(recipe)
        self._healthy: Any = None

    def __call__(self, state: TrainState, batch: FlatBatch, number: int) -> tuple[Any, Scores]:
        state, self._healthy, scores = self._step(state, self._health(state), batch)
        return state, scores

    def names(self, state: TrainState, batch: FlatBatch) -> list[str]:
        """The names of the scores, found by tracing, which raises any mistake in a shape."""
        scores: Scores = self._step.eval_shape(state, self._health(state), batch)[2]
        return scores.names

    def program(self, state: TrainState, batch: FlatBatch) -> str | None:
        """The text of the step."""
        # Shapes alone, or the text would depend on whether the state came from a checkpoint.
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (state, self._health(state), batch)
        )
        return str(self._step.lower(*shapes).as_text())

    def fetch(self, scores: Scores, batch: FlatBatch) -> Fetched:
        """Wait for a step's scores."""
        table, loss = np.asarray(scores.table).tolist(), 0.0
        for (name, _), (value, weight) in zip(scores.terms, table, strict=True):
            if weight and name == "loss":
                loss += value
        return scores.terms, table, loss

    def _health(self, state: TrainState) -> Any:
        if self._healthy is None:  # Made from the state, so that it lies where the state does.
            self._healthy = state.step == state.step
        return self._healthy


class UserStepper:
    """The user's step, which is called as it is."""

    goal = None

    def __init__(
        self, step: StepFunction, sharding: Sharding, augment: Augment | None, key: jax.Array
    ) -> None:
        if not callable(step):
            raise TypeError(
                f"step must be a function of (state, batch), got {step!r}. For a number of steps, "
                "pass steps="
            )
        self._step, self._sharding, self._augment, self._key = step, sharding, augment, key

    def __call__(self, state: Any, batch: FlatBatch, number: int) -> tuple[Any, Any]:
        if self._augment is None and batch.rows % self._sharding.devices == 0:
            tree = jax.tree.unflatten(batch.structure, batch.leaves)
        else:
            tree = _prepared(self._sharding, self._augment, batch, self._key, np.int32(number))
        result = self._step(state, tree)
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not is_pair or not isinstance(logs := result[1], Mapping):
            raise TypeError(
                "step must return the next state and a dict of scalars, as in `return state, "
                f"dict(loss=loss)`, got a {type(result[1] if is_pair else result).__name__}"
            )
        for name, value in logs.items():
            if shape := getattr(value, "shape", ()):
                raise ValueError(f"the step's {name!r} must be a scalar, but has shape {shape}")
        return result

    def names(self, state: Any, batch: FlatBatch) -> list[str]:
        """No names: the step may do what tracing cannot."""
        return []

    def program(self, state: Any, batch: FlatBatch) -> str | None:
        """No text, for the same reason."""
        return None

    def fetch(self, logs: Mapping[str, Any], batch: FlatBatch) -> Fetched:
        """Wait for a step's logs. Any whose name ends in "loss" must be finite."""
        values = {name: float(np.asarray(value)) for name, value in logs.items()}
        bad = (v for name, v in values.items() if name.endswith("loss") and not math.isfinite(v))
        return (
            [(name, 0) for name in values],
            [(v, batch.rows) for v in values.values()],
            next(bad, 0),
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _prepared(
    sharding: Sharding, augment: Augment | None, batch: FlatBatch, key: jax.Array, number: jax.Array
) -> Any:
    tree = augmented(augment, jax.random.fold_in(key, number), sharding.unflattened(batch))
    return map_arrays(operand, tree)
