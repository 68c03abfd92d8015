"""`generate` and `stream`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jnd._core.array import ArrayLike, NDArray, wrap
from jnd.models._generation import beams
from jnd.models._generation.loop import Step, steps_of
from jnd.models._generation.prompts import Prompts, prompts_of, stacked
from jnd.models._generation.rows import Kept, Rows
from jnd.models._generation.settings import Decoding, decoding_of, merged
from jnd.models._generation.stopping import Stopping
from jnd.models._inputs.texts import padded_length

Inputs = ArrayLike | Sequence[Any] | Mapping[str, Any]
Rule = Callable[[NDArray, NDArray, NDArray], ArrayLike]


class Generation(NamedTuple):
    """What `generate` and `stream` give with `details=True`.

    Attributes:
        ids: What they give without it.
        log_probs: For each new token, its log-probability under the model, before any rule or
            temperature. It is 0 after a row has stopped.
        cache: For `cache=` in a later call. It is None with beams, for an encoder-decoder or a
            model with no cache, and in all but the last step of `stream`.

    >>> def uniform(ids):
    ...     return jnd.zeros((*ids.shape, 4))
    >>> jnd.models.generate(uniform, [3], 2, details=True).log_probs.exp().tolist()
    [0.25, 0.25]
    """

    ids: Any
    log_probs: Any
    cache: Any


def generate(
    model: Any,
    ids: Inputs,
    max_new_tokens: int | None = None,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    num_beams: int | None = None,
    stop_tokens: int | Sequence[int] | None = None,
    stop_strings: str | Sequence[str] | None = None,
    rules: Sequence[Rule] = (),
    attention_mask: ArrayLike | None = None,
    cache: Any = None,
    details: bool = False,
    key: jax.Array | None = None,
    **settings: Any,
) -> Any:
    """Each prompt, followed by the tokens that the model writes after it.

    For an encoder-decoder, the prompt goes to the encoder, and the result is the decoder's tokens.
    A setting that is None is taken from the generation_config.json that came with the model, and is
    otherwise off. Without a key, the likeliest token is chosen each time.

    Args:
        model: A `LanguageModel`, a `T5`, a `Whisper`, or any causal model from ids `(N, T)` to
            logits `(N, T, V)`. Yours is far quicker if it also has `init_cache` and `decode`. A
            `max_length` attribute gives its most tokens, or is None.
        ids: The prompts: the dict from `model.tokenize`, an array `(N, T)` or `(T,)`, or a list of
            prompts of any lengths.
        max_new_tokens: The most tokens to add: 64, unless the model's settings give a limit.
        temperature: Divides the logits. 0 chooses the likeliest token, and needs no key.
        top_k: Sample among this many of the likeliest tokens. 0 is off.
        top_p: Then sample among the fewest whose probabilities add up to this.
        min_p: Then among those that are at least this times as likely as the likeliest.
        repetition_penalty: Above 1, it makes the tokens that a row already holds less likely.
        num_beams: Above 1, search with this many beams for the likeliest whole. It takes no key.
        stop_tokens: A row ends once it has written one of these. `()` never stops.
        stop_strings: A row also ends with the token that completes one of these texts.
        rules: Pure functions `(logits, tokens, lengths) -> logits`, applied before sampling. The
            logits are `(N, V)`. `tokens` is `(N, S)`, with -1 from each row's length on.
        attention_mask: For an array of padded prompts: 1 for a token and 0 for padding.
        cache: That of an earlier `Generation`. What the prompts share with its tokens is not read
            again. It is not changed, and one row serves any number of prompts.
        details: Whether to give a `Generation`, with log-probabilities and the cache.
        key: The source of randomness.
        **settings: Any other field of a generation_config.json, such as `no_repeat_ngram_size` or
            `length_penalty`. Here None turns one off.

    Returns:
        For an array or a dict, an array that is longer by the new tokens. A row that has stopped
        repeats its stop token until all have; that of an encoder-decoder is padded. For a list of
        prompts, a list of arrays of their own lengths.

    >>> config = jnd.models.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    >>> model = jnd.models.GPT2(config, key=jax.random.key(0))
    >>> ids = jnd.array([[3, 1, 4]])
    >>> jnd.models.generate(model, ids, 5, top_p=0.9, key=jax.random.key(1)).shape
    (1, 8)
    """
    named = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k}
    named |= {"top_p": top_p, "min_p": min_p, "repetition_penalty": repetition_penalty}
    given = _given(
        settings, named, num_beams=num_beams, eos_token_id=stop_tokens, stop_strings=stop_strings
    )
    run = _Run(model, ids, attention_mask, given, rules, cache, key)
    new, log_probs = run.whole(details)
    prompts = run.prompts
    if prompts.padded is None:
        rows = [np.array([*a, *b], np.int32) for a, b in zip(prompts.rows, new, strict=True)]
        found: Any = rows, [np.array(row, np.float32) for row in log_probs]
    else:
        most = max(map(len, new))
        full = [row + [run.fill(row[-1])] * (most - len(row)) if row else row for row in new]
        whole = np.concatenate([prompts.padded, np.array(full, np.int32)], 1)
        found = whole, np.array([row + [0] * (most - len(row)) for row in log_probs], np.float32)
        found = (found[0][0], found[1][0]) if prompts.is_single and len(full) == 1 else found
    found = jax.tree.map(wrap, jax.device_put(found if details else found[0]))
    return Generation(found[0], found[1], run.kept()) if details else found


def stream(
    model: Any,
    ids: Inputs,
    max_new_tokens: int | None = None,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    stop_tokens: int | Sequence[int] | None = None,
    stop_strings: str | Sequence[str] | None = None,
    rules: Sequence[Rule] = (),
    attention_mask: ArrayLike | None = None,
    cache: Any = None,
    details: bool = False,
    key: jax.Array | None = None,
    **settings: Any,
) -> Iterator[Any]:
    """The new tokens of `generate`, one step at a time as they are made. It has no beams.

    Args:
        model: As in `generate`.
        ids: The prompts, as in `generate`.
        max_new_tokens: The most steps.
        temperature: Divides the logits. 0 chooses the likeliest token, and needs no key.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Then sample among the fewest whose probabilities add up to this.
        min_p: Then among those that are at least this times as likely as the likeliest.
        repetition_penalty: Above 1, it makes the tokens that a row already holds less likely.
        stop_tokens: A row repeats one of these once it has written it, until all rows have.
        stop_strings: A row also ends with the token that completes one of these texts.
        rules: Pure functions `(logits, tokens, lengths) -> logits`, as in `generate`.
        attention_mask: For an array of padded prompts: 1 for a token and 0 for padding.
        cache: That of an earlier `Generation`.
        details: Whether each step is a `Generation`. The last one has the cache.
        key: The source of randomness.
        **settings: Any other field of a generation_config.json.

    Yields:
        NumPy arrays of shape `(N,)`.

    >>> def count_on(ids):
    ...     return F.one_hot((ids + 1) % 10, 10).astype(jnd.float32)
    >>> [int(tokens[0]) for tokens in jnd.models.stream(count_on, [[4, 5]], stop_tokens=9)]
    [6, 7, 8, 9]
    """
    named = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k}
    named |= {"top_p": top_p, "min_p": min_p, "repetition_penalty": repetition_penalty}
    given = _given(settings, named, eos_token_id=stop_tokens, stop_strings=stop_strings)
    run = _Run(model, ids, attention_mask, given, rules, cache, key)
    if run.decoding.beams > 1:
        raise ValueError("beams settle only at the end: use generate, or pass num_beams=1")

    def each() -> Iterator[Any]:
        tokens = np.zeros(len(run.prompts.rows), np.int32)
        for step in run.steps(details):
            tokens = np.where(
                step.is_live, step.tokens, list(map(run.fill, tokens.tolist()))
            ).astype(np.int32)
            if details:
                log_probs = np.where(step.is_live, step.log_probs, 0)
                yield Generation(tokens.copy(), log_probs, run.kept() if step.is_last else None)
            else:
                yield tokens.copy()

    return each()


def _given(settings: dict[str, Any], named: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    return settings | {name: x for name, x in {**named, **more}.items() if x is not None}


class _Run:
    """One call, with its arguments checked."""

    def __init__(
        self,
        model: Any,
        ids: Inputs,
        mask: ArrayLike | None,
        given: dict[str, Any],
        rules: Sequence[Rule],
        cache: Any,
        key: jax.Array | None,
    ) -> None:
        _check_call(model, (ids, mask, key), rules, cache)
        settings = merged(model, given) | {"rules": list(rules)}
        prompts = prompts_of(model, ids, mask, settings)
        own = settings.pop("rules")
        decoding = decoding_of(model, settings, given, prompts.rows, key)
        if cache is not None and (prompts.encoded or not hasattr(model, "init_cache")):
            raise ValueError("cache= is for a model that has a cache and no encoder")
        self._model, self._cache, self._stopping = model, cache, Stopping(model, decoding)
        self._rows: Rows | None = None
        # Samples are rows of their own from the start. Beams share their prompt.
        self._start = _repeated(prompts, decoding.copies) if decoding.beams == 1 else prompts
        self.prompts = _repeated(prompts._replace(encoded=()), decoding.copies)
        rules_of_call: dict[str, Any] = {"own": own} if own else {}
        if any(name.startswith("encoder_") for name in decoding.rules):
            if (source := self._start.source) is None:
                raise ValueError("the settings that begin with encoder_ need a prompt of tokens")
            ids = stacked(source, padded_length(max(map(len, source)), None))
            rules_of_call["source"] = jax.device_put(ids.repeat(decoding.beams, 0))
        self.decoding: Decoding = dataclasses.replace(
            decoding, rules=decoding.rules | rules_of_call
        )

    def steps(self, details: bool, is_streamed: bool = True) -> Iterator[Step]:
        """The steps without beams."""
        if self.decoding.steps:
            yield from steps_of(
                self._begin(), self._start.rows, self.decoding, self._stopping, details, is_streamed
            )

    def whole(self, details: bool) -> tuple[list[list[int]], list[list[float]]]:
        """Each row's new tokens, and their log-probabilities if those are asked for."""
        if self.decoding.beams > 1 and self.decoding.steps:
            found = beams.search(self._begin(), self._start.rows, self.decoding, self._stopping)
            return [x.tokens[-len(x.log_probs) :] for x in found], [x.log_probs for x in found]
        tokens: list[list[int]] = [[] for _ in self.prompts.rows]
        log_probs: list[list[float]] = [[] for _ in tokens]
        for step in self.steps(details, is_streamed=False):
            for i in np.flatnonzero(step.is_live):
                tokens[i].append(step.tokens[i])
                log_probs[i].append(step.log_probs[i] if details else 0)
        return tokens, log_probs

    def fill(self, last: int) -> int:
        """The token after `last` in a row that has stopped."""
        pad, stops = self.decoding.fill, self.decoding.stops
        if last in stops and not (self._start.encoded and pad is not None):
            return last
        return pad if pad is not None and pad >= 0 else stops[0] if stops else last

    def kept(self) -> Kept | None:
        """The cache for a later call."""
        if self._rows is None:
            kept: Kept | None = self._cache
            return kept
        return self._rows.kept() if self.decoding.beams == 1 else None

    def _begin(self) -> Rows:
        start, width = self._start, self.decoding.beams
        self._rows = Rows(
            self._model, start.rows, self.decoding.steps, start.encoded, self._cache, width
        )
        return self._rows


