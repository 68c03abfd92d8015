"""Calls that export or tracing mishandle, replaced by others that mean the same."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch.utils.checkpoint import CheckpointFunction

from jnd.io._programs.aten.tensor import map_nested


def during_calls(module: Any, *contexts: Callable[[], AbstractContextManager[Any]]) -> None:
    """Enter the contexts whenever `module` is called. torch's own work goes on outside them."""
    usual = module._call_impl  # Hooks would not do: in an export, none is run after an error.

    def call(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            return usual(*args, **kwargs)

    module._call_impl = call


class Respelling(torch.overrides.TorchFunctionMode):
    """Makes the replacements."""

    def __init__(self, tracing: bool) -> None:
        super().__init__()
        self.tracing = tracing
        self.has_copied = False  # Whether an assignment to `.data` became a write in place.
        self._draw: Any = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The context in which to call the module."""
        # A reentrant checkpoint runs under `no_grad`, and would be captured with no gradient.
        with self, mock.patch.object(CheckpointFunction, "apply", lambda f, _, *args: f(*args)):
            yield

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
        if (
            func in _LESS
            and args[0] is self._draw
            and type(args[1]) in (int, float)
            and args[1] <= 0
        ):
            return False  # A layer that is dropped at the rate 0, as in BART, needs no branch.
        result = func(*args, **kwargs)
        if func is torch.rand and not result.ndim:
            self._draw = result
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
        if value is x:  # As in a `Module.to` that changes nothing.
            return
        if self.tracing or x.shape != value.shape or x.dtype != value.dtype:
            raise ValueError("it would drop an assignment to `.data`. Assign to the attribute")
        x.detach().copy_(value.detach())
        self.has_copied = True


_DATA: Any = torch.Tensor.data
_LESS = (torch.Tensor.lt, torch.Tensor.__lt__)


def _is_position(index: Any) -> bool:
    return torch.is_tensor(index) and not index.ndim and index.dtype in (torch.int32, torch.int64)
