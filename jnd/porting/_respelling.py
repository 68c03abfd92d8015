"""Calls that export or tracing mishandle, replaced by others that mean the same."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils.checkpoint import CheckpointFunction

from jnd.io._programs.aten.tensor import map_nested


def respell(module: Any, *, tracing: bool) -> None:
    """Make the replacements whenever `module` is called. torch's own work goes on without them."""
    stack = contextlib.ExitStack()

    def enter(module: Any, args: Any) -> None:
        stack.enter_context(_Respelling(tracing))
        # A reentrant checkpoint runs under `no_grad`, and would be captured with no gradient.
        direct = mock.patch.object(CheckpointFunction, "apply", lambda f, _, *args: f(*args))
        stack.enter_context(direct)

    module.register_forward_pre_hook(enter)
    module.register_forward_hook(lambda *_: stack.close(), always_call=True)


class _Respelling(torch.overrides.TorchFunctionMode):
    def __init__(self, tracing: bool) -> None:
        super().__init__()
        self.tracing = tracing

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") == "__get__":
            # Export fails at `.data`, and a trace lets the gradient through it.
            return args[0].detach() if func == _DATA else func(*args, **kwargs)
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


_DATA = torch.Tensor.data.__get__  # type: ignore[attr-defined]


def _is_position(index: Any) -> bool:
    return torch.is_tensor(index) and not index.ndim and index.dtype in (torch.int32, torch.int64)
