"""A torch module with its example inputs, and what running it in torch shows."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import pickle
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jnd._core.array import NDArray
from jnd.io._programs.aten.tensor import map_nested
from jnd.io._programs.outline import Outline, take_apart
from jnd.porting._to_torch import as_tensor

_PLAIN = (bool, int, float, complex, str, type(None))
_NUMBERS = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


@dataclasses.dataclass
class Example:
    """A call of a module. The module itself is never run: its copies are."""

    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Example":
        """With arrays as tensors, and keywords in the order of the module's signature."""
        if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            module = module.module
        module = getattr(module, "_orig_mod", module)  # What torch.compile wraps.
        device = next((p.device for p in module.parameters()), None)

        def convert(x: Any) -> Any:
            if not isinstance(x, NDArray | jax.Array | np.ndarray):
                return x
            # JAX's int32 stands for the int64 that torch needs of indices and labels.
            narrowed = x.dtype == np.int32 and not isinstance(x, np.ndarray)
            return as_tensor(x).to(device, torch.int64 if narrowed else None)

        order = {name: i for i, name in enumerate(_parameter_names(module))}
        kwargs = dict(sorted(kwargs.items(), key=lambda item: order.get(item[0], len(order))))
        return cls(module, *map_nested(convert, (args, kwargs)))

    def fresh_module(self, training: bool) -> Any:
        """A copy in that mode. It shares the parameters, which may be large, and nothing else."""
        shared: dict[int, Any] = {id(p): p for p in self.module.parameters()}
        for part in self.module.modules():  # A tensor that autograd tracks cannot be deep-copied.
            for x in take_apart([vars(part), part._buffers], torch.is_tensor)[1]:
                if not x.is_leaf:
                    shared[id(x)] = x.detach().clone()
        module = copy.deepcopy(self.module, shared)
        return module.train(training) if hasattr(module, "training") else module

    def tensors(self) -> list[Any]:
        """The tensors among the arguments."""
        return take_apart((self.args, self.kwargs), torch.is_tensor)[1]

    def refuse_sparse(self) -> None:
        """Raise if the module holds a sparse tensor, or is given one."""
        held = {name: found for name, (_, found) in _attributes(self.module).items()}
        held |= {name: [p] for name, p in self.module.named_parameters()}
        for name, found in (held | {"an input": self.tensors()}).items():
            if any(torch.is_tensor(x) and "sparse" in str(x.layout) for x in found):
                raise ValueError(
                    f"porting.from_torch: {name} is a sparse tensor, which jnd does not have. Use "
                    "its .to_dense() with `@`, or a list of edges with index_add"
                )

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies of the arguments: those by position, and those by keyword."""
        return self._mapped(lambda x: x.detach().clone())

    def doubled(self) -> "Example":
        """With a single sample given twice, since export fixes every size that is 1.

        The batch is the first axis or the second, whichever the module accepts.
        """

        def twice(x: Any, pick: int) -> Any:
            axes = [axis for axis, n in enumerate(x.shape[:2]) if n == 1]
            return torch.cat([x, x], axes[pick]) if axes else x

        if any(1 in x.shape[:2] for x in self.tensors()[:1]):
            for pick in (0, -1):
                wider = Example(self.module, *self._mapped(functools.partial(twice, pick=pick)))
                with contextlib.suppress(Exception):
                    wider.run(self.fresh_module(training=False))
                    return wider
        return self

    def _mapped(self, f: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = self.args, self.kwargs
        args, kwargs = map_nested(lambda x: f(x) if torch.is_tensor(x) else x, given)
        return args, kwargs

    def by_name(self) -> dict[str, Any]:
        """Copies of all the arguments, in order. One that has no name is `arg0` or the like."""
        (args, kwargs), names = self.inputs(), _parameter_names(self.module)
        return {names[i] if i < len(names) else f"arg{i}": x for i, x in enumerate(args)} | kwargs

    def run(self, module: Any) -> list[Any]:
        """The tensors that a module gives for the example."""
        args, kwargs = self.inputs()
        # The fast path, which export never takes, gives other values at padded positions.
        fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                return [
                    x.clone() for x in flatten(module(*args, **kwargs))[1] if torch.is_tensor(x)
                ]
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)

    def draws_outside_torch(self, training: bool) -> bool:
        """Whether a call takes numbers from the global generator of Python or of NumPy."""

        def states() -> bytes:
            return pickle.dumps((random.getstate(), np.random.get_state()))

        module, before = self.fresh_module(training), states()
        with contextlib.suppress(Exception):  # As batch norm does, in training on one sample.
            self.run(module)
        return states() != before

    def own_gradients(self, training: bool) -> tuple[str, ...]:
        """The names of the `autograd.Function`s that lie between the inputs and the output."""

        def tracked(x: Any) -> Any:
            return x.detach().clone().requires_grad_(x.is_floating_point()).clone()

        # Only the graph is wanted, so the activations are let go.
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x)
        with torch.enable_grad(), torch.random.fork_rng(devices=[]), forgetting:
            args, kwargs = self._mapped(tracked)
            try:
                output = self.fresh_module(training)(*args, **kwargs)
            except (RuntimeError, ValueError):  # Then torch has no gradient to differ from.
                return ()
        nodes, waiting = set(), [getattr(y, "grad_fn", None) for y in flatten(output)[1]]
        while waiting:
            if (node := waiting.pop()) is not None and node not in nodes:
                nodes.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        custom = torch.autograd.function.BackwardCFunction
        names = {type(n).__name__.removesuffix("Backward") for n in nodes if isinstance(n, custom)}
        # Checkpoints, `torch.cond` and its like keep their gradients.
        kept = ("CheckpointFunction", "AutogradOp")
        return tuple(sorted(n for n in names if not n.endswith(kept)))

    def observe(self) -> "Observed":
        """Call the module in inference, and see which attributes carry state to the next call."""
        module = self.fresh_module(training=False)
        start = _attributes(module)
        output = self.run(module)
        first = _attributes(module)
        if not (changed := _changed(start, first)):
            return Observed(output, [], [], [])
        alike = agree(output, self.run(module), 1e-6)
        second = _attributes(module)
        # A cache is written once. What is written every time may be state, or only a record.
        again = _changed(first, second)
        if alike and not self._depends_on(
            module, [x for key in again for x in second[key][1]], output
        ):
            counters = [key for key in again if key in first and first[key][0] != second[key][0]]
            return Observed(output, [], [], counters)
        state = again or changed
        buffers = [key for key in state if _could_be_buffer(start.get(key), second[key])]
        return Observed(output, buffers, [key for key in state if key not in buffers], [])

    def _depends_on(self, module: Any, tensors: list[Any], output: list[Any]) -> bool:
        """Whether other values in these tensors change the output. An input of zeros hides that."""
        floats = [x for x in tensors if x.is_floating_point() and type(x) is torch.Tensor]
        for x in floats:
            x.data = x.data + torch.linspace(1, 2, x.numel()).reshape(x.shape).to(x)
        return bool(floats) and not agree(output, self.run(module), 1e-6)


class Observed(NamedTuple):
    """What calling a module showed. Its attributes are given by their dotted names.

    Attributes:
        output: The tensors that it returned.
        buffers: State that is a tensor of fixed shape, which export keeps if it is a buffer.
        lost: Any other state.
        counters: Plain values that change with each call, but have not changed the output so far.
    """

    output: list[Any]
    buffers: list[str]
    lost: list[str]
    counters: list[str]


def flatten(output: Any) -> tuple[Outline, list[Any]]:
    """A module's result, taken apart. An object in it counts as the dict of its attributes."""
    return take_apart(_as_data(output, ()), lambda x: isinstance(x, _NUMBERS))


