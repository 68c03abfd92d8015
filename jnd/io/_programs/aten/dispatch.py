"""Applying an op by name: aliases, writes in place, and values that must stay static."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jnd._core.array import NDArray, raw
from jnd._core.errors import has_plain_message
from jnd.io._base.errors import LoadError, UnsupportedOps
from jnd.io._programs.aten import integers, plain
from jnd.io._programs.aten.run import TRACED_ERRORS, Run, depends_on_values
from jnd.io._programs.aten.table import TABLE, Function, Kind, Op
from jnd.io._programs.aten.tensor import Tensor, map_nested, tensors, tensors_in

# Where and how torch would hold a result does not change it.
_IGNORED = {"device", "layout", "pin_memory", "non_blocking", "requires_grad", "generator"}
_STEPS_AN_OP = 10
# Larger results are left to the compiled program, rather than built into it as constants.
_MAX_STATIC_SIZE = 2**16


def is_supported(name: str) -> bool:
    """Whether `apply` knows this qualified name."""
    return name in plain.OPS or _find(name) is not None


def may_alias(name: str) -> bool:
    """Whether the result of an op may share memory with its first argument."""
    op, suffix = _find(name) or (None, "_copy")
    return suffix == "_" or (op is not None and not suffix and op.kind in (Kind.VIEW, Kind.DIRECT))


def writes(name: str) -> bool:
    """Whether an op changes the contents of its first argument."""
    op, suffix = _find(name) or (None, "")
    return op is not None and suffix == "_" and op.kind not in (Kind.VIEW, Kind.DIRECT)


def apply(run: Run, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of an op on `Tensor`s and plain values."""
    try:
        return _apply(run, name, args, kwargs)
    except TRACED_ERRORS:
        raise depends_on_values(f"the shape or a setting of {name}") from None
    except Exception as error:
        foreign = isinstance(error, LoadError) or name.startswith(("higher_order", "prim::Raise"))
        if has_plain_message(error) and not foreign:
            error.args = (f"{name}: {error.args[0]}",)
        raise


def _apply(run: Run, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    found = _find(name)
    if name in plain.OPS and not (found and any(isinstance(arg, Tensor) for arg in args)):
        return plain.call(run, name, args, kwargs)
    if found is None:
        raise UnsupportedOps([name])
    run.spend(_STEPS_AN_OP)
    op, suffix = found
    if run.autocast is not None:
        args, kwargs = run.autocast.cast(name, (args, kwargs))
    kwargs = {k: v for k, v in kwargs.items() if k not in _IGNORED}
    target = args[0] if suffix == "_" else kwargs.pop("out", None)
    if op.kind is not Kind.DIRECT:
        kwargs.pop("memory_format", None)
    if op.kind in (Kind.DIRECT, Kind.VIEW):
        return _alias(run, op, suffix, args, kwargs)
    return _compute(run, name.removesuffix(suffix), op, target, args, kwargs)


def _find(name: str) -> tuple[Op, str] | None:
    """The entry, and the suffix that makes `name` a variant of it."""
    for suffix in ("", "_", "_copy"):
        op = TABLE.get(name.removesuffix(suffix))
        if op and (suffix != "_copy" or op.kind in (Kind.VIEW, Kind.DIRECT)):
            return op, suffix
    return None


def _compute(
    run: Run, name: str, op: Op, target: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    inputs = tensors_in((args, kwargs))
    if op.kind is Kind.RANDOM:
        args = (run.key, *args)
    strides = max(inputs, key=lambda t: t.layout.size).order if inputs else ()

    def compute(static: bool) -> Any:
        result = integers.compute(name, op, args, kwargs)
        if not run.grad_enabled:
            result = map_nested(_without_gradient, result)
        if target is not None:
            _write(target, result, static, run.grad_enabled)
            return target
        order = strides if op.kind is Kind.POINTWISE else ()
        # A result that was computed on the host is a constant, even if the inputs were not.
        result = map_nested(
            lambda x: tensors(x, static or isinstance(x, np.ndarray), order), result
        )
        integers.note_small(name, args, kwargs, tensors_in(result))
        return result

    if op.kind is not Kind.RANDOM and all(t.memory.static for t in inputs + tensors_in(target)):
        with jax.ensure_compile_time_eval():
            result = compute(static=True)
        if target is not None or all(t.layout.size <= _MAX_STATIC_SIZE for t in tensors_in(result)):
            return result
    return compute(static=False)


def _write(target: Any, result: Any, static: bool, recorded: bool) -> None:
    if isinstance(target, Tensor):
        target.write(raw(result), static, recorded)
    else:
        for one, part in zip(target, result, strict=True):
            one.write(raw(part), static, recorded)


def _alias(run: Run, op: Op, suffix: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op.kind is Kind.DIRECT:
        result = op.function(run, *args, **kwargs)
    else:
        result = view(op.function, *args, **kwargs)
    if suffix == "_copy":
        return map_nested(Tensor.copy, result)
    if suffix == "_":  # As `unsqueeze_`, which changes the view and not the memory.
        vars(args[0]).update(vars(result))
        return args[0]
    return result


def view(function: Function, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """`function` of `x`, in the memory of `x` wherever torch would leave it there."""
    args, kwargs = map_nested(_as_setting, (args, kwargs))
    layout = function(x.layout, *args, **kwargs)
    result = x.view(lambda data: function(data, *args, **kwargs), layout)
    return result if np.may_share_memory(layout, x.layout) else result.copy()


def _as_setting(value: Any) -> Any:
    return int(value.value) if isinstance(value, Tensor) else value


def _without_gradient(value: Any) -> Any:
    return jax.lax.stop_gradient(value) if isinstance(value, NDArray | jax.Array) else value
