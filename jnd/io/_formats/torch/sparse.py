"""Sparse tensors, which are read as dense ones."""

import math
from typing import Any

import numpy as np

from jnd.io._base.errors import LoadError, parsing
from jnd.io._base.lazy_array import Host, Stored, checked_shape
from jnd.io._formats.torch.unpickler import Unpickler

_COMPRESSED = ("torch.sparse_csr", "torch.sparse_csc", "torch.sparse_bsr", "torch.sparse_bsc")


def rebuild(u: Unpickler, layout: Any, data: Any, *more: Any) -> Any:
    """The dense tensor for the index tensors, values and shape in `data`."""
    if more:  # TorchScript lists the parts one by one.
        raise LoadError("it holds a sparse tensor, which is not supported. Save its .to_dense()")
    if layout != "torch.sparse_coo" and layout not in _COMPRESSED:
        return NotImplemented
    *parts, claimed = data[: 4 if layout in _COMPRESSED else 3]
    if not all(isinstance(part, Stored) for part in parts):
        return NotImplemented
    shape, dtype = checked_shape(claimed, u.limits), parts[-1].dtype

    def fetch() -> Host:
        out, arrays = np.zeros(shape, dtype), [part.read() for part in parts]
        with parsing("a sparse tensor"), np.errstate(all="ignore"):
            if layout in _COMPRESSED:
                _add_compressed(out, layout, *arrays)
            else:
                _add_at(out, *arrays)
        return out

    return Stored(shape, dtype, fetch, sum(part.cost for part in parts))


def _add_at(out: Host, indices: Any, values: Host) -> None:
    """Add each value at its coordinates, which may repeat."""
    if any((along < 0).any() for along in indices):  # NumPy would count these from the end.
        raise IndexError("an index is negative")
    # The added axis lets a tensor have no sparse axes at all.
    np.add.at(out[None], (np.zeros(len(values), np.intp), *indices), values)


def _add_compressed(out: Host, layout: str, starts: Host, minor: Host, values: Host) -> None:
    batch_rank = starts.ndim - 1
    batch, entries = math.prod(out.shape[:batch_rank]), minor.shape[-1]
    rows, columns, *dense = out.shape[batch_rank:]
    height, width = values.shape[batch_rank + 1 :][:2] if "_bs" in layout else (1, 1)
    counts: Host = np.diff(starts.astype(np.int64)).reshape(batch, starts.shape[-1] - 1)
    if ((counts < 0) | (counts > entries)).any() or (counts.sum(axis=1) != entries).any():
        raise ValueError("its compressed indices do not add up")
    item, major = np.repeat(np.indices(counts.shape).reshape(2, -1), counts.ravel(), axis=1)
    position = (major, minor.ravel()) if layout.endswith("r") else (minor.ravel(), major)
    blocks = out.reshape(batch, rows // height, height, columns // width, width, *dense)
    _add_at(
        blocks.swapaxes(2, 3), (item, *position), values.reshape(len(item), height, width, *dense)
    )
