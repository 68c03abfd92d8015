"""Continuing prompts with a language model."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jnd._core.array import ArrayLike, NDArray, wrap
from jnd._core.bounds import check_concrete
from jnd._core.errors import as_int
from jnd.models._generation.decoding import Tokens, decode
from jnd.models._generation.sampling import Sampling
from jnd.models._hub.files import Files

Prompts = ArrayLike | Sequence[Any]

# Settings of a generation_config.json that would change the tokens, with their values when off.
_UNSUPPORTED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "typical_p": 1,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}


def generate(
    model: Any,
    ids: Prompts,
    max_new_tokens: int = 64,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    stop_tokens: int | Sequence[int] | None = None,
    attention_mask: ArrayLike | None = None,
    key: jax.Array | None = None,
) -> Any:
    """Each prompt, followed by the tokens that the model writes after it.

    A setting that is None is taken from the generation_config.json that came with the model, and is
    otherwise off. Without a key, the likeliest token is chosen each time.

    Args:
        model: A `LanguageModel`, or any causal model from ids `(N, T)` to logits `(N, T, V)`. Yours
            is far quicker if it also has that class's `init_cache` and `decode`. A `max_length`
            attribute gives its most tokens, or is None.
        ids: The prompts: an array `(N, T)` or `(T,)`, or a list of prompts of any lengths.
        max_new_tokens: The most tokens to add.
        temperature: Divides the logits. 0 chooses the likeliest token, and needs no key.
        top_k: Sample among this many of the likeliest tokens. 0 is off.
        top_p: Then sample among the fewest whose probabilities add up to this.
        repetition_penalty: Above 1, it makes the tokens that a row already holds less likely.
        stop_tokens: A row ends once it has written one of these. `()` never stops.
        attention_mask: For an array of padded prompts: 1 for a token and 0 for padding.
        key: The source of randomness.

    Returns:
        For an array, an array that is longer by the new tokens. A row that has stopped repeats its
        stop token until all have. For a list of prompts, a list of arrays of their own lengths.

    >>> config = jnd.models.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    >>> model = jnd.models.GPT2(config, key=jax.random.key(0))
    >>> ids = jnd.array([[3, 1, 4]])
    >>> jnd.models.generate(model, ids, 5, top_p=0.9, key=jax.random.key(1)).shape
    (1, 8)
    """
    settings = (temperature, top_k, top_p, repetition_penalty, stop_tokens, attention_mask, key)
    prompts, stops, steps = _begin(model, ids, max_new_tokens, *settings)
    new = np.array(list(steps), np.int32).reshape(-1, len(prompts)).T
    if not _is_list_of_prompts(ids):
        given = np.asarray(ids, np.int32)
        return _on_device(np.concatenate([given, new[0] if given.ndim == 1 else new], -1))
    ends = [next((i + 1 for i, token in enumerate(row) if token in stops), None) for row in new]
    return [_on_device(np.r_[a, b[:end]]) for a, b, end in zip(prompts, new, ends, strict=True)]


def stream(
    model: Any,
    ids: Prompts,
    max_new_tokens: int = 64,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    stop_tokens: int | Sequence[int] | None = None,
    attention_mask: ArrayLike | None = None,
    key: jax.Array | None = None,
) -> Iterator[Tokens]:
    """The new tokens of `generate`, one step at a time as they are made.

    Args:
        model: As in `generate`.
        ids: The prompts: an array `(N, T)` or `(T,)`, or a list of prompts of any lengths.
        max_new_tokens: The most steps.
        temperature: Divides the logits. 0 chooses the likeliest token, and needs no key.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Then sample among the fewest whose probabilities add up to this.
        repetition_penalty: Above 1, it makes the tokens that a row already holds less likely.
        stop_tokens: A row repeats one of these once it has written it, until all rows have.
        attention_mask: For an array of padded prompts: 1 for a token and 0 for padding.
        key: The source of randomness.

    Yields:
        NumPy arrays of shape `(N,)`.

    >>> def count_on(ids):
    ...     return F.one_hot((ids + 1) % 10, 10).astype(jnd.float32)
    >>> [int(tokens[0]) for tokens in jnd.models.stream(count_on, [[4, 5]], stop_tokens=9)]
    [6, 7, 8, 9]
    """
    settings = (temperature, top_k, top_p, repetition_penalty, stop_tokens, attention_mask, key)
    return _begin(model, ids, max_new_tokens, *settings)[2]


def _begin(
    model: Any,
    ids: Prompts,
    max_new_tokens: int,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    penalty: float | None,
    stop_tokens: int | Sequence[int] | None,
    mask: ArrayLike | None,
    key: jax.Array | None,
) -> tuple[list[Tokens], list[int], Iterator[Tokens]]:
    """Check the arguments. It gives the prompts, the stop tokens, and the steps yet to be run."""
    if not callable(model):
        raise TypeError(f"the model comes first, as from models.pretrained, got {model!r:.60}")
    if getattr(getattr(model, "config", None), "_heads", None) and not hasattr(model, "decode"):
        raise TypeError(
            f"a {type(model).__name__} does not predict the next token, so cannot generate"
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((model, ids, mask, key))):
        raise TypeError(
            "generate compiles its own steps: call it outside jit, vmap and grad. For several "
            "samples of one prompt, repeat it along the batch"
        )
    steps, prompts = as_int("max_new_tokens", max_new_tokens, 0), _prompts(ids, mask)
    vocabulary = getattr(getattr(model, "config", None), "vocab_size", 2**31)
    check_concrete("token", np.concatenate(prompts), 0, vocabulary)
    suggested = _suggestions(model)
    how = _sampling(suggested, temperature, top_k, top_p, penalty, key)
    stop_tokens = suggested.get("eos_token_id", ()) if stop_tokens is None else stop_tokens
    stops = [as_int("stop_tokens", token, 0) for token in np.ravel(stop_tokens).tolist()]
    prompts = [prompt.astype(np.int32) for prompt in prompts]

    def until_stopped() -> Iterator[Tokens]:
        tokens = np.full(len(prompts), -1, np.int32)
        for new in decode(model, prompts, steps, how) if steps else ():
            tokens = np.where(np.isin(tokens, stops), tokens, new)
            yield tokens.copy()
            if np.isin(tokens, stops).all():
                return

    return prompts, stops, until_stopped()


def _is_list_of_prompts(ids: Prompts) -> bool:
    return isinstance(ids, list | tuple) and any(np.ndim(row) for row in ids)


def _prompts(ids: Prompts, mask: ArrayLike | None) -> list[Tokens]:
    given: Any = ids if _is_list_of_prompts(ids) else np.atleast_2d(np.asarray(ids))
    rows = [np.asarray(row) for row in given]
    if any(row.size and row.dtype.kind not in "iu" for row in rows):
        raise TypeError(
            "ids must be integer token ids, such as model.tokenizer.encode(text).ids or "
            "model.chat_ids(text)"
        )
    if mask is not None:
        kept = np.atleast_2d(np.asarray(mask)) != 0
        if [row.shape for row in rows] != [row.shape for row in kept]:
            raise ValueError(f"attention_mask must have the shape of ids, got {np.shape(mask)}")
        rows = [row[own] for row, own in zip(rows, kept, strict=True)]
    if not rows or any(row.ndim != 1 or not row.size for row in rows):
        raise ValueError(
            "ids must hold one or more prompts, each a row of one or more tokens, got shapes "
            f"{[row.shape for row in rows][:8]}"
        )
    return rows


def _suggestions(model: Any) -> dict[str, Any]:
    files = getattr(model, "_files", None)
    found = files.settings("generation_config.json") if isinstance(files, Files) else {}
    found = {name: value for name, value in found.items() if value is not None}
    if ignored := [name for name, off in _UNSUPPORTED.items() if found.get(name, off) != off]:
        message = f"generate does not apply {', '.join(ignored)} of generation_config.json"
        warnings.warn(message, stacklevel=4)
    return found


def _sampling(
    suggested: dict[str, Any],
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    penalty: float | None,
    key: jax.Array | None,
) -> Sampling:
    if key is None and (temperature or (temperature is None and (top_k or top_p))):
        raise ValueError("sampling needs key=jnd.random.key(seed). temperature=0 needs none")
    if key is not None and not isinstance(key, jax.Array):
        raise TypeError(f"key must come from jnd.random.key(seed), got key={key!r}")

    def setting(name: str, given: float | None, usual: float, fits: Any, wanted: str) -> float:
        value = suggested.get(name, usual) if given is None else given
        if isinstance(value, str) or not fits(value):
            raise ValueError(f"{name} must be {wanted}, got {name}={value!r}")
        return float(value)

    heat = setting("temperature", temperature, 1, lambda t: 0 <= t < math.inf, "0 or more")
    count = as_int("top_k", suggested.get("top_k", 0) if top_k is None else top_k, 0)
    mass = setting("top_p", top_p, 1, lambda p: 0 < p <= 1, "above 0 and at most 1")
    penalty = setting("repetition_penalty", penalty, 1, lambda r: 0 < r < math.inf, "above 0")
    return Sampling(
        key if heat else None,
        heat,
        count or None,
        None if mass == 1 else mass,
        None if penalty == 1 else penalty,
    )


def _on_device(tokens: Tokens) -> NDArray:
    return wrap(jax.device_put(tokens))
