"""Layers that run others under `scan` and `remat`, with the context carried through."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd._core.array import NDArray, raw
from jnd.nn._base.containers import Sequential
from jnd.nn._base.context import Called, Context, adopt, call, call_within
from jnd.nn._base.layer import Layer
from jnd.nn._base.parameters import buffers, overlay

_is_unrolled = ContextVar("is_unrolled", default=False)


@contextlib.contextmanager
def unrolled() -> Iterator[None]:
    """In this block, a `Scan` calls its layers in a plain loop."""
    token = _is_unrolled.set(True)
    try:
        yield
    finally:
        _is_unrolled.reset(token)


class Remat(Layer):
    """Run a layer without keeping its intermediate values; the backward pass recomputes them.

    Results, dropout masks, state dict keys and paths are those of the layer alone.

    Args:
        layer: The layer.
        policy: One of `jax.checkpoint_policies`, to keep some values after all.

    >>> layer = nn.Remat(nn.Linear(3, 2, key=jax.random.key(0)))
    >>> layer(jnd.ones(3)).shape, list(nn.state_dict(layer))
    ((2,), ['weight', 'bias'])
    """

    _wrapped = "layer"

    def __init__(self, layer: Layer, *, policy: Callable[..., bool] | None = None) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"Remat takes a layer; for a {type(layer).__name__} use jax.checkpoint")
        self.layer = layer
        self.policy = policy

    def __call__(self, *args: Any, ctx: Context | None = None, **kwargs: Any) -> Any:
        if ctx is None or not ctx.stateful:
            return jax.checkpoint(lambda: call(self.layer, args, kwargs, ctx), policy=self.policy)()
        ctx._check_usable("key")
        layer = ctx.current(self.layer)

        def run() -> Called:
            called = call_within(ctx, layer, args, kwargs, ctx._draws)
            return called._replace(model=buffers(called.model))

        return adopt(ctx, self.layer, jax.checkpoint(run, policy=self.policy)())


class Scan(Sequential):
    """A `Sequential` of layers that differ only in their weights, compiled once with `lax.scan`.

    Results, dropout masks and state dict keys are those of the `Sequential`. Each layer must return
    what it takes: the same shapes and dtypes. Further arguments go to every layer. One layer given
    many times is applied that often, with shared weights.

    Args:
        *layers: The layers, or one list of them.

    >>> keys = jax.random.split(jax.random.key(0), 12)
    >>> nn.Scan([nn.Linear(4, 4, key=key) for key in keys])(jnd.ones(4)).shape
    (4,)
    """

    def __init__(self, *layers: Layer | list[Any]) -> None:
        super().__init__(*layers)
        steps = list(vars(self).values())
        if not steps or not all(isinstance(step, Layer) for step in steps):
            raise TypeError("Scan takes one or more layers; put functions inside a Sequential")
        for i, step in enumerate(steps):
            if _layout(step) != _layout(steps[0]):
                raise ValueError(
                    f"Scan needs layers that differ only in their weights, but layer {i} is\n"
                    f"{step!r}\nand layer 0 is\n{steps[0]!r}"
                )

    def __call__(self, x: Any, *args: Any, ctx: Context | None = None, **kwargs: Any) -> Any:
        if _is_unrolled.get():
            for layer in self:
                x = _as_carry(call(layer, (_as_carry(x), *args), kwargs, ctx))
            return x
        active = ctx if ctx is not None and ctx.stateful else None
        steps = [active.current(step) if active else step for step in self]
        distinct = len({id(step) for step in self})
        shared = distinct == 1
        if 1 < distinct < len(steps) and active and jax.tree.leaves(buffers(steps[0])):
            raise ValueError("layers with buffers must be all distinct, or all the same one")
        if active:
            active._check_usable("key")

        def body(carry: tuple[Any, Layer, Any], own: Layer | None) -> tuple[Any, Any]:
            x, state, draws = carry
            layer = overlay(steps[0], state) if own is None else own
            if active is None:
                return (_as_carry(call(layer, (x, *args), kwargs, ctx)), state, draws), None
            x, layer, losses, draws = call_within(active, layer, (x, *args), kwargs, draws)
            if shared:
                return (_as_carry(x), buffers(layer), draws), (None, losses)
            return (_as_carry(x), state, draws), (buffers(layer), losses)

        start = (_as_carry(x), buffers(steps[0]), active._draws if active else 0)
        stacked = None if shared else jax.tree.map(lambda *each: jnp.stack(each), *steps)
        (x, last, draws), left = lax.scan(body, start, stacked, length=len(steps))
        if active:
            trained, losses = left
            for i, step in enumerate(list(self)[: 1 if shared else None]):
                own = last if shared else jax.tree.map(lambda leaf, i=i: leaf[i], trained)
                adopt(active, step, Called(x, own, {}, draws))
            for name, terms in losses.items():
                active.add_loss(name, terms.sum())
        return x


def _as_carry(x: Any) -> Any:
    """The same tree structure, whether a layer returns bare arrays or `NDArray`s."""
    return jax.tree.map(lambda a: NDArray(raw(a)), x, is_leaf=lambda a: isinstance(a, NDArray))


def _layout(layer: Layer) -> tuple[Any, list[Any]]:
    leaves, tree = jax.tree.flatten(layer)
    return tree, [(leaf.shape, leaf.dtype) for leaf in leaves]
