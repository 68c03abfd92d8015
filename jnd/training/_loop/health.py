"""Noticing that a run has gone to NaN or infinity, and saying why."""

from typing import Any, NoReturn

from jnd.training._data.trees import FlatBatch
from jnd.training._diagnosis import fault_in_batch, non_finite_arrays
from jnd.training._loop.steppers import OwnStepper, Stepper
from jnd.training._progress import Progress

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
        self, loss: float, state: Any, batch: FlatBatch, stepper: Stepper, progress: Progress
    ) -> NoReturn:
        """Raise the fault behind a loss that is not finite, or else its likeliest cause."""
        where = f"in step {progress.batches + 1} of epoch {progress.epoch + 1}"
        # jnd's step keeps the state from before a bad batch. A user's step does not.
        keeps_state = isinstance(stepper, OwnStepper)
        if isinstance(stepper, OwnStepper) and (error := stepper.error()) is not None:
            raise type(error)(f"fit: {where}, {error}")
        cause = fault_in_batch(batch)
        self.has_diverged = cause is None or not keeps_state
        cause = cause or (keeps_state and self._fault_in(state)) or _DIVERGED
        raise FloatingPointError(
            f"fit: the loss became {str(loss).replace('nan', 'NaN')} {where}. {cause}"
        )

    def _fault_in(self, state: Any) -> str | None:
        for name in non_finite_arrays(state):
            if name not in self._never_finite:
                return (
                    f"An update left NaN or infinity in {name}. {_DIVERGED}. If the loss takes a "
                    "sqrt, a log or a norm, whose gradient at 0 is not finite, add a small constant"
                )
        return None
