"""The ways in which torch turns a module into a file: export, scripting and tracing."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from jnd.io._programs.aten.tensor import map_nested
from jnd.io._programs.outline import put_together, take_apart
from jnd.porting._autograd import Gradients
from jnd.porting._example import Example, agree, flatten
from jnd.porting._observing import Observed
from jnd.porting._program import Calling
from jnd.porting._respelling import Respelling, during_calls
from jnd.porting._sizes import SizeTests


class Saved(NamedTuple):
    """What goes with a file that was written.

    Attributes:
        calling: How to call its code.
        smaller: Examples with a size of 1 for which the module takes other branches.
    """

    calling: Calling
    smaller: Sequence[Example] = ()


def export(
    example: Example,
    training: bool,
    seen: Observed,
    path: Path,
    *,
    dynamic: str,
    seconds: float = math.inf,
    decompose: bool = False,
) -> Saved:
    """Export the module.

    Args:
        example: The module and its inputs.
        training: The mode to capture.
        seen: What calling the module showed.
        path: Where to save it.
        dynamic: The axes that may vary, where torch can let them: "all", "batch" or "none".
        seconds: The processor time after which to give up.
        decompose: Whether to rewrite it in torch's core ops.
    """
    module, outlines = _with_buffers(example.fresh_module(training), seen.state), []
    gradients, respelling, tests = Gradients(module), Respelling(tracing=False), SizeTests()

    def return_flat(module: Any, args: Any, output: Any) -> tuple[Any, ...]:
        outline, tensors = flatten(output)
        outlines.append(outline)
        return *tensors, *gradients.finish()

    def check_time(module: Any, args: Any) -> None:
        if time.thread_time() > deadline:
            raise TimeoutError(f'it took over {seconds} s. To wait for it, pass dynamic="all"')

    deadline = time.thread_time() + seconds
    if seen.own_gradients:  # The module may add a hook only where there will be a gradient.
        module.register_forward_pre_hook(_track_inputs, prepend=True, with_kwargs=True)
    module.register_forward_hook(return_flat)
    for part in module.modules():
        if seconds < math.inf and not isinstance(part, torch.jit.ScriptModule):
            part.register_forward_pre_hook(check_time)
    args, kwargs = example.inputs()
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    tensors = take_apart((args, kwargs), torch.is_tensor)[1]
    for x in tensors if dynamic != "none" else ():
        axes = range(x.ndim) if dynamic == "all" else range(min(x.ndim, 1))
        shapes[x] = {axis: torch.export.Dim.AUTO for axis in axes if x.shape[axis] > 1}
    during_calls(module, respelling.watching, tests.watching, gradients.watching)
    with _any_length(module, dynamic), torch.enable_grad():
        program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    deadline = math.inf
    saved = program.run_decompositions() if decompose else program
    saved.example_inputs = None
    torch.export.save(saved, path)
    if respelling.has_copied:
        expected = example.run(example.fresh_module(training))
        if not agree(example.run(program.module())[: len(expected)], expected, 1e-3):
            raise ValueError("the module assigns to `.data`, and still uses the old values")
    smallest, smaller = tests.branches(example, training, program)
    for p in module.parameters():  # Export leaves cycles, which would keep this copy alive.
        p.data = p.data.new_empty(0)
    return Saved(Calling(outputs=outlines[-1], smallest=smallest, settled=seen.settled), smaller)


def _with_buffers(module: Any, state: dict[str, Any]) -> Any:
    """Export sees an assignment only if it is to a buffer."""
    for key, dtype in state.items():
        path, _, name = key.rpartition(".")
        if name in vars(owner := module.get_submodule(path)):
            value = torch.as_tensor(vars(owner).pop(name), dtype=dtype)
            owner.register_buffer(name, value, persistent=False)
    return module


def _track_inputs(module: Any, args: Any, kwargs: Any) -> Any:
    def tracked(x: Any) -> Any:
        is_float = torch.is_tensor(x) and x.is_floating_point()
        return x * x.new_ones(()).requires_grad_() if is_float else x

    return map_nested(tracked, (args, kwargs))


@contextlib.contextmanager
def _any_length(module: Any, dynamic: str) -> Iterator[None]:
    """By itself, export fixes the length of the input of an LSTM or a GRU."""
    if dynamic != "all" or not any(isinstance(part, torch.nn.RNNBase) for part in module.modules()):
        yield
        return
    from torch.export import _patches  # If a release moves it, the next way is tried.

    def forget() -> None:  # torch goes on using the rule that an op was first exported with.
        for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            op._dispatch_cache.clear()

    with contextlib.ExitStack() as stack:
        stack.callback(forget)
        stack.enter_context(_patches.register_lstm_while_loop_decomposition())
        stack.enter_context(_patches.register_gru_while_loop_decomposition())
        forget()
        yield


def script(example: Example, training: bool, seen: Observed, path: Path) -> Saved:
    """Script the module, which keeps its control flow and both of its modes."""
    torch.jit.save(torch.jit.script(example.fresh_module(training)), path)
    # Scripted, torchvision's detectors return both the losses and the detections.
    homes = (cls.__module__ for cls in type(example.module).__mro__)
    detector = hasattr(example.module, "eager_outputs") and any(
        home.startswith("torchvision.models.detection.") for home in homes
    )
    pick = int(not training) if detector else None
    return Saved(Calling(pick=pick, own_gradients=seen.own_gradients, settled=seen.settled))


def trace(example: Example, training: bool, seen: Observed, path: Path) -> Saved:
    """Trace the module. Tracing takes only tensors, so the rest of the example is built in."""
    if seen.state:
        raise ValueError(f"it would drop the writes to {next(iter(seen.state))!r}")
    module, outlines = example.fresh_module(training), []
    inputs, tensors = take_apart(example.by_name(), torch.is_tensor)
    count, original = len(example.args), type(module).forward

    def forward(self: Any, *flat: Any) -> tuple[Any, ...]:
        named = list(put_together(inputs, iter(flat)).items())
        outline, found = flatten(
            original(self, *dict(named[:count]).values(), **dict(named[count:]))
        )
        outlines.append(outline)
        return tuple(found)

    # A subclass, since a wrapper would add to the names of the weights.
    module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})
    during_calls(module, Respelling(tracing=True).watching)
    with torch.enable_grad():
        traced = torch.jit.trace(module, tuple(tensors), check_trace=False)  # type: ignore[no-untyped-call]
    torch.jit.save(traced, path)
    calling = Calling(inputs, outlines[-1], own_gradients=seen.own_gradients, settled=seen.settled)
    return Saved(calling)
