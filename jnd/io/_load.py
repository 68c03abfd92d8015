"""Reading a file of any format."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np

from jnd._core.dtypes import DType, DTypeLike, as_dtype
from jnd._core.errors import as_int
from jnd._core.shape import Shape
from jnd.io._base.byte_reader import File, open_source
from jnd.io._base.errors import LoadError, listing
from jnd.io._base.fill_template import places_of, restore, restore_model
from jnd.io._base.lazy_array import Stored
from jnd.io._base.limits import DEFAULT_LIMITS, Limits
from jnd.io._base.materialize import materialise
from jnd.io._base.nested_containers import Key, leaves, select
from jnd.io._base.placement import Placement
from jnd.io._formats import detection
from jnd.nn import Layer

T = TypeVar("T")


class ArrayInfo(NamedTuple):
    """The shape of an array in a file, and the dtype that it has there."""

    shape: Shape
    dtype: DType


@overload
def load(
    path: File,
    *,
    key: Key | None = None,
    rank: int | None = None,
    dtype: DTypeLike | None = None,
    like: None = None,
    limits: Limits = ...,
    device: Placement = None,
    verify: bool = True,
) -> Any: ...
@overload
def load(
    path: File, *, key: Key | None = None, like: T, limits: Limits = ..., verify: bool = True
) -> T: ...
def load(
    path: File,
    *,
    key: Key | None = None,
    rank: int | None = None,
    dtype: DTypeLike | None = None,
    like: Any = None,
    limits: Limits = DEFAULT_LIMITS,
    device: Placement = None,
    verify: bool = True,
) -> Any:
    """Read an array, or nested containers of them. The format is told from the content.

    It reads PyTorch checkpoints and the folders of distributed ones, safetensors and their shard
    indexes, .npy, .npz, .chdata, IDX and images. Nothing that a file names is imported or called.

    Args:
        path: A path, or a binary file, which is read from its position to its end.
        key: The one entry to read: a key, a path such as `"state_dict.fc.weight"`, or a tuple of
            keys. The rest of the file is not read.
        rank: The rank that the array must have.
        dtype: What to cast to. Among several arrays, a float dtype applies only to the floats.
            Without it, float64 is rounded with a warning, unless JAX's 64-bit types are on or
            that would lose more than digits.
        like: A model, train state or other pytree. The result is a copy of it that holds the file's
            values, in its dtypes and on its devices.
        limits: How much the file may ask for.
        device: Where the arrays go, in place of JAX's default device: a device, a sharding, or
            "cpu" for host memory. Or a function that returns one of these, or None, from an array's
            name and shape. The name is the one that `inspect` lists, less the `key`. A device
            receives only its own shards, so the arrays need not fit on any one.
        verify: Whether to check the checksums of a zip file, such as a PyTorch checkpoint.

    Raises:
        LoadError: The file is damaged, is in no known format, or lacks what was asked for.

    >>> io.save("run.pt", {"epoch": 3, "model": {"bias": np.zeros(2, np.float32)}})
    >>> io.load("run.pt")["epoch"]
    3
    >>> io.load("run.pt", key="model.bias", rank=1).shape
    (2,)
    >>> io.load("run.pt", device="cpu")["model"]["bias"].device.platform
    'cpu'
    >>> mesh = jax.make_mesh((1,), ("x",))
    >>> def by_rows(name, shape):
    ...     return jax.NamedSharding(mesh, jax.P("x") if shape else jax.P())
    >>> io.load("run.pt", key="model", device=by_rows)["bias"].data.sharding.spec == jax.P("x")
    True
    """
    if like is not None and (rank is not None or dtype is not None):
        raise ValueError("like= already gives ranks and dtypes: leave out rank= and dtype=")
    if like is not None and device is not None:
        raise ValueError(
            "like= already gives devices: leave out device=, or else call "
            "nn.load_state_dict(model, io.load(path, device=...))"
        )
    target = None if dtype is None else as_dtype(dtype)
    with open_source(detection.entry_point(path), limits, verify) as source:
        tree = detection.read(source)
        if key is not None:
            tree = select(tree, key)
        if rank is not None:
            _check_rank(tree, as_int("rank", rank, 0), "it" if key is None else f"{key!r}")
        if like is not None and not isinstance(like, Layer):
            return restore(like, tree, source)
        value = materialise(tree, source, target, device if like is None else places_of(like))
        return value if like is None else restore_model(like, value)


def inspect(path: File, *, limits: Limits = DEFAULT_LIMITS) -> dict[str, ArrayInfo]:
    """The name, shape and dtype of each array in a file, without reading their data.

    Each name works as `key=` in `load`. A file that is one array lists it under `""`.

    >>> io.save("run.pt", {"epoch": 3, "model": {"bias": np.zeros(2)}})
    >>> io.inspect("run.pt")
    {'model.bias': ArrayInfo(shape=(2,), dtype=dtype('float64'))}
    """
    with open_source(detection.entry_point(path), limits) as source:
        return {
            name: ArrayInfo(Shape(leaf.shape), leaf.dtype.newbyteorder("="))
            for name, leaf in leaves(detection.read(source), source)
            if isinstance(leaf, Stored)
        }


def _check_rank(value: Any, rank: int, subject: str) -> None:
    if not isinstance(value, Stored | np.generic):
        hint = f". Pick one of {listing(value)} with key=" if isinstance(value, Mapping) else ""
        kind = type(value).__name__
        raise LoadError(f"{subject} is a {kind}, not an array of rank {rank}{hint}")
    if len(value.shape) != rank:
        raise LoadError(
            f"expected rank {rank}, but {subject} has rank {len(value.shape)} "
            f"with shape {value.shape}"
        )
