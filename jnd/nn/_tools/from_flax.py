"""A Flax NNX module as a layer. NNX is imported on first use, since that takes long."""

from typing import Any

import jax
import jax.numpy as jnp

from jnd._core.array import NDArray, raw, unwrapped, wrap
from jnd.nn._base.context import Context, in_training
from jnd.nn._base.layer import Layer
from jnd.nn._base.pytree import follow
from jnd.nn._base.sealing import buffer


class Variables(Layer):
    """The variables of one NNX module, under their own names."""

    def __init__(self, members: dict[str, Any]) -> None:
        for name, member in members.items():
            setattr(self, name, Variables(member) if isinstance(member, dict) else member)


class FromNNX(Variables):
    """What `from_nnx` returns."""

    def __init__(self, module: Any) -> None:
        from flax import nnx

        module = nnx.clone(module)
        module.train()
        training = nnx.graphdef(module)
        module.eval()
        inference, state = nnx.split(module)
        members: dict[str, Any] = {}
        routes = []
        for path, variable in nnx.to_flat_state(state):
            routes.append(route := tuple(map(str, path)))
            owner, (value,) = members, jax.tree.leaves(variable)
            for name in route[:-1]:
                owner = owner.setdefault(name, {})
            saved, trained = not isinstance(variable, nnx.RngState), isinstance(variable, nnx.Param)
            owner[route[-1]] = NDArray(value) if trained else buffer(value, persistent=saved)
        super().__init__(members)
        self._graphs, self._tree = (inference, training), jax.tree.structure(state)
        self._routes = tuple(routes)

    def __call__(self, *args: Any, ctx: Context | None = None, **kwargs: Any) -> Any:
        from flax import nnx

        training = in_training(ctx)
        current = self if ctx is None else ctx.current(self)
        values = [raw(follow(current, route)) for route in self._routes]
        if training:
            values = [_fresh(training, value) for value in values]
        module = nnx.merge(self._graphs[bool(training)], jax.tree.unflatten(self._tree, values))
        output = module(*unwrapped(args), **unwrapped(kwargs))
        if ctx is not None and ctx.stateful:
            after = {tuple(map(str, k)): v for k, v in nnx.to_flat_state(nnx.state(module))}
            for *parents, name in self._routes:
                owner = follow(self, tuple(parents))
                if name in owner._structure.buffers:
                    ctx.update(owner, **{name: jax.tree.leaves(after[(*parents, name)])[0]})
        return jax.tree.map(lambda y: wrap(y) if isinstance(y, jax.Array) else y, output)


def _fresh(ctx: Context, value: jax.Array) -> jax.Array:
    """Keys from `ctx` in the place of the module's own. Other values stay."""
    if not jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value
    return jax.random.split(ctx.key(), value.size).reshape(value.shape)


def from_nnx(module: Any) -> Layer:
    """A `flax.nnx.Module` as a layer, which takes any arrays and returns `NDArray`s.

    Each `nnx.Param` becomes a parameter and every other variable a buffer, with Flax's names and
    layouts. Under `nn.train` the module is in training mode and its random streams start from
    `key`; elsewhere it is in evaluation mode. `module` itself is not changed.

    Args:
        module: The Flax module.

    >>> from flax import nnx
    >>> layer = nn.from_nnx(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    >>> list(nn.state_dict(layer)), layer(jnd.ones(3)).shape
    (['bias', 'kernel'], (2,))
    """
    from flax import nnx

    if not isinstance(module, nnx.Module):
        raise TypeError(f"nn.from_nnx: module must be an nnx.Module, got {type(module).__name__}")
    return FromNNX(module)
