"""The two kinds of step that the loop drives: jnd's own, and the user's."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jnd._core.array import operand
from jnd._core.faults import NO_FAULT, check_fault, error_of, first_fault
from jnd._core.programs import Program, is_eager
from jnd.training._data.trees import FlatBatch, map_arrays
from jnd.training._loop.nan_search import Finding, search
from jnd.training._sharding import Sharding
from jnd.training._state import TrainState
from jnd.training._steps.compiled import (
    Augment,
    Step,
    StepConfig,
    augmented,
    loss_and_grads,
    train_step,
)
from jnd.training._steps.objective import Criterion
from jnd.training._steps.scores import Scores, Term

# Called as `f(state, batch)`, it returns the next state and a dict of scalars.
StepFunction: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]
# A step's terms, the value and the weight of each, and the value of its loss.
Fetched: TypeAlias = tuple[Sequence[Term], Sequence[Sequence[float]], float]


class OwnStepper:
    """jnd's compiled step, which leaves the state as it was from the first fault on."""

    def __init__(self, config: StepConfig) -> None:
        self.criterion: Criterion | None = config.criterion
        self.program = Program(train_step, config, donate=0)
        self._config = config
        self._fault: Any = None

    def __call__(self, state: TrainState, batch: FlatBatch, number: int) -> tuple[Any, Scores]:
        state, self._fault, scores = self.program(state, self._fault_beside(state), batch)
        return state, scores

    def names(self, state: TrainState, batch: FlatBatch) -> list[str]:
        """The names of the scores, found by tracing, which raises any mistake in a shape."""
        if is_eager():
            return []
        scores: Scores = self.program.traced(state, self._fault_beside(state), batch).shapes[2]
        return scores.names

    def traced_alone(self, state: Any, batch: FlatBatch) -> Any:
        """The step as it would be on one device, with nothing logged."""
        if is_eager():
            return None
        config = self._config._replace(sharding=Sharding(None), logs=())
        batch = _as_shapes(batch, self._config.sharding)
        return jax.make_jaxpr(functools.partial(train_step, config))(state, NO_FAULT, batch)

    def error(self) -> Exception | None:
        """The error for the first fault, if the step has found what it was."""
        return error_of(self._fault)

    def search(self, state: TrainState, batch: FlatBatch) -> Finding | None:
        """Where the step on this batch meets NaN or infinity."""
        if self._config.sharding.processes > 1:  # Only one would hear from the devices.
            return None
        return search(functools.partial(loss_and_grads, self._config), state, batch)

    def fetch(self, scores: Scores, batch: FlatBatch) -> Fetched:
        """Wait for a step's scores."""
        table, loss = np.asarray(scores.table).tolist(), 0.0
        for (name, _), (value, weight) in zip(scores.terms, table, strict=True):
            if weight and name == "loss":
                loss += value
        return scores.terms, table, loss

    def _fault_beside(self, state: TrainState) -> Any:
        if self._fault is None:  # It must lie where the step will leave it, or that compiles twice.
            place = state.step.sharding if getattr(state.step, "committed", False) else None
            self._fault = jax.device_put(NO_FAULT, place)
        return self._fault


class UserStepper:
    """The user's step, which is called as it is."""

    criterion = None

    def __init__(
        self, step: StepFunction, sharding: Sharding, augment: Augment | None, key: jax.Array
    ) -> None:
        if not callable(step):
            raise TypeError(
                f"step must be a function of (state, batch), got {step!r}. For a number of steps, "
                "pass steps="
            )
        self._step, self._sharding, self._augment, self._key = step, sharding, augment, key
        self.program = Program(_prepared, sharding, augment)

    def __call__(self, state: Any, batch: FlatBatch, number: int) -> tuple[Any, Any]:
        if self._augment is None and batch.rows % self._sharding.devices == 0:
            tree = jax.tree.unflatten(batch.structure, batch.leaves)
        else:
            tree, fault = self.program(batch, self._key, np.int32(number))
            if self.program.may_fail:
                check_fault(fault)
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

    def traced_alone(self, state: Any, batch: FlatBatch) -> Any:
        """The step as it would be on one device, if it is a compiled one. Else None."""
        is_ours = isinstance(self._step, Step) and self._step.sharding.mesh is None
        if not is_ours and not hasattr(self._step, "trace"):
            return None

        def step(state: Any, batch: FlatBatch, key: jax.Array, number: Any) -> Any:
            return self._step(
                state, _prepared(Sharding(None), self._augment, batch, key, number)[0]
            )

        with contextlib.suppress(Exception):  # It may need its mesh. Its call shows any mistake.
            return jax.make_jaxpr(step)(state, _as_shapes(batch, self._sharding), self._key, 0)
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


Stepper: TypeAlias = OwnStepper | UserStepper


def _prepared(
    sharding: Sharding, augment: Augment | None, batch: FlatBatch, key: jax.Array, number: jax.Array
) -> tuple[Any, jax.Array]:
    tree = augmented(augment, jax.random.fold_in(key, number), sharding.unflattened(batch))
    return map_arrays(operand, tree), sharding.replicated(first_fault())


def _as_shapes(batch: FlatBatch, sharding: Sharding) -> FlatBatch:
    """The shapes that `batch` would have with no mesh."""
    rows = () if sharding.mesh is None else (batch.rows,)
    shapes = [jax.ShapeDtypeStruct(rows + x.shape[len(rows) :], x.dtype) for x in batch.leaves]
    return dataclasses.replace(batch, leaves=shapes)
