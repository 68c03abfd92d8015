"""How Whisper's decoder is told the language and the task, and how it marks time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import NDArray, raw
from jnd.models._generation.rows import Rows, Tokens
from jnd.models._inputs.languages import language_token

OWN_SETTINGS = (
    "language",
    "task",
    "return_timestamps",
    "lang_to_id",
    "task_to_id",
    "is_multilingual",
    "forced_decoder_ids",
    "no_timestamps_token_id",
    "max_initial_timestamp_index",
    "prev_sot_token_id",
    "alignment_heads",
)


def first_tokens(model: Any, settings: dict[str, Any], encoded: Any, given: Any) -> Tokens:
    """The decoder's prompt for each sound. This takes `OWN_SETTINGS` out of `settings`."""
    own = {name: settings.pop(name) for name in OWN_SETTINGS if name in settings}
    untimed, is_timed = own.get("no_timestamps_token_id"), own.get("return_timestamps")
    if given is None:
        given = _language_and_task(model, own, settings["decoder_start_token_id"], encoded)
        if untimed is not None and not is_timed:
            given = np.pad(given, ((0, 0), (0, 1)), constant_values=untimed)
    if is_timed:
        if untimed is None or "eos_token_id" not in settings:
            raise ValueError("timestamps need no_timestamps_token_id in generation_config.json")
        end, latest = int(np.min(settings["eos_token_id"])), own.get("max_initial_timestamp_index")
        rule = functools.partial(_timestamps, given.shape[1], end, untimed + 1, latest)
        settings["rules"] = [rule, *settings["rules"]]
    return np.asarray(given, np.int32)


def _language_and_task(model: Any, own: dict[str, Any], start: int, encoded: Any) -> Tokens:
    languages, tasks = own.get("lang_to_id") or {}, own.get("task_to_id") or {}
    language, task = own.get("language"), own.get("task")
    older = own.get("forced_decoder_ids") or () if language is None and task is None else ()
    forced = [token for _, token in sorted(older) if token != own.get("no_timestamps_token_id", -1)]
    if not languages or own.get("is_multilingual") is False:
        if language_token(language or "en") != "<|en|>" or task not in (None, "transcribe"):
            raise ValueError("this model only transcribes English: leave out language= and task=")
        return np.array([[start, *(token for token in forced if token is not None)]], np.int32)
    if task is not None and task not in tasks:
        raise ValueError(f"task must be one of {sorted(tasks)}, got {task!r}")
    spoken = forced[0] if forced else None
    if language is not None and (spoken := languages.get(language_token(language))) is None:
        codes = " ".join(sorted(name.strip("<|>") for name in languages))
        raise ValueError(f"language must be one of the codes {codes}, got {language!r}")
    rest = forced[1:] or ([tasks[task or "transcribe"]] if tasks else [])
    found = (
        [spoken]
        if spoken is not None
        else _detected(model, start, encoded, sorted(languages.values()))
    )
    return np.array([[start, each, *rest] for each in found], np.int32)


def _detected(model: Any, start: int, encoded: Any, languages: list[int]) -> list[int]:
    """The likeliest token of a language after the first token."""
    prompts = [np.array([start], np.int32)] * len(jax.tree.leaves(encoded)[0])
    # With room for a whole text, this is the step that goes on to write it, and is compiled once.
    logits = np.asarray(Rows(model, prompts, model.max_length, (encoded,)).logits(), np.float32)
    return [languages[i] for i in logits[:, languages].argmax(1)]


def _timestamps(
    begin: int,
    end: int,
    first: int,
    latest: int | None,
    logits: NDArray,
    tokens: NDArray,
    lengths: NDArray,
) -> jax.Array:
    """A rule: text starts after a timestamp, they come in pairs, and they never go back.

    `begin` is the prompt's length, `end` the token that ends a text, and `first` the timestamp 0.
    """
    scores, written, count = raw(logits), raw(tokens), raw(lengths)[:, None]
    ids = jnp.arange(scores.shape[1])[None]
    is_time = ids >= first
    last, before = (jnp.take_along_axis(written, (count - i).clip(0), 1) >= first for i in (1, 2))
    last, before = last & (count > begin), before | (count < begin + 2)
    is_open = last & ~before  # A text has ended, and the next may start at the same time.
    time = jnp.where(jnp.arange(written.shape[1])[None] >= begin, written, 0).max(1, keepdims=True)
    banned = (ids == first - 1) | (last & before & is_time) | (is_open & (ids < end))
    banned |= is_time & (ids + is_open <= time)
    too_late = False if latest is None else ids > first + latest
    scores = jnp.where(banned | ((count == begin) & (~is_time | too_late)), -jnp.inf, scores)
    # A timestamp is written if all of them together are likelier than any one word.
    is_due = jax.nn.logsumexp(scores[:, first:], 1) > scores[:, :first].max(1)
    return jnp.where(is_due[:, None] & ~is_time, -jnp.inf, scores)
