"""Writing a module's own gradients into its export: `autograd.Function`s, and hooks.

Export keeps neither. So the backward code is run on stand-ins for the cotangents, between the two
marks that `io/_programs/pt2/backward.py` describes.
"""

import contextlib
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from types import CellType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from jnd.porting._example import first_line
from jnd.porting._observing import Draws, Slots

Pull = Callable[[list[Tensor]], Sequence[Tensor | None]]
# `Function.apply` hands over to this class, even where it was bound before the patch.
_BASE: Any = torch.autograd.Function.__mro__[1]
_BACKWARD_PASSES = (torch.autograd.backward, torch.autograd.grad, Tensor.backward)


@torch.library.custom_op("jnd::cotangents", mutates_args=())
def _cotangents(ys: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(y) for y in ys]


@torch.library.custom_op("jnd::with_backward", mutates_args=())
def _with_backward(
    ys: Sequence[Tensor],
    xs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    grads: Sequence[Tensor],
    owner: str,
    refusal: str,
) -> list[Tensor]:
    return [y.clone() for y in ys]


for _op in (_cotangents, _with_backward):
    _op.register_fake(lambda ys, *rest: [torch.empty_like(y) for y in ys])


class _Context:
    """The `ctx` of a `Function`."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_has_gradient, args))
        self.saved_tensors: tuple[Any, ...] = ()
        self._dirty: tuple[Any, ...] = ()
        self._constant: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._constant = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Forward-mode derivatives are refused."""

    def set_materialize_grads(self, value: bool) -> None:
        """A missing cotangent is always given as zeros."""


