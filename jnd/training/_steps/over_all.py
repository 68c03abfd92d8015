"""Metrics that are no mean over rows, and so are computed on the host from all outputs at once."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import unwrapped
from jnd._core.programs import Program
from jnd.training._data.text import IGNORED
from jnd.training._data.trees import concatenated, ordered, wrapped
from jnd.training._processes import local
from jnd.training._steps.scores import joined, measured

# Unless `over_all` asks for it in validation, no more than this is held.
_MOST_BYTES = 2**30
# A metric is tried on this many made-up rows; on the fewer, if a row has many elements.
_ROWS, _FEWEST_ROWS, _LARGE_ROW = 24, 3, 2**16


@dataclasses.dataclass(frozen=True)
class OverAll:
    """A function of all outputs and targets."""

    function: Callable[..., Any]

    def __call__(self, *arrays: Any) -> Any:
        return self.function(*jax.device_get(unwrapped(arrays)))


def over_all(function: Callable[..., Any]) -> Callable[..., Any]:
    """A metric that scores all outputs at once, such as F1 or the area under a curve.

    `evaluate` calls it once. `fit` calls it at each entry of the history: with the outputs of the
    training steps since the last, and with those for the validation data.

    Args:
        function: Called on the host as `function(outputs, *targets)`, with NumPy arrays that have
            one row a sample, it returns a number. Ragged labels are padded with -100.

    >>> from sklearn.metrics import f1_score
    >>> f1 = jnd.training.over_all(lambda logits, labels: f1_score(labels, logits.argmax(1)))
    >>> data = np.eye(2)[[0, 1, 1, 1, 1]], [0, 1, 1, 0, 1]
    >>> round(jnd.training.evaluate(nn.Identity(), data, metrics={"f1": f1}, batch_size=2)["f1"], 3)
    0.857
    """
    if not callable(function):
        raise TypeError(f"over_all takes a function of outputs and targets, got {function!r:.60}")
    return OverAll(function)


def is_mean(metric: Callable[..., Any], arrays: tuple[Any, ...], has_padding: bool) -> bool:
    """Whether scores of parts join into that of the whole, on made-up outputs and targets."""
    leaves, structure = jax.tree.flatten(ordered(arrays))
    if len({np.shape(x)[:1] for x in leaves}) != 1 or not np.ndim(leaves[0]):
        return True  # There are no rows to hold.
    is_large = max(math.prod(x.shape[1:]) for x in leaves) > _LARGE_ROW
    rows, rng = _FEWEST_ROWS if is_large else _ROWS, np.random.default_rng(0)

    def made_up(x: Any, low: float) -> Any:
        shape = rows, *x.shape[1:]
        # Rows differ in kind, since large rows that are drawn alike would all score alike.
        level = rng.uniform(0.2, 1, (rows, *[1] * (x.ndim - 1))).astype(np.float32)
        noise = rng.random(shape, np.float32)
        if jnp.issubdtype(x.dtype, jnp.inexact):
            return ((low + (1 - low) * noise) * level).astype(x.dtype)
        is_padded = has_padding and x.ndim > 1 and x.dtype.kind == "i"
        is_ignored = is_padded & (rng.random(shape, np.float32) > 0.3 + level)
        return np.where(is_ignored, IGNORED, noise < 0.8 * level).astype(x.dtype)

    # One that cannot take such values is left to show its own error on the true ones.
    with contextlib.suppress(Exception), jax.core.eval_context(), jax.disable_jit(False):
        program = Program(_whole_and_joined, metric)
        coarsest = max(jnp.finfo(x.dtype).eps for x in (*leaves, np.float32(0)) if _is_float(x))
        for low in (-1, 0.05, -0.3, 0.5):  # Logits, and values that a logarithm takes.
            given = jax.tree.unflatten(structure, [made_up(x, low) for x in leaves])
            whole, parts = np.asarray(program(given))
            if abs(whole - parts) > max(1e-4, 4 * float(coarsest)) * (abs(whole) + 0.1):
                return False
    return True


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _whole_and_joined(metric: Callable[..., Any], arrays: Any) -> jax.Array:
    def scores(first: int, end: int) -> Any:
        part = wrapped(jax.tree.map(lambda x: x[first:end], arrays))
        return measured(lambda: ({"metric": metric(*part)}, None), end - first)[1]

    rows = len(jax.tree.leaves(arrays)[0])
    cut = (rows + 1) // 3
    parts = (
        dataclasses.replace(s, table=s.table[None]) for s in (scores(0, cut), scores(cut, rows))
    )
    return jnp.stack([scores(0, rows).value("metric"), joined(list(parts)).value("metric")])


class Outputs:
    """The outputs and targets of some batches, on the host.

    Args:
        metrics: Those of the run, by name.
        is_training: Whether they are those of training steps, whose scores may be NaN.
        is_whole: False if some of those steps were taken before the run was resumed.
    """

    def __init__(
        self, metrics: Mapping[str, Any], *, is_training: bool = False, is_whole: bool = True
    ) -> None:
        self._metrics, self._is_training, self._is_whole = metrics, is_training, is_whole
        self._names: tuple[str, ...] = ()
        self._batches: list[Any] = []
        self._bytes = 0

    def add(self, names: tuple[str, ...], arrays: Any) -> None:
        """Keep a batch's arrays for these metrics."""
        self._names = names
        if not names or not self._is_whole:
            return
        self._batches.append(batch := jax.device_get(local(arrays)))
        self._bytes += sum(x.nbytes for x in jax.tree.leaves(batch))
        found = [name for name in names if not isinstance(self._metrics[name], OverAll)]
        if self._bytes <= _MOST_BYTES or not (found or self._is_training):
            return
        cause = (
            f"the metric {(found or names)[0]!r} needs all outputs at once, which are over 1 GiB"
        )
        if not self._is_training:
            raise ValueError(
                f"{cause}, since it is no mean over rows. To hold them, wrap it in "
                "training.over_all. Or make it a mean, as with training.weighted_mean"
            )
        warnings.warn(f"fit: {cause}, so its training score is NaN", stacklevel=2)
        self._batches, self._is_whole = [], False

    def scores(self, order: Any = None) -> dict[str, float]:
        """The metrics of all the batches, whose rows were those of the data in this `order`."""
        if not self._batches:
            return dict.fromkeys(self._names, math.nan)
        outputs = concatenated([batch[0] for batch in self._batches], 0, order)
        targets = concatenated([batch[1:] for batch in self._batches], IGNORED, order)
        arrays, scores = wrapped((outputs, *targets)), {}
        for name in self._names:
            if np.shape(score := self._metrics[name](*arrays)):
                raise ValueError(f"{name} must be a scalar, but has shape {np.shape(score)}")
            scores[name] = float(score)
        return scores
