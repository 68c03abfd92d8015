"""Layers as text and as a foldable tree. Neither reads any weights."""

import inspect
from typing import Any

import jax
import numpy as np

from jnd._core.array import NDArray
from jnd.nn._base.pytree import Node, attributes


def layer_repr(layer: Node) -> str:
    """The layer's settings and arrays, on one line unless it holds other layers."""
    shown = _shown(layer)
    settings = [f"{name}={_View(value)}" for name, value in shown.items()]
    if not any(isinstance(value, Node) for value in shown.values()):
        return f"{type(layer).__name__}({', '.join(settings)})"
    lines = "".join(f"\n{setting}," for setting in settings).replace("\n", "\n  ")
    return f"{type(layer).__name__}({lines}\n)"


def layer_html(layer: Node) -> str:
    """The same, as treescope draws it."""
    import treescope

    return str(treescope.render_to_html(_View(layer), compressed=False))


def _shown(layer: Node) -> dict[str, Any]:
    return {name: value for name, value in attributes(layer).items() if name[0] != "_"}


class _View:
    """A stand-in for an attribute. Treescope would call a real layer's `_repr_html_` for ever."""

    def __init__(self, value: Any) -> None:
        self.value = value.data if type(value) is NDArray else value

    def __repr__(self) -> str:
        if isinstance(self.value, NDArray | jax.Array | np.ndarray | jax.ShapeDtypeStruct):
            return f"{self.value.dtype}[{', '.join(map(str, self.value.shape))}]"
        return str(self.value.__name__) if inspect.isfunction(self.value) else repr(self.value)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        from treescope import formatting_util, rendering_parts, repr_lib

        # No paths: treescope would write the names in them, unescaped, into a style attribute.
        if not isinstance(self.value, Node):
            return rendering_parts.build_one_line_tree_node(rendering_parts.text(repr(self)))
        cls = type(self.value)
        parts = {name: _View(value) for name, value in _shown(self.value).items()}
        color = formatting_util.color_from_string(cls.__qualname__)
        return repr_lib.render_object_constructor(cls, parts, None, subtree_renderer, color=color)
