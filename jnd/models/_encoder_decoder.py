"""What the models that read one sequence and write another have in common."""

from typing import Any

import jax.numpy as jnp

from jnd._core.array import ArrayLike, raw
from jnd.models._inputs.texts import IGNORED
from jnd.models._model import token_count


def decoder_input(config: Any, ids: ArrayLike | None, labels: ArrayLike | None) -> ArrayLike:
    """The decoder's ids: as given, or else the start token and all but the last of the labels."""
    if ids is not None:
        return ids
    if labels is None:
        raise TypeError(
            "the decoder needs decoder_input_ids=, or labels= to make them from. To have the "
            "model write them, use models.generate"
        )
    token_count(labels, None)
    earlier = raw(labels)[:, :-1]
    earlier = jnp.where(earlier == IGNORED, config.pad_token_id or 0, earlier)
    return jnp.pad(earlier, ((0, 0), (1, 0)), constant_values=config.decoder_start_token_id)


def unwrapped(block: Any) -> Any:
    """The block inside `nn.Remat` or its like."""
    return unwrapped(vars(block)[block._wrapped]) if block._wrapped else block
