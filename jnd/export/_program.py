"""Lowering a model to StableHLO, and the files that hold it or its ONNX form."""

import contextlib
import importlib.util
import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jnd._core.errors import check_choice
from jnd._core.jaxprs import all_equations
from jnd.export._tracing import on_one_device, plain, traced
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
    platforms = (platforms,) if isinstance(platforms, str) else tuple(platforms)
    for platform in platforms:
        check_choice("platforms", platform, (*_PLATFORMS, "rocm"))

    def exported(f: Callable[..., Any], *specs: Any) -> jax.export.Exported:
        return jax.export.export(jax.jit(f), platforms=platforms)(*specs[0], **specs[1])

    return traced(exported, model, inputs, keywords, shapes, constraints)


def save(file: File, model: Callable[..., Any], /, *inputs: Any, **options: Any) -> None:
    """Write `lower(model, *inputs, **options)` to a file, all at once or not at all.

    If the file's name ends in ".onnx", it is written as ONNX, which needs the "onnx" extra. The
    inputs then have the names of the model's arguments, and `platforms` does not apply.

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
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else getattr(file, "name", "")
    if str(name).lower().endswith(".onnx"):
        _save_onnx(file, model, inputs, **options)
        return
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
        raise ValueError(
            f"{file} is damaged, or is not StableHLO from jnd.export.save. An ONNX file is run by "
            f"ONNX Runtime. The cause: {error}"
        ) from error
    return program


def _save_onnx(
    file: File,
    model: Callable[..., Any],
    inputs: tuple[Any, ...],
    /,
    shapes: Any = None,
    constraints: Sequence[str] = (),
    **keywords: Any,
) -> None:
    if "platforms" in keywords:
        raise TypeError("export: an ONNX file runs wherever its runtime does: drop platforms=")
    if importlib.util.find_spec("onnx") is None:
        raise ImportError('export: writing ONNX needs the "onnx" extra: pip install onnx')
    from jnd.export._onnx.model import naming_layers, write

    def jaxpr(f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def ordered(*given: Any) -> Any:  # A dict would be sorted.
            return f(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))

        program, results = jax.make_jaxpr(ordered, return_shape=True)(*args, *kwargs.values())
        if any(
            each.primitive.name == "jnd_fail_on_overflow" for each in all_equations(program.eqns)
        ):
            raise NeedsInt64("an int64 may not fit in int32")
        return program, results

    model = on_one_device(model)
    with naming_layers(model):
        program, results = traced(jaxpr, model, inputs, keywords, shapes, constraints)
    named = [*zip(_argument_names(model), inputs, strict=False), *keywords.items()]
    examples = [leaf for name, x in named for leaf in _leaves(name, plain(x))]
    # Tokenizers give int64, and a runtime takes only the dtype that the file declares.
    dtypes = {
        name: np.dtype("int64") if str(getattr(x, "dtype", None)).endswith("int64") else aval.dtype
        for (name, x), aval in zip(examples, program.in_avals, strict=True)
    }
    outputs = [name for name, _ in _leaves("" if isinstance(results, dict) else "output", results)]
    if len({*dtypes, *outputs}) < len(examples) + len(outputs):
        names = [name for name, _ in examples] + outputs
        raise ValueError(f"export: ONNX needs each input and output to have its own name: {names}")
    write(file, program, dtypes, outputs)


def _argument_names(model: Callable[..., Any]) -> Iterator[str]:
    with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
        parameters = inspect.signature(model).parameters.values()
        yield from (p.name for p in parameters if p.kind < p.VAR_POSITIONAL and p.name != "ctx")
    yield from (f"input_{i}" for i in itertools.count())


def _leaves(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    for path, leaf in jax.tree.leaves_with_path(tree):
        own = jax.tree_util.keystr(path, simple=True, separator="_")
        yield "_".join(filter(None, [name, own])), leaf
