"""A train state as a pytree, whose leaves are the masters of its model.

So a model in half precision is stored and sharded under its own names, and is not held twice.
"""

import dataclasses
from typing import Any

import jax
from flax import serialization, struct

from jnd.training._masters import Masters


class _Model:
    """The field `model`. It takes a model or its `Masters`, and gives the model."""

    def __get__(self, state: Any, cls: type | None = None) -> Any:
        if state is None:
            raise AttributeError("model")  # So that a dataclass does not take this for a default.
        held = vars(state)
        if "_rounded" in held:
            return held["_rounded"]
        model = (masters := held["_masters"]).rounded()
        # What a trace has computed must not outlive it.
        if masters.dtypes and not any(
            isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(model)
        ):
            held["_rounded"] = model
        return model

    def __set__(self, state: Any, model: Any) -> None:
        vars(state)["_masters"] = model if isinstance(model, Masters) else Masters.of(model)


class StateTree(struct.PyTreeNode):
    """Flax's `PyTreeNode`, for classes that have a field `model`."""

    def __init_subclass__(cls, **options: Any) -> None:
        cls.model = _Model()  # type: ignore[attr-defined]
        dataclasses.dataclass(cls, **{"frozen": True} | options)
        cls._flax_dataclass, cls.replace = True, _replace  # type: ignore[attr-defined, method-assign]
        fields = {f.name: f.metadata.get("pytree_node", True) for f in dataclasses.fields(cls)}
        names = [name for name, is_node in fields.items() if is_node]
        static = [name for name, is_node in fields.items() if not is_node]
        keys = list(map(jax.tree_util.GetAttrKey, names))

        def flatten(state: Any) -> tuple[list[Any], Any]:
            masters = masters_of(state)
            nodes = [masters.model if name == "model" else getattr(state, name) for name in names]
            return nodes, (masters.dtypes, *(getattr(state, name) for name in static))

        def flatten_with_keys(state: Any) -> tuple[list[Any], Any]:
            nodes, settings = flatten(state)
            return list(zip(keys, nodes, strict=True)), settings

        def unflatten(settings: Any, nodes: Any) -> Any:
            values = dict(zip((*names, *static), (*nodes, *settings[1:]), strict=True))
            return cls(**values | {"model": Masters(values["model"], settings[0])})

        def to_flax(state: Any) -> dict[str, Any]:
            return dict(
                zip(names, map(serialization.to_state_dict, flatten(state)[0]), strict=True)
            )

        def from_flax(state: Any, saved: dict[str, Any]) -> Any:
            if saved.keys() != set(names):
                raise ValueError(f"{cls.__name__} has {names}, but {list(saved)} were saved")
            nodes, settings = flatten(state)
            read = map(serialization.from_state_dict, nodes, [saved[name] for name in names], names)
            return unflatten(settings, read)

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        serialization.register_serialization_state(cls, to_flax, from_flax)

    def __setstate__(self, held: dict[str, Any]) -> None:
        for name, value in held.items():  # An earlier release's pickle has `model` itself.
            object.__setattr__(self, name, value)


def masters_of(state: Any) -> Masters:
    """The masters that a state holds."""
    masters: Masters = vars(state)["_masters"]
    return masters


def _replace(self: Any, **updates: Any) -> Any:
    """A copy with these fields changed."""
    model = updates.get("model", masters := masters_of(self))
    model = model if isinstance(model, Masters) else masters.following(model)
    return dataclasses.replace(self, **updates | {"model": model})
