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
from jnd.nn._base.pytree import arrays, children, follow, join, path_of, walk, with_child_at
from jnd.nn._layers.embedding import Embedding
from jnd.nn._layers.linear import Linear
from jnd.nn._tools.editing import map_layers, replaced, set_trainable, untie, with_layers
from jnd.nn._tools.paths import find, is_child, own_place
from jnd.nn._tools.quantize import dequantize


class _Adapter(Layer):
    """The change `scale * B @ A` to a weight, whose axes after the first count as one."""

    def __init__(self, a: NDArray, b: NDArray, scale: float, dropout: float) -> None:
        self.A, self.B, self.scale, self.dropout = a, b, scale, dropout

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
        if type(self.layer) is Embedding and self.layer.max_norm is None:
            (ids,), adapter = (*args, *kwargs.values())[:1], self.lora["weight"]
            rows = F.embedding(ids, adapter.B, self.layer.padding_idx) @ adapter.A * adapter.scale
            return self.layer(ids) + rows.astype(self.layer.weight.dtype)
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

    def _adapter(self, route: Route) -> Any:
        return follow(self.lora, tuple(path_of(self.layer, route).split(".")))

    def _merged(self) -> Layer:
        layer = self.layer
        for route in self._routes:
            layer = with_child_at(layer, route, self._adapter(route).added_to(follow(layer, route)))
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
    any weight: of a linear layer, a convolution, an embedding, or a model from `io.load_model`; and
    on a quantised one. Naming a tied head changes the head alone, and naming the embedding, both.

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
    named: dict[Route, set[Route]] = {}
    for route in _chosen(model, globs):
        layer = own_place(model, route[:-1])
        named.setdefault(own_place(model, route), set()).add((*layer, route[-1]))
    adapted, elsewhere = set_trainable(model, False), {}
    for route, each in zip(named, fresh_weights.split(key, len(named)), strict=True):
        shape, (place, *others) = follow(model, route).shape, named[route]
        inputs = math.prod(shape[1:])
        a = fresh_weights.uniform(each, (rank, inputs), inputs, jnp.float32)
        b = fresh_weights.constant(0, (shape[0], rank), jnp.float32)
        is_linear = type(follow(model, place[:-1])) is Linear
        if is_linear and not others and not follow(model, place[:-2])._wrapped:
            adapted = with_adapter(adapted, place[:-1], a, b, scale, dropout)
        else:  # Any code may read such a weight, so it is changed before the whole model runs.
            elsewhere[route] = _Adapter(a, b, scale, dropout)
    return cast(L, Adapted(adapted, elsewhere)) if elsewhere else adapted


def with_adapter(model: L, route: Route, a: NDArray, b: NDArray, scale: float, dropout: float) -> L:
    """`model` with an adapter on the `weight` of one layer, and on nothing that is tied to it."""
    new = Adapted(follow(model, route), {("weight",): _Adapter(a, b, scale, dropout)})
    is_tied = any(end[:-1] == route for end in _tied(model, ()))
    result: L = replaced(model, route, new) if is_tied else with_child_at(model, route, new)
    return result


def adapters(model: Layer) -> Iterator[tuple[str, Any]]:
    """Each adapter, with the state dict's key of each weight that it changes."""
    for path, layer in walk(model):
        if isinstance(layer, Adapted):
            places = _places(layer.layer)
            for route in layer._routes:
                ends = (end for end in places if own_place(layer.layer, end) == route)
                keys = dict.fromkeys(join(path, path_of(layer.layer, end)) for end in ends)
                yield from ((key, layer._adapter(route)) for key in keys)


def without_lora(model: L) -> L:
    """`model` with its adapters off, as the reference model of DPO or GRPO. It copies no array.

    Args:
        model: What `nn.lora` returned. Weights that you train beside the adapters stay as they are.

    >>> key = jax.random.key(0)
    >>> layer = nn.Linear(4, 4, key=key)
    >>> nn.without_lora(nn.lora(layer, rank=2, key=key)).weight is layer.weight
    True
    """
    if not has_adapters(model):
        raise ValueError("nn.without_lora: the model has no adapters. nn.lora adds them")
    return map_layers(lambda layer: layer.layer if isinstance(layer, Adapted) else layer, model)


def merge_lora(model: L) -> L:
    """The plain model again, with its adapters added into its weights, and nothing frozen.

    It has the original's class, keys and speed. Weights keep their dtype, so in bfloat16 the change
    is rounded: train from float32 weights if the merged model must give the adapted one's numbers.
    A quantised model is widened, and a tied head that has an adapter of its own is untied.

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
        ends = (end for pair in layer._structure.ties.items() for end in pair)
        if cut := [path_of(layer, end) for end in ends if _has_own_adapter(layer, end)]:
            layer = untie(layer, *cut)
        held = {k: v for k, v in children(layer).items() if has_adapters(v)}
        return with_layers(layer, {k: merged(v) for k, v in held.items()})

    plain: L = set_trainable(merged(dequantize(model)), True)
    return plain


def has_adapters(model: Any) -> bool:
    """Whether `nn.lora` was applied to `model` or to a part of it."""
    parts = children(model).values() if isinstance(model, Layer) else ()
    return isinstance(model, Adapted) or any(map(has_adapters, parts))


def _has_own_adapter(model: Layer, route: Route) -> bool:
    wrapper = follow(model, route[:-2])
    return isinstance(wrapper, Adapted) and route[-1:] in wrapper._routes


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
