"""A torch module with its example inputs."""

import contextlib
import dataclasses
import functools
import inspect
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import numpy as np
import torch

from jnd._core.array import NDArray
from jnd.io._programs.aten.tensor import map_nested
from jnd.io._programs.outline import Outline, take_apart
from jnd.porting._copying import private_copy
from jnd.porting._to_torch import as_tensor

_PLAIN = (bool, int, float, complex, str, type(None))
_NUMBERS = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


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
        """A copy in that mode, which shares nothing with the module."""
        return self.in_mode(private_copy(self.module), training)

    def in_mode(self, module: Any, training: bool) -> Any:
        """A copy, put in that mode. If the module's parts differ in theirs, it trains as it is."""
        if not hasattr(module, "training"):  # It is frozen.
            return module
        module.train(training)
        modes = [part.training for part in self.module.modules()]
        if training and any(modes) and not all(modes):
            for part, mode in zip(module.modules(), modes, strict=False):
                if part.training != mode:
                    part.train(mode)
        return module

    def overrides_train(self) -> bool:
        """Whether a change of mode runs code of the module's own."""
        return any(type(m).train is not torch.nn.Module.train for m in self.module.modules())

    def tensors(self) -> list[Any]:
        """The tensors among the arguments."""
        return take_apart((self.args, self.kwargs), torch.is_tensor)[1]

    def check(self) -> None:
        """Raise if the module is not yet built, or holds a sparse tensor, or is given one."""
        if any(map(torch.nn.parameter.is_lazy, self.module.parameters())):
            raise ValueError("porting.from_torch: call a lazy module once before converting it")
        held = {
            f"{path}.{name}".lstrip("."): take_apart(value, torch.is_tensor)[1]
            for path, part in self.module.named_modules()
            for name, value in [
                *part._parameters.items(),
                *part._buffers.items(),
                *vars(part).items(),
            ]
        }
        for name, found in (held | {"an input": self.tensors()}).items():
            if any("sparse" in str(x.layout) for x in found):
                raise ValueError(
                    f"porting.from_torch: {name} is a sparse tensor, which jnd does not have. Use "
                    "its .to_dense() with `@`, or a list of edges with index_add"
                )

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies of the arguments: those by position, and those by keyword."""
        copied = self.mapped(lambda x: x.detach().clone())
        return copied.args, copied.kwargs

    def doubled(self) -> "Example":
        """With a single sample given twice, since export fixes every size that is 1.

        The batch is the first axis or the second, whichever the module accepts.
        """

        def twice(x: Any, pick: int) -> Any:
            axes = [axis for axis, n in enumerate(x.shape[:2]) if n == 1]
            return torch.cat([x, x], axes[pick]) if axes else x

        if any(1 in x.shape[:2] for x in self.tensors()[:1]):
            for pick in (0, -1):
                wider = self.mapped(functools.partial(twice, pick=pick))
                with contextlib.suppress(Exception):
                    wider.run(self.fresh_module(training=False))
                    return wider
        return self

    def varied(self, seed: int) -> "Example":
        """With other values. Integers stay between 0 and the example's largest, as indices must."""
        generator = torch.Generator().manual_seed(seed)

        def draw(x: Any) -> Any:
            shares = torch.rand(x.shape, generator=generator)
            if x.is_floating_point():
                return (shares / (1 + seed)).to(x)
            is_number = x.numel() and x.dtype != torch.bool and not x.is_complex()
            return (shares * (int(x.max()) + 1)).to(x) if is_number else x

        return self.mapped(draw)

    def repeated(self, axis: int) -> "Example":
        """With each tensor twice along that axis."""
        return self.mapped(lambda x: torch.cat([x, x], axis) if x.ndim > axis else x)

    def in_floats(self, dtype: Any, back: bool = False) -> "Example":
        """With its floats in that dtype; or, with `back`, only rounded to it."""
        return self.mapped(
            lambda x: x.to(dtype).to(x.dtype if back else dtype) if x.is_floating_point() else x
        )

    def mapped(self, f: Callable[[Any], Any]) -> "Example":
        """With `f` applied to each tensor, in order."""
        given = self.args, self.kwargs
        return Example(self.module, *map_nested(lambda x: f(x) if torch.is_tensor(x) else x, given))

    def by_name(self) -> dict[str, Any]:
        """Copies of all the arguments, in order. One that has no name is `arg0` or the like."""
        (args, kwargs), names = self.inputs(), _parameter_names(self.module)
        return {names[i] if i < len(names) else f"arg{i}": x for i, x in enumerate(args)} | kwargs

    def run(self, module: Any, seed: int = 0) -> list[Any]:
        """The tensors that a module gives for the example."""
        args, kwargs = self.inputs()
        with _repeatably(module, seed), torch.no_grad(), _Hookless():
            return _values(module(*args, **kwargs))

    def run_tracked(self, module: Any) -> tuple[list[Any], list[str]]:
        """`run` as in training, which also gives the `autograd.Function`s on the way."""
        tracked = self.mapped(
            lambda x: x.detach().clone().requires_grad_(x.is_floating_point()).clone()
        )
        # Only the graph is wanted, so the activations are let go.
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x)
        with _repeatably(module, 0), torch.enable_grad(), forgetting:
            output = module(*tracked.args, **tracked.kwargs)
        nodes, waiting = set(), [getattr(y, "grad_fn", None) for y in flatten(output)[1]]
        while waiting:
            if (node := waiting.pop()) is not None and node not in nodes:
                nodes.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        # torch's own, such as those of checkpoints and `torch.cond`, keep their gradients.
        kinds = {getattr(node, "_forward_cls", torch.autograd.Function) for node in nodes}
        names = sorted(cls.__name__ for cls in kinds if not cls.__module__.startswith("torch."))
        return _values(output), names


