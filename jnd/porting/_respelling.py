"""Calls that export or tracing mishandle, replaced by others that mean the same."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils.checkpoint import CheckpointFunction

from jnd.io._programs.aten.tensor import map_nested


def respell(module: Any, *, tracing: bool) -> "_Respelling":
    """Make the replacements whenever `module` is called. torch's own work goes on without them."""
    stack, mode = contextlib.ExitStack(), _Respelling(tracing)

    def enter(module: Any, args: Any) -> None:
        stack.enter_context(mode)
        # A reentrant checkpoint runs under `no_grad`, and would be captured with no gradient.
        direct = mock.patch.object(CheckpointFunction, "apply", lambda f, _, *args: f(*args))
        stack.enter_context(direct)

    module.register_forward_pre_hook(enter)
    module.register_forward_hook(lambda *_: stack.close(), always_call=True)
    return mode


class _Respelling(torch.overrides.TorchFunctionMode):
    def __init__(self, tracing: bool) -> None:
        super().__init__()
        self.tracing = tracing
        self.has_copied = False  # Whether an assignment to `.data` became a write in place.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") == "__get__":
            # Export fails at `.data`, and a trace lets the gradient through it.
            return args[0].detach() if func == _DATA.__get__ else func(*args, **kwargs)
        if func == _DATA.__set__:
            return self._assign(*args)
        if func is torch.cdist:  # It picks a method by size, so an export would limit the sizes.
            args, kwargs = args[:3], kwargs | {"compute_mode": "donot_use_mm_for_euclid_dist"}
        if func is torch.Tensor.__setitem__ and _is_position(args[1]):
            args = (args[0], args[1][None], args[2])  # Export would ask for the index's value.
        result = func(*args, **kwargs)
        if not self.tracing or torch.is_grad_enabled():
            return result

        def detached(y: Any) -> Any:  # A trace does not record `no_grad`.
            is_new = torch.is_tensor(y) and not any(y is x for x in args)
            return y.detach() if is_new and (y.is_floating_point() or y.is_complex()) else y

        if type(result).__module__ == "torch.return_types":
            return type(result)([detached(y) for y in result])
        return result if isinstance(result, torch.Size) else map_nested(detached, result)

    def _assign(self, x: Any, value: Any) -> None:
        """`x.data = value`, which export and tracing would both leave out."""
        if self.tracing or x.shape != value.shape or x.dtype != value.dtype:
            raise ValueError("it would drop an assignment to `.data`. Assign to the attribute")
        x.detach().copy_(value.detach())
        self.has_copied = True


_DATA: Any = torch.Tensor.data


def _is_position(index: Any) -> bool:
    return torch.is_tensor(index) and not index.ndim and index.dtype in (torch.int32, torch.int64)
