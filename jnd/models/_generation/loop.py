"""Writing one token after another: the likeliest, or a sample."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._core.faults import first_fault
from jnd._core.programs import Program
from jnd.models._generation.caches import Flat
from jnd.models._generation.rows import Rows, Tokens, check, next_logits
from jnd.models._generation.rules import ruled, sampled
from jnd.models._generation.settings import Decoding
from jnd.models._generation.stopping import Stopping

# The steps in one call of the device. For a small model, the host's share of a step is a quarter.
_MOST = 16


class Step(NamedTuple):
    """A token for each row, with its log-probability if that was asked for.

    Attributes:
        is_live: Which rows had not stopped before it. The tokens of the others mean nothing.
    """

    tokens: Tokens
    log_probs: Any
    is_live: Any
    is_last: bool


def steps_of(
    rows: Rows,
    prompts: list[Tokens],
    decoding: Decoding,
    stopping: Stopping,
    details: bool,
    is_streamed: bool,
) -> Iterator[Step]:
    """The steps until every row has stopped."""
    # Only jnd's own caches are sure to keep their types from one step to the next.
    most = _MOST if rows.has_slots else 1
    stops = np.pad(
        np.array(decoding.stops, np.int32), (0, -len(decoding.stops) % 8 or 8), constant_values=-1
    )
    run = Program(_steps, rows.model, decoding.rules, stops, details, most, donate=3)
    most = 1 if is_streamed or stopping.needs_the_host else most
    written, is_live = [prompt.tolist() for prompt in prompts], np.ones(len(prompts), bool)
    progress, begun, step = jax.device_put((np.int32(0), is_live.copy())), 0, 0
    pending: Any = None
    while True:
        ready, pending = pending, None
        # A lone step is begun before the last one's result is awaited, so the device never idles.
        if begun < decoding.steps and (ready is None or most == 1):
            count = rows.make_room(min(most, decoding.steps - begun))
            (chosen, progress), faults = rows.extend(run, count, progress)
            pending, begun = (count, chosen, faults), begun + count
        if ready is None:
            continue
        count, chosen, faults = ready
        new, log_probs = jax.device_get(chosen)
        for i, tokens in enumerate(new[:count]):
            check(faults if i == 0 else [], is_live & (tokens < 0), step)
            was_live, step = is_live.copy(), step + 1
            for row in np.flatnonzero(was_live):
                is_live[row] = not stopping.ends(written[row], int(tokens[row]))
                written[row].append(int(tokens[row]))
            is_last = step == decoding.steps or not is_live.any() or stopping.is_late()
            yield Step(tokens, log_probs[i] if details else None, was_live, is_last)
            if is_last:
                return


def _steps(
    model: Any,
    rules: dict[str, Any],
    stops: jax.Array,
    details: bool,
    most: int,
    count: jax.Array,
    tokens: jax.Array,
    last: jax.Array,
    flat: Flat,
    encoded: tuple[Any, ...],
    progress: tuple[jax.Array, jax.Array],
) -> Any:
    """Up to `count` steps: their tokens and log-probabilities, and then the new state."""

    def advance(state: Any) -> Any:
        i, chosen, (step, is_live), tokens, last, flat = state
        # XLA would otherwise widen a whole table of half precision before the loop.
        weights, last = lax.optimization_barrier((model, last)) if most > 1 else (model, last)
        logits, flat = next_logits(weights, tokens, last, flat, *encoded)
        new, tokens = _chosen(rules, details, logits, tokens, last, step)
        chosen = jax.tree.map(lambda table, row: table.at[i].set(row), chosen, new)
        is_live &= (new[0] >= 0) & ~jnp.isin(new[0], stops)
        return i + 1, chosen, (step + 1, is_live), tokens, last + 1, flat

    shape = most, len(tokens)
    chosen = jnp.zeros(shape, tokens.dtype), jnp.zeros(shape, jnp.float32) if details else None
    state: Any = jnp.int32(0), chosen, progress, tokens, last, flat
    if most > 1:
        state = lax.while_loop(lambda now: (now[0] < count) & now[2][1].any(), advance, state)
    else:
        state = advance(state)
    return state[1:3], *state[3:], first_fault()


def _chosen(
    rules: dict[str, Any],
    details: bool,
    logits: jax.Array,
    tokens: jax.Array,
    last: jax.Array,
    step: jax.Array,
) -> Any:
    """Each row's next token, or -1 if it has none, and its log-probability; and the longer rows."""
    rows, logits = jnp.arange(len(tokens)), logits.astype(jnp.float32)
    allowed = ruled(rules, logits, tokens, last, step)
    # Two plain reductions take a CPU a fraction of the time of `argmax`.
    best, ids = allowed.max(1), jnp.arange(logits.shape[1])[None]
    first_best = jnp.where(allowed == best[:, None], ids, ids.size).min(1)
    new = sampled(rules, allowed, step) if "key" in rules else first_best
    log_probs = logits[rows, new] - jax.nn.logsumexp(logits, 1) if details else None
    is_sound = (best > -jnp.inf) & ~jnp.isnan(allowed).any(1)
    tokens = tokens.at[rows, last + 1].set(new.astype(tokens.dtype), mode="drop")
    return (jnp.where(is_sound, new, -1).astype(tokens.dtype), log_probs), tokens