class _Hookless(torch.overrides.TorchFunctionMode):
    """Without gradients, torch would refuse a hook."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.Tensor.register_hook, torch.Tensor.retain_grad):
            return torch.utils.hooks.RemovableHandle(OrderedDict())
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _repeatably(module: Any, seed: int) -> Iterator[None]:
    # The fast path, which export never takes, gives other values at padded positions.
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    kind = next((x.device.type for x in module.parameters() if not (x.is_cpu or x.is_meta)), None)
    devices = range(torch.get_device_module(kind).device_count() if kind else 0)
    try:
        with torch.random.fork_rng(devices, device_type=kind or "cuda"):
            (torch.manual_seed if kind else torch.default_generator.manual_seed)(seed)
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)


def _values(output: Any) -> list[Any]:
    return [x.detach().clone() for x in flatten(output)[1] if torch.is_tensor(x)]


def flatten(output: Any, whole: bool = False) -> tuple[Outline, list[Any]]:
    """A module's result, taken apart.

    An object in it counts as the dict of its attributes: all, or only those that hold tensors.
    """
    return take_apart(_as_data(output, whole, ()), lambda x: isinstance(x, _NUMBERS))


def agree(ours: list[Any], theirs: list[Any], tolerance: float) -> bool:
    """Whether two lists of tensors are the same, to within a share of each one's largest value."""

    def close(a: Any, b: Any) -> bool:
        if a.shape != b.shape or not b.is_floating_point() or not b.numel():
            return torch.equal(a, b)
        share = max(tolerance, 4 * torch.finfo(b.dtype).eps)
        margin = share * float(b.nan_to_num(0, 0, 0).abs().max())
        return torch.allclose(a, b, 0, margin, equal_nan=True)

    return len(ours) == len(theirs) and all(map(close, ours, theirs))


def first_line(error: Exception) -> str:
    """The start of an error's message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def _as_data(value: Any, whole: bool, inside: tuple[int, ...]) -> Any:
    def convert(x: Any) -> Any:
        if isinstance(x, (*_PLAIN, *_NUMBERS)):
            return x
        if isinstance(x, type | ModuleType | torch.nn.Module) or id(x) in inside:
            return None
        if whole and isinstance(x, deque | set | np.ndarray | np.generic):
            return x.tobytes() if hasattr(x, "tobytes") else _as_data(list(x), whole, inside)
        if dataclasses.is_dataclass(x):
            fields = {f.name: getattr(x, f.name) for f in dataclasses.fields(x)}
            return _as_data(fields, whole, inside)
        parts = _as_data(getattr(x, "__dict__", {}), whole, (*inside, id(x)))
        return {
            k: v for k, v in parts.items() if whole or take_apart(v, torch.is_tensor)[1]
        } or None

    return map_nested(convert, value)


def _parameter_names(module: Any) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        return []
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
