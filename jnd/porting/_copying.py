"""A copy of a torch module that can be run without touching the original."""

import copy
from types import CellType, FunctionType
from typing import Any

import torch

from jnd.io._programs.outline import take_apart


def private_copy(module: Any) -> Any:
    """`deepcopy`, which also copies the parameters' hooks and points closures at the copy."""
    copies: dict[int, Any] = {}
    for part in module.modules():  # A tensor that autograd tracks cannot be deep-copied.
        for x in take_apart([vars(part), part._buffers], torch.is_tensor)[1]:
            if not x.is_leaf:
                copies[id(x)] = x.detach().clone()
    twin = copy.deepcopy(module, copies)
    if isinstance(module, torch.jit.ScriptModule):
        return twin
    for part in twin.modules():
        for table in [vars(part), *(x for x in vars(part).values() if isinstance(x, dict))]:
            functions = {k: f for k, f in table.items() if isinstance(f, FunctionType)}
            for name, f in functions.items():
                table[name] = _rebound(f, copies)
    for old, new in zip(module.parameters(), twin.parameters(), strict=True):
        if hooks := old._backward_hooks:
            new._backward_hooks = type(hooks)(
                {k: _rebound(copy.deepcopy(f, copies), copies) for k, f in hooks.items()}
            )
        if hooks := old._post_accumulate_grad_hooks:
            new._post_accumulate_grad_hooks = hooks.copy()
    return twin


def _rebound(f: Any, copies: dict[int, Any]) -> Any:
    """`f`, closed over the copies of what it was closed over."""
    if not isinstance(f, FunctionType) or not f.__closure__:
        return f

    def moved(cell: CellType) -> CellType:
        is_copied = cell != CellType() and id(cell.cell_contents) in copies
        return CellType(copies[id(cell.cell_contents)]) if is_copied else cell

    cells = tuple(map(moved, f.__closure__))
    twin = FunctionType(f.__code__, f.__globals__, f.__name__, f.__defaults__, cells)
    twin.__kwdefaults__ = f.__kwdefaults__
    vars(twin).update(vars(f))
    return twin
