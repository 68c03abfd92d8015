"""What the data needs to know of the model that it is for."""

import inspect
import math
from typing import Any, NamedTuple

from jnd import nn


class Traits(NamedTuple):
    """A model's inputs.

    Attributes:
        names: Those of the arguments of its call.
        pad_id: The token that pads.
        limit: The most tokens that it takes, which may be infinite; None if it does not say.
        is_language_model: Whether it predicts the next token.
        repacks: Whether its blocks can run on fewer rows, with the padding left out.
    """

    names: tuple[str, ...] = ()
    pad_id: int = 0
    limit: float | None = None
    is_language_model: bool = False
    repacks: bool = False

    @classmethod
    def of(cls, model: Any) -> "Traits":
        """Those of a layer. Anything else has none."""
        if not isinstance(model, nn.Layer):
            return cls()
        model = innermost(model)
        pad_id = getattr(getattr(model, "config", None), "pad_token_id", None)
        limit = getattr(model, "max_length", 0)
        return cls(
            tuple(inputs_of(model)),
            pad_id if isinstance(pad_id, int) and pad_id > 0 else 0,
            math.inf if limit is None else limit if isinstance(limit, int) and limit else None,
            predicts_next_token(model),
            getattr(type(model), "_repacks", False),
        )


def predicts_next_token(model: Any) -> bool:
    """Whether the model says that its output at each position is the logits of the next token."""
    return getattr(innermost(model), "predicts_next_token", False) is True


def innermost(model: Any) -> Any:
    """`model` without wrappers such as `Remat`, which pass their arguments on."""
    while name := getattr(type(model), "_wrapped", None):
        model = vars(model)[name]
    return model


def inputs_of(model: Any) -> dict[str, inspect.Parameter]:
    """The parameters of the model's call, but for `ctx`."""
    parameters = list(inspect.signature(type(innermost(model)).__call__).parameters.values())
    return {p.name: p for p in parameters[1:] if p.name != "ctx"}
