"""Finding out why a loss is not finite."""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jnd import nn
from jnd.training._batches import Batch
from jnd.training._processes import local
from jnd.training._step import Objective, wrapped


def check_targets(model: nn.Layer, batch: Batch, objective: Objective) -> None:
    """Run the loss uncompiled, where a label out of range raises rather than giving NaN."""
    inputs, *targets = wrapped(local(batch.arrays))
    output = jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), jax.eval_shape(model, inputs))
    objective.loss(output, *targets)


def explain_divergence(where: str, model: nn.Layer, batch: Batch, objective: Objective) -> NoReturn:
    """Raise `FloatingPointError`, with the likeliest cause."""
    cause = "Lower the learning rate, clip the gradients, or scale the inputs to about 1"
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(local(batch.arrays))):
        cause = "That batch of the data holds NaN or infinity"
    try:
        check_targets(model, batch, objective)
    except IndexError as error:
        cause = f"A label does not fit the model's outputs ({error})"
    raise FloatingPointError(f"fit: {where.replace('nan', 'NaN')}. {cause}")
