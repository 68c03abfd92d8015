"""Everything that a training run carries from one step to the next."""

import dataclasses
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import struct

from jnd import nn
from jnd._ops.numerics import widened
from jnd.nn._base.parameters import overlay

T = TypeVar("T")


class TrainState(struct.PyTreeNode):
    """A model in training. It is a pytree, and `replace(...)` gives a changed copy.

    Attributes:
        model: The model.
        opt_state: The optimiser's state.
        step: How many steps have been taken.
        key_data: The run's random key, as plain integers so that any format can store it.
        optimizer: The optax transformation, which is static.
        key_impl: The key's implementation, such as "rbg"; None for JAX's default. Static.
        ema: The moving average of the model, or None if `create` was given no `ema`.
    """

    model: Any
    opt_state: Any
    step: jax.Array
    key_data: jax.Array
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)
    key_impl: Any = struct.field(pytree_node=False, default=None, kw_only=True)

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
        model: nn.Layer,
        optimizer: optax.GradientTransformation,
        *,
        key: jax.Array,
        ema: float | None = None,
    ) -> "TrainState":
        """The state before the first step.

        Args:
            model: The model, which is copied.
            optimizer: An optax transformation.
            key: It decides the shuffling, the dropout and the augmentation.
            ema: A decay, such as 0.999, with which to keep an average of the model in `state.ema`.
        """
        if not isinstance(model, nn.Layer):
            raise TypeError(f"model must be an nn.Layer, got {type(model).__name__}")
        if not hasattr(optimizer, "init"):
            raise TypeError(f"optimizer must be one such as optax.adamw(1e-3), got {optimizer!r}")
        check_key(key)
        try:
            opt_state = optimizer.init(nn.parameters(model))
        except ValueError as error:
            error.add_note("Labels or a mask for optax must have the shape of nn.parameters(model)")
            raise
        fields = model, opt_state, jnp.zeros((), jnp.int32), jax.random.key_data(key), optimizer
        impl: Any = jax.random.key_impl(key)
        impl = None if impl == jax.config.values["jax_default_prng_impl"] else impl
        if ema is None:
            return donatable(cls(*fields, key_impl=impl))
        if isinstance(ema, bool) or not 0 <= ema < 1:
            raise ValueError(f"ema must be a decay from 0 to below 1, such as 0.999, got ema={ema}")
        averaged = AveragedTrainState if cls is TrainState else cls
        if not issubclass(averaged, AveragedTrainState):
            raise TypeError(f"for ema=, {cls.__name__} must subclass training.AveragedTrainState")
        # In half precision, a step of a thousandth would be rounded away.
        average = overlay(model, jax.tree.map(widened, nn.parameters(model)))
        return donatable(averaged(*fields, key_impl=impl, ema=average, ema_decay=float(ema)))

    @property
    def key(self) -> jax.Array:
        """The key for the coming step."""
        return jax.random.fold_in(run_key(self), self.step)


class AveragedTrainState(TrainState):
    """What `TrainState.create(..., ema=decay)` gives.

    Attributes:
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
    ema_decay: float = struct.field(pytree_node=False, kw_only=True)


def with_new_average(state: AveragedTrainState) -> AveragedTrainState:
    """`state` with its average moved towards its model."""

    def moved(new: jax.Array, old: jax.Array) -> jax.Array:
        return old + (1 - state.ema_decay) * (new.astype(old.dtype) - old)

    average = jax.tree.map(moved, nn.parameters(state.model), nn.parameters(state.ema))
    return state.replace(ema=overlay(state.model, average))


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


def donatable(tree: T) -> T:
    """A copy that a step may consume, so that the caller's arrays stay alive.

    Weak types are dropped too: they would not survive a step, which would then compile twice.
    """
    copy: T = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x), copy=True), tree)
    return copy