def agree(ours: list[Any], theirs: list[Any], tolerance: float) -> bool:
    """Whether two lists of tensors are the same, to within a share of each one's largest value."""

    def close(a: Any, b: Any) -> bool:
        if a.shape != b.shape or not b.is_floating_point() or not b.numel():
            return torch.equal(a, b)
        share = max(tolerance, 4 * torch.finfo(b.dtype).eps)
        margin = share * float(b.nan_to_num(0, 0, 0).abs().max())
        return torch.allclose(a, b, 0, margin, equal_nan=True)

    return len(ours) == len(theirs) and all(map(close, ours, theirs))


def _as_data(value: Any, inside: tuple[int, ...]) -> Any:
    def convert(x: Any) -> Any:
        if isinstance(x, (*_PLAIN, *_NUMBERS)):
            return x
        if isinstance(x, type | torch.nn.Module) or id(x) in inside:
            return None
        if dataclasses.is_dataclass(x):
            return _as_data({f.name: getattr(x, f.name) for f in dataclasses.fields(x)}, inside)
        # Of any other object, such as a cache, only the parts that hold tensors are of use.
        parts = _as_data(getattr(x, "__dict__", {}), (*inside, id(x)))
        return {k: v for k, v in parts.items() if take_apart(v, torch.is_tensor)[1]} or None

    return map_nested(convert, value)


def _parameter_names(module: Any) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        return []
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _attributes(module: Any) -> dict[str, tuple[Outline, list[Any]]]:
    """Each attribute, taken apart, with its tensors."""
    return {
        f"{path}.{name}".lstrip("."): flatten(value)
        for path, part in module.named_modules()
        for name, value in [*vars(part).items(), *part._buffers.items()]
        if name not in _BOOKKEEPING
    }


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    def same(old: Any, new: Any) -> bool:
        return old[0] == new[0] and all(a is b for a, b in zip(old[1], new[1], strict=True))

    return [key for key in after if key not in before or not same(before[key], after[key])]


def _could_be_buffer(before: Any, after: Any) -> bool:
    lone = before is not None and before[0].kind == after[0].kind == "tensor"
    return lone and before[1][0].shape == after[1][0].shape
