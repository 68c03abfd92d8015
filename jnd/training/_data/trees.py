"""Batches as pytrees of arrays, whose dicts keep their order."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jnd._core.array import operand, raw, wrap
from jnd._core.errors import name_op

_STATIC = {"static": True}


class InOrder(dict[Any, Any]):
    """A dict whose keys JAX leaves in their order. It sorts those of a plain one."""


jax.tree_util.register_pytree_with_keys(
    InOrder,
    lambda d: ([(jax.tree_util.DictKey(k), v) for k, v in d.items()], tuple(d)),
    lambda keys, values: InOrder(zip(keys, values, strict=True)),
    lambda d: (tuple(d.values()), tuple(d)),
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class FlatBatch:
    """A batch as the compiled steps take it, flattened once.

    Attributes:
        leaves: Its arrays. On a mesh they are padded until they divide among the devices, and a
            step slices the padding off before anything sees it.
        structure: Their tree.
        rows: The true number of samples.
        parts: The number of parts in which it goes through the model.
    """

    leaves: list[Any]
    structure: Any = dataclasses.field(metadata=_STATIC)
    rows: int = dataclasses.field(metadata=_STATIC)
    parts: int = dataclasses.field(default=1, metadata=_STATIC)


def map_arrays(
    f: Callable[[Any], Any],
    tree: Any,
    is_array: Callable[[Any], bool] = lambda _: False,
    mapping: type[dict[Any, Any]] = InOrder,
) -> Any:
    """Like `jax.tree.map`, but an `NDArray` is a leaf, and mappings keep their order."""

    def visit(node: Any) -> Any:
        if type(node) is tuple:
            return tuple(map(visit, node))
        if hasattr(node, "dtype") or is_array(node):
            return f(node)
        if type(node) in (dict, InOrder) or (isinstance(node, Mapping) and not _is_node(node)):
            return mapping((name, visit_entry(name, value)) for name, value in node.items())
        if not _is_node(node):
            return f(node)
        return jax.tree.map(visit, node, is_leaf=lambda child: child is not node)

    def visit_entry(name: Any, value: Any) -> Any:
        try:
            return visit(value)
        except (TypeError, OverflowError) as error:
            name_op(error, f"the entry {name!r}")
            raise

    return visit(tree)


def ordered(tree: Any) -> Any:
    """`tree` in a form whose dicts keep their order through JAX's transforms."""
    return map_arrays(lambda x: x, tree)


def wrapped(tree: Any) -> Any:
    """`tree` with `NDArray`s and plain dicts, as models and losses expect."""
    return map_arrays(lambda x: wrap(raw(x)), tree, mapping=dict)


def on_host(tree: Any) -> Any:
    """The arrays and lists of `tree` as NumPy arrays, with 64-bit values narrowed as JAX needs."""
    return map_arrays(lambda x: np.asarray(operand(x)), tree, is_list)


def row_count(arrays: Any) -> int:
    """The number of samples in a tree of arrays."""
    shapes = [x.shape for x in jax.tree.leaves(arrays)]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise ValueError(f"the data's arrays must have one row a sample, got shapes {shapes}")
    return int(shapes[0][0])


def leading_rows(leaves: list[Any]) -> int:
    """The length of the first array that has one, for batches whose arrays may differ in it."""
    for x in leaves:
        if shape := getattr(x, "shape", ()):
            return int(shape[0])
    return 1


def take_rows(leaves: list[Any], indices: npt.NDArray[np.int64]) -> list[Any]:
    """These rows of every array."""
    return [x[indices] for x in leaves]


def is_list(node: Any) -> bool:
    """Whether `node` is a list, which in data stands for an array."""
    return isinstance(node, list)


def _is_node(value: Any) -> bool:
    return not jax.tree_util.all_leaves([value])
