"""Noticing that a callback has changed something that the compiled steps read."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from jnd import nn
from jnd._core.program_keys import source_key
from jnd._core.programs import Program
from jnd.nn._base.pytree import attributes, children
from jnd.nn._base.snapshots import snapshot


class Changes:
    """Has `programs` traced again when a global or an attribute that their code names changes.

    Tracing after each callback would be surer, but costs far more than a small model's step.
    """

    def __init__(self, programs: list[Program], functions: Iterable[Any], model: Any) -> None:
        layers = [x for _, x in nn.named_layers(model)] if isinstance(model, nn.Layer) else []
        owners = {owner for layer in layers for owner in type(layer).__mro__}
        owners = {owner for owner in owners if not owner.__module__.startswith("jnd.")}
        methods = [f for owner in owners for f in vars(owner).values() if inspect.isfunction(f)]
        settings = [v for x in layers for k, v in attributes(x).items() if k not in children(x)]
        code = [*functions, *owners, *map(inspect.unwrap, methods), *settings]
        self._programs, self._code = programs, [x for x in code if source_key(x) is None]

    @contextlib.contextmanager
    def noticed(self) -> Iterator[None]:
        """Look for a change that the block makes."""
        before = list(map(snapshot, self._code))
        yield
        if list(map(snapshot, self._code)) != before:
            for program in self._programs:
                program.forget()
