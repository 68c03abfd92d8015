"""A train state as a pytree, whose leaves are the masters of its model.

So a model in half precision is stored and sharded under its own names, and is not held twice.
"""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax

from jnd._core.serialization import register_node
from jnd.training._masters import Masters

# The metadata of a field that is no part of the tree, as `flax.struct.field` writes it.
STATIC = {"pytree_node": False}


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


@dataclass_transform(field_specifiers=(dataclasses.field,))
class StateTree:
    """Each subclass is a frozen dataclass and a pytree, and has a field `model`."""

    def __init_subclass__(cls, **options: Any) -> None:
        cls.model = _Model()  # type: ignore[attr-defined]
        dataclasses.dataclass(cls, **{"frozen": True} | options)
        cls._flax_dataclass = True  # type: ignore[attr-defined]  # Flax's decorator leaves it be.
        declared = dataclasses.fields(cls)  # type: ignore[arg-type]
        fields = {f.name: f.metadata.get("pytree_node", True) for f in declared}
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
            from flax.serialization import to_state_dict

            return dict(zip(names, map(to_state_dict, flatten(state)[0]), strict=True))

        def from_flax(state: Any, saved: dict[str, Any]) -> Any:
            from flax.serialization import from_state_dict

            if saved.keys() != set(names):
                raise ValueError(f"{cls.__name__} has {names}, but {list(saved)} were saved")
            nodes, settings = flatten(state)
            read = map(from_state_dict, nodes, [saved[name] for name in names], names)
            return unflatten(settings, read)

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        register_node(cls, to_flax, from_flax)

    def replace(self, **updates: Any) -> Self:
        """A copy with these fields changed."""
        model = updates.get("model", masters := masters_of(self))
        model = model if isinstance(model, Masters) else masters.following(model)
        return dataclasses.replace(self, **updates | {"model": model})  # type: ignore[type-var]

    def __setstate__(self, held: dict[str, Any]) -> None:
        for name, value in held.items():  # An earlier release's pickle has `model` itself.
            object.__setattr__(self, name, value)


def masters_of(state: Any) -> Masters:
    """The masters that a state holds."""
    masters: Masters = vars(state)["_masters"]
    return masters
