"""Finding the layer in which a step first met NaN or infinity, by running it again."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jnd import nn
from jnd.nn._base.fusion import observer
from jnd.nn._layers.scan_remat import unrolled
from jnd.nn._tools.watch_calls import watching
from jnd.training._diagnosis import array_name

_INFINITE, _NAN = 1, 2


class Finding(NamedTuple):
    """Where it began, in words; and if the loss was finite, the array that would be spoilt."""

    where: str
    spoilt: str | None = None


def search(loss_and_grads: Callable[..., tuple[jax.Array, Any]], *args: Any) -> Finding | None:
    """Compile and run the function with each layer watched. None if nothing can be found."""
    log = _Log()

    def watched(*args: Any) -> Any:
        with log.watching(), unrolled():
            loss, grads = loss_and_grads(*args)
        return loss, jax.tree.map(_fault, grads)

    try:
        with jax.disable_jit(False):
            loss, faults = jax.device_get(jax.jit(watched)(*args))
        jax.effects_barrier()
    except Exception:  # Such as forward derivatives in the loss. The error itself is still raised.
        return None
    if not np.isfinite(loss):
        return Finding(log.first_output())
    spoilt = [array_name(path) for path, fault in jax.tree.leaves_with_path(faults) if fault]
    return Finding(log.first_gradient(spoilt[-1]), spoilt[0]) if spoilt else None


class _Event(NamedTuple):
    """The start or the end of a layer's call."""

    layer: str
    is_end: bool


class _Log:
    """The calls of a traced program in order, and what their outputs and gradients held."""

    def __init__(self) -> None:
        self._events: list[_Event] = []
        self._outputs: dict[int, int] = {}
        self._grads: dict[int, int] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # Each transform makes its own copy of the model, whose layers are known once it is called.
        def outermost(model: nn.Layer, run: Callable[[], Any]) -> Any:
            with watching(model, self._watch):
                return run() if model._wrapped else self._watch("", model, run)

        token = observer.set(outermost)
        try:
            yield
        finally:
            observer.reset(token)

    def first_output(self) -> str:
        """Where the forward pass went wrong."""
        ends = sorted(self._outputs)
        faults = [self._outputs[i] for i in ends]
        first = faults.index(_NAN) if _NAN in faults else len(faults) - 1
        if not faults or not faults[first]:
            return "The output of the model's last layer was finite, so it began in the loss"
        while first and faults[first - 1]:  # An infinity that led nowhere is a mask's.
            first -= 1
        return f"The first output that was not finite is that of {self._events[ends[first]].layer}"

    def first_gradient(self, parameter: str) -> str:
        """Where the backward pass went wrong, given the last parameter that it reached."""
        if not (bad := [i for i, fault in self._grads.items() if fault]):
            path = parameter.rpartition(".")[0]
            owners = (e.layer for e in self._events if e.layer.startswith(f"layer {path!r}"))
            return f"It began in the gradient of {parameter}, in {next(owners, 'the model')}"
        after = self._events[max(bad) + 1 :]
        starts = next((i for i, event in enumerate(after) if event.is_end), 0)
        source = after[max(starts - 1, 0)].layer if after else "the loss"
        return (
            f"It began in the gradient of {source}, or of code between that and "
            f"{self._events[max(bad)].layer}"
        )

    def _watch(self, path: str, layer: nn.Layer, run: Callable[[], Any]) -> Any:
        kind = type(layer).__name__
        name = f"layer {path!r} ({kind})" if path else f"the model ({kind})"
        self._events.append(_Event(name, False))
        output = run()
        self._events.append(_Event(name, True))
        number = len(self._events) - 1

        def note(found: dict[int, int], fault: Any) -> None:
            found[number] = max(found.get(number, 0), int(np.max(fault)))

        @jax.custom_vjp
        def passed(x: jax.Array) -> jax.Array:
            return x

        def backward(_: None, grad: jax.Array) -> tuple[jax.Array]:
            jax.debug.callback(functools.partial(note, self._grads), _fault(grad))
            return (grad,)

        passed.defvjp(lambda x: (x, None), backward)

        def probe(x: Any) -> Any:
            if not isinstance(x, jax.Array) or not jnp.issubdtype(x.dtype, jnp.inexact):
                return x
            jax.debug.callback(functools.partial(note, self._outputs), _fault(x))
            return passed(x)

        return jax.tree.map(probe, output)


def _fault(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x).any(), _NAN, jnp.isinf(x).any() * _INFINITE)
