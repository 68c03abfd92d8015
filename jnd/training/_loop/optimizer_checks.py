"""optax's transformations that `fit` cannot drive, or that would misread jnd's weights."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jnd import nn
from jnd.training._diagnosis import array_name
from jnd.training._state import TrainState, weights_of
from jnd.training._steps.optimizer import states_of, updates_from

# A schedule may start at zero, and `MultiSteps` waits, so Muon is tried for this many steps.
_TRIAL_STEPS = 64


def check_optimizer(state: TrainState) -> None:
    """Raise if jnd's step would not train as the optimiser's author meant."""
    for kind, needs in [
        (optax.LookaheadState, "a slow and a fast copy of the parameters"),
        (optax.contrib.DifferentiallyPrivateAggregateState, "a gradient for each sample"),
    ]:
        if states_of(kind, state.opt_state):
            raise TypeError(
                f"fit: an optimiser with a {kind.__name__} needs {needs}, which jnd's step does "
                "not have. Write a step= of your own"
            )
    params = nn.parameters(weights_of(state))
    # What came from Flax keeps its names and its layout.
    matrices = [
        (path, x.shape)
        for path, x in jax.tree.leaves_with_path(params)
        if x.ndim > 1 and not array_name(path).endswith(("kernel", "embedding"))
    ]
    for muon in states_of(optax.contrib.MuonState, state.opt_state):
        held = dict(jax.tree.leaves_with_path(muon.mu))
        oblong = [at for at, shape in matrices if at in held and len(set(shape)) == len(shape) == 2]
        if oblong and _favours_wide(state.optimizer, params, oblong[0]):
            raise ValueError(
                "fit: optax's Muon reads a weight as (in, out), and jnd's are (out, in), so its "
                "steps would have the wrong size. Use training.muon(learning_rate), which is "
                "torch.optim.Muon; or training.transposed(optax.contrib.muon(...))"
            )
    if matrices and any(map(_clips_by_columns, _functions_in(state.optimizer.update, set()))):
        raise ValueError(
            "fit: optax.adaptive_grad_clip takes a weight's last axis for its units, and in jnd "
            "that is the first. Use training.transposed(optax.adaptive_grad_clip(...))"
        )


def _favours_wide(optimizer: Any, params: Any, place: Any) -> bool:
    """Whether a matrix at `place` gets longer steps if it is wide than if it is tall."""

    def distance(grad: jax.Array) -> Any:
        grads = jax.tree.map_with_path(lambda at, _: grad if at == place else jnp.zeros(0), params)
        zeros = jax.tree.map(jnp.zeros_like, grads)

        def step(opt_state: Any, _: None) -> Any:
            updates, opt_state = updates_from(
                optimizer, opt_state, zeros, grads, jnp.ones(()), None
            )
            return opt_state, optax.tree.norm(updates)

        return jax.lax.scan(step, optimizer.init(zeros), length=_TRIAL_STEPS)[1].sum()

    # One that cannot run on such a tree has been told the axes of each weight.
    with contextlib.suppress(Exception), jax.disable_jit(False):
        return bool(jax.jit(lambda x: distance(x) > 1.5 * distance(x.T))(jnp.eye(2, 8)))
    return False


def _functions_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """optax's functions that `value` is made of. A chain keeps its parts only in closures."""
    if isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _functions_in(part, seen)
    elif inspect.ismethod(value) and _is_new(value, value.__self__, seen):
        yield from _functions_in(getattr(value.__self__, "__dict__", ()), seen)
    elif inspect.isfunction(value) and _is_new(value, value, seen):
        yield value
        yield from _functions_in(_closure(value), seen)


def _is_new(f: Any, owner: Any, seen: set[int]) -> bool:
    is_new = str(f.__module__).startswith("optax.") and id(owner) not in seen
    seen.add(id(owner))
    return is_new


def _closure(f: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # A variable that was never assigned.
            found[name] = cell.cell_contents
    return found


def _clips_by_columns(f: Any) -> bool:
    return f.__qualname__.startswith("adaptive_grad_clip.") and _closure(f).get("axis") is None
