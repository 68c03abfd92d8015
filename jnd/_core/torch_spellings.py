"""torch's keywords and names: taken where they mean the same, and explained where they do not."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

# Each keyword of torch or NumPy, with jnd's names for it. An op takes one of those names.
KEYWORDS = {
    "dim": ("axis", "axes"),
    "dims": ("axis", "axes", "repetitions"),
    "keepdim": ("keepdims",),
    "start_dim": ("start_axis",),
    "end_dim": ("end_axis",),
    "diagonal": ("k",),
    "shifts": ("shift",),
    "unbiased": ("correction",),
    "ddof": ("correction",),
    "interpolation": ("method",),
    "value": ("src",),
    "constant_values": ("value",),
    "a_min": ("min",),
    "a_max": ("max",),
    "reps": ("repetitions",),
}
_BOTH = "in torch returns (values, indices), and in NumPy values alone. Write "
_SPREAD = (
    "divides by n - 1 in torch, and by n in NumPy. Add correction=1 for torch's, or correction=0"
)
_MEDIAN = (
    "in torch returns the lower of the middle two with its index, and in NumPy their mean. Write "
    '{0}(x, axis=...) for NumPy\'s, or jnd.quantile(x, 0.5, axis, method="lower")'
)
# Ops that differ from torch's of the same name. `dim=` suggests that the caller wants torch's.
_NOT_THE_SAME = {
    **dict.fromkeys(("max", "min", "sort"), _BOTH + "x.{0}(axis=...) and x.arg{0}(axis=...)"),
    **dict.fromkeys(("var", "std", "nanvar", "nanstd"), _SPREAD),
    **dict.fromkeys(("median", "nanmedian"), _MEDIAN),
    "split": (
        "in torch takes the size of each part, and in NumPy their count. Write "
        "jnd.split(x, count, axis=...), or jnd.split_with_sizes(x, sizes, dim)"
    ),
}
_NO_GRADIENTS = "arrays hold no gradients. Use jnd.grad(f)(x), or nn.value_and_grad(loss)(model)"
_PAIR = "max, min and sort give values alone. The indices come from argmax, argmin and argsort"
_DEVICE = "JAX uses the accelerator that it finds. To choose one, use x.to_device(device)"
_MEMBERS = {
    **dict.fromkeys(("backward", "grad", "requires_grad", "requires_grad_"), _NO_GRADIENTS),
    **dict.fromkeys(("values", "indices"), _PAIR),
    **dict.fromkeys(("cuda", "is_cuda"), _DEVICE),
    "view": "torch's view is x.reshape(shape), and NumPy's is jnd.frombuffer(x.tobytes(), dtype)",
    "view_as": "write x.reshape_as(other)",
    "repeat": "torch's repeat is x.tile(counts), and NumPy's is x.repeat_interleave(count, axis)",
    "split": (
        "torch's split, by sizes, is x.split_with_sizes(sizes, dim). NumPy's, by count, is "
        "jnd.split(x, count, axis) or x.chunk(count, dim)"
    ),
    "nonzero": "torch's nonzero is jnd.argwhere(x), and NumPy's is jnd.nonzero(x)",
    "median": "NumPy's is jnd.median(x), and torch's is jnd.quantile(x, 0.5, method='lower')",
    "where": "write jnd.where(condition, x, y)",
    "equal": "torch's equal is jnd.array_equal(x, y), and NumPy's is x == y",
    "type": "write x.astype(dtype)",
    "stride": "write x.strides",
    "unfold": "use jnd.nn.functional.unfold, or index with an array of positions",
    "copy_": "an NDArray is immutable. Write x = x.at[...].set(y)",
    **dict.fromkeys(("fill", "fill_"), "an NDArray is immutable. Write x = jnd.full_like(x, v)"),
    "zero_": "an NDArray is immutable. Write x = jnd.zeros_like(x)",
    **{
        f"{name}_": f"an NDArray is immutable. Write x = jnd.random.{name}(key, x.shape)"
        for name in ("normal", "uniform", "exponential")
    },
}
FUNCTIONS = {
    **dict.fromkeys(("tensor", "as_tensor", "from_numpy"), "write jnd.array(values)"),
    **dict.fromkeys(("Tensor", "ndarray"), "the class is jnd.NDArray"),
    **dict.fromkeys(("randn", "randn_like"), "write jnd.random.normal(key, shape)"),
    **dict.fromkeys(("rand", "rand_like"), "write jnd.random.uniform(key, shape)"),
    "randint": "write jnd.random.randint(key, shape, low, high)",
    "randperm": "write jnd.random.permutation(key, n)",
    "multinomial": "write jnd.random.categorical(key, log_probs)",
    "manual_seed": "there is no global seed. Pass jnd.random.key(seed) to whatever draws",
    "no_grad": "gradients are taken only inside jnd.grad. To block one, use jnd.stop_gradient(x)",
    "norm": "write jnd.linalg.norm(x)",
    "long": "write jnd.int32, or int for the default integer dtype",
    "float": "write jnd.float32",
    "save": "write jnd.io.save(path, value)",
    "load": "write jnd.io.load(path)",
}


def respelled(f: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """`kwargs` under the names that the op `f` declares."""
    if not (names := _own_names(f)):
        return kwargs
    changed = {names.get(key, key): value for key, value in kwargs.items()}
    if len(changed) < len(kwargs):
        raise TypeError(f"one argument was given under two names, among {', '.join(kwargs)}")
    if "unbiased" in kwargs and "unbiased" in names:
        changed["correction"] = int(changed["correction"])
    if "dim" in kwargs and f.__name__ in _NOT_THE_SAME and "correction" not in changed:
        raise TypeError("with dim= this " + _NOT_THE_SAME[f.__name__].format(f.__name__))
    return changed


@functools.cache
def _own_names(f: Callable[..., Any]) -> dict[str, str]:
    declared = inspect.signature(f).parameters
    return {
        theirs: ours
        for theirs, candidates in KEYWORDS.items()
        for ours in candidates
        if ours in declared and theirs not in declared
    }


def missing_member(cls: type, name: str) -> str:
    """The message for an attribute that arrays lack, with jnd's spelling if there is one."""
    advice = _MEMBERS.get(name)
    if advice is None and not name.startswith("_"):
        pure = name.removesuffix("_")
        if pure != name and hasattr(cls, pure):
            advice = f"an NDArray is immutable. Write x = x.{pure}(...)"
        elif pure in sys.modules["jnd"].__all__:
            advice = f"write {'x = ' * (pure != name)}jnd.{pure}(x, ...)"
    return f"NDArray has no attribute {name!r}" + (f": {advice}" if advice else "")
