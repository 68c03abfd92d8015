"""Beam search, with transformers' scores and its rule for when to stop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jnd._core.programs import Program
from jnd.models._generation.rows import Rows, Tokens, check
from jnd.models._generation.rules import ruled
from jnd.models._generation.settings import Decoding
from jnd.models._generation.stopping import Stopping


class Beam(NamedTuple):
    """A prompt with its new tokens, the log-probabilities of those, and a score."""

    score: float
    tokens: list[int]
    log_probs: list[float]


def search(rows: Rows, prompts: list[Tokens], decoding: Decoding, stopping: Stopping) -> list[Beam]:
    """The `decoding.copies` best sequences for each prompt, the best first."""
    width = decoding.beams
    # Even if every beam would next write a stop token, enough others remain to go on with.
    best_next = Program(_best_next, decoding.rules, width, max(2, 1 + len(decoding.stops)) * width)
    running = [[Beam(0.0, prompt.tolist(), [])] for prompt in prompts]
    finished: list[list[Beam]] = [[] for _ in prompts]
    for step in range(decoding.steps):
        scores = np.full((len(prompts), width), -np.inf, np.float32)
        for own, beams in zip(scores, running, strict=True):
            own[: len(beams)] = [beam.score for beam in beams]
        logits = rows.logits()
        found = best_next(logits, rows.tokens, rows.last, np.int32(step), scores)
        is_nan, *candidates = (np.asarray(x).tolist() for x in found)
        is_last = step == decoding.steps - 1 or stopping.is_late()
        parents = np.arange(scores.size, dtype=np.int32).reshape(scores.shape)
        chosen = np.zeros_like(parents)
        for n, beams in enumerate(running):
            running[n] = []
            for rank, (score, parent, token, log_prob) in enumerate(
                zip(*(x[n] for x in candidates), strict=True)
            ):
                if not score > -np.inf or len(running[n]) == width:
                    break
                old = beams[parent]
                new = Beam(score, [*old.tokens, token], [*old.log_probs, log_prob])
                if not is_last and not stopping.ends(old.tokens, token):
                    parents[n, len(running[n])], chosen[n, len(running[n])] = (
                        n * width + parent,
                        token,
                    )
                    running[n].append(new)
                elif rank < width:
                    finished[n].append(
                        new._replace(score=score / (step + 1) ** decoding.length_penalty)
                    )
            finished[n] = sorted(finished[n], key=lambda beam: -beam.score)[:width]
            if running[n] and _is_settled(running[n][0], finished[n], step + 1, decoding):
                running[n] = []
        rows.rearrange(parents.ravel())
        faults = rows.advance(*_appended(rows.tokens, rows.last, chosen.ravel()))
        check(
            faults,
            [bad or not (a or b) for bad, a, b in zip(is_nan, running, finished, strict=True)],
            step,
        )
        if not any(running):
            break
    if min(map(len, finished)) < decoding.copies:
        raise ValueError(
            f"the rules leave fewer than num_return_sequences={decoding.copies} sequences"
        )
    return [beam for beams in finished for beam in beams[: decoding.copies]]


def _is_settled(best: Beam, finished: list[Beam], length: int, decoding: Decoding) -> bool:
    """Whether the best running beam is no longer expected to beat any that has finished."""
    if len(finished) < decoding.beams:
        return False
    length = (
        decoding.steps
        if decoding.early_stopping == "never" and decoding.length_penalty > 0
        else length
    )
    hope: float = best.score / length**decoding.length_penalty
    return decoding.early_stopping is True or hope <= finished[-1].score


def _best_next(
    rules: dict[str, Any],
    width: int,
    count: int,
    logits: jax.Array,
    tokens: jax.Array,
    last: jax.Array,
    step: jax.Array,
    scores: jax.Array,
) -> tuple[jax.Array, ...]:
    """For each prompt, whether it has a NaN, and the score, beam, token and log-probability of its
    best continuations."""
    log_probs, size = jax.nn.log_softmax(logits.astype(jnp.float32)), logits.shape[1]
    scores = scores.reshape(-1, 1)
    totals = jnp.where(
        scores > -jnp.inf, ruled(rules, log_probs, tokens, last, step) + scores, -jnp.inf
    )
    totals, log_probs = (x.reshape(-1, width * size) for x in (totals, log_probs))
    best, at = lax.top_k(totals, min(count, width * size))
    return (
        jnp.isnan(totals).any(1),
        best,
        at // size,
        at % size,
        jnp.take_along_axis(log_probs, at, 1),
    )


@jax.jit
def _appended(tokens: jax.Array, last: jax.Array, new: jax.Array) -> tuple[jax.Array, jax.Array]:
    return tokens.at[jnp.arange(len(tokens)), last + 1].set(new, mode="drop"), last + 1
