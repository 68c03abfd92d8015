"""A live torch module as a layer."""

import contextlib
import logging
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jnd import io, nn
from jnd._core.array import NDArray
from jnd._core.errors import check_choice
from jnd._core.host import is_torch_module, is_torch_tensor

if TYPE_CHECKING:
    from jnd.porting._example import Example

# The limits guard against files from strangers, and these files are our own.
_LIMITS = io.Limits(expanded_bytes=2**62, steps=10**9, depth=256)
# For each choice of dynamic axes: its name, and what it means to have fallen back on it.
_EXPORTS = {
    "all": ("Export with dynamic sizes", ""),
    "batch": ("Export with a dynamic batch", "only the batch size may vary"),
    "none": ("Export", "the inputs must have the shapes of the example"),
}
_PATIENCE = 15  # Seconds of processor time.


class _Way(NamedTuple):
    """One way to capture a module, and what the user must be told if it is the one that works."""

    name: str
    save: Callable[["Example", bool, Path], Any]
    caveat: str = ""


def from_torch(
    module: Any, /, *args: Any, training: bool = False, dynamic: str | None = None, **kwargs: Any
) -> nn.Layer:
    """A torch module as a layer, from an example of its inputs.

    The layer is called as the module is, and has a copy of its weights under the same keys. It
    needs no torch from then on, and works with `jit`, `vmap`, `grad`, `nn.run` and `training.fit`.
    Parameters that do not require a gradient are frozen. The module's mode, buffers and attributes
    stay as they are.

    It tries `torch.export` first, with every size of the inputs dynamic where torch can do that.
    If it has to fix the sizes, or to script or trace the module, a warning says so and why.

    Args:
        module: A `torch.nn.Module`, in either mode. A scripted one needs no example.
        *args: Example inputs: tensors or arrays, containers of them, and settings. The layer
            takes the same arguments, and settings keep the values that they have here.
        training: Whether to capture the training mode too, so that `nn.train` applies dropout and
            updates batch norm. Otherwise it runs the code for inference.
        dynamic: Which sizes to try to make dynamic: "all", "batch" (the first axis) or "none".
            The default is "all", but gives up on the sizes of images after 15 s: for networks with
            windows, such as Swin, torch needs many minutes.
        **kwargs: Further example inputs.

    Raises:
        ValueError: No way worked. It gives the reason for each.

    >>> import torch
    >>> module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU())
    >>> model = jnd.porting.from_torch(module, torch.ones(1, 3))
    >>> list(nn.state_dict(model)), model(jnd.ones((5, 3))).shape
    (['0.weight', '0.bias'], (5, 2))
    """
    if not is_torch_module(module):
        hint = ". Open a file with io.load_model" if isinstance(module, str | Path) else ""
        raise TypeError(
            f"porting.from_torch takes a torch.nn.Module, got {type(module).__name__}{hint}"
        )
    check_choice("dynamic", dynamic, (None, *_EXPORTS))
    from jnd.porting._example import Example

    example = Example.of(module, args, kwargs)
    example.refuse_sparse()
    failures: dict[str, Exception] = {}
    for way in _ways(example, dynamic, failures):
        try:
            with _quietly():
                model = _convert(example, way, training)
        except Exception as error:
            failures[way.name] = error
            continue
        if way.caveat:
            lines = [f"porting.from_torch: {way.caveat}", *_reasons(failures)]
            warnings.warn("\n  ".join(lines), stacklevel=2)
        if example.tensors() and example.draws_outside_torch(training):
            warnings.warn(
                "porting.from_torch: the module draws from `random` or `numpy.random`, and the "
                "layer repeats one such draw at every call. Draw with torch.rand instead",
                stacklevel=2,
            )
        frozen = [key for key, p in example.module.named_parameters() if not p.requires_grad]
        held = nn.state_dict(model).keys() & frozen
        return nn.set_trainable(model, False, *held, buffers=False) if held else model
    title = f"porting.from_torch: this {type(example.module).__name__} could not be converted"
    raise ValueError("\n  ".join([title, *_reasons(failures)])) from next(iter(failures.values()))