class Gradients(torch.overrides.TorchFunctionMode):
    """Captures the backward code that one call of `module` would leave behind."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._results: list[Tensor] = []
        self._hooks: list[tuple[Tensor, dict[int, Any], list[Any]]] = []
        self._module, self._in_backward = module, False
        # Export puts stand-ins without hooks in the place of the parameters.
        self._parameters = [
            (name, [*(p._backward_hooks or {}).values()], bool(p._post_accumulate_grad_hooks))
            for name, p in module.named_parameters()
        ]
        for part in module.modules():
            if part._backward_hooks or part._backward_pre_hooks:
                self._replace_hooks(part)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The context in which to call the module."""

        def apply(cls: Any, *args: Any) -> Any:
            if cls.__module__.startswith("torch."):  # Those have the gradient of what they run.
                return super(_BASE, cls).apply(*args)  # type: ignore[misc]
            return self._apply(cls, args)

        with mock.patch.object(_BASE, "apply", classmethod(apply), create=True), self:
            for name, hooks, acts_later in self._parameters:
                for hook in hooks:
                    self._on_tensor(self._module.get_parameter(name), hook)
                if acts_later:
                    self._refuse(self._module.get_parameter(name), "it acts on `.grad`")
            yield

    def finish(self) -> list[Tensor]:
        """What the export must return too, or else it would drop the hooks as dead code."""
        for y, table, variables in self._hooks:
            now = [_variables(hook) for hook in table.values()]
            if not now or not all(map(operator.is_, now[0], variables)):
                self._refuse(y, "it is removed, or its variables change, after it is registered")
        return self._results

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.register_hook:
            with self:
                return self._on_tensor(*args, **kwargs or {})
        if func is Tensor.retain_grad:
            return None
        if func == _GRAD_FN.__get__ and not self._in_backward:
            self._refuse(args[0], "the module reaches into `grad_fn`")
        if func in _BACKWARD_PASSES and self._in_backward:
            raise ValueError("it starts a backward pass of its own")
        return func(*args, **kwargs or {})

    def _apply(self, cls: Any, args: tuple[Any, ...]) -> Any:
        ctx, is_recorded = _Context(args), torch.is_grad_enabled()
        with torch.no_grad():
            if cls.setup_context is torch.autograd.Function.setup_context:
                output = cls.forward(ctx, *args)
            else:
                cls.setup_context(ctx, args, output := cls.forward(*args))
        outputs = list(output) if isinstance(output, tuple) else [output]
        live = [
            i for i, y in enumerate(outputs) if _has_gradient(y) and not _among(y, ctx._constant)
        ]
        if not (is_recorded and live):
            return output

        def pull(cotangents: list[Tensor]) -> Sequence[Tensor | None]:
            given = [torch.zeros_like(y) if torch.is_tensor(y) else None for y in outputs]
            for i, cotangent in zip(live, cotangents, strict=True):
                given[i] = cotangent
            is_vjp = cls.vjp is not torch.autograd.Function.vjp
            grads = (cls.vjp if is_vjp else cls.backward)(ctx, *given)
            grads = grads if isinstance(grads, tuple) else (grads,)
            return [grad for grad, x in zip(grads, args, strict=False) if _has_gradient(x)]

        # The results take the names of the `ys`, which therefore must not be those of inputs.
        ys = [y.clone() if _among(y, args) else y for y in (outputs[i] for i in live)]
        owner = f"the backward of {cls.__name__}"
        results = self._attach(ys, list(filter(_has_gradient, args)), pull, owner)
        for i, result in zip(live, results, strict=True):
            outputs[i] = outputs[i].copy_(result) if _among(outputs[i], ctx._dirty) else result
        return tuple(outputs) if isinstance(output, tuple) else outputs[0]

    def _on_tensor(self, y: Tensor, hook: Callable[..., Any]) -> Any:
        def pull(cotangents: list[Tensor]) -> list[Tensor]:
            return cotangents if (grad := hook(*cotangents)) is None else [grad]

        self._hook([y], pull)
        table: OrderedDict[int, Any] = OrderedDict()
        handle = torch.utils.hooks.RemovableHandle(table)
        table[handle.id] = hook
        self._hooks.append((y, table, _variables(hook)))
        return handle

    def _refuse(self, y: Tensor, cause: str) -> None:
        def pull(cotangents: list[Tensor]) -> list[Tensor]:
            raise ValueError(cause)

        self._hook([y], pull)

    def _hook(self, ys: list[Tensor], pull: Pull) -> None:
        if ys and all(map(_has_gradient, ys)):
            self._results += self._attach(ys, ys, pull, "a gradient hook")

    def _attach(self, ys: list[Tensor], xs: list[Tensor], pull: Pull, owner: str) -> list[Tensor]:
        cotangents, refusal, grads = _cotangents(ys), "", []
        slots, draws, before = Slots(self._module), Draws(), self._in_backward
        self._in_backward = True
        try:
            for grad, x in zip(pull(cotangents), xs, strict=True):
                grad = torch.zeros_like(x) if grad is None else grad
                grads.append(grad if grad.shape == x.shape else grad.sum_to_size(x.shape))
        except Exception as error:  # Inference is right all the same.
            refusal = first_line(error)
        self._in_backward = before
        if assigned := slots.restore():
            refusal = refusal or f"it assigns to {assigned[0]!r}"
        if draws.were_made():
            refusal = refusal or "it draws from `random` or `numpy.random`"
        results: list[Tensor] = _with_backward(ys, xs, cotangents, grads or xs, owner, refusal)
        return results

    def _replace_hooks(self, part: Any) -> None:
        """Hooks on the tensors that enter and leave a module, in the place of those on itself."""
        on_inputs, on_outputs = (
            [*part._backward_hooks.values()],
            [*part._backward_pre_hooks.values()],
        )
        is_full = part._is_full_backward_hook
        part._backward_hooks.clear()
        part._backward_pre_hooks.clear()

        def enter(part: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(x.view_as(x) if _has_gradient(x) else x for x in args)

        def leave(part: Any, args: tuple[Any, ...], output: Any) -> Any:
            outputs = enter(part, output if isinstance(output, tuple) else (output,))
            for hook in on_inputs if is_full else ():
                # These come too late for the inputs, so a hook that reads them is refused.
                unknown = tuple(torch.zeros_like(y) if _has_gradient(y) else None for y in outputs)
                self._on_tuple(args, lambda grads, f=hook, late=unknown: f(part, grads, late))  # type: ignore[misc]
            for hook in on_outputs:
                self._on_tuple(outputs, functools.partial(hook, part))
            for y in outputs if on_inputs and not is_full else ():
                self._refuse(y, "it is from register_backward_hook. Use a full backward hook")
            if not isinstance(output, tuple):
                return outputs[0]
            return getattr(output, "_make", tuple)(outputs)

        part.register_forward_pre_hook(enter)
        part.register_forward_hook(leave)

    def _on_tuple(self, values: tuple[Any, ...], hook: Callable[[tuple[Any, ...]], Any]) -> None:
        def pull(cotangents: list[Tensor]) -> list[Tensor | None]:
            rest = iter(cotangents)
            given = tuple(next(rest) if _has_gradient(x) else None for x in values)
            grads = hook(given) or given
            return [grad for grad, x in zip(grads, values, strict=True) if _has_gradient(x)]

        self._hook(list(filter(_has_gradient, values)), pull)


_GRAD_FN: Any = Tensor.grad_fn


def _has_gradient(x: Any) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


def _variables(hook: Any) -> list[Any]:
    cells = getattr(hook, "__closure__", None) or ()
    return [None if cell == CellType() else cell.cell_contents for cell in cells]


def _among(x: Any, others: Sequence[Any]) -> bool:
    return any(x is other for other in others)
