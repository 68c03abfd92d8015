"""The ways in which torch turns a module into a file: export, scripting and tracing."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from jnd.io._programs.outline import put_together, take_apart
from jnd.porting._example import Example, Observed, agree, flatten
from jnd.porting._program import Calling
from jnd.porting._respelling import respell


def export(
    example: Example,
    training: bool,
    path: Path,
    *,
    dynamic: str,
    seen: Observed,
    seconds: float,
    decompose: bool = False,
) -> Calling:
    """Export the module.

    Args:
        example: The module and its inputs.
        training: The mode to capture.
        path: Where to save it.
        dynamic: The axes that may vary, where torch can let them: "all", "batch" or "none".
        seen: What calling the module showed.
        seconds: The processor time after which to give up.
        decompose: Whether to rewrite it in torch's core ops.
    """
    module, outlines = example.fresh_module(training), []
    for key in seen.buffers:  # Export sees an assignment only if it is to a buffer.
        owner, name = module.get_submodule(key.rpartition(".")[0]), key.rpartition(".")[2]
        if torch.is_tensor(vars(owner).get(name)):
            owner.register_buffer(name, vars(owner).pop(name), persistent=False)

    def return_flat(module: Any, args: Any, output: Any) -> tuple[Any, ...]:
        outline, tensors = flatten(output)
        outlines.append(outline)
        return tuple(tensors)

    def check_time(module: Any, args: Any) -> None:
        if time.thread_time() > deadline:
            raise TimeoutError(f'it took over {seconds} s. To wait for it, pass dynamic="all"')

    deadline = time.thread_time() + seconds
    respelling = respell(module, tracing=False)
    module.register_forward_hook(return_flat)
    for part in module.modules():
        if seconds < math.inf and not isinstance(part, torch.jit.ScriptModule):
            part.register_forward_pre_hook(check_time)
    wider = example if dynamic == "none" else example.doubled()
    args, kwargs = wider.inputs()
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    tensors = take_apart((args, kwargs), torch.is_tensor)[1]
    for x in tensors if dynamic != "none" else ():
        axes = range(x.ndim) if dynamic == "all" else range(min(x.ndim, 1))
        shapes[x] = {axis: torch.export.Dim.AUTO for axis in axes if x.shape[axis] > 1}
    with _any_length(module, dynamic), torch.enable_grad():
        program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    deadline = math.inf
    program = program.run_decompositions() if decompose else program
    program.example_inputs = None
    torch.export.save(program, path)
    in_doubt = not training and (wider is not example or respelling.has_copied)
    if in_doubt and not agree(example.run(program.module()), seen.output, 1e-3):
        if respelling.has_copied:
            raise ValueError("the module assigns to `.data`, and still uses the old values")
        raise ValueError("the module treats a single sample differently")
    return Calling(outputs=outlines[-1], own_gradients=wider.own_gradients(training))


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


def script(example: Example, training: bool, path: Path) -> Calling:
    """Script the module, which keeps its control flow and both of its modes."""
    torch.jit.save(torch.jit.script(example.fresh_module(training)), path)
    # Scripted, torchvision's detectors return both the losses and the detections.
    homes = (cls.__module__ for cls in type(example.module).__mro__)
    detector = hasattr(example.module, "eager_outputs") and any(
        home.startswith("torchvision.models.detection.") for home in homes
    )
    return Calling(pick=int(not training) if detector else None)


def trace(example: Example, training: bool, path: Path) -> Calling:
    """Trace the module. Tracing takes only tensors, so the rest of the example is built in."""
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
    respell(module, tracing=True)
    with torch.enable_grad():
        traced = torch.jit.trace(module, tuple(tensors), check_trace=False)  # type: ignore[no-untyped-call]
    torch.jit.save(traced, path)
    return Calling(inputs, outlines[-1])
