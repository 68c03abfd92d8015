"""Lowering a model to StableHLO, and the file that holds it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jnd._core.array import NDArray, raw, wrap
from jnd._core.dtypes import enable_x64
from jnd._core.errors import check_choice
from jnd.export._by_sample import Inputs, by_sample
from jnd.io._base.atomic import writing
from jnd.io._base.byte_reader import File
from jnd.io._base.errors import NeedsInt64

_PLATFORMS = ("cpu", "cuda", "tpu")


def lower(
    model: Callable[..., Any],
    /,
    *inputs: Any,
    shapes: Any = None,
    constraints: Sequence[str] = (),
    platforms: str | Sequence[str] = _PLATFORMS,
    **keywords: Any,
) -> jax.export.Exported:
    """`model` in inference as a StableHLO program that holds its weights.

    The program takes and returns bare arrays, alone or in tuples, lists and dicts.

    Args:
        model: A layer, or a function that calls some.
        *inputs: An example of each input: an array or a `jax.ShapeDtypeStruct`, or a container of
            them. Only shapes and dtypes are read.
        shapes: Which lengths may vary, in JAX's notation: "batch, length, 512", or "..." for
            none. Give one string, or one for each input, the keyword inputs last. By default the
            first axis of every input is the batch, and the others are fixed.
        constraints: What the model may assume of those lengths, such as "length <= 1024".
        platforms: Where the program can run, among "cpu", "cuda", "rocm" and "tpu". None of them
            need be present.
        **keywords: Examples of the inputs that the model takes by name.

    >>> program = jnd.export.lower(nn.Linear(3, 2, key=jax.random.key(0)), jnd.zeros((1, 3)))
    >>> program.call(np.zeros((5, 3), "float32")).shape
    (5, 2)
    """
    if not callable(model):
        raise TypeError(f"export: expected a layer or a function, got {type(model).__name__}")
    if not inputs and not keywords:
        raise TypeError("export: give an example of each input after the model")
    platforms = (platforms,) if isinstance(platforms, str) else tuple(platforms)
    for platform in platforms:
        check_choice("platforms", platform, (*_PLATFORMS, "rocm"))
    examples = jax.tree.map(_described, _plain((*inputs, *keywords.values())))
    specs = _specs(examples, shapes, constraints)
    # Weights that were trained on a mesh would tie the program to that many devices.
    model = jax.tree.map(_on_one_device, model)

    def main(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(wrap, (args, kwargs))
        return _plain(model(*args, **kwargs))

    def split(values: tuple[Any, ...]) -> Inputs:
        return values[: len(inputs)], dict(zip(keywords, values[len(inputs) :], strict=True))

    def exported(f: Callable[..., Any]) -> jax.export.Exported:
        args, kwargs = split(specs)
        try:
            return jax.export.export(jax.jit(f), platforms=platforms)(*args, **kwargs)
        except NeedsInt64:  # A file cannot raise, so it gives those results in full.
            with enable_x64(True):
                widened = jax.jit(_with_int64_inputs(f))
                return jax.export.export(widened, platforms=platforms)(*args, **kwargs)

    try:
        try:
            return exported(main)
        except Exception:
            if shapes is not None:
                raise
        # The model may need real sizes, as one from `io.load_model` does. If it has some other
        # fault, that is raised again here.
        return exported(by_sample(main, split(examples)))
    except Exception as error:
        error.add_note(
            f"while exporting for inputs of shapes {[x.shape for x in jax.tree.leaves(specs)]}. If "
            'the model works only at the size of the example, pass shapes="..."'
        )
        raise


def save(file: File, model: Callable[..., Any], /, *inputs: Any, **options: Any) -> None:
    """Write `lower(model, *inputs, **options)` to a file, all at once or not at all.

    Args:
        file: A path or a binary file.
        model: A layer, or a function that calls some.
        *inputs: An example of each input.
        **options: Those of `lower`.

    >>> jnd.export.save("model.jax", nn.Linear(3, 2, key=jax.random.key(0)), jnd.zeros((1, 3)))
    >>> jnd.export.load("model.jax").platforms
    ('cpu', 'cuda', 'tpu')
    """
    if callable(file):
        raise TypeError("export.save: the file comes first, as in save(path, model, example)")
    contents = lower(model, *inputs, **options).serialize()
    with writing(file) as stream:
        stream.write(contents)


def load(file: File) -> jax.export.Exported:
    """The program in a file from `save`. Run it with `.call(*inputs)`.

    This is `jax.export.deserialize`. The file is a program, so open only those that you trust.

    Args:
        file: A path or a binary file.
    """
    contents = file.read() if hasattr(file, "read") else Path(file).expanduser().read_bytes()
    try:
        program = jax.export.deserialize(bytearray(contents))
        program.mlir_module()
    except ImportError:
        raise
    except Exception as error:
        raise ValueError(f"{file} is damaged, or is not from jnd.export.save: {error}") from error
    return program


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


def _plain(tree: Any) -> Any:
    """`tree` in the containers that JAX can read back with no class registered."""
    if isinstance(tree, NDArray):
        return tree.data
    if isinstance(tree, Mapping):
        return {key: _plain(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map(_plain, tree))
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    return _plain(tuple(jax.tree.leaves(tree, is_leaf=lambda node: node is not tree)))


def _on_one_device(x: Any) -> Any:
    return raw(jax.device_get(x)) if isinstance(x, jax.Array) and x.committed else x
