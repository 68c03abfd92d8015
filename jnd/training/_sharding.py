"""Where the batch and the state lie on a mesh."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jnd.training._data.trees import FlatBatch
from jnd.training._rules import Rules, Table, check_rules, leaf_names, rule_for, table_of

T = TypeVar("T")
# JAX 0.7 does not take None for this.
_NO_MESH = Mesh(np.empty((), object), ())


class Sharding(NamedTuple):
    """`rules` split the state along some axes of `mesh`. The other axes split a batch by rows, and
    with `fsdp` they split the state too.

    With no mesh, everything stays where JAX puts it.
    """

    mesh: Mesh | None
    fsdp: bool = False
    rules: Table = ()
    row_axes: tuple[str, ...] = ()

    @classmethod
    def of(cls, mesh: Mesh | None, fsdp: bool = False, rules: Rules | None = None) -> "Sharding":
        """The sharding for a user's arguments."""
        if mesh is None:
            if fsdp or rules:
                asked = "fsdp=True" if fsdp else "rules="
                raise ValueError(f"{asked} needs a mesh to shard over: pass mesh=...")
            return cls(None)
        if not isinstance(mesh, Mesh) or mesh.empty:
            raise TypeError(
                f'mesh must be one such as jax.make_mesh((4,), ("batch",)), got {mesh!r}'
            )
        # Explicit axes would ask every op of the model to name its result's sharding.
        auto = (AxisType.Auto,) * len(mesh.axis_names)
        table = table_of(rules, mesh.axis_names)
        named = {name for _, spec in table for entry in spec for name in entry}
        row_axes = tuple(name for name in mesh.axis_names if name not in named)
        return cls(Mesh(mesh.devices, mesh.axis_names, axis_types=auto), fsdp, table, row_axes)

    @property
    def devices(self) -> int:
        """Among how many devices the rows of a batch are divided."""
        return self._ways(self.row_axes)

    @property
    def processes(self) -> int:
        """How many processes share a batch."""
        return 1 if self.mesh is None else self.mesh.size // len(self.mesh.local_devices)

    @property
    def shares(self) -> int:
        """How many parts like this process's make a batch. Those that `rules` join share rows."""
        return self.devices // len(self.own_rows(self.devices))

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which a mesh that the caller has set does not clash with this one."""
        if self.mesh is None or jax.sharding.get_abstract_mesh().empty:
            return contextlib.nullcontext()
        try:
            return jax.set_mesh(_NO_MESH)
        except ValueError:  # In the caller's own `jit` or `scan`.
            return jax.sharding.use_abstract_mesh(_NO_MESH.abstract_mesh)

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
        return self._move(_put, state)

    def place_copy(self, state: T) -> T:
        """`place`, in memory that a step may consume. No array is copied before it is split."""
        if self.mesh is None:
            return donatable(state)
        return self._move(lambda x, sharding: donatable(_put(x, sharding)), state)

    def made(self, make: Callable[..., T], *args: Any) -> T:
        """`place(make(*args))`, of which each device computes only its own shards."""
        if self.mesh is None:
            return make(*args)
        make = functools.partial(make)  # JAX remembers a trace by the function's identity.
        # A mesh with no array on it does not tell `jit` where to run, so the outputs have to.
        abstract = jax.eval_shape(make, *args)
        shardings = jax.tree.unflatten(jax.tree.structure(abstract), self.layout(abstract))
        result: T = jax.jit(make, out_shardings=shardings)(*args)
        return result

    def place_model(self, model: T) -> T:
        """`model` on the mesh. Unless told how to split it, arrays that are there already stay."""
        if self.fsdp or self.rules:
            check_rules(self.rules, model)
            return self.place(model)

        def sharding(x: Any) -> Any:
            there = getattr(getattr(x, "sharding", None), "mesh", None) == self.mesh
            return x.sharding if there else self._split(None)

        return self._each(_put, model, sharding)

    def own_rows(self, rows: int) -> npt.NDArray[np.int64]:
        """Which rows of a batch lie on this process's devices."""
        if self.processes == 1:
            return np.arange(rows)
        spans = self._split(0).addressable_devices_indices_map((rows,)).values()
        return np.unique(np.concatenate([np.arange(rows)[span] for span in spans]))

    def place_own(self, leaves: list[Any]) -> list[Any]:
        """A batch on the mesh, from this process's rows of it. The copying is asynchronous."""

        def place(x: Any) -> Any:
            if self.processes > 1 and is_own_part(x):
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
        """Weights, split by the rules alone. Left to itself, XLA might gather activations."""
        return self._move(lax.with_sharding_constraint, tree, gathered=True)

    def scattered(self, tree: T) -> T:
        """`tree`, of weights or the like, as it is kept between steps."""
        return self._move(lax.with_sharding_constraint, tree)

    def replicated(self, tree: T) -> T:
        """`tree` whole on each device."""
        return self._constrain(tree, lambda _: self._split(None))

    def split_along(self, tree: T, axis: int) -> T:
        """`tree` with this axis of each array spread over the devices."""
        return self._constrain(tree, lambda _: self._split(axis))

    # Anywhere.

    def layout(self, tree: Any, gathered: bool = False) -> list[NamedSharding]:
        """The sharding of each leaf of a state, or of a part of one."""
        how, leaves = self._replace(fsdp=self.fsdp and not gathered), jax.tree.leaves(tree)
        names = leaf_names(tree) if self.rules else [""] * len(leaves)
        key_data = getattr(tree, "key_data", None)
        return [
            self._split(None) if x is key_data else how.of_array(name, np.shape(x))
            for name, x in zip(names, leaves, strict=True)
        ]

    def of_array(self, name: str, shape: tuple[int, ...]) -> NamedSharding:
        """Split by its rule, and with `fsdp` along its longest other axis; each only if evenly."""
        assert self.mesh is not None
        rule = rule_for(self.rules, name)
        # An optimiser may keep less than a value for each element, as Adafactor does.
        pairs: Any = itertools.zip_longest(
            rule if len(rule) <= len(shape) else (), shape, fillvalue=()
        )
        spec = [() if n % self._ways(axes) else axes for axes, n in pairs]
        left = [n // self._ways(axes) for axes, n in zip(spec, shape, strict=True)]
        even = [axis for axis, n in enumerate(left) if n and n % self.devices == 0]
        if self.fsdp and even:
            spec[max(even, key=lambda axis: (not spec[axis], left[axis]))] += self.row_axes
        while spec and not spec[-1]:
            spec.pop()
        return NamedSharding(self.mesh, PartitionSpec(*(axes or None for axes in spec)))

    def _ways(self, axes: tuple[str, ...]) -> int:
        return 1 if self.mesh is None else math.prod(self.mesh.shape[name] for name in axes)

    def _split(self, axis: int | None) -> NamedSharding:
        assert self.mesh is not None
        spec = () if axis is None or not self.row_axes else (*[None] * axis, self.row_axes)
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def _move(self, move: Callable[..., Any], tree: T, gathered: bool = False) -> T:
        if self.mesh is None:
            return tree
        leaves, structure = jax.tree.flatten(tree)
        moved: T = jax.tree.unflatten(structure, map(move, leaves, self.layout(tree, gathered)))
        return moved

    def _constrain(self, tree: T, sharding: Callable[[Any], Any]) -> T:
        return self._each(lax.with_sharding_constraint, tree, sharding)

    def _each(self, move: Callable[..., Any], tree: T, sharding: Callable[[Any], Any]) -> T:
        return tree if self.mesh is None else jax.tree.map(lambda x: move(x, sharding(x)), tree)


def donatable(tree: T) -> T:
    """A copy that a step may consume, so that the caller's arrays stay alive.

    Weak types are dropped too: they would not survive a step, which would then compile twice.
    """
    copy: T = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x), copy=True), tree)
    return copy


def is_own_part(x: Any) -> bool:
    """Whether this process alone holds `x`. A traced array belongs to all of them."""
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)


def round_up(n: int, multiple: int) -> int:
    """The first multiple that is not below `n`."""
    return -(-n // multiple) * multiple


def _put(x: Any, sharding: NamedSharding) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    if getattr(x, "sharding", None) == sharding:
        return x
    if not sharding.is_fully_addressable and isinstance(x, jax.Array) and is_own_part(x):
        x = np.asarray(x)  # From the host, JAX checks that every process gave the same value.
    return jax.device_put(x, sharding)