def _check_call(model: Any, arrays: Any, rules: Sequence[Rule], cache: Any) -> None:
    if not callable(model):
        raise TypeError(f"the model comes first, as from models.pretrained, got {model!r:.60}")
    config = getattr(model, "config", None)
    if getattr(config, "_heads", None) and getattr(config, "head", None) != "lm":
        hint = ': load it with head="lm"' if hasattr(model, "decode") else ""
        raise TypeError(
            f"this {type(model).__name__} does not predict the next token, so cannot generate{hint}"
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((model, arrays))):
        raise TypeError(
            "generate compiles its own steps: call it outside jit, vmap and grad. For several "
            "samples of one prompt, repeat it along the batch"
        )
    if not isinstance(rules, Sequence) or not all(map(callable, rules)):
        raise TypeError(f"rules must be a list of functions, got {rules!r:.60}")
    if not isinstance(cache, Kept | None):
        raise TypeError("cache= takes generate(..., details=True).cache of an earlier call")


def _repeated(prompts: Prompts, count: int) -> Prompts:
    """Each row `count` times over."""
    if count == 1:
        return prompts
    rows, source = (
        x and [row for row in x for _ in range(count)] for x in (prompts.rows, prompts.source)
    )
    padded, encoded = jax.tree.map(lambda x: x.repeat(count, 0), (prompts.padded, prompts.encoded))
    return Prompts(rows or [], padded, prompts.is_single, source, encoded)
