"""Writing one token after another: the likeliest, or a sample."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.programs import Program
from jnd.models._generation.rows import Rows, Tokens, check
from jnd.models._generation.rules import ruled, sampled
from jnd.models._generation.settings import Plan
from jnd.models._generation.stopping import Stopping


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
    rows: Rows, prompts: list[Tokens], plan: Plan, stopping: Stopping, details: bool
) -> Iterator[Step]:
    """The steps until every row has stopped."""
    advance = Program(_advance, plan.rules, details)
    written, is_live = [prompt.tolist() for prompt in prompts], np.ones(len(prompts), bool)
    pending, counter = None, jax.device_put(np.int32(0))
    for step in range(plan.steps + 1):
        # A step is begun before the last one's result is awaited, so that the device never idles.
        ready = pending
        if step < plan.steps:
            logits = rows.logits()
            chosen, counter, *state = advance(logits, rows.tokens, rows.last, counter)
            pending = chosen, rows.advance(*state)
        if ready is None:
            continue
        tokens, log_probs = (None if x is None else np.asarray(x) for x in ready[0])
        assert tokens is not None
        check(ready[1], is_live & (tokens < 0), step - 1)
        was_live = is_live.copy()
        for i in np.flatnonzero(was_live):
            is_live[i] = not stopping.ends(written[i], int(tokens[i]))
            written[i].append(int(tokens[i]))
        is_last = step == plan.steps or not is_live.any() or stopping.is_late()
        yield Step(tokens, log_probs, was_live, is_last)
        if is_last:
            return


def _advance(
    rules: dict[str, Any],
    details: bool,
    logits: jax.Array,
    tokens: jax.Array,
    last: jax.Array,
    step: jax.Array,
) -> Any:
    """Each row's next token, or -1 if it has none, and its log-probability; then the new state."""
    rows, logits = jnp.arange(len(tokens)), logits.astype(jnp.float32)
    allowed = ruled(rules, logits, tokens, last, step)
    # Two plain reductions take a CPU a fraction of the time of `argmax`.
    best, ids = allowed.max(1), jnp.arange(logits.shape[1])[None]
    first_best = jnp.where(allowed == best[:, None], ids, ids.size).min(1)
    new = sampled(rules, allowed, step) if "key" in rules else first_best
    log_probs = logits[rows, new] - jax.nn.logsumexp(logits, 1) if details else None
    is_sound = (best > -jnp.inf) & ~jnp.isnan(allowed).any(1)
    tokens = tokens.at[rows, last + 1].set(new.astype(tokens.dtype), mode="drop")
    return (
        (jnp.where(is_sound, new, -1).astype(tokens.dtype), log_probs),
        step + 1,
        tokens,
        last + 1,
    )
