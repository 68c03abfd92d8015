"""Everything that a training run carries from one step to the next."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jnd import nn
from jnd.nn._base.parameters import overlay
from jnd.training._masters import Masters
from jnd.training._placement import on_mesh
from jnd.training._rules import Rules
from jnd.training._sharding import Sharding, donatable
from jnd.training._state_tree import STATIC, StateTree, masters_of


class TrainState(StateTree):
    """A model in training. It is a pytree, and `replace(...)` gives a changed copy.

    Make one with `TrainState.create`, which fills in these fields. Parameters in bfloat16 or
    float16 are held and updated in float32, and `state.model` gives them in their own dtype.

    Args:
        model: The model.
        opt_state: The optimiser's state.
        step: How many steps have been taken.
        key_data: The run's random key, as plain integers so that any format can store it.
        optimizer: The optax transformation, which is static.
        key_impl: The key's implementation, such as "rbg"; None for JAX's default. Static.

    Attributes:
        ema: The moving average of the model, or None if `create` was given no `ema`.

    >>> import optax
    >>> key = jax.random.key(0)
    >>> state = jnd.training.TrainState.create(nn.Linear(2, 3, key=key), optax.adam(0.1), key=key)
    >>> int(state.step), state.model(jnd.ones(2)).shape
    (0, (3,))
    """

    model: Any
    opt_state: Any
    step: jax.Array
    key_data: jax.Array
    optimizer: optax.GradientTransformation = dataclasses.field(metadata=STATIC)
    key_impl: Any = dataclasses.field(metadata=STATIC, default=None, kw_only=True)

    # `ema` is not a field here, so that a state without one keeps its stored layout; nor a class
    # attribute, which a subclass's own field of that name would take for its default.
    if TYPE_CHECKING:

        @property
        def ema(self) -> Any: ...

    else:

        def __getattr__(self, name):
            return None if name == "ema" else object.__getattribute__(self, name)

    @classmethod
    def create(
        cls,
        model: nn.Layer | Callable[[], nn.Layer],
        optimizer: optax.GradientTransformation,
        *,
        key: jax.Array,
        ema: float | None = None,
        mesh: Mesh | None = None,
        fsdp: bool = False,
        rules: Rules | None = None,
    ) -> "TrainState":
        """The state before the first step.

        Args:
            model: The model, which is copied; or a function of no arguments that makes it.
            optimizer: An optax transformation, or `training.muon(...)`.
            key: It decides the shuffling, the dropout and the augmentation.
            ema: A decay, such as 0.999, with which to keep an average of the model in `state.ema`.
            mesh: The devices on which to create the state. With a function for `model`, no device
                ever holds more than its own shards. Give `fit` the same `mesh`, `fsdp` and `rules`.
            fsdp: Whether to split the model and the optimiser's state among those devices.
            rules: Partition specs for tensor parallelism, by globs of state dict keys.

        >>> import optax
        >>> key, mesh = jax.random.key(0), jax.make_mesh((1,), ("batch",))
        >>> state = jnd.training.TrainState.create(
        ...     lambda: nn.Linear(2, 3, key=key), optax.adam(0.1), key=key, mesh=mesh, fsdp=True
        ... )
        >>> state.model.weight.data.sharding.spec == jax.P("batch")
        True
        """
        if not hasattr(optimizer, "init"):
            raise TypeError(f"optimizer must be one such as optax.adamw(1e-3), got {optimizer!r}")
        check_key(key)
        impl: Any = jax.random.key_impl(key)
        settings = {
            "key_impl": None if impl == jax.config.values["jax_default_prng_impl"] else impl
        }
        kind = cls
        if ema is not None:
            if isinstance(ema, bool) or not 0 <= ema < 1:
                raise ValueError(
                    f"ema must be a decay from 0 to below 1, such as 0.999, got ema={ema}"
                )
            kind = AveragedTrainState if cls is TrainState else cls
            if not issubclass(kind, AveragedTrainState):
                raise TypeError(
                    f"for ema=, {cls.__name__} must subclass training.AveragedTrainState"
                )
            settings["ema_decay"] = float(ema)

        sharding = Sharding.of(mesh, fsdp, rules)
        with sharding.active():
            masters = Masters.of(on_mesh(model, sharding))
            try:
                opt_state = sharding.made(optimizer.init, nn.parameters(masters.model))
            except ValueError as error:
                error.add_note(
                    "Labels or a mask for optax must have the shape of nn.parameters(model)"
                )
                raise
            if ema is not None:
                settings["ema"] = masters.model
            step, key_data = jnp.zeros((), jnp.int32), jax.random.key_data(key)
            state = sharding.place(kind(masters, opt_state, step, key_data, optimizer, **settings))
            # Each array is let go as soon as it has been copied, so the state is never held twice.
            leaves, structure = jax.tree.flatten(state)
            del masters, opt_state, settings, state
            for i in range(len(leaves)):
                leaves[i] = donatable(leaves[i])
        created: TrainState = jax.tree.unflatten(structure, leaves)
        return created

    @property
    def key(self) -> jax.Array:
        """The key for the coming step."""
        return jax.random.fold_in(run_key(self), self.step)


class AveragedTrainState(TrainState):
    """A `TrainState` with a moving average of its model, from `TrainState.create(..., ema=decay)`.

    Args:
        model: The model that is trained.
        opt_state: The optimiser's state.
        step: How many steps have been taken.
        key_data: The run's random key, as plain integers.
        optimizer: The optax transformation, which is static.
        key_impl: The key's implementation, which is static.
        ema: A whole model. After each step its parameters become `decay * ema + (1 - decay) * new`,
            in float32 at least, and its buffers become those of `model`.
        ema_decay: The decay, which is static.

    >>> import optax
    >>> key = jax.random.key(0)
    >>> model = nn.Linear(2, 3, key=key)
    >>> state = jnd.training.TrainState.create(model, optax.sgd(0.1), key=key, ema=0.99)
    >>> state.ema(jnd.ones(2)).shape
    (3,)
    """

    ema: Any = dataclasses.field(kw_only=True)
    ema_decay: float = dataclasses.field(metadata=STATIC, kw_only=True)


def with_new_average(state: AveragedTrainState) -> AveragedTrainState:
    """`state` with its average moved towards its model."""

    def moved(new: jax.Array, old: jax.Array) -> jax.Array:
        return old + (1 - state.ema_decay) * (new.astype(old.dtype) - old)

    model = masters_of(state).model
    average = jax.tree.map(moved, nn.parameters(model), nn.parameters(state.ema))
    return state.replace(ema=overlay(model, average))


def run_key(state: TrainState) -> jax.Array:
    """The key that the state was created with."""
    key: jax.Array = jax.random.wrap_key_data(state.key_data, impl=state.key_impl)
    return key


def check_key(key: object) -> None:
    """Raise if the argument `key` is a seed or the like."""
    if not isinstance(key, jax.Array):
        raise TypeError(f"key must come from jnd.random.key(seed), got key={key!r}")


def model_of(state: Any) -> Any:
    """What validation scores: the state's `model`, or a state without one as a whole."""
    return getattr(state, "model", state)


def weights_of(state: Any) -> Any:
    """`model_of(state)` as the state holds it, with masters in place of half-precision weights."""
    return masters_of(state).model if isinstance(state, TrainState) else model_of(state)
