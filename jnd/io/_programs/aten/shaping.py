"""Ops that join, repeat, pad and rearrange, into new memory."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag

from jnd._ops import reduction, structure
from jnd.io._programs.aten.promotion import promote
from jnd.io._programs.aten.table import Function, aten, define
from jnd.nn import functional as F


@aten("cat concat concatenate")
def _cat(tensors: Sequence[Array], dim: int = 0) -> Any:
    # torch lets an empty vector join tensors of any shape.
    joined = promote(*tensors)
    return structure.concat([x for x in joined if x.shape != (0,)] or joined[:1], dim)


@aten("repeat_interleave")
def _repeat_interleave(
    self: Array, repeats: Any = None, dim: int | None = None, output_size: int | None = None
) -> Any:
    if repeats is None:
        self, repeats = jnp.arange(len(self), dtype=self.dtype), self
    if output_size is not None and isinstance(repeats, jax.core.Tracer):
        return jnp.repeat(self, repeats, dim, total_repeat_length=output_size)
    return structure.repeat(self, np.asarray(repeats).tolist(), dim)


@aten("roll")
def _roll(self: Array, shifts: Any, dims: Any = ()) -> Any:
    return structure.roll(self, shifts, None if dims in ((), []) else dims)


@aten("diag_embed")
def _diag_embed(self: Array, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    square = jnp.vectorize(lambda v: jnp.diag(v, offset), signature="(n)->(m,m)")(self)
    return jnp.moveaxis(square, (-2, -1), (dim1, dim2))


@aten("diff")
def _diff(self: Array, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    return reduction.diff(self, n, dim, prepend, append)


def _joining(join: Function) -> Function:
    return lambda tensors: join(promote(*tensors))


def _padding(mode: str) -> Function:
    return lambda self, padding: F.pad(self, padding, mode)


def _at_least(f: Function) -> Function:
    return lambda x: [f(item) for item in x] if isinstance(x, list) else f(x)


define(
    {
        "stack": lambda tensors, dim=0: structure.stack(promote(*tensors), dim),
        "hstack": _joining(jnp.hstack),
        "vstack row_stack": _joining(jnp.vstack),
        "dstack": _joining(jnp.dstack),
        "column_stack": _joining(jnp.column_stack),
        "repeat tile": lambda self, repeats: jnp.tile(self, repeats),
        "flip": lambda self, dims: jnp.flip(self, dims) if self.ndim else self,
        "fliplr": jnp.fliplr,
        "flipud": jnp.flipud,
        "rot90": lambda self, k=1, dims=(0, 1): jnp.rot90(self, k, tuple(dims)),
        "tril": lambda self, diagonal=0: jnp.tril(self, diagonal),
        "triu": lambda self, diagonal=0: jnp.triu(self, diagonal),
        "diag": lambda self, diagonal=0: jnp.diag(self, diagonal),
        "diagflat": lambda self, offset=0: jnp.diagflat(self, offset),
        "block_diag": lambda tensors: block_diag(*promote(*tensors)),
        "cartesian_prod": lambda tensors: (
            jnp.stack(jnp.meshgrid(*tensors, indexing="ij"), -1).reshape(-1, len(tensors))
            if len(tensors) > 1
            else tensors[0]
        ),
        "broadcast_tensors": lambda tensors: list(jnp.broadcast_arrays(*tensors)),
        "meshgrid": lambda tensors, indexing="ij": list(
            jnp.meshgrid(*map(jnp.ravel, tensors), indexing=indexing)
        ),
        **{f"atleast_{n}d": _at_least(getattr(jnp, f"atleast_{n}d")) for n in (1, 2, 3)},
        "view_as_real": lambda self: jnp.stack([self.real, self.imag], -1),
        "view_as_complex": lambda self: lax.complex(self[..., 0], self[..., 1]),
        "pad": F.pad,
        "constant_pad_nd": lambda self, pad, value=0: F.pad(self, pad, "constant", value),
        "reflection_pad1d reflection_pad2d reflection_pad3d": _padding("reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": _padding("replicate"),
        "_pad_circular": _padding("circular"),
        "pixel_shuffle": F.pixel_shuffle,
        "pixel_unshuffle": F.pixel_unshuffle,
        "channel_shuffle native_channel_shuffle": F.channel_shuffle,
        "im2col": F.unfold,
        "col2im": F.fold,
    }
)
