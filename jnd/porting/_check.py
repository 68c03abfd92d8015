"""Finding where a port from torch first goes wrong."""

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jnd import io, nn
from jnd.nn._tools.watch_calls import watching


class Difference(NamedTuple):
    """How far one call of one layer is from torch's.

    Attributes:
        layer: Its path; "" is the whole model.
        call: Which of its calls this was, from 0.
        absolute: The largest absolute difference; infinite if the shapes or the NaNs differ.
        relative: That, over the largest magnitude in torch's output.
        shapes: The shapes of our outputs, then of torch's.
    """

    layer: str
    call: int
    absolute: float
    relative: float
    shapes: tuple[list[tuple[int, ...]], list[tuple[int, ...]]]


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. It prints as a sentence or two.

    Attributes:
        first: The first call to diverge, or None.
        compared: Every call that was compared, in the order in which they finished.
        unmatched: Recorded names that no layer was seen to answer to, such as torch's
            `nn.ReLU` where the port calls `F.relu`.
    """

    first: Difference | None
    compared: tuple[Difference, ...]
    unmatched: tuple[str, ...]

    def __repr__(self) -> str:
        if self.first is None:
            worst = max(each.relative for each in self.compared)
            return f"All {len(self.compared)} outputs match, to {worst:.2g} of their size."
        layer, call, absolute, relative, (ours, theirs) = self.first
        name = (repr(layer) if layer else "the model itself") + (f", call {call}," * bool(call))
        how = f"by up to {absolute:.3g}, which is {relative:.2g} of its size"
        if ours != theirs:
            how = f"its shapes are {ours}, and torch's {theirs}"
        before = self.compared[: self.compared.index(self.first)]
        last = f" The last to match is {before[-1].layer!r}." if before else ""
        return f"The first layer to diverge is {name}: {how}.{last}"


def check(
    model: nn.Layer,
    x: Any,
    activations: str | os.PathLike[str] | Mapping[str, Any],
    *,
    tolerance: float = 1e-3,
) -> Report:
    """Run `model` in inference, and compare each layer's output with the one torch recorded.

    Products are taken in full float32: the default of a GPU or a TPU rounds their operands, which
    would make a correct port look wrong. Record on a CPU, or with torch's TF32 turned off.

    Args:
        model: The port, with the same weights and the same layer names.
        x: The input that torch was given, or a tuple of several.
        activations: A file or a dict. Under each name of torch's `named_modules` it has that
            module's output, or a list of them with one for each call.
        tolerance: The largest difference to accept, as a share of the output's largest magnitude.
    """
    recorded = activations if isinstance(activations, Mapping) else io.load(activations)
    if not isinstance(recorded, Mapping):
        raise TypeError("porting.check: activations must hold a dict from layer names to outputs")
    calls: Counter[str] = Counter()
    compared = []

    def compare(path: str, layer: nn.Layer, run: Callable[[], Any]) -> Any:
        output = run()
        ours, theirs = jax.tree.leaves(output), recorded.get(path, [])
        each = theirs if isinstance(theirs, list) else [theirs]
        if calls[path] < len(each) and not any(isinstance(y, jax.core.Tracer) for y in ours):
            wanted = jax.tree.leaves(each[calls[path]])
            compared.append(_difference(path, calls[path], ours, wanted))
            calls[path] += 1
        return output

    with watching(model, compare), jax.default_matmul_precision("highest"):
        model(*x) if isinstance(x, tuple) else model(x)
    if not compared:
        raise ValueError(
            f"porting.check: no layer has a recorded name. The first are {list(recorded)[:3]}, "
            f"and the model's are {[path for path, _ in nn.named_layers(model)][:3]}"
        )
    first = next((each for each in compared if each.relative > tolerance), None)
    return Report(first, tuple(compared), tuple(name for name in recorded if not calls[name]))


def _difference(path: str, call: int, ours: list[Any], theirs: list[Any]) -> Difference:
    shapes = [np.shape(y) for y in ours], [np.shape(y) for y in theirs]
    if shapes[0] != shapes[1]:
        return Difference(path, call, math.inf, math.inf, shapes)
    absolute = relative = 0.0
    for pair in zip(ours, theirs, strict=True):
        a, b = (np.asarray(y).astype(np.complex128) for y in pair)
        unequal = (a != b) & ~(np.isnan(a) & np.isnan(b))
        gap = float(np.abs(a[unequal] - b[unequal]).max(initial=0))
        gap = math.inf if math.isnan(gap) else gap
        size = float(np.abs(b[np.isfinite(b)]).max(initial=0)) or 1.0
        absolute, relative = max(absolute, gap), max(relative, gap / size)
    return Difference(path, call, absolute, relative, shapes)
