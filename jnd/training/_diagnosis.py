"""Finding bad labels, and finding out why a loss or a state is not finite."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.faults import RangeError
from jnd._core.programs import Program
from jnd.io._base.leaf_names import is_key
from jnd.training._data.batches import Arrays
from jnd.training._data.feed import Feed
from jnd.training._data.trees import FlatBatch, take_rows, wrapped
from jnd.training._processes import local
from jnd.training._steps.objective import Goal, OutputLoss


def check_all_labels(goal: Goal, model: Any, source: Feed) -> None:
    """Run the loss uncompiled on the rows of data in memory that hold its extreme labels."""
    data = source.dataset
    if not isinstance(data, Arrays) or not isinstance(goal, OutputLoss):
        return
    rows = []
    for x in data.leaves[data.structure.children()[0].num_leaves :]:
        if x.dtype.kind in "iu" and x.size:
            # Check the two lowest labels, since the lowest may be `ignore_index`.
            found = x.argmax(), x.argmin(), np.where(x == x.min(), x.max(), x).argmin()
            rows += [position // x[0].size for position in found]
    if not rows:
        return
    tree = wrapped(jax.tree.unflatten(data.structure, take_rows(data.leaves, np.array(rows))))
    try:
        shapes = Program(_output).traced(model, tree[0]).shapes
        goal.loss(jax.tree.map(lambda y: np.zeros(y.shape, y.dtype), shapes), *tree[1:])
    except IndexError as error:
        raise RangeError(f"A label does not fit the model's outputs ({error})") from None
    except Exception:  # The loss may need a model in training. The step checks its labels too.
        return


def _output(model: Any, inputs: Any) -> Any:
    return model(inputs)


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
    found = np.asarray(_non_finite(state))
    if not found.any():
        return []
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    return [array_name(paths[i]) for i in np.flatnonzero(found)]


def array_name(path: tuple[Any, ...]) -> str:
    """A leaf's path, joined with dots."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".data")


@jax.jit
def _non_finite(state: Any) -> jax.Array:
    def is_bad(path: tuple[Any, ...], x: jax.Array) -> Any:
        # A line search keeps infinity in its state on purpose.
        in_optimizer = "opt_state" in array_name(path)
        return not is_key(x) and (jnp.isnan(x) if in_optimizer else ~jnp.isfinite(x)).any()

    return jnp.array([is_bad(*leaf) for leaf in jax.tree.leaves_with_path(state)])
