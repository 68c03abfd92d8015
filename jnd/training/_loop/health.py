"""Noticing that a run has gone to NaN or infinity, and saying why."""

from typing import Any, NoReturn

from jnd.training._data.trees import FlatBatch
from jnd.training._diagnosis import fault_in_batch, non_finite_arrays
from jnd.training._progress import Progress
from jnd.training._state import model_of
from jnd.training._steps.objective import Goal

_DIVERGED = "Lower the learning rate, clip the gradients, or scale the inputs to about 1"


class Health:
    """The checks of one run.

    Attributes:
        has_diverged: Whether the state is known to be unfit to save.
    """

    def __init__(self, state: Any, step: int) -> None:
        self.has_diverged, self._sound_at = False, step
        # A mask or a plateau schedule holds infinity from the start.
        self._never_finite = set(non_finite_arrays(state))

    def check(self, state: Any, step: int) -> None:
        """Raise `FloatingPointError` if the state after this step is not finite."""
        if self._sound_at != step and (cause := self._fault_in(state)):
            self.has_diverged = True
            raise FloatingPointError(f"fit: the run has failed by step {step}. {cause}")
        self._sound_at = step

    def explain(
        self, loss: float, state: Any, batch: FlatBatch, goal: Goal | None, progress: Progress
    ) -> NoReturn:
        """Raise `FloatingPointError` for a loss that is not finite, with the likeliest cause."""
        cause = fault_in_batch(goal, model_of(state), batch)
        # jnd's step keeps the state from before a bad batch. A user's step (no goal) does not.
        self.has_diverged = cause is None or goal is None
        cause = cause or (goal and self._fault_in(state)) or _DIVERGED
        raise FloatingPointError(
            f"fit: the loss became {str(loss).replace('nan', 'NaN')} in step "
            f"{progress.batches + 1} of epoch {progress.epoch + 1}. {cause}"
        )

    def _fault_in(self, state: Any) -> str | None:
        for name in non_finite_arrays(state):
            if name not in self._never_finite:
                return (
                    f"An update left NaN or infinity in {name}. {_DIVERGED}. If the loss takes a "
                    "sqrt, a log or a norm, whose gradient at 0 is not finite, add a small constant"
                )
        return None
