"""Opening a saved model of any format."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from jnd.io._base import zip_archive
from jnd.io._base.byte_reader import File, Source, open_source
from jnd.io._base.errors import LoadError, parsing
from jnd.io._base.lazy_array import Stored
from jnd.io._base.limits import DEFAULT_LIMITS, Limits
from jnd.io._formats import detection
from jnd.io._formats.torch.checkpoint import find_root, refuse_2019_layout
from jnd.io._formats.wrong_files import refuse_foreign_zip, refuse_impostor
from jnd.io._programs import chai
from jnd.nn import Layer

if TYPE_CHECKING:
    from jnd.io._programs.saved_model import Program
    from jnd.io._programs.weights import Weights

Function = TypeVar("Function", bound=Callable[..., Any])

_END_RECORD = 22  # The bytes with which a zip ends.
_MODELS = "a .pt2 from torch.export.save, TorchScript from torch.jit.save, or a ChAI folder"
_WEIGHTS_ALONE = (
    " It is a checkpoint, which holds weights but no code: read it with io.load, and put it in a "
    "model with nn.load_state_dict. With the torch module at hand, use porting.from_torch"
)


def load_model(
    path: File,
    *,
    method: str = "forward",
    limits: Limits = DEFAULT_LIMITS,
    verify: bool = True,
    guess: bool = False,
) -> Layer:
    """Open a saved model as a layer: a `.pt2` from `torch.export`, TorchScript, or a ChAI folder.

    The layer takes the inputs of the torch module and holds its weights under torch's names. It
    can be jitted, vmapped, differentiated, trained and saved. Code in the file is interpreted,
    never executed.

    Args:
        path: A path or a binary file. The format is told from the content.
        method: The TorchScript method that calling the layer runs.
        limits: How much the file may ask for, now and in each call.
        verify: Whether to check the weights against the file's checksums.
        guess: For a ChAI folder, whether to fill in what it does not record: a class of the
            model's own runs its children in order, and a convolution's settings are square.

    Raises:
        UnsupportedOps: Every call would reach an op that jnd lacks. It lists them all.
        LoadError: The file is damaged, or is not a model.
    """
    from jnd.io._programs.weights import Weights

    path = detection.entry_point(path)
    if isinstance(path, str | os.PathLike) and chai.matches(Path(path).expanduser()):
        _check_forward(method)
        return chai.read(Path(path).expanduser(), limits, guess)
    with open_source(path, limits, verify) as source:
        weights = Weights(source)
        program = read_program(source, weights, method)
        with parsing("the saved model"):
            return weights.build(program)


def read_program(source: Source, weights: "Weights", method: str = "forward") -> "Program":
    """The code in a .pt2 or TorchScript file. Its tensors are added to `weights`."""
    # Imported here, so that only those who open a model wait for the table of ops.
    from jnd.io._programs.pt2.reader import read_export
    from jnd.io._programs.script.reader import read_script

    if source.peek(0, 4) in zip_archive.MAGICS:
        archive = zip_archive.Archive(source)
        root = find_root(archive) or ""
        if root + "archive_format" in archive:
            _check_forward(method)
            with parsing("the exported program"):
                return read_export(archive, root, weights)
        if root + "constants.pkl" in archive:
            with parsing("the TorchScript archive"):
                return read_script(archive, root, weights, method)
        refuse_foreign_zip(list(archive))
        if root + "model.json" in archive:
            refuse_2019_layout()
        if any(name.endswith("serialized_exported_program.json") for name in archive):
            raise LoadError("it is a .pt2 in the layout of an early torch: export it again")
        # A .pt2 holds an inner zip, which `zipfile` opens instead if the outer one is cut off.
        if zip_archive.MAGICS[1] not in source.peek(source.size - _END_RECORD, 4):
            raise LoadError("the zip archive is cut off or damaged. Download or copy it again")
    raise LoadError(f"it is not a saved model: that is {_MODELS}.{_what_else(source)}")


def _what_else(source: Source) -> str:
    try:
        contents = detection.read(source)
    except LoadError:
        refuse_impostor(source)
        return f" It starts with {source.peek(0, 16)!r}"
    if isinstance(contents, Stored):
        return f" It is {'an image' if contents.is_image else 'one array'}, which io.load reads"
    return _WEIGHTS_ALONE


@overload
def register_op(name: str) -> Callable[[Function], Function]: ...
@overload
def register_op(name: str, function: Function) -> Function: ...
def register_op(name: str, function: Callable[..., Any] | None = None) -> Any:
    """Give saved models an op that jnd lacks, or replace one. It also works as a decorator.

    Args:
        name: As `UnsupportedOps` lists it: `"mylib::swish"`, or `"aten::mode"` or just `"mode"`.
            One function serves every overload, and the in-place form too.
        function: Takes the arguments of the op's schema, with an `NDArray` for each tensor and
            trailing defaults left out. Returns an array, or a tuple or list of them.

    >>> @io.register_op("mylib::swish")
    ... def swish(x, beta=1.0):
    ...     return x * F.sigmoid(beta * x)
    """
    from jnd.io._programs import aten

    if not isinstance(name, str):
        raise TypeError(f'register_op takes the op\'s name first, as in "mylib::swish": {name!r}')
    if function is None:
        return lambda function: register_op(name, function)
    if not callable(function):
        raise TypeError(f"register_op: function must be callable, got {function!r:.60}")
    aten.register(name, function)
    return function


def _check_forward(method: str) -> None:
    if method != "forward":
        raise ValueError(f"only TorchScript has methods to choose from, got method={method!r}")
