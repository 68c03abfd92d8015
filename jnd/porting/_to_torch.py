"""Copying weights into a live torch module."""

from typing import Any, TypeVar

import numpy as np

from jnd import nn
from jnd._core.host import is_torch_module, is_torch_tensor

M = TypeVar("M")


def to_torch(model: nn.Layer, module: M) -> M:
    """Copy the parameters and buffers of `model` into the torch `module`, in place.

    It is the inverse of `from_torch`, and serves any model that has the module's state dict keys.
    Each tensor keeps its identity, dtype and device, so ties and optimisers stay valid.

    Args:
        model: The model that has the weights.
        module: The `torch.nn.Module` that is to get them.

    Returns:
        `module`.

    Raises:
        ValueError: It lists every key that is missing, unexpected or of another shape. The module
            is then unchanged.

    >>> import torch
    >>> layer = nn.Linear(2, 1, key=jax.random.key(0)).replace(bias=jnd.array([0.5]))
    >>> jnd.porting.to_torch(layer, torch.nn.Linear(2, 1)).bias.item()
    0.5
    """
    if not (isinstance(model, nn.Layer) and is_torch_module(module)):
        raise TypeError(
            "porting.to_torch takes a jnd layer and then a torch module, got "
            f"{type(model).__name__} and {type(module).__name__}"
        )
    import torch

    ours = nn.state_dict(model)
    state = module.state_dict()  # type: ignore[attr-defined]
    theirs = {key: x for key, x in state.items() if is_torch_tensor(x)}
    if theirs.keys() != ours.keys():  # torch.compile and DataParallel add to the keys.
        inner = getattr(module, "_orig_mod", None) or getattr(module, "module", None)
        if is_torch_module(inner) and inner.state_dict().keys() == ours.keys():  # type: ignore[union-attr]
            to_torch(model, inner)
            return module
    # Integers that pass 32 bits are part of a converted model's program, and cannot change.
    theirs = {key: x for key, x in theirs.items() if key in ours or not _is_too_wide(x)}
    problems = [f"{key}: the model lacks it" for key in theirs if key not in ours]
    # TorchScript does not say which buffers the state dict leaves out.
    transient = dict(module.named_buffers(remove_duplicate=False))  # type: ignore[attr-defined]
    for key, x in ours.items():
        if key not in theirs and key not in transient:
            problems.append(f"{key}: the module lacks it")
        elif key in theirs and x.shape != (shape := tuple(theirs[key].shape)):
            problems.append(f"{key}: the module has shape {shape}, and the model {x.shape}")
        elif key in theirs and theirs[key].is_meta:
            problems.append(f"{key}: it is on the meta device. Call module.to_empty first")
    if problems:
        title = f"porting.to_torch: the weights do not fit this {type(module).__name__}"
        raise ValueError("\n  ".join([title, *problems]))
    with torch.no_grad():
        for key, tensor in theirs.items():
            tensor.copy_(as_tensor(ours[key]))
    return module


def _is_too_wide(x: Any) -> bool:
    return str(x.dtype) == "torch.int64" and not x.is_meta and not x.equal(x.int().long())


def as_tensor(x: Any) -> Any:
    """A copy of an array as a torch tensor."""
    import torch

    values = np.array(x)
    if not values.dtype.name.startswith(("bfloat", "float8")):
        return torch.from_numpy(values)
    # torch takes these dtypes from NumPy only as their bits.
    bits = torch.from_numpy(values.view(f"i{values.itemsize}"))
    return bits.view(getattr(torch, values.dtype.name))
