"""Finding bad labels, and finding out why a loss or a state is not finite."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.faults import RangeError
from jnd._core.programs import Program, is_eager
from jnd.io._base.leaf_names import is_key
from jnd.nn._base.context import call
from jnd.training._data.batches import Arrays, take_flat
from jnd.training._data.feed import Feed
from jnd.training._data.text import is_text
from jnd.training._data.trees import FlatBatch, pieces, wrapped
from jnd.training._processes import local
from jnd.training._steps.calling import arguments
from jnd.training._steps.objective import Criterion, OutputLoss


def check_all_labels(criterion: Criterion, model: Any, source: Feed) -> None:
    """Run the loss uncompiled on the rows of data in memory that hold its extreme labels."""
    data = source.dataset
    if not isinstance(data, Arrays) or not isinstance(criterion, OutputLoss) or is_eager():
        return
    whole = jax.tree.unflatten(data.structure, data.leaves)
    if not isinstance(whole, tuple) or is_text(whole[0]):  # The step checks their labels.
        return
    labels = [x for x in jax.tree.leaves(whole[1:]) if x.dtype.kind in "iu" and x.size]
    if not (rows := [row for x in labels for row in _extreme_rows(x)]):
        return
    tree = wrapped(jax.tree.unflatten(data.structure, take_flat(data, np.array(rows))[0]))
    try:
        shapes = Program(_output).traced(model, tree[0]).shapes
        criterion.loss(jax.tree.map(lambda y: np.zeros(y.shape, y.dtype), shapes), *tree[1:])
    except IndexError as error:
        raise RangeError(f"A label does not fit the model's outputs ({error})") from None
    except Exception:  # The loss may need a model in training. The step checks its labels too.
        return


def _extreme_rows(labels: Any) -> list[Any]:
    """Those with the highest label, and with the two lowest, since one may be `ignore_index`."""
    low, high, axes = labels.min(), labels.max(), tuple(range(1, labels.ndim))
    each = [
        (x.max(axes), x.min(axes), np.where(x == low, high, x).min(axes)) for x in pieces(labels)
    ]
    highs, lows, seconds = map(np.concatenate, zip(*each, strict=True))
    return [highs.argmax(), lows.argmin(), seconds.argmin()]


def _output(model: Any, inputs: Any) -> Any:
    return call(model, *arguments(model, inputs), None)


def fault_in_batch(batch: FlatBatch) -> str | None:
    """What is wrong with a batch whose loss is not finite, if anything is."""
    leaves = local(batch.leaves)
    if not all(np.isfinite(x).all() for x in leaves):
        return "That batch of the data holds NaN or infinity"
    if any(x.dtype.kind == "i" and (x == -100).all() for x in leaves if x.size):
        return (
            "Every label in that batch is ignored. Such a batch is passed over only if "
            "cross_entropy or training.weighted_mean is given all its samples at once"
        )
    return None


def non_finite_arrays(state: Any) -> list[str]:
    """The paths of the arrays that hold NaN or infinity, in order."""
    named = [(array_name(path), x) for path, x in jax.tree.leaves_with_path(state)]
    # A line search keeps infinity in its state on purpose.
    # Each is awaited in turn, since many sums across CPU devices at once can deadlock.
    return [k for k, x in named if not is_key(x) and np.asarray(_is_bad(x, "opt_state" in k))]


def array_name(path: tuple[Any, ...]) -> str:
    """A leaf's path, joined with dots."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".data")


# One small program for each shape compiles far sooner than one for the whole state.
@functools.partial(jax.jit, static_argnums=1)
def _is_bad(x: jax.Array, may_be_infinite: bool) -> jax.Array:
    return (jnp.isnan(x) if may_be_infinite else ~jnp.isfinite(x)).any()
