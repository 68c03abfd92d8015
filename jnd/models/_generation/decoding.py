"""The compiled steps of generation.

Each row's tokens start at position 0 of a buffer, so rows of unequal length need no mask: a causal
model never looks at what lies further on. Lengths are rounded up, so that few shapes are compiled.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jnd._core.array import raw, wrap
from jnd._core.faults import check_fault, first_fault
from jnd._core.programs import Program
from jnd.models._generation.sampling import Sampling, choose

Tokens = npt.NDArray[np.int32]

_SHORTEST_CACHE, _SHORTEST_BUFFER = 256, 64
# A prompt is read in pieces of 1/`_PIECES` of the token buffer, up to `_LONGEST_PIECE` tokens.
_PIECES, _LONGEST_PIECE = 8, 512


def decode(model: Any, prompts: list[Tokens], steps: int, how: Sampling) -> Iterator[Tokens]:
    """The next token of every row, `steps` times."""
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    cached = hasattr(model, "init_cache") and hasattr(model, "decode")
    size = _buffer_size(model, int(lengths.max()), steps, cached)
    buffer = np.stack([np.pad(prompt, (0, size - len(prompt)), "edge") for prompt in prompts])
    read, logits_of = Program(_read, model, donate=2), Program(_logits, model, donate=2)
    faults = []
    cache = model.init_cache(len(prompts), size) if cached else None
    if cached:
        # The last token of each prompt is left for the first step. Padding is put in its place.
        piece = min(max(size // _PIECES, 1), _LONGEST_PIECE)
        for start in range(0, lengths.max() - 1, piece):
            positions = np.minimum(
                np.arange(start, start + piece, dtype=np.int32), lengths[:, None] - 1
            )
            cache, fault = read(np.take_along_axis(buffer, positions, 1), positions, cache)
            faults.append(fault)
    state: Any = jax.device_put((buffer, lengths - 1))
    pending = None
    for step in range(steps + 1):
        # A step is begun before the last one's result is awaited, so that the device never idles.
        ready = pending
        if step < steps:
            logits, cache, fault = logits_of(*state, cache)
            tokens, state = _advance(logits, *state, step, how)
            pending, faults = (tokens, [*faults, fault]), []
        if ready is not None:
            yield _checked(*ready, step)


def _buffer_size(model: Any, longest: int, steps: int, cached: bool) -> int:
    needed, most = longest + steps - 1, getattr(model, "max_length", None)
    if most is not None and needed > most:
        raise ValueError(
            f"the model has positions for {most} tokens, so after a prompt of {longest} "
            f"max_new_tokens can be at most {max(most - longest + 1, 0)}, got {steps}"
        )
    if not cached and not hasattr(model, "max_length"):
        return needed  # The model states no limit, so padding might exceed its length.
    size = max(1 << (needed - 1).bit_length(), _SHORTEST_CACHE if cached else _SHORTEST_BUFFER)
    return size if most is None else min(size, int(most))


def _read(model: Any, ids: jax.Array, positions: jax.Array, cache: Any) -> tuple[Any, jax.Array]:
    """The cache with these tokens in it, and any fault."""
    return model.decode(wrap(ids), wrap(positions), cache)[1], first_fault()


def _logits(
    model: Any, buffer: jax.Array, last: jax.Array, cache: Any
) -> tuple[jax.Array, Any, jax.Array]:
    """The logits of the token after position `last` of each row, the cache, and any fault."""
    rows = jnp.arange(len(buffer))
    if cache is None:
        ids, output = buffer, model(wrap(buffer))
    else:
        ids = buffer[rows, last][:, None]
        output, cache = model.decode(wrap(ids), wrap(last[:, None]), cache)
    if isinstance(output, Mapping) and "logits" in output:  # As transformers' models give them.
        output = output["logits"]
    shape = getattr(output, "shape", None)
    if shape is None or len(shape) != 3 or shape[:2] != ids.shape:
        raise ValueError(
            f"for ids of shape {ids.shape} the model must give logits (N, T, vocabulary), "
            f"got {type(output).__name__ if shape is None else shape}"
        )
    return raw(output)[rows, last if cache is None else 0], cache, first_fault()


@jax.jit
def _advance(
    logits: jax.Array, buffer: jax.Array, last: jax.Array, step: jax.Array, how: Sampling
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    rows = jnp.arange(len(buffer))
    # The buffer's padding repeats a token of the prompt, so it marks nothing new.
    seen = jnp.zeros(logits.shape, bool).at[rows[:, None], buffer].set(True)
    tokens = choose(logits, seen, step, how).astype(buffer.dtype)
    buffer = buffer.at[rows, last + 1].set(tokens, mode="drop")
    return jnp.where(jnp.isnan(logits).any(1), -1, tokens), (buffer, last + 1)


def _checked(chosen: jax.Array, faults: list[jax.Array], step: int) -> Tokens:
    for fault in faults:
        check_fault(fault)
    if ((tokens := np.asarray(chosen)) < 0).any():
        raise FloatingPointError(
            f"the model gave NaN for new token {step} of row {tokens.argmin()}. Its weights may "
            "hold NaN, or overflow float16"
        )
    return tokens
