"""Ops on numbers, strings, lists and dicts, which share their names with those on tensors."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jnd._core.errors import printable
from jnd.io._base.errors import LoadError
from jnd.io._programs.aten.run import Run
from jnd.io._programs.aten.table import Function, qualified

_ITEMS_A_STEP = 64


def call(run: Run, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Apply an op. Long lists and strings count as work, so that none can grow without limit."""
    sizes = [len(arg) for arg in args if isinstance(arg, str | list)]
    if sizes and name not in ("aten::len", "aten::append", "aten::pop"):
        repeats = [arg for arg in args if type(arg) is int] if name in _REPEATING else []
        work = math.prod(n or 1 for n in sizes) if name in _MULTIPLYING else sum(sizes)
        run.spend(work * max([1, *repeats]) // _ITEMS_A_STEP)
    result = OPS[name](*args, **kwargs)
    if type(result) is int and not -(2**63) <= result < 2**63:
        raise OverflowError("the result does not fit in 64 bits")
    return result


def _format(template: str, *values: Any) -> str:
    """Not `str.format`, whose fields can reach into objects."""
    first, *pieces = template.split("{}")
    return first + "".join(_text(v) + piece for v, piece in zip(values, pieces, strict=False))


def _text(value: Any, depth: int = 2) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(_text(item, depth - 1) for item in value[:32]) if depth else '...'}]"
    return str(value) if isinstance(value, str | int | float | None) else type(value).__name__


def _raise(message: str = "", kind: str | None = None) -> None:
    raise _EXCEPTIONS.get(str(kind).rpartition(".")[2], ValueError)(
        printable(
            f"the model's code raised {(kind or 'an error').removeprefix('builtins.')}: {message}"
        )
    )


def _check(condition: Any, message: str = "") -> None:
    """A condition on traced values cannot be checked, and is passed over."""
    if condition is False:
        raise ValueError(f"the input does not meet a condition of the export: {printable(message)}")


def _is(a: Any, b: Any) -> bool:
    return a is b


def _extreme(pick: Function) -> Function:
    def extreme(*values: Any) -> Any:
        result = pick(*values)
        return float(result) if any(type(v) is float for v in values) else result

    return extreme


def _in_place(method: str) -> Function:
    def change(container: Any, *args: Any) -> Any:
        if not isinstance(container, list | dict | str):
            raise LoadError(f"the model's code calls {method} on a {type(container).__name__}")
        result = getattr(container, method)(*args)
        return container if method == "append" else result

    return change


def _set_item(container: Any, key: Any, value: Any) -> Any:
    container[key] = value
    return container


_EXCEPTIONS = {e.__name__: e for e in (AssertionError, IndexError, RuntimeError, TypeError)}
_REPEATING = {"aten::mul", "aten::mul_"}
_MULTIPLYING = {"aten::join", "aten::replace"}
_OPERATORS = "add sub mul neg abs eq ne lt le gt ge floordiv truediv mod pos and_ or_ not_ getitem"
_MATH = (
    "sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan atan2 sinh cosh tanh erf erfc "
    "floor ceil trunc fabs fmod isnan isinf isfinite degrees radians copysign gcd"
)
_METHODS = (
    "append extend insert pop remove reverse clear copy count index update setdefault get "
    "lower upper strip lstrip rstrip startswith endswith find rfind join replace split isdigit"
)
_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(math, name) for name in _MATH.split()},
    **{name: _in_place(name) for name in _METHODS.split()},
    "add_": operator.iadd,
    "mul_": operator.imul,
    "div": operator.truediv,
    "remainder": operator.mod,
    "prim::abs": abs,
    "pow": math.pow,
    "sym_pow": lambda a, b: a**b if abs(b) < 64 else math.pow(a, b),
    "round": lambda x, digits=None: float(round(x, digits)),
    "divmod": divmod,
    "max prim::max sym_max": _extreme(max),
    "min prim::min sym_min": _extreme(min),
    "sum sym_sum": sum,
    "any": any,
    "all": all,
    "Int sym_int": int,
    "Float sym_float": float,
    "Bool": bool,
    "str": _text,
    "sym_ite": lambda condition, a, b: a if condition else b,
    "__is__": _is,
    "__isnot__": lambda a, b: not _is(a, b),
    "__not__ sym_not": operator.not_,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__xor__": operator.xor,
    "__lshift__ lshift": lambda a, b: a << min(b, 64),
    "__rshift__ rshift": operator.rshift,
    "__contains__": operator.contains,
    "__getitem__": operator.getitem,
    "__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "__derive_index": lambda index, start, step: start + index * step,
    "_set_item": _set_item,
    "Delete": operator.delitem,
    "len": len,
    "list": list,
    "dict": dict,
    "sorted": sorted,
    "sort": lambda items, reverse=False: items.sort(reverse=reverse),
    "keys": list,
    "values": lambda mapping: list(mapping.values()),
    "items": lambda mapping: list(mapping.items()),
    "slice": lambda items, start=None, end=None, step=1: items[start:end:step],
    "format": _format,
    "device": lambda kind, index=None: kind,
    "prim::type": lambda device: device.partition(":")[0],
    "_infer_size": lambda a, b: list(np.broadcast_shapes(a, b)),
    "_unwrap_optional prim::unchecked_unwrap_optional prim::EnumValue wait": lambda value: value,
    "prim::RaiseException": _raise,
    "_assert_scalar": _check,
    # With these answers, torch's layers take their ordinary paths rather than fused ones.
    "prim::requires_grad": lambda x: True,
    "is_autocast_enabled is_autocast_cpu_enabled _nested_tensor_from_mask_left_aligned "
    "prim::is_nested prim::is_cuda prim::is_sparse prim::is_quantized prim::is_mkldnn "
    "prim::is_meta prim::is_mps prim::is_xpu": lambda *args: False,
    "is_scripting prim::is_cpu": lambda *args: True,
    "prim::device": lambda x: "cpu",
    "get_autocast_dtype": lambda device: 15 if device == "cpu" else 5,  # bfloat16 or float16
    "prim::layout": lambda x: 0,
    "warn prim::Print _print _assert_tensor_metadata _assert_async sym_constrain_range "
    "sym_constrain_range_for_size": lambda *args, **kwargs: None,
}
OPS = {qualified(name): f for names, f in _FUNCTIONS.items() for name in names.split()}
