"""Trying the ways to capture a module, until one gives a layer."""

import contextlib
import logging
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import jax
import torch

from jnd import io, nn
from jnd._core.array import NDArray
from jnd._core.host import is_torch_tensor
from jnd.io._base.byte_reader import Source
from jnd.io._load_model import read_program
from jnd.io._programs.aten.run import NeedsValues
from jnd.io._programs.aten.tensor import map_nested
from jnd.io._programs.weights import Weights
from jnd.porting import _capture
from jnd.porting._example import Example, first_line
from jnd.porting._observing import Observed, Unconvertible, observe, unlike_floats
from jnd.porting._program import Captured, Version

# The limits guard against files from strangers, and these files are our own.
_LIMITS = io.Limits(expanded_bytes=2**62, steps=10**9, depth=256)
# For each choice of dynamic axes: its name, and what it means to have fallen back on it.
_EXPORTS = {
    "all": ("Export with dynamic sizes", ""),
    "batch": ("Export with a dynamic batch", "only the batch size may vary"),
    "none": ("Export", "the inputs must have the shapes of the example"),
}
_PATIENCE = 15  # Seconds of processor time.
_MOST_VERSIONS = 8  # Of each mode: enough for a size of 1 along any of three axes.
_BRANCHES = (
    "Write a branch on values with torch.where or torch.cond, and leave NumPy out. Or pass "
    "trace=True, if every input may take the branches and the NumPy values of the example"
)
_RUNNING = "Running it in training mode"
_NOTHING_SEEN = Observed(False, {}, [], (), ())

Failures = dict[str, Exception]


class _Way(NamedTuple):
    """One way to capture a module, and what the user must be told if it is the one that works."""

    name: str
    save: Callable[[Example, bool, Observed, Path], _capture.Saved]
    caveat: str = ""
    axes: str | None = None  # For an export, those that are dynamic.


_SCRIPTING = _Way("Scripting", _capture.script, "the module was scripted, not exported")


