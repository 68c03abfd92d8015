"""Batches as pytrees of arrays, whose dicts keep their order."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jnd._core.array import operand, raw, wrap
from jnd._core.dtypes import narrow, narrow_dtype
from jnd._core.errors import name_op
from jnd._core.host import is_torch_tensor, to_numpy


class InOrder(dict[Any, Any]):
    """A dict whose keys JAX leaves in their order. It sorts those of a plain one."""


jax.tree_util.register_pytree_with_keys(
    InOrder,
    lambda d: ([(jax.tree_util.DictKey(k), v) for k, v in d.items()], tuple(d)),
    lambda keys, values: InOrder(zip(keys, values, strict=True)),
    lambda d: (tuple(d.values()), tuple(d)),
)


@dataclasses.dataclass(slots=True)
class FlatBatch:
    """A batch as the compiled steps take it, flattened once.

    Attributes:
        leaves: Its arrays. On a mesh they are padded until they divide among the devices, and a
            step slices the padding off before anything sees it.
        structure: Their tree.
        rows: The true number of samples.
        parts: The number of parts in which it goes through the model.
        given: If its text was rounded up, the shapes that its arrays had. No step sees them.
        packing: Where its texts may lie in fewer rows.
    """

    leaves: list[Any]
    structure: Any
    rows: int
    parts: int = 1
    given: list[tuple[int, ...]] | None = None
    packing: Any = None


# Not `register_dataclass`, which in JAX 0.7.2 cannot drop a field.
jax.tree_util.register_pytree_node(
    FlatBatch,
    lambda batch: ((batch.leaves, batch.packing), (batch.structure, batch.rows, batch.parts)),
    lambda static, held: FlatBatch(held[0], *static, packing=held[1]),
)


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


def host_view(x: Any) -> Any:
    """An array as a NumPy one, in its own memory and dtype. Its rows are then to be `narrowed`."""
    x = to_numpy(x) if is_torch_tensor(x) else x
    if not isinstance(x, np.ndarray) or isinstance(x, np.ma.MaskedArray) or x.dtype.hasobject:
        return np.asarray(operand(x, copy=False))
    is_wide = x.dtype.kind in "iu" and x.size and narrow_dtype(x.dtype) != x.dtype
    narrow(np.array([x.min(), x.max()] if is_wide else [], x.dtype))
    return np.asarray(x)


def narrowed(x: Any) -> Any:
    """Some rows of a `host_view`, in the dtype that JAX holds them in."""
    return x.astype(narrow_dtype(x.dtype), copy=False) if x.dtype.kind in "iu" else narrow(x)


def pieces(x: Any) -> Iterator[Any]:
    """A `host_view` a few megabytes at a time, `narrowed`."""
    rows = max(1, 2**22 // max(1, x[:1].nbytes))
    return (narrowed(x[first : first + rows]) for first in range(0, len(x), rows))


def concatenated(trees: Sequence[Any], fill: int, order: Any = None) -> Any:
    """The rows of these trees of host arrays, with `order` saying where each belongs.

    Axes that differ are padded: with `fill` in signed integers, and else with zeros.
    """

    def join(*arrays: Any) -> Any:
        shape, dtype = np.max([x.shape for x in arrays], 0)[1:], arrays[0].dtype
        ends = np.cumsum([len(x) for x in arrays])
        whole = np.full((ends[-1], *shape), fill if dtype.kind == "i" else 0, dtype)
        for x, end in zip(arrays, ends, strict=True):
            rows = slice(end - len(x), end)
            whole[(rows if order is None else order[rows], *map(slice, x.shape[1:]))] = x
        return whole

    return jax.tree.map(join, *trees)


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
