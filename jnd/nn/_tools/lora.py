"""Low-rank adapters: fine-tuning that trains a small change to frozen weights."""

import math
from collections.abc import Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp

from jnd._core.array import NDArray, raw, wrap
from jnd._core.bounds import check_probability
from jnd._core.errors import as_int
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights
from jnd.nn._base.attribute_roles import Route
from jnd.nn._base.context import Context, adopt, call, call_within, key_if_training
from jnd.nn._base.layer import L, Layer, ModuleDict
from jnd.nn._base.pytree import arrays, children, follow, path_of, with_child_at, with_children
from jnd.nn._layers.linear import Linear
from jnd.nn._tools.editing import set_trainable
from jnd.nn._tools.paths import find, is_child, own_place


class _Adapter(Layer):
    """The change `scale * B @ A` to a weight, whose axes after the first count as one."""

    def __init__(
        self, shape: tuple[int, ...], rank: int, scale: float, dropout: float, key: jax.Array
    ) -> None:
        inputs = math.prod(shape[1:])
        self.A = fresh_weights.uniform(key, (rank, inputs), inputs, jnp.float32)
        self.B = fresh_weights.constant(0, (shape[0], rank), jnp.float32)
        self.scale, self.dropout = scale, dropout

    def __call__(self, x: Any, ctx: Context | None = None) -> NDArray:
        if (key := key_if_training(ctx, needed=self.dropout > 0)) is not None:
            x = F.dropout(x, self.dropout, key=key)
        return F.linear(F.linear(x, self.A), self.B) * self.scale

    def added_to(self, weight: Any) -> Any:
        old = raw(weight)
        change = (self.scale * self.B.data @ self.A.data).reshape(old.shape)
        new = (old.astype(change.dtype) + change).astype(old.dtype)
        return wrap(new) if isinstance(weight, NDArray) else new


class Adapted(Layer):
    """A layer with adapters on some of its weights. It has the attributes of the layer inside."""

    _wrapped = "layer"

    def __init__(self, layer: Layer, adapters: dict[Route, _Adapter]) -> None:
        self.layer = layer
        nested: dict[str, Any] = {}
        for route, adapter in adapters.items():
            *path, name = path_of(layer, route).split(".")
            inner = nested
            for step in path:
                inner = inner.setdefault(step, {})
            inner[name] = adapter
        self.lora = ModuleDict(nested)
        self._routes = tuple(adapters)

    def __call__(self, *args: Any, ctx: Context | None = None, **kwargs: Any) -> Any:
        if type(self.layer) is Linear:  # Two thin products cost less than changing the weight.
            x, *_ = (*args, *kwargs.values())
            return self.layer(x) + self.lora["weight"](x, ctx)
        if ctx is None or not ctx.stateful:
            return call(self._merged(), args, kwargs, ctx)
        ctx._check_usable("key")
        merged = ctx.current(self)._merged()
        return adopt(ctx, self.layer, call_within(ctx, merged, args, kwargs, ctx._draws))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_structure" not in vars(self):
            raise AttributeError(name)
        changed = any(route[0] == name for route in self._routes)
        is_method = hasattr(type(self.layer), name)
        return getattr(self._merged() if changed or is_method else self.layer, name)

    def __getitem__(self, index: Any) -> Any:
        return cast(Any, self._merged())[index]

    def _merged(self) -> Layer:
        layer = self.layer
        for route in self._routes:
            adapter = follow(self.lora, tuple(path_of(layer, route).split(".")))
            layer = with_child_at(layer, route, adapter.added_to(follow(layer, route)))
        return layer


