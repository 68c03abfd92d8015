"""Tracing a model at symbolic sizes, for either kind of file."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax

from jnd._core.array import NDArray, raw, wrap
from jnd._core.dtypes import enable_x64
from jnd.export._by_sample import Inputs, by_sample
from jnd.io._base.errors import NeedsInt64

T = TypeVar("T")


def traced(
    trace: Callable[..., T],
    model: Callable[..., Any],
    inputs: tuple[Any, ...],
    keywords: dict[str, Any],
    shapes: Any,
    constraints: Sequence[str],
) -> T:
    """`trace(f, args, kwargs)`, for the model as a function of bare arrays, and their types."""
    if not callable(model):
        raise TypeError(f"export: expected a layer or a function, got {type(model).__name__}")
    if not inputs and not keywords:
        raise TypeError("export: give an example of each input after the model")
    examples = jax.tree.map(_described, plain((*inputs, *keywords.values())))
    specs, model = _specs(examples, shapes, constraints), on_one_device(model)

    def main(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(wrap, (args, kwargs))
        return plain(model(*args, **kwargs))

    def split(values: tuple[Any, ...]) -> Inputs:
        return values[: len(inputs)], dict(zip(keywords, values[len(inputs) :], strict=True))

    def attempt(f: Callable[..., Any]) -> T:
        try:
            return trace(f, *split(specs))
        except NeedsInt64:  # A file cannot raise, so it gives those results in full.
            with enable_x64(True):
                return trace(_with_int64_inputs(f), *split(specs))

    try:
        try:
            return attempt(main)
        except Exception:
            if shapes is not None:
                raise
        # The model may need real sizes, as one from `io.load_model` does. If it has some other
        # fault, that is raised again here.
        return attempt(by_sample(main, split(examples)))
    except Exception as error:
        error.add_note(
            f"while exporting for inputs of shapes {[x.shape for x in jax.tree.leaves(specs)]}. If "
            'the model works only at the size of the example, pass shapes="..."'
        )
        raise


def _with_int64_inputs(f: Callable[..., Any]) -> Callable[..., Any]:
    """With 64-bit types on, an int32 no longer stands for torch's int64."""

    def main(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(
            lambda x: x.astype("int64") if x.dtype == "int32" else x, (args, kwargs)
        )
        return f(*args, **kwargs)

    return main


def _described(example: Any) -> jax.ShapeDtypeStruct:
    x = example if isinstance(example, jax.ShapeDtypeStruct) else raw(example)
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _specs(examples: tuple[Any, ...], shapes: Any, constraints: Sequence[str]) -> Any:
    if shapes is None:
        found = [x.shape for x in jax.tree.leaves(examples) if x.ndim]
        if len({shape[0] for shape in found}) > 1:
            raise ValueError(
                f"export: inputs of shapes {found} do not share a first axis. Say which lengths "
                'may vary, as in shapes=("batch, ...", "...")'
            )
        shapes = jax.tree.map(lambda x: "batch, ..." if x.ndim else "", examples)
    shapes = tuple(shapes) if isinstance(shapes, list) else shapes
    return jax.export.symbolic_args_specs(examples, shapes, constraints=constraints)


def plain(tree: Any) -> Any:
    """`tree` in the containers that JAX can read back with no class registered."""
    if isinstance(tree, NDArray):
        return tree.data
    if isinstance(tree, Mapping):
        return {key: plain(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map(plain, tree))
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    return plain(tuple(jax.tree.leaves(tree, is_leaf=lambda node: node is not tree)))


def on_one_device(model: T) -> T:
    """Weights that were trained on a mesh would tie the program to that many devices."""

    def is_placed(x: Any) -> bool:
        return isinstance(x, jax.Array) and x.committed

    if not any(map(is_placed, jax.tree.leaves(model))):
        return model
    moved: T = jax.tree.map(lambda x: raw(jax.device_get(x)) if is_placed(x) else x, model)
    return moved
