"""Where the batch and the state lie on a mesh."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import numpy.typing as npt
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jnd.training._data.trees import FlatBatch
from jnd.training._state import TrainState

T = TypeVar("T")


class Sharding(NamedTuple):
    """A batch is split by rows over all axes of `mesh`, and with `fsdp` so is the state.

    With no mesh, everything stays where JAX puts it.
    """

    mesh: Mesh | None
    fsdp: bool

    @classmethod
    def of(cls, mesh: Mesh | None, fsdp: bool = False) -> "Sharding":
        """The sharding for a user's arguments."""
        if mesh is None:
            if fsdp:
                raise ValueError("fsdp=True needs a mesh to shard over: pass mesh=...")
            return cls(None, False)
        if not isinstance(mesh, Mesh) or mesh.empty:
            raise TypeError(
                f'mesh must be one such as jax.make_mesh((4,), ("batch",)), got {mesh!r}'
            )
        # Explicit axes would ask every op of the model to name its result's sharding.
        auto = (AxisType.Auto,) * len(mesh.axis_names)
        return cls(Mesh(mesh.devices, mesh.axis_names, axis_types=auto), fsdp)

    @property
    def devices(self) -> int:
        """How many devices share a batch."""
        return 1 if self.mesh is None else self.mesh.size

    @property
    def processes(self) -> int:
        """How many processes share a batch."""
        return 1 if self.mesh is None else self.mesh.size // len(self.mesh.local_devices)

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which a mesh that the caller has set does not clash with this one."""
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(None)

    def check_divides(self, rows: int, parts: int = 1) -> None:
        """Raise unless each device gets an equal share of each of the `parts` of a batch."""
        if rows % (multiple := self.devices * parts):
            among = [f"among {self.devices} devices"] * (self.devices > 1)
            among += [f"into accumulate={parts} parts"] * (parts > 1)
            raise ValueError(
                f"a batch of {rows} samples does not divide {' and '.join(among)}. Make the "
                f"batch size a multiple of {multiple}, such as {round_up(rows, multiple)}"
            )

    # Outside `jit`.

    def place(self, state: T) -> T:
        """Any `state` on the mesh. It may share memory with the original."""
        key_data = state.key_data if isinstance(state, TrainState) else None
        return self._each(
            _put, state, lambda x: self._split(None) if x is key_data else self._of_weight(x)
        )

    def place_model(self, model: T) -> T:
        """`model` on the mesh: as it is if it is there already, and else whole on each device."""

        def sharding(x: Any) -> Any:
            there = getattr(getattr(x, "sharding", None), "mesh", None) == self.mesh
            return x.sharding if there else self._split(None)

        return self._each(_put, model, sharding)

    def own_rows(self, rows: int) -> npt.NDArray[np.int64]:
        """Which rows of a batch lie on this process's devices."""
        if self.processes == 1:
            return np.arange(rows)
        spans = self._split(0).addressable_devices_indices_map((rows,)).values()
        return np.sort(np.concatenate([np.arange(rows)[span] for span in spans]))

    def place_own(self, leaves: list[Any]) -> list[Any]:
        """A batch on the mesh, from this process's rows of it. The copying is asynchronous."""

        def place(x: Any) -> Any:
            if self.processes > 1 and getattr(x, "is_fully_addressable", True):
                return jax.make_array_from_process_local_data(self._split(0), np.asarray(x))
            return _put(x, self._split(0))

        return list(map(place, leaves))

    # Inside `jit`.

    def unflattened(self, batch: FlatBatch) -> Any:
        """The batch's tree, at its true size. XLA shares out rows that do not divide evenly."""
        leaves = batch.leaves
        if batch.rows % self.devices:
            leaves = self.split_along([x[: batch.rows] for x in leaves], 0)
        return jax.tree.unflatten(batch.structure, leaves)

    def gathered(self, tree: T) -> T:
        """`tree` whole on each device. Left to itself, XLA might gather activations instead."""
        return self._constrain(tree, lambda _: self._split(None))

    def scattered(self, tree: T) -> T:
        """`tree`, of weights or the like, as it is kept between steps."""
        return self._constrain(tree, self._of_weight)

    def split_along(self, tree: T, axis: int) -> T:
        """`tree` with this axis of each array spread over the devices."""
        return self._constrain(tree, lambda _: self._split(axis))

    def _split(self, axis: int | None) -> NamedSharding:
        assert self.mesh is not None
        spec = () if axis is None else (*[None] * axis, self.mesh.axis_names)
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def _of_weight(self, x: Any) -> NamedSharding:
        """With `fsdp`, split along the longest axis that divides evenly, if one does."""
        shape = np.shape(x)
        even = [axis for axis, n in enumerate(shape) if n and n % self.devices == 0]
        return self._split(max(even, key=shape.__getitem__) if self.fsdp and even else None)

    def _constrain(self, tree: T, sharding: Callable[[Any], Any]) -> T:
        return self._each(lax.with_sharding_constraint, tree, sharding)

    def _each(self, move: Callable[..., Any], tree: T, sharding: Callable[[Any], Any]) -> T:
        return tree if self.mesh is None else jax.tree.map(lambda x: move(x, sharding(x)), tree)


def round_up(n: int, multiple: int) -> int:
    """The first multiple that is not below `n`."""
    return -(-n // multiple) * multiple


def _put(x: Any, sharding: NamedSharding) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    if getattr(x, "sharding", None) == sharding:
        return x
    if not sharding.is_fully_addressable and getattr(x, "is_fully_addressable", False):
        x = np.asarray(x)  # From the host, JAX checks that every process gave the same value.
    return jax.device_put(x, sharding)