def _ways(
    example: "Example", dynamic: str | None, failures: dict[str, Exception]
) -> Iterator[_Way]:
    """The ways to try, best first. It looks at the `failures` so far."""
    import torch

    from jnd.porting import _capture

    if isinstance(example.module, torch.jit.ScriptModule):
        yield _Way("Saving", _capture.script)
        return
    try:
        seen = example.observe()
    except Exception as error:
        error.add_note("porting.from_torch: torch raised this, running the module on the example")
        raise
    scripting = _Way("Scripting", _capture.script, "the module was scripted, not exported")
    if unkept := seen.lost or seen.counters:
        failures["Export"] = ValueError(
            f"it would drop the writes to {unkept[0]!r}, which is not a tensor of fixed shape. If "
            "it becomes one at the first call, call the module once before converting it"
        )
        yield scripting
    if seen.lost:
        return
    dropped = f"the writes to {unkept[0]!r} are dropped" if unkept else ""
    has_images = any(x.ndim > 3 for x in example.tensors())
    for i, axes in enumerate(list(_EXPORTS)[list(_EXPORTS).index(dynamic or "all") :]):
        name, caveat = _EXPORTS[axes]
        seconds = _PATIENCE if has_images and not dynamic and not i else math.inf
        save = partial(_capture.export, dynamic=axes, seen=seen, seconds=seconds)
        caveat = ", and ".join(filter(None, [caveat if i else "", dropped]))
        yield _Way(name, save, caveat)
        if isinstance(failures[name], io.UnsupportedOps):
            yield _Way(name, partial(save, decompose=True), caveat)
            break
        if "DataDependent" in type(failures[name]).__name__:  # Fixing sizes would not help.
            break
    if not unkept:
        yield scripting
    if not (unkept or seen.buffers):
        yield _Way(
            "Tracing",
            _capture.trace,
            "the module was traced, so for any input it takes the branches that the example took, "
            "and what went through .item() or NumPy keeps the example's value",
        )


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


def _convert(example: "Example", way: _Way, training: bool) -> nn.Layer:
    # Imported here, so that only those who convert a model wait for the table of ops.
    from jnd.io._base.byte_reader import Source
    from jnd.io._load_model import read_program
    from jnd.io._programs.weights import Weights
    from jnd.porting._program import Captured

    weights, modes = None, []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as files:
        for mode in (False, True)[: 1 + training]:
            calling = way.save(example, mode, path := Path(folder, f"{mode}.pt2"))
            source = Source(path, _LIMITS, files)
            weights = weights or Weights(source)
            weights.suffix = "_in_training" if mode else ""
            modes.append((read_program(source, weights), calling))
        assert weights is not None
        model = weights.build(Captured(modes, weights))
    if example.args or example.kwargs:
        _try_out(model, example)
    return model


def _try_out(model: nn.Layer, example: "Example") -> None:
    """Raise if the layer refuses the example, as far as that shows without computing anything."""
    from jnd.io._programs.aten.run import NeedsValues
    from jnd.io._programs.aten.tensor import map_nested

    def call(model: nn.Layer) -> Any:
        arrays = map_nested(lambda x: NDArray(x) if is_torch_tensor(x) else x, example.inputs())
        return nn.run(model, *arrays[0], key=jax.random.key(0), **arrays[1])[1]

    with contextlib.suppress(NeedsValues):
        jax.eval_shape(call, model)


def _reasons(failures: dict[str, Exception]) -> list[str]:
    def first_line(error: Exception) -> str:
        return (str(error).strip() or type(error).__name__).splitlines()[0][:300]

    first = {first_line(error): name for name, error in reversed(failures.items())}
    return [f"{name} failed: {line}" for line, name in reversed(first.items())]
