"""A live torch module as a layer."""

import warnings
from pathlib import Path
from typing import Any

from jnd import nn
from jnd._core.errors import check_choice
from jnd._core.host import is_torch_module


def from_torch(
    module: Any,
    /,
    *args: Any,
    training: bool | None = None,
    dynamic: str | None = None,
    trace: bool = False,
    **kwargs: Any,
) -> nn.Layer:
    """A torch module as a layer, from an example of its inputs.

    The layer is called as the module is, and has a copy of its weights under the same keys. It
    needs no torch from then on, and works with `jit`, `vmap`, `grad`, `nn.run` and `training.fit`.
    Parameters that do not require a gradient are frozen. The module is not changed.

    It tries `torch.export` first, with every size of the inputs dynamic where torch can do that.
    If it has to fix the sizes, or to script the module, a warning says so and why. An input that
    the captured code would be wrong for is an error.

    Args:
        module: A `torch.nn.Module`. A scripted one needs no example. If only some of its parts
            are in eval mode, those stay in it under `nn.train`.
        *args: Example inputs: tensors or arrays, containers of them, and settings. The layer
            takes the same arguments, and settings keep the values that they have here.
        training: By default the training mode is captured too, and if that cannot be done,
            `nn.train` raises the reason. True raises it at once. With False, which is quicker,
            `nn.train` runs the code for inference: no dropout, and batch norm stays as it is.
        dynamic: Which sizes to try to make dynamic: "all", "batch" (the first axis) or "none".
            The default is "all", but gives up on the sizes of images after 15 s: for networks with
            windows, such as Swin, torch needs many minutes.
        trace: Whether to trace the module instead. For any input, the layer then takes the
            branches that the example took, and what went through `.item()` or NumPy keeps the
            example's value.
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
    check_choice("dynamic", dynamic, (None, "all", "batch", "none"))
    check_choice("training", training, (None, False, True))
    check_choice("trace", trace, (False, True))
    from jnd.porting._conversion import Conversion
    from jnd.porting._example import Example

    example = Example.of(module, args, kwargs)
    example.check()
    model, notice = Conversion(example, training, dynamic, trace).best()
    if notice:
        warnings.warn(f"porting.from_torch: {notice}", stacklevel=2)
    frozen = [key for key, p in example.module.named_parameters() if not p.requires_grad]
    held = nn.state_dict(model).keys() & frozen
    return nn.set_trainable(model, False, *held, buffers=False) if held else model
