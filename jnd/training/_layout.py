"""Where the batch and the state lie on a mesh."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jnd._core.array import NDArray, operand
from jnd.training._batches import row_count, take_rows
from jnd.training._state import TrainState

T = TypeVar("T")


class Layout(NamedTuple):
    """A batch is split by rows over all axes of `mesh`, and with `fsdp` so is the state.

    With no mesh, everything stays where JAX puts it.
    """

    mesh: Mesh | None
    fsdp: bool

    @classmethod
    def of(cls, mesh: Mesh | None, fsdp: bool = False) -> "Layout":
        """The layout for a user's arguments."""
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

    def place(self, state: TrainState) -> TrainState:
        """`state` on the mesh. It may share memory with the original."""
        model, opt_state = self._each(_put, (state.model, state.opt_state), self._of_weight)
        step, key_data = self._each(_put, (state.step, state.key_data), lambda _: self._split(None))
        return state.replace(model=model, opt_state=opt_state, step=step, key_data=key_data)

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

    def place_whole(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        """A batch on the mesh, from all its rows."""
        if self.processes > 1:
            arrays = take_rows(arrays, self.own_rows(row_count(arrays)))
        return self.place_own(arrays)

    def place_own(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        """A batch on the mesh, from this process's rows of it. The copying is asynchronous."""

        def place(x: Any) -> Any:
            if self.mesh is None:
                return jax.device_put(x)
            x = x if isinstance(x, jax.ShapeDtypeStruct) else operand(x)
            if self.processes > 1 and getattr(x, "is_fully_addressable", True):
                self.check_divides(len(x) * self.processes)
                return jax.make_array_from_process_local_data(self._split(0), np.asarray(x))
            self.check_divides(row_count(x))
            return _put(x, self._split(0))

        placed: tuple[Any, ...] = jax.tree.map(
            place, arrays, is_leaf=lambda x: isinstance(x, NDArray | list)
        )
        return placed

    # Inside `jit`.

    def gathered(self, tree: T) -> T:
        """`tree` whole on each device. Left to itself, XLA might gather activations instead."""
        return self._constrain(tree, lambda _: self._split(None))

    def scattered(self, tree: T) -> T:
        """`tree`, of weights or the like, as it is kept between steps."""
        return self._constrain(tree, self._of_weight)

    def split_along(self, tree: T, axis: int) -> T:
        """`tree` with this axis of each array spread over the devices."""
        return self._constrain(tree, lambda _: self._split(axis))

    def first_rows(self, tree: T, rows: int) -> T:
        """`x[:rows]` of each array in a batch, on every device.

        XLA would slice an uneven share by gathering whole arrays. Here each device adds in only
        the rows that are wanted, and the gradient needs no communication.
        """

        def by_sum(own: jax.Array) -> jax.Array:
            assert self.mesh is not None
            at = lax.axis_index(self.mesh.axis_names) * len(own) + jnp.arange(len(own))
            placed = jnp.zeros_like(own, shape=(rows, *own.shape[1:])).at[at].set(own, mode="drop")
            total: jax.Array = lax.psum(placed, self.mesh.axis_names)
            return total.astype(own.dtype)

        def first(x: jax.Array) -> Any:
            if self.devices == 1 or len(x) % self.devices:
                return x[:rows]
            spec, whole = self._split(0).spec, PartitionSpec()
            return jax.shard_map(by_sum, mesh=self.mesh, in_specs=spec, out_specs=whole)(x)

        taken: T = jax.tree.map(lambda x: first(x) if x.ndim else x, tree)
        return taken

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
