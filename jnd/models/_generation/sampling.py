"""Choosing the next token from logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Sampling(NamedTuple):
    """The arguments of `generate`. They are traced, so new values compile nothing. None is off."""

    key: jax.Array | None
    temperature: float
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None


def choose(logits: jax.Array, seen: jax.Array, step: jax.Array, how: Sampling) -> jax.Array:
    """A token for each row of `(N, V)` logits. `seen` is True for the tokens so far."""
    logits = logits.astype(jnp.float32)
    if (penalty := how.repetition_penalty) is not None:
        logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    if how.key is None:
        return logits.argmax(1)
    logits = (logits - logits.max(1, keepdims=True)) / how.temperature
    if how.top_k is not None:
        logits = _best(logits, jnp.ones_like(logits), how.top_k)
    if how.top_p is not None:
        logits = _best(logits, jax.nn.softmax(logits), how.top_p)
    return jax.random.categorical(jax.random.fold_in(how.key, step), logits)


def _best(logits: jax.Array, weights: jax.Array, enough: float) -> jax.Array:
    """`-inf` for all but the fewest top logits whose weights add up to `enough`. Ties all stay.

    Sorting a vocabulary takes a CPU as long as a small model's whole step. So this builds the
    threshold bit by bit, in the bits of `-logits`, which are ordered as those floats are.
    """
    depth = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def refine(i: jax.Array, limit: jax.Array) -> jax.Array:
        deeper = limit | (2**30 >> i.astype(jnp.int32))
        above = jnp.where(depth < deeper, weights, 0).sum(1, keepdims=True)
        return jnp.where(above < enough, deeper, limit)

    limit = lax.fori_loop(0, 31, refine, jnp.zeros((len(logits), 1), jnp.int32))
    return jnp.where(depth <= limit, logits, -jnp.inf)
