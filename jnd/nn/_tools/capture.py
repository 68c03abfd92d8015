"""The outputs of a model's inner layers, and the gradients with respect to them."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jnd._core.tracing import trace_state
from jnd._ops.autodiff import value_and_grad
from jnd.nn._base.containers import Sequential
from jnd.nn._base.context import Context, call
from jnd.nn._base.layer import Layer
from jnd.nn._base.pytree import as_class, follow
from jnd.nn._layers.scan_remat import Remat, Scan
from jnd.nn._tools.editing import map_layers
from jnd.nn._tools.paths import find
from jnd.nn._tools.watch_calls import watching


def capture(
    model: Layer, /, *args: Any, at: str | Iterable[str], **kwargs: Any
) -> tuple[Any, dict[str, Any]]:
    """Call `model`, and keep the outputs of some of its layers. It works under `jit` and `grad`.

    Args:
        model: The model.
        *args: Its inputs.
        at: Paths or globs of layers.
        **kwargs: Further inputs.

    Returns:
        The output, and each layer's by its path. A layer that ran several times gives a list.

    >>> model = nn.Sequential(nn.Linear(3, 4, key=jax.random.key(0)), nn.ReLU(), nn.Flatten(0))
    >>> y, seen = nn.capture(model, jnd.ones((2, 3)), at=["1"])
    >>> y.shape, seen["1"].shape
    ((8,), (2, 4))
    """
    output, seen = _run(model, args, kwargs, at, lambda path, turn, y: y)
    return output, _single(seen)


def capture_grad(
    score: Callable[[Any], Any], model: Layer, /, *args: Any, at: str | Iterable[str], **kwargs: Any
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """`capture`, with the gradients of a score with respect to the outputs that it keeps.

    Args:
        score: From the model's output to a scalar.
        model: The model.
        *args: Its inputs.
        at: Paths or globs of the layers whose outputs are wanted.
        **kwargs: Further inputs.

    Returns:
        The output, the layers' outputs by path, and their gradients in the same form.

    >>> model = nn.Sequential(nn.Identity(), nn.ReLU())
    >>> y, seen, grads = nn.capture_grad(jnd.sum, model, jnd.array([-1.0, 2.0]), at="0")
    >>> grads["0"].tolist()
    [0.0, 1.0]
    """
    at = [at] if isinstance(at, str) else list(at)
    shapes = jax.eval_shape(lambda: _run(model, args, kwargs, at, lambda path, turn, y: y)[1])

    # The gradient with respect to a zero that is added to an output is that of the output.
    def scored(zeros: dict[str, list[Any]]) -> tuple[Any, Any]:
        def add_zero(path: str, turn: int, y: Any) -> Any:
            return jax.tree.map(jnp.add, y, zeros[path][turn])

        output, seen = _run(model, args, kwargs, at, add_zero)
        return score(output), (output, seen)

    zeros = jax.tree.map(jnp.zeros_like, shapes)
    (_, (output, seen)), grads = value_and_grad(scored, has_aux=True, allow_int=True)(zeros)
    return output, _single(seen), _single(grads)


def _single(calls: dict[str, list[Any]]) -> dict[str, Any]:
    return {path: outputs[0] if len(outputs) == 1 else outputs for path, outputs in calls.items()}


def _run(
    model: Layer,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    at: str | Iterable[str],
    change: Callable[[str, int, Any], Any],
) -> tuple[Any, dict[str, list[Any]]]:
    """The output, and those of each call of the chosen layers, which go through `change`."""
    model = map_layers(_in_the_open, model)
    chosen = _chosen(model, [at] if isinstance(at, str) else at)
    seen: dict[str, list[Any]] = {path: [] for path in chosen}
    trace = trace_state()

    def keep(_: str, layer: Layer, run: Callable[[], Any]) -> Any:
        y = run()
        for path in (path for path, each in chosen.items() if each is layer):
            if trace == trace_state():
                y = change(path, len(seen[path]), y)
                seen[path].append(y)
        return y

    with watching(model, keep):
        output = model(*args, **kwargs)
    if missed := [path for path, outputs in seen.items() if not outputs]:
        raise ValueError(
            f"nn.capture: the layers at {missed} were not called, or only inside a jit, vmap or "
            "scan of the model's own, which values cannot leave. Name a layer around them"
        )
    return output, seen


def _chosen(model: Layer, patterns: Iterable[str]) -> dict[str, Layer]:
    def is_called(owner: Layer, name: str) -> bool:
        held = vars(owner)[name]
        return isinstance(held, Layer) and type(held).__call__ is not Layer.__call__

    routes = {k: v for pattern in patterns for k, v in find(model, pattern, is_called).items()}
    for path, route in routes.items():
        if route and not is_called(follow(model, route[:-1]), route[-1]):
            raise ValueError(
                f"nn.capture: {path!r} is not a layer that can be called. For the items of a list "
                f'write "{path}.*", and in place of a function such as F.relu use its layer'
            )
    return {path: follow(model, route) for path, route in routes.items()}


class _Unrolled(Sequential):
    """A `Scan` as a plain loop, whose values can be kept."""

    def __call__(self, x: Any, *args: Any, ctx: Context | None = None, **kwargs: Any) -> Any:
        for layer in self:
            x = call(layer, (x, *args), kwargs, ctx)
        return x


class _Kept(Remat):
    """A `Remat` that recomputes nothing."""

    def __call__(self, *args: Any, ctx: Context | None = None, **kwargs: Any) -> Any:
        return call(self.layer, args, kwargs, ctx)


def _in_the_open(layer: Layer) -> Layer:
    plain: dict[type, type[Layer]] = {Scan: _Unrolled, Remat: _Kept}
    return as_class(plain[type(layer)], layer) if type(layer) in plain else layer
