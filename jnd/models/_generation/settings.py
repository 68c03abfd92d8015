"""The settings of `generate`, from its arguments and a generation_config.json, checked."""

import dataclasses
import difflib
import math
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jnd._core.bounds import check_concrete
from jnd._core.errors import as_int
from jnd.models._generation.rows import Tokens
from jnd.models._generation.rules import ANY
from jnd.models._hub.files import GENERATION_FILE, Files

_POSITIVE = (lambda x: 0 < x < math.inf), "above 0"
_SHARE = (lambda x: 0 <= x <= 1), "from 0 to 1"
# For each number, its value when off, and a test of it with its wording.
_NUMBERS: dict[str, tuple[float, Callable[[Any], bool], str]] = {
    "temperature": (1, lambda x: 0 <= x < math.inf, "0 or more"),
    "top_p": (1, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "typical_p": (1, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (0, *_SHARE),
    "epsilon_cutoff": (0, *_SHARE),
    "eta_cutoff": (0, *_SHARE),
    "repetition_penalty": (1, *_POSITIVE),
    "encoder_repetition_penalty": (1, *_POSITIVE),
    "length_penalty": (1, math.isfinite, "a finite number"),
    "max_time": (math.inf, lambda x: x > 0, "above 0"),
}
_SAMPLING = ("top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
_LISTS = ("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id")
_SIZES = ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size")
_FLAGS = ("remove_invalid_values", "renormalize_logits")
_OTHERS = (
    "max_length max_new_tokens min_length min_new_tokens num_beams num_return_sequences do_sample "
    "early_stopping stop_strings bad_words_ids sequence_bias exponential_decay_length_penalty "
    "eos_token_id pad_token_id bos_token_id decoder_start_token_id"
)
_APPLIED = {*_NUMBERS, *_SAMPLING, *_LISTS, *_SIZES, *_FLAGS, *_OTHERS.split()}
# What is off at 1, where all else is off when it is empty.
_OFF_AT_ONE = ("guidance_scale", "num_beam_groups")
# Fields that choose among ways to make the same tokens, or say what else to return.
_INERT = re.compile(
    r"_.*|.*_version|.*cache.*|output_\w+|return_dict\w*|.*compile.*|\w*assistant\w*|use_mtp|"
    r"\w+_token_id|"
    r"prompt_lookup_num_tokens|max_matching_ngram_size|target_lookbehind|speculation_type|"
    r"prefill_chunk_size|low_memory|continuous_batching_config|attn_implementation|trust_remote_code"
)


@dataclasses.dataclass(frozen=True)
class Decoding:
    """What a call of `generate` is to do. `rules` is for `rules.py`, and the rest for the host."""

    steps: int
    stops: list[int]
    fill: int | None
    stop_strings: list[str]
    beams: int
    copies: int
    length_penalty: float
    early_stopping: bool | str
    seconds: float
    rules: dict[str, Any]


def merged(model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The model's settings, with those that were `given` in their place. None is off."""
    files, config = getattr(model, "_files", None), getattr(model, "config", None)
    own = files.settings(GENERATION_FILE) if isinstance(files, Files) else {}
    if not own and isinstance(files, Files):
        own = {"eos_token_id": getattr(config, "eos_token_id", None)}
    if "max_length" in given:
        own = own | {"max_new_tokens": None}
    return {name: value for name, value in (own | dict(given)).items() if value is not None}


def decoding_of(
    model: Any,
    settings: Mapping[str, Any],
    given: Mapping[str, Any],
    prompts: list[Tokens],
    key: jax.Array | None,
) -> Decoding:
    """What to do for these `settings`, of which some were `given` by the caller."""
    _refuse_others(settings, given, is_sampling=key is not None)
    number = {name: _number(name, settings.get(name, off)) for name, (off, *_) in _NUMBERS.items()}
    number["top_k"] = as_int("top_k", settings.get("top_k", 0), 0)
    beams = as_int("num_beams", settings.get("num_beams", 1), 1)
    copies = as_int("num_return_sequences", settings.get("num_return_sequences", 1), 1)
    _check_key(key, given, beams)
    is_sampling = key is not None and number["temperature"] > 0 and given.get("do_sample", True)
    if copies > beams and not is_sampling:
        raise ValueError(f"num_return_sequences={copies} needs key=, or that many num_beams")
    if (early := settings.get("early_stopping", False)) not in (True, False, "never"):
        raise ValueError(f'early_stopping must be True, False or "never", got {early!r}')
    steps, stops = (
        _steps(model, settings, prompts),
        _tokens("stop_tokens", settings.get("eos_token_id", ())),
    )
    rules = _rules(model, settings, number, stops, steps)
    if is_sampling:
        rules |= {"key": key, "temperature": np.float32(number["temperature"])}
        on = [name for name in _SAMPLING if number[name] != _NUMBERS.get(name, (0,))[0]]
        rules |= {name: np.float32(number[name]) for name in on}
    # All but sizes are to be traced.
    rules = {k: x if k in _SIZES else jax.device_put(x) for k, x in rules.items()}
    strings = settings.get("stop_strings", [])
    strings = [strings] if isinstance(strings, str) else list(strings)
    if not all(isinstance(text, str) and text for text in strings):
        raise ValueError(f"stop_strings must be strings that are not empty, got {strings!r:.80}")
    fill = settings.get(
        "pad_token_id", getattr(getattr(model, "config", None), "pad_token_id", None)
    )
    times = number["length_penalty"], early, number["max_time"]
    return Decoding(steps, stops, fill, strings, beams, copies, *times, rules)


def _refuse_others(
    settings: Mapping[str, Any], given: Mapping[str, Any], is_sampling: bool
) -> None:
    for name, value in settings.items():
        is_off = not value or (name in _OFF_AT_ONE and value == 1)
        if name in _APPLIED:
            continue
        if name in given:
            near = difflib.get_close_matches(name, _APPLIED, 1)
            raise TypeError(
                f"generate has no setting {name!r}" + "".join(f": try {x!r}" for x in near)
            )
        if not (is_off or _INERT.fullmatch(name) or (name == "top_h" and not is_sampling)):
            raise ValueError(
                f"the model's generation_config.json has {name!r:.80}, which generate cannot "
                f"apply. To do without it, pass **{{{name!r:.80}: None}}"
            )


def _check_key(key: Any, given: Mapping[str, Any], beams: int) -> None:
    asks = given.get("temperature", any(given.get(name) for name in (*_SAMPLING, "do_sample")))
    if key is None and asks:
        raise ValueError("sampling needs key=jnd.random.key(seed). temperature=0 needs none")
    if key is not None and not isinstance(key, jax.Array):
        raise TypeError(f"key must come from jnd.random.key(seed), got key={key!r}")
    if key is not None and beams > 1:
        raise ValueError(
            f"beam search does not sample, so num_beams={beams} takes no key=. Leave out the key, "
            "or pass num_beams=1"
        )


def _steps(model: Any, settings: Mapping[str, Any], prompts: list[Tokens]) -> int:
    longest, most = max(map(len, prompts)), getattr(model, "max_length", None)
    if "max_new_tokens" in settings or "max_length" not in settings:
        return as_int("max_new_tokens", settings.get("max_new_tokens", 64), 0)
    if (total := as_int("max_length", settings["max_length"], 0)) <= longest:
        raise ValueError(
            f"the prompt has {longest} tokens, and max_length is {total}: pass max_new_tokens="
        )
    return min(total, most or total) - longest


def _rules(
    model: Any,
    settings: Mapping[str, Any],
    number: Mapping[str, float],
    stops: list[int],
    steps: int,
) -> dict[str, Any]:
    """Those that are on, and that hold with or without sampling."""
    vocabulary = getattr(getattr(model, "config", None), "vocab_size", 2**31)
    rules: dict[str, Any] = {name: np.True_ for name in _FLAGS if settings.get(name)}
    for name in ("repetition_penalty", "encoder_repetition_penalty"):
        rules |= {name: np.float32(number[name])} if number[name] != 1 else {}
    rules |= {name: as_int(name, settings[name], 0) for name in _SIZES if settings.get(name)}
    for name in _LISTS:
        if tokens := _tokens(name, settings.get(name, ())):
            # Files list tokens to suppress that a smaller table lacks, which does no harm.
            check_concrete(name, np.array(tokens), 0, vocabulary if "forced" in name else 2**31)
            rules[name] = np.array(tokens, np.int32)
    if "forced_eos_token_id" in rules:
        rules["last_step"] = np.int32(steps - 1)
    biases = settings.get("sequence_bias", ())
    words = [
        word
        for word in settings.get("bad_words_ids", ())
        if np.size(word) != 1 or np.ravel(word)[0] not in stops
    ]
    for name, pairs in {
        "sequence_bias": list(biases.items() if isinstance(biases, Mapping) else biases),
        "bad_words_ids": [(word, -math.inf) for word in words],
    }.items():
        rules |= {name: _patterns(name, pairs, vocabulary)} if pairs else {}
    of_stops: dict[str, Any] = {}
    if least := next((k for k in ("min_new_tokens", "min_length") if settings.get(k)), None):
        of_stops[least] = np.int32(as_int(least, settings[least], 0))
    if decay := settings.get("exponential_decay_length_penalty"):
        of_stops["exponential_decay_length_penalty"] = np.int32(decay[0]), np.float32(decay[1])
    return rules | of_stops | {"stops": np.array(stops, np.int32)} if stops and of_stops else rules


def _patterns(name: str, pairs: list[Any], vocabulary: int) -> tuple[Any, Any]:
    rows = [_tokens(name, tokens) for tokens, _ in pairs]
    if not all(rows):
        raise ValueError(f"{name} must hold lists of one or more token ids")
    check_concrete(name, np.concatenate(rows), 0, vocabulary)
    longest = max(map(len, rows))
    patterns = np.array([[ANY] * (longest - len(row)) + row for row in rows], np.int32)
    return patterns, np.array([bias for _, bias in pairs], np.float32)


def _number(name: str, value: Any) -> float:
    _, fits, wanted = _NUMBERS[name]
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not is_number or not fits(value):
        raise ValueError(f"{name} must be {wanted}, got {name}={value!r}")
    return float(value)


def _tokens(name: str, value: Any) -> list[int]:
    return [as_int(name, token, 0) for token in np.ravel(value).tolist()]
