"""Putting a model into shards as it is made or read, so that it never lies whole on one device."""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding

from jnd import nn
from jnd.training._rules import Rules, check_rules
from jnd.training._sharding import Sharding

L = TypeVar("L", bound=nn.Layer)


def shard(
    model: L | Callable[[], L], mesh: Mesh, *, fsdp: bool = False, rules: Rules | None = None
) -> L:
    """A model on a mesh, split as `fit` splits it for the same arguments.

    Args:
        model: A model; or a function of no arguments that makes one from a key. The function is
            compiled, and each device draws only its own shards.
        mesh: The devices.
        fsdp: Whether to split each array along the axes of the mesh that `rules` do not name.
        rules: Partition specs by globs of state dict keys, such as `transformer_rules()`.

    >>> mesh, key = jax.make_mesh((1, 1), ("batch", "model")), jax.random.key(0)
    >>> rules = {"weight": jax.P("model")}
    >>> model = jnd.training.shard(lambda: nn.Linear(3, 8, key=key), mesh, rules=rules)
    >>> model.weight.data.sharding.spec == jax.P("model")
    True
    """
    sharding = _sharding(mesh, fsdp, rules)
    with sharding.active():
        placed: L = on_mesh(model, sharding)
    return placed


def placement(
    mesh: Mesh, *, fsdp: bool = False, rules: Rules | None = None
) -> Callable[[str, tuple[int, ...]], NamedSharding]:
    """The `device=` with which `io.load` and `models.pretrained` read a model straight into shards.

    Args:
        mesh: The devices.
        fsdp: As in `shard`.
        rules: As in `shard`.

    Returns:
        A function from an array's name and shape to the sharding that `fit` gives it.

    >>> mesh = jax.make_mesh((1,), ("batch",))
    >>> io.save("model.safetensors", {"weight": np.ones((8, 3), np.float32)})
    >>> state = io.load("model.safetensors", device=jnd.training.placement(mesh, fsdp=True))
    >>> state["weight"].data.sharding.mesh.axis_names
    ('batch',)
    """
    return _sharding(mesh, fsdp, rules).of_array


def on_mesh(model: Any, sharding: Sharding) -> Any:
    """`shard`, for a sharding that may have no mesh."""
    is_factory = isinstance(model, FunctionType | functools.partial | MethodType)
    if is_factory and sharding.mesh is None:
        model, is_factory = model(), False
    # JAX remembers a trace by the function's identity, though a global may have changed since.
    abstract = jax.eval_shape(lambda: model()) if is_factory else model
    if not isinstance(abstract, nn.Layer):
        raise TypeError(
            "model must be an nn.Layer, or a function of no arguments that makes one, "
            f"got {type(abstract).__name__}"
        )
    check_rules(sharding.rules, abstract)
    return sharding.made(model) if is_factory else sharding.place(model)


def _sharding(mesh: Mesh, fsdp: bool, rules: Rules | None) -> Sharding:
    if mesh is None:
        raise TypeError('mesh must be one such as jax.make_mesh((4,), ("batch",)), got None')
    return Sharding.of(mesh, fsdp, rules)
