"""Noticing that a run has gone to NaN or infinity, and saying why."""

from typing import Any, NoReturn

from jnd.training._data.trees import FlatBatch
from jnd.training._diagnosis import fault_in_batch, non_finite_arrays
from jnd.training._loop.steppers import OwnStepper, Stepper
from jnd.training._progress import Progress

_DIVERGED = "If the loss had been rising, lower the learning rate or clip the gradients"
_UNTRAINED = "No weight has been trained yet: look for a log, a root or a division, or large inputs"
_STEEP = "A sqrt, a log or a norm has no finite gradient at 0, and needs a small constant"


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
        what = f"the loss became {str(loss).replace('nan', 'NaN')}"
        cause = cause or (self._fault_in(state) if keeps_state else _DIVERGED)
        if cause is None and isinstance(stepper, OwnStepper):
            found = stepper.search(state, batch)
            # Before the first update, the learning rate cannot be the cause.
            advice = _DIVERGED if progress.step else _UNTRAINED
            if found is not None and found.spoilt is not None:
                what, advice = (
                    f"an update would leave NaN or infinity in model.{found.spoilt}",
                    _STEEP,
                )
            elif found is None:
                what += ", or the update did,"
            cause = advice if found is None else f"{found.where}. {advice}"
        raise FloatingPointError(f"fit: {what} {where}. {cause}")

    def _fault_in(self, state: Any) -> str | None:
        for name in non_finite_arrays(state):
            if name not in self._never_finite:
                return f"An update left NaN or infinity in {name}. {_STEEP}. {_DIVERGED}"
        return None
