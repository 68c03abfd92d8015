"""What running a module in torch shows, of all that an export of it would leave out."""

import gc
import operator
import pickle
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from jnd._core.dtypes import narrow_dtype
from jnd.io._programs.outline import Outline, take_apart
from jnd.porting._example import Example, agree, flatten

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_SAME = 1e-5


class _Held(NamedTuple):
    """An attribute taken apart, and copies of those tensors in which export sees no write."""

    outline: Outline = Outline("value")
    tensors: Sequence[Any] = ()
    copies: Sequence[Any] = ()


Attributes = dict[str, _Held]


class Observed(NamedTuple):
    """What calling a module showed. Its attributes are given by their dotted names.

    Attributes:
        has_modes: Whether it may act otherwise in training.
        state: Tensors of fixed shape and numbers that carry over to later calls, each with the
            dtype of a buffer in which an export keeps it.
        lost: Any other attributes that do.
        settled: Parameters and attributes that it writes to, though no later call depends on it.
        own_gradients: Its `autograd.Function`s and hooks.
    """

    has_modes: bool
    state: dict[str, Any]
    lost: list[str]
    settled: tuple[str, ...]
    own_gradients: tuple[str, ...]


def observe(example: Example, training: bool) -> Observed:
    """Call copies of the module. It raises `Unconvertible` if no capture could be right."""
    module, fresh = example.fresh_module(training), example.fresh_module(training)
    if training and example.overrides_train() and _unequal(module, example.fresh_module(False)):
        raise Unconvertible("its `train` changes its weights, as one that merges adapters does")
    history, watch = [_attributes(module)], _Watch(example.module)
    draws = Draws([x for x in gc.get_objects() if type(x) in _GENERATORS])
    with watch, mock.patch.object(torch.nn.Module, "training", watch.mode(), create=True):
        output = example.run(module)
    if draws.were_made():
        raise Unconvertible(
            "it draws from `random` or `numpy.random`, and a capture would repeat one such draw at "
            "every call. Draw with torch.rand or its like"
        )
    history.append(_attributes(module))
    read, written = watch.reads(history[0]), _unequal(module, fresh)
    # Where it seems to have kept nothing, its second call must repeat the first.
    has_script = len(_eager_parts(module)) < len([*module.modules()])
    has_kept = has_script or (
        written or _changed(*history) or not all(map(_equal, module.buffers(), fresh.buffers()))
    )
    again, own_gradients = _with_gradients(example, fresh if has_kept else module)
    if not agree(again, output, 1e-3):  # Tracking alone may have made the difference.
        again = example.run(example.fresh_module(training) if has_kept else module)
    if not agree(again, output, 1e-3):
        raise Unconvertible(
            "its result changes from call to call, with state that lies outside its attributes, "
            "such as a global or an iterator. Keep that in a buffer"
        )
    # What is written in training may be read in inference.
    modes = [training, training, False] if training else [False, False]
    for mode in modes[1:] if _changed(*history) else ():
        with watch:
            example.run(example.in_mode(module, mode))
        read |= watch.reads(history[-1])
        history.append(_attributes(module))
    state, lost, settled = _sorted_changes(history, read)
    if settled and _matter(example, modes, settled):
        lost, settled = lost + settled, []
    settled += written if written and not _matter(example, modes, written) else []
    has_modes = watch.has_read_mode or example.overrides_train()
    return Observed(has_modes, state, lost, tuple(settled), own_gradients)


def unlike_floats(example: Example) -> tuple[str, ...]:
    """The float dtypes of input for which the module computes something else."""
    given = {str(x.dtype).removeprefix("torch.") for x in example.tensors()}.intersection(_FLOATS)
    held = {narrow_dtype(np.dtype(name)).name for name in given}
    others = [name for name in _FLOATS if name not in held and narrow_dtype(np.dtype(name)) == name]
    rounded, unlike, expected = example.varied(0).in_floats(torch.bfloat16, back=True), [], None
    for name in others if given else ():
        try:
            output = rounded.in_floats(getattr(torch, name)).run(example.fresh_module(False))
        except Exception:  # Then torch has no result to differ from.
            continue
        expected = expected or rounded.run(example.fresh_module(False))
        if not agree([y.double() for y in output], [y.double() for y in expected], 0.05):
            unlike.append(name)
    return tuple(unlike)


