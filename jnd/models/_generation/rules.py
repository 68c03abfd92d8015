"""From a model's logits to those that a token is chosen by, in transformers' order.

`rules` has the settings that are on. Its numbers are traced, so new values compile nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd._core.array import raw, wrap

# In a pattern of tokens, this matches whatever is there.
ANY = -2


def ruled(
    rules: dict[str, Any], logits: jax.Array, tokens: jax.Array, last: jax.Array, step: jax.Array
) -> jax.Array:
    """`(N, V)` logits after the rules that hold with or without sampling."""
    ids, stops = jnp.arange(logits.shape[1])[None], rules.get("stops")
    if "sequence_bias" in rules:
        logits = _with_biases(logits, tokens, last, *rules["sequence_bias"])
    if "encoder_repetition_penalty" in rules:
        logits = _penalised(logits, rules["source"], 1 / rules["encoder_repetition_penalty"])
    if "repetition_penalty" in rules:
        logits = _penalised(logits, tokens, rules["repetition_penalty"])
    for name, source in (("", tokens), ("encoder_", rules.get("source"))):
        if size := rules.get(f"{name}no_repeat_ngram_size"):
            logits = _without_repeats(logits, source, _tail(tokens, last, size - 1))
    if "bad_words_ids" in rules:
        logits = _with_biases(logits, tokens, last, *rules["bad_words_ids"])
    if "min_length" in rules:
        logits = _banned(logits, stops, last[:, None] + 1 < rules["min_length"])
    if "min_new_tokens" in rules:
        logits = _banned(logits, stops, step < rules["min_new_tokens"])
    for name, now in (("bos", last[:, None] == 0), ("eos", step == rules.get("last_step", -1))):
        if (forced := rules.get(f"forced_{name}_token_id")) is not None:
            logits = jnp.where(now, jnp.where(jnp.isin(ids, forced), 0, -jnp.inf), logits)
    if "remove_invalid_values" in rules:
        logits = jnp.nan_to_num(logits)
    if "exponential_decay_length_penalty" in rules:
        start, factor = rules["exponential_decay_length_penalty"]
        grown = logits + abs(logits) * (factor ** jnp.maximum(step - start, 0) - 1)
        logits = jnp.where(jnp.isin(ids, rules["stops"]) & jnp.isfinite(logits), grown, logits)
    if "suppress_tokens" in rules:
        logits = _banned(logits, rules["suppress_tokens"], True)
    if "begin_suppress_tokens" in rules:
        is_late = "forced_bos_token_id" in rules and last[:, None] == step  # After a lone token.
        logits = _banned(logits, rules["begin_suppress_tokens"], step == is_late)
    for rule in rules.get("own", ()):
        given, logits = logits, rule(wrap(logits), wrap(tokens), wrap(last + 1))
        if getattr(logits, "shape", None) != given.shape:
            raise ValueError(
                f"a rule must return logits of shape {given.shape}, got {logits!r:.60}"
            )
        logits = raw(logits).astype(given.dtype)
    return jax.nn.log_softmax(logits) if "renormalize_logits" in rules else logits


def sampled(rules: dict[str, Any], logits: jax.Array, step: jax.Array) -> jax.Array:
    """A random token for each row."""
    logits = (logits - logits.max(1, keepdims=True)) / rules["temperature"]
    if "top_k" in rules:
        logits = _best(logits, -logits, jnp.ones_like(logits), rules["top_k"])
    if "top_p" in rules:
        logits = _best(logits, -logits, jax.nn.softmax(logits), rules["top_p"])
    if "min_p" in rules:
        logits = jnp.where(jnp.exp(logits) >= rules["min_p"], logits, -jnp.inf)
    if "typical_p" in rules:
        surprise = -jax.nn.log_softmax(logits) - _entropy(logits)
        logits = _best(logits, surprise, jax.nn.softmax(logits), rules["typical_p"])
    if "epsilon_cutoff" in rules:
        logits = _at_least(logits, rules["epsilon_cutoff"])
    if (eta := rules.get("eta_cutoff")) is not None:
        logits = _at_least(logits, jnp.minimum(eta, jnp.sqrt(eta) * jnp.exp(-_entropy(logits))))
    return jax.random.categorical(jax.random.fold_in(rules["key"], step), logits)


def _best(logits: jax.Array, costs: jax.Array, weights: jax.Array, enough: Any) -> jax.Array:
    """`-inf` for all but the fewest of least `abs(costs)` whose weights make `enough`. Ties stay.

    Sorting a vocabulary takes a CPU as long as a small model's whole step. So this builds the
    threshold bit by bit, in the bits of the costs, which are ordered as those floats are.
    """
    depth = lax.bitcast_convert_type(jnp.abs(costs), jnp.int32)

    def refine(i: jax.Array, limit: jax.Array) -> jax.Array:
        deeper = limit | (2**30 >> i.astype(jnp.int32))
        above = jnp.where(depth < deeper, weights, 0).sum(1, keepdims=True)
        return jnp.where(above < enough, deeper, limit)

    limit = lax.fori_loop(0, 31, refine, jnp.zeros((len(logits), 1), jnp.int32))
    return jnp.where(depth <= limit, logits, -jnp.inf)


def _at_least(logits: jax.Array, chance: jax.Array) -> jax.Array:
    is_kept = (jax.nn.softmax(logits) >= chance) | (logits == logits.max(1, keepdims=True))
    return jnp.where(is_kept, logits, -jnp.inf)


def _entropy(logits: jax.Array) -> jax.Array:
    return jax.scipy.special.entr(jax.nn.softmax(logits)).sum(1, keepdims=True)


def _at(logits: jax.Array, tokens: jax.Array, where: Any = True) -> Any:
    """The entries of `tokens`, which broadcast to `(N, K)`, where that holds and they are real."""
    columns = jnp.where(where & (tokens >= 0), tokens, logits.shape[1])
    return logits.at[jnp.arange(len(logits))[:, None], columns]


def _banned(logits: jax.Array, tokens: Any, where: Any) -> jax.Array:
    banned: jax.Array = _at(logits, jnp.atleast_2d(tokens), where).set(-jnp.inf, mode="drop")
    return banned


def _penalised(logits: jax.Array, tokens: jax.Array, penalty: jax.Array) -> jax.Array:
    old = _at(logits, tokens).get(mode="clip")
    new = jnp.where(old < 0, old * penalty, old / penalty)
    penalised: jax.Array = _at(logits, tokens).set(new, mode="drop")
    return penalised


def _tail(tokens: jax.Array, last: jax.Array, count: int) -> jax.Array:
    """The last `count` tokens of each row, after -1 where it has fewer."""
    at = last[:, None] + jnp.arange(1 - count, 1)[None]
    return jnp.where(at < 0, -1, jnp.take_along_axis(tokens, at.clip(0), 1))


def _without_repeats(logits: jax.Array, source: Any, tail: jax.Array) -> jax.Array:
    """Ban each token that follows `tail` somewhere in `source`."""
    count, length = tail.shape[1], source.shape[1]
    if count >= length:
        return logits
    follows = jnp.ones((len(source), length - count), bool)
    for i in range(count):
        follows &= source[:, i : length - count + i] == tail[:, i, None]
    return _banned(logits, source[:, count:], follows)


def _with_biases(
    logits: jax.Array, tokens: jax.Array, last: jax.Array, patterns: jax.Array, biases: jax.Array
) -> jax.Array:
    """Add each bias to the last token of its pattern, in the rows that end with all the others."""
    starts, tail = patterns[None, :, :-1], _tail(tokens, last, patterns.shape[1] - 1)
    matches = ((starts == ANY) | (starts == tail[:, None])).all(2)
    added: jax.Array = _at(logits, patterns[None, :, -1], matches).add(biases[None], mode="drop")
    return added
