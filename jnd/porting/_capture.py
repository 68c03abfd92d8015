"""The ways in which torch turns a module into a file: export, scripting and tracing."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from jnd.io._programs.outline import put_together, take_apart
from jnd.porting._example import Example, agree, flatten
from jnd.porting._program import Calling


def export(
    example: Example,
    training: bool,
    path: Path,
    *,
    dynamic: str,
    state: Iterable[str],
    expected: list[Any],
    decompose: bool = False,
) -> Calling:
    """Export the module.

    Args:
        example: The module and its inputs.
        training: The mode to capture.
        path: Where to save it.
        dynamic: The axes that may vary, where torch can let them: "all", "batch" or "none".
        state: The attributes that the module assigns to.
        expected: What the module gives for the example, in inference.
        decompose: Whether to rewrite it in torch's core ops.
    """
    module, outlines = example.fresh_module(training), []
    for key in state:  # Export sees an assignment only if it is to a buffer.
        owner, name = module.get_submodule(key.rpartition(".")[0]), key.rpartition(".")[2]
        if torch.is_tensor(vars(owner).get(name)):
            owner.register_buffer(name, vars(owner).pop(name), persistent=False)

    def return_flat(module: Any, args: Any, output: Any) -> tuple[Any, ...]:
        outline, tensors = flatten(output)
        outlines.append(outline)
        return tuple(tensors)

    module.register_forward_hook(return_flat)
    # torch fixes every size that is 1 in the example, so a single sample is given twice.
    args, kwargs = example.inputs(batch=1 if dynamic == "none" else 2)
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    tensors = take_apart((args, kwargs), torch.is_tensor)[1]
    for x in tensors if dynamic != "none" else ():
        axes = range(x.ndim) if dynamic == "all" else range(min(x.ndim, 1))
        shapes[x] = {axis: torch.export.Dim.AUTO for axis in axes if x.shape[axis] > 1}
    program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    program = program.run_decompositions() if decompose else program
    program.example_inputs = None
    torch.export.save(program, path)
    given = take_apart((example.args, example.kwargs), torch.is_tensor)[1]
    doubled = any(a.shape != b.shape for a, b in zip(tensors, given, strict=True))
    if doubled and not training and not agree(example.run(program.module()), expected):
        raise ValueError("the module treats a single sample differently")
    return Calling(outputs=outlines[-1])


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
    traced = torch.jit.trace(module, tuple(tensors), check_trace=False)  # type: ignore[no-untyped-call]
    torch.jit.save(traced, path)
    return Calling(inputs, outlines[-1])