class Unconvertible(ValueError):
    """The module does something that no way of capturing it would keep."""


class Draws:
    """Tells whether Python's or NumPy's generators have been used since it was made."""

    def __init__(self, others: Sequence[Any] = ()) -> None:
        self._others = others
        self._before = self._states()

    def were_made(self) -> bool:
        """Whether any generator has moved on."""
        return self._states() != self._before

    def _states(self) -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), self._others))


class Slots:
    """The tensors and numbers that the parts of a module hold, as they were when this was made."""

    def __init__(self, module: Any) -> None:
        self._found = [
            (table, name, value)
            for _, part in _eager_parts(module)
            for table in (vars(part), part._buffers)
            for name, value in table.items()
            if isinstance(value, torch.Tensor | int | float)
        ]

    def restore(self) -> list[str]:
        """Put back those that have been replaced, and give their names."""
        replaced = [slot for slot in self._found if slot[0].get(slot[1]) is not slot[2]]
        for table, name, value in replaced:
            table[name] = value
        return [name for _, name, _ in replaced]


class _Watch(torch.overrides.TorchFunctionMode):
    """Sees the tensors that a copy of `original` uses, and keeps it from those of `original`."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.has_hooks = self.has_read_mode = False
        named = (*original.named_parameters(), *original.named_buffers())
        self._originals = {id(x): name for name, x in named}
        self._used: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.has_hooks |= func is torch.Tensor.register_hook
        used = set(map(id, take_apart((args, kwargs), torch.is_tensor)[1]))
        for found in used & self._originals.keys():
            raise Unconvertible(
                f"a copy of it still uses the original's {self._originals[found]!r}, as through a "
                "global. Reach the module's parts through `self`"
            )
        self._used |= used
        return func(*args, **kwargs or {})

    def mode(self) -> property:
        """A stand-in for the attribute `training`, which notes that it is read."""

        def read(module: Any) -> Any:
            self.has_read_mode = True
            is_script = isinstance(module, torch.jit.ScriptModule)
            return module._c.training if is_script else vars(module)["training"]

        return property(read, lambda module, mode: vars(module).update(training=mode))

    def reads(self, attributes: Attributes) -> set[str]:
        """Those of the attributes whose tensors were used since this was last asked."""
        used, self._used = self._used, set()
        return {key for key, held in attributes.items() if used & set(map(id, held.tensors))}


def _with_gradients(example: Example, module: Any) -> tuple[list[Any], tuple[str, ...]]:
    """The result of a call that autograd tracks, and the backward code that this leaves."""
    tables = [(m._backward_hooks, m._backward_pre_hooks) for m in module.modules()]
    tables += [(p._backward_hooks, p._post_accumulate_grad_hooks) for p in module.parameters()]
    try:
        with _Watch(example.module) as watch:
            output, functions = example.run_tracked(module)
    except Exception:  # Then torch has no gradient to differ from.
        return [], ()
    hooks = ["a gradient hook"] if watch.has_hooks or any(map(any, tables)) else []
    return output, (*(f"the backward of {name}" for name in functions), *hooks)


def _sorted_changes(
    history: list[Attributes], read: set[str]
) -> tuple[dict[str, Any], list[str], list[str]]:
    """The attributes that changed: state that buffers can hold, other state, and the rest."""
    changes = [_changed(*history[i : i + 2]) for i in range(len(history) - 1)]
    state, growing, others = {}, list[str](), list[str]()
    for key in dict.fromkeys(key for keys in changes for key in keys):
        outlines, found, _ = zip(*(step.get(key, _Held()) for step in history), strict=True)
        is_tensor = {o.kind for o in outlines} == {"tensor"} and len(
            {x.shape for (x,) in found}
        ) == 1
        kinds = {type(o.detail) if o.kind == "value" else None for o in outlines}
        # A count may come to matter at any later call, so it is kept whatever these few showed.
        is_counting = outlines[1] != outlines[2]
        if is_tensor and key in read:
            state[key] = found[0][0].dtype
        elif is_counting and kinds <= {int, float}:
            state[key] = torch.float32 if float in kinds else torch.int64
        else:
            (growing if is_counting else others).append(key)
    return state, growing, others


def _matter(example: Example, modes: list[bool], keys: list[str]) -> bool:
    """Whether some result changes if what a call writes to these attributes is forgotten."""
    keeping, forgetting = (_nudged(example.fresh_module(modes[0]), 0) for _ in range(2))
    # Other values, and then other sizes if the module takes them.
    calls = [(example, modes[0]), *((example.varied(i), mode) for i, mode in enumerate(modes))]
    calls += [(example.varied(0).repeated(axis), modes[0]) for axis in (0, 1)]
    for step, (call, mode) in enumerate(calls, 1):
        for module in (keeping, forgetting):
            example.in_mode(_nudged(module, step) if mode else module, mode)
        try:
            expected = call.run(keeping, seed=step)
        except Exception:
            continue
        if not agree(call.run(forgetting, seed=step), expected, _SAME):
            return True
        _take(forgetting, _nudged(example.fresh_module(mode), 0), keys)
    return False


def _nudged(module: Any, seed: int) -> Any:
    """With other weights, as training gives. Weights of zero would hide a difference."""
    generator = torch.Generator().manual_seed(seed)
    for p in module.parameters():
        if p.is_floating_point():
            p.data += 0.01 * torch.randn(p.shape, generator=generator).to(p)
    return module


def _take(module: Any, source: Any, keys: Iterable[str]) -> None:
    """Make these attributes of `module` those of `source`."""
    for key in keys:
        path, _, name = key.rpartition(".")
        ours, theirs = (vars(root.get_submodule(path)) for root in (module, source))
        for tables in [
            (ours, theirs),
            *((ours[k], theirs[k]) for k in ("_buffers", "_parameters")),
        ]:
            if name in tables[1]:
                tables[0][name] = tables[1][name]
            else:
                tables[0].pop(name, None)


def _eager_parts(module: Any) -> list[tuple[str, Any]]:
    """The modules inside, but for scripted ones, which keep their own state."""
    parts = module.named_modules()
    return [(path, m) for path, m in parts if not isinstance(m, torch.jit.ScriptModule)]


def _attributes(module: Any) -> Attributes:
    found = {}
    for path, part in _eager_parts(module):
        for name, value in [*vars(part).items(), *part._buffers.items()]:
            if name not in _BOOKKEEPING:
                outline, tensors = flatten(value, whole=True)
                plain = () if name in part._buffers else tensors
                copies = [x.detach().clone() for x in plain if type(x) is torch.Tensor]
                found[f"{path}.{name}".lstrip(".")] = _Held(outline, tensors, copies)
    return found


def _changed(before: Attributes, after: Attributes) -> list[str]:
    def same(old: _Held, new: _Held) -> bool:
        is_kept = old.outline == new.outline and all(map(operator.is_, old.tensors, new.tensors))
        return is_kept and all(map(_equal, old.copies, new.copies))

    return [key for key in after if key not in before or not same(before[key], after[key])]


def _unequal(module: Any, other: Any) -> list[str]:
    """The names of the parameters in which two copies differ."""
    theirs = dict(other.named_parameters(remove_duplicate=False))
    ours = module.named_parameters(remove_duplicate=False)
    return [name for name, p in ours if name not in theirs or not _equal(p, theirs[name])]


def _equal(a: Any, b: Any) -> bool:
    return torch.equal(a, b) or (a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True))
