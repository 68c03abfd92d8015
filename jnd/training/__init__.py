"""The training loop, and the pieces to build your own."""

from jnd._core.naming import publish as _publish
from jnd.training._batches import Batch, Dataset, batches
from jnd.training._checkpoints import Checkpoints
from jnd.training._fit import evaluate, fit
from jnd.training._history import History
from jnd.training._state import TrainState
from jnd.training._step import accuracy, make_step

__all__ = [
    "Batch",
    "Checkpoints",
    "Dataset",
    "History",
    "TrainState",
    "accuracy",
    "batches",
    "evaluate",
    "fit",
    "make_step",
]
_publish(globals())