def lora(
    model: L,
    *globs: str,
    rank: int,
    alpha: float | None = None,
    dropout: float = 0.0,
    key: jax.Array,
) -> L:
    """`model` with low-rank adapters on some weights, and everything else frozen (LoRA).

    A weight `W` of shape `(out, ...)` then acts as `W + alpha / rank * B @ A`. `B` starts at zero,
    so the model's output is at first unchanged. The adapters are float32, and are all that
    `nn.parameters` gives, so `io.save(path, nn.parameters(model))` saves them alone. It works on
    any weight: of a linear layer, a convolution, an embedding, or a model from `io.load_model`.

    Args:
        model: The model.
        *globs: Paths or globs of weights, or of layers, which stand for the arrays in them that
            have "weight" in their name and two or more axes. With none, every `nn.Linear`.
        rank: The number of rows of `A` and of columns of `B`.
        alpha: The size of the change: `rank` by default.
        dropout: The rate of dropout on the input of the adapters of `nn.Linear` layers.
        key: Draws `A`.

    >>> key = jax.random.key(0)
    >>> model = nn.lora(nn.GatedMLP(16, 64, key=key), "up_proj", rank=2, key=key)
    >>> {name: p.shape for name, p in nn.state_dict(nn.parameters(model)).items()}
    {'up_proj.lora.weight.A': (2, 16), 'up_proj.lora.weight.B': (64, 2)}
    """
    if not isinstance(model, Layer):
        raise TypeError(f"nn.lora needs an nn.Layer, got {type(model).__name__}")
    if has_adapters(model):
        raise ValueError("nn.lora: the model has adapters already. Call nn.merge_lora(model) first")
    check_probability("dropout", dropout)
    scale = (rank if alpha is None else alpha) / as_int("rank", rank, 1)
    routes = list(dict.fromkeys(own_place(model, route) for route in _chosen(model, globs)))
    tied = {route[:-1] for route in _tied(model, ())}
    adapted, elsewhere = set_trainable(model, False), {}
    for route, each in zip(routes, fresh_weights.split(key, len(routes)), strict=True):
        adapter = _Adapter(follow(model, route).shape, rank, scale, dropout, each)
        owner = follow(adapted, route[:-1])
        parent = follow(model, route[:-2])
        if type(owner) is Linear and route[:-1] not in tied and not parent._wrapped:
            adapted = with_child_at(adapted, route[:-1], Adapted(owner, {route[-1:]: adapter}))
        else:  # Any code may read such a weight, so it is changed before the whole model runs.
            elsewhere[route] = adapter
    return cast(L, Adapted(adapted, elsewhere)) if elsewhere else adapted


def merge_lora(model: L) -> L:
    """The plain model again, with its adapters added into its weights, and nothing frozen.

    It has the original's class, keys and speed. Weights keep their dtype, so in bfloat16 the change
    is rounded: train from float32 weights if the merged model must give the adapted one's numbers.

    Args:
        model: What `nn.lora` returned, usually after training.

    >>> key = jax.random.key(0)
    >>> list(nn.state_dict(nn.merge_lora(nn.lora(nn.Linear(4, 4, key=key), rank=2, key=key))))
    ['weight', 'bias']
    """
    if not has_adapters(model):
        raise ValueError("nn.merge_lora: the model has no adapters. nn.lora adds them")

    def merged(layer: Any) -> Any:
        layer = layer._merged() if isinstance(layer, Adapted) else layer
        inner = {k: merged(v) for k, v in children(layer).items() if isinstance(v, Layer)}
        return with_children(layer, inner)

    plain: L = set_trainable(merged(model), True)
    return plain


def has_adapters(model: Any) -> bool:
    """Whether `nn.lora` was applied to `model` or to a part of it."""
    parts = children(model).values() if isinstance(model, Layer) else ()
    return isinstance(model, Adapted) or any(map(has_adapters, parts))


def _chosen(model: Layer, globs: tuple[str, ...]) -> Iterator[Route]:
    def is_matrix(route: Route) -> bool:
        is_buffer = route[-1] in follow(model, route[:-1])._structure.buffers
        return not is_buffer and getattr(follow(model, route), "ndim", 0) >= 2

    for glob in globs or [""]:
        routes = []
        for route in find(model, glob, is_child).values():
            if isinstance(part := follow(model, route), Layer):
                named = [rest for rest in _places(part) if "weight" in rest[-1]]
                routes += [(*route, *rest) for rest in named]
            else:
                routes.append(route)
        if not globs:
            tied = set(_tied(model, ()))
            routes = [
                r for r in routes if isinstance(follow(model, r[:-1]), Linear) and r not in tied
            ]
        if not (routes := list(filter(is_matrix, routes))):
            found = f"{glob!r} names no weight with two or more axes" if globs else "no nn.Linear"
            raise ValueError(
                f"nn.lora: {found}. Give globs that match keys of nn.state_dict(model), such as "
                '"*.q_proj" or "*.weight"'
            )
        yield from routes


def _places(layer: Layer) -> list[Route]:
    """The routes to every array in `layer`, tied ones under each of their names."""
    return [*(route for route, _ in arrays(layer)), *_tied(layer, ())]


def _tied(layer: Layer, route: Route) -> Iterator[Route]:
    """Both ends of every tie."""
    for ends in layer._structure.ties.items():
        yield from ((*route, *end) for end in ends)
    for name, child in children(layer).items():
        if isinstance(child, Layer):
            yield from _tied(child, (*route, name))
