"""The training loop, and the pieces to build your own."""

from jnd._core.naming import publish as _publish
from jnd.training._callbacks.keep_best import KeepBest
from jnd.training._callbacks.loggers import CSVLogger, TensorBoard
from jnd.training._callbacks.monitors import EarlyStopping
from jnd.training._callbacks.protocol import Callback, Every, Run
from jnd.training._checkpoints.options import Checkpoints
from jnd.training._data.batches import Batch, Dataset, batches
from jnd.training._data.samples import Samples
from jnd.training._history import History
from jnd.training._inference.evaluate import evaluate
from jnd.training._inference.predict import predict
from jnd.training._loop.fit import fit
from jnd.training._optimizers import muon, transposed
from jnd.training._placement import placement, shard
from jnd.training._rules import transformer_rules
from jnd.training._state import AveragedTrainState, TrainState
from jnd.training._steps.compiled import make_step
from jnd.training._steps.metrics import accuracy, weighted_mean
from jnd.training._steps.over_all import over_all

__all__ = [
    "AveragedTrainState",
    "Batch",
    "CSVLogger",
    "Callback",
    "Checkpoints",
    "Dataset",
    "EarlyStopping",
    "Every",
    "History",
    "KeepBest",
    "Run",
    "Samples",
    "TensorBoard",
    "TrainState",
    "accuracy",
    "batches",
    "evaluate",
    "fit",
    "make_step",
    "muon",
    "over_all",
    "placement",
    "predict",
    "shard",
    "transformer_rules",
    "transposed",
    "weighted_mean",
]

_publish(globals())