class Conversion:
    """One call of `from_torch`."""

    def __init__(
        self, example: Example, training: bool | None, dynamic: str | None, trace: bool
    ) -> None:
        self._example, self._dynamic, self._trace = example, dynamic, trace
        self._must_train = bool(training)
        self._kind = type(example.module).__name__
        self._is_script = isinstance(example.module, torch.jit.ScriptModule)
        self._wider = example
        self._unlike: tuple[str, ...] = ()
        self._seen = {False: _NOTHING_SEEN}
        self._in_training: Failures = {}
        if not self._is_script:
            with _quietly():
                self._observe(training is not False)

    def best(self) -> tuple[nn.Layer, str]:
        """The layer, and what to tell the user of the way that worked."""
        failures: Failures = {}
        for way in self._ways(False, self._dynamic, failures):
            try:
                with _quietly():
                    model, lacks = self._layer(way)
            except Exception as error:
                failures[way.name] = error
                continue
            if lacks and way.axes and True in self._seen:
                # A script keeps more, but both modes must then hold their state in its way.
                with contextlib.suppress(Exception), _quietly():
                    scripted, missing = self._layer(_SCRIPTING)
                    if not missing:
                        return scripted, _listed(_SCRIPTING.caveat, self._in_training)
            if lacks and self._must_train:
                raise ValueError(f"porting.from_torch: {lacks}")
            return model, way.caveat and _listed(way.caveat, failures)
        title = f"porting.from_torch: this {self._kind} could not be converted"
        raise ValueError(_listed(title, failures)) from next(iter(failures.values()))

    def _observe(self, training: bool) -> None:
        example = self._example
        try:
            self._seen[False] = observe(example, False)
        except Unconvertible as error:
            raise ValueError(
                f"porting.from_torch: this {self._kind} cannot be converted: {error}"
            ) from None
        except Exception as error:
            error.add_note(
                "porting.from_torch: torch raised this, running the module on the example"
            )
            raise
        self._unlike = unlike_floats(example)
        if self._dynamic != "none" and not self._trace:
            self._wider = example.doubled()
        if training and self._seen[False].has_modes:
            try:
                self._seen[True] = observe(self._wider, True)
            except Exception as error:
                self._in_training[_RUNNING] = error
        # Both modes hold the state of either.
        state = {k: v for seen in self._seen.values() for k, v in seen.state.items()}
        self._seen = {mode: seen._replace(state=state) for mode, seen in self._seen.items()}

    def _ways(self, training: bool, dynamic: str | None, failures: Failures) -> Iterator[_Way]:
        """The ways to try, best first. It looks at the `failures` so far."""
        if self._is_script:
            yield _Way("Saving", _capture.script)
            return
        if lost := self._seen[training].lost:
            failures["Tracing" if self._trace else "Export"] = ValueError(
                f"it would drop the writes to {lost[0]!r}, which is not a tensor of fixed shape. "
                "If only the first call sets it, call the module once before converting it"
            )
        elif self._trace:
            yield _Way("Tracing", _capture.trace)
        else:
            yield from self._exports(dynamic, failures)
        if not (self._trace or training):
            yield _SCRIPTING

    def _exports(self, dynamic: str | None, failures: Failures) -> Iterator[_Way]:
        has_images = any(x.ndim > 3 for x in self._example.tensors())
        for i, axes in enumerate(list(_EXPORTS)[list(_EXPORTS).index(dynamic or "all") :]):
            name, caveat = _EXPORTS[axes]
            seconds = _PATIENCE if has_images and not dynamic and not i else math.inf
            save = partial(_capture.export, dynamic=axes, seconds=seconds)
            way = _Way(name, save, caveat if i else "", axes)
            yield way
            if isinstance(failures[name], io.UnsupportedOps):
                yield way._replace(save=partial(save, decompose=True))
                return
            if _depends_on_values(failures[name]):  # Fixing sizes would not help.
                return

    def _layer(self, way: _Way) -> tuple[nn.Layer, str]:
        """The layer that this way gives, and why it cannot train, if it cannot."""
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            files = _Files(Path(folder), stack)
            # A script that is saved in training mode has both.
            modes = [self._versions(files, way, self._is_script)]
            failures = self._in_training
            wanted = True in self._seen or _RUNNING in failures
            for other in self._training_ways(way, failures) if wanted else ():
                try:
                    modes.append(self._versions(files, other, True))
                    break
                except Exception as error:
                    failures[other.name] = error
            lacks = self._refusal(failures) if wanted and len(modes) == 1 else ""
            model = files.weights.build(Captured(modes, lacks, self._unlike, files.weights))
        if self._example.args or self._example.kwargs:
            _try_out(model, self._example)
        return model, lacks

    def _training_ways(self, way: _Way, failures: Failures) -> Iterator[_Way]:
        # In training, a script may take more inputs than the example has, as a detector does.
        if way is _SCRIPTING and not isinstance(failures.get(_RUNNING), Unconvertible):
            return iter([way])
        return self._ways(True, way.axes, failures) if True in self._seen else iter(())

    def _versions(self, files: "_Files", way: _Way, training: bool) -> list[Version]:
        """The code of one mode, and then its versions for sizes of 1."""
        seen = self._seen.get(training, self._seen[False])
        example = self._example if way.axes == "none" else self._wider
        version, waiting = files.capture(partial(way.save, example, training, seen))
        versions, tried = [version], set[Any]()
        for smaller in waiting:
            shapes = tuple(x.shape for x in smaller.tensors())
            if shapes not in tried and len(tried) + 1 < _MOST_VERSIONS:
                tried.add(shapes)
                with contextlib.suppress(Exception):  # Then the layer refuses these sizes.
                    version, more = files.capture(partial(way.save, smaller, training, seen))
                    versions.append(version)
                    waiting += more
        return versions

    def _refusal(self, failures: Failures) -> str:
        title = (
            f"the training mode of this {self._kind} could not be captured. To train its code for "
            "inference instead, give porting.from_torch training=False"
        )
        return _listed(title, failures, hint=False)


class _Files:
    """The files that torch saves for one layer, read into the same weights."""

    weights: Weights

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._folder, self._stack, self._count = folder, stack, 0

    def capture(self, save: Callable[[Path], _capture.Saved]) -> tuple[Version, list[Example]]:
        """The code that `save` writes, and the examples that need other code."""
        calling, smaller = save(path := self._folder / f"{self._count}.pt2")
        source = Source(path, _LIMITS, self._stack)
        if not self._count:
            self.weights = Weights(source)
        self.weights.suffix = f"_in_version_{self._count}" if self._count else ""
        self._count += 1
        return (read_program(source, self.weights), calling), list(smaller)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torch prints, logs and warns at length of what is only a failed attempt here."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)


def _try_out(model: nn.Layer, example: Example) -> None:
    """Raise if the layer refuses the example, as far as that shows without computing anything."""

    def call(model: nn.Layer) -> Any:
        arrays = map_nested(lambda x: NDArray(x) if is_torch_tensor(x) else x, example.inputs())
        return nn.run(model, *arrays[0], key=jax.random.key(0), **arrays[1])[1]

    with contextlib.suppress(NeedsValues):
        jax.eval_shape(call, model)


def _depends_on_values(error: Exception) -> bool:
    return "DataDependent" in type(error).__name__ or "numpy" in str(error).lower()


def _listed(title: str, failures: Failures, hint: bool = True) -> str:
    first = {first_line(error): name for name, error in reversed(failures.items())}
    reasons = [f"{name} failed: {line}" for line, name in reversed(first.items())]
    is_stuck = hint and _SCRIPTING.name in failures
    advice = [_BRANCHES] if is_stuck and any(map(_depends_on_values, failures.values())) else []
    return "\n  ".join([title, *reasons, *advice])
