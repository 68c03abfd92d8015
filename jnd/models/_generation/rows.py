"""The sequences that are being written, and the compiled steps of the model over them.

Each row's tokens start at position 0 of a buffer, so rows of unequal length need no mask: a causal
model never looks at what lies further on. The buffer has one of a few sizes, and grows when full.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jnd import nn
from jnd._core.array import raw, wrap
from jnd._core.faults import check_fault, first_fault
from jnd._core.programs import Program
from jnd.models._generation import caches

Tokens = npt.NDArray[np.int32]

EMPTY = -1
# Each size is compiled, so one with a cache has room for a usual reply, and grows in long strides.
_ROOM, _STRIDE = 256, 4
# Without a cache every step runs the whole buffer, and with beams it copies the whole cache.
_LITTLE_ROOM = 64
# A prompt is read in pieces of 1/`_PIECES` of the buffer, up to `_LONGEST_PIECE` tokens.
_PIECES, _LONGEST_PIECE = 8, 512


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Kept:
    """A model's cache, with the tokens that it has read and the weights that made it."""

    cache: Any
    size: int
    tokens: list[Tokens]
    weights: tuple[list[Any], Any]


class Rows:
    """Prompts, and what is added to them.

    Attributes:
        tokens: `(N, size)`, with `EMPTY` after the end of each row.
        last: `(N,)`: the position of each row's last token, which the model has yet to read.
    """

    _flat: caches.Flat
    _axes: caches.Axes | None

    def __init__(
        self,
        model: Any,
        prompts: list[Tokens],
        steps: int,
        encoded: tuple[Any, ...] = (),
        kept: Kept | None = None,
        beams: int = 1,
    ) -> None:
        self.model, self._encoded, self._faults = model, encoded, list[jax.Array]()
        self._is_cached = hasattr(model, "init_cache") and hasattr(model, "decode")
        self._room = _ROOM if self._is_cached and beams == 1 else _LITTLE_ROOM
        self._longest = max(map(len, prompts))
        self._largest = self._largest_size(steps)
        self._logits = Program(_logits, model, donate=2)
        size = min(
            _rounded(self._longest + self._room * self._is_cached, self._room), self._largest
        )
        self._start(prompts, size if kept is None else max(size, kept.size), kept)
        if beams > 1:
            self.rearrange(np.arange(len(prompts), dtype=np.int32).repeat(beams))
            if not getattr(model, "_shares_encoding", False):
                self._encoded = jax.tree.map(lambda x: x.repeat(beams, 0), encoded)

    def logits(self) -> Any:
        """Those of each row's next token, `(N, V)`. The caller then has to `advance`."""
        self.make_room(1)
        logits, self._flat, fault = self._logits(self.tokens, self.last, self._flat, *self._encoded)
        self._faults.append(fault)
        return logits

    @property
    def has_slots(self) -> bool:
        """Whether the cache is made of jnd's own."""
        return self._is_cached and caches.has_slots(self._cache)

    def make_room(self, steps: int) -> int:
        """Grow if need be. It gives how many of these steps can then be taken, at least one."""
        if self._longest >= self.tokens.shape[1] < self._largest:
            self._grow()
        size = self.tokens.shape[1]
        return min(steps, size - self._longest) if size < self._largest else steps

    def extend(self, run: Program, count: int, *more: Any) -> tuple[Any, list[jax.Array]]:
        """Have a program take `count` steps. It gives that one's own result, and the faults."""
        state = self.tokens, self.last, self._flat, self._encoded
        result, tokens, last, self._flat, fault = run(np.int32(count), *state, *more)
        self._faults.append(fault)
        return result, self.advance(tokens, last, count)

    def advance(self, tokens: jax.Array, last: jax.Array, count: int = 1) -> list[jax.Array]:
        """Take rows that are longer by `count` tokens. It gives the faults since the last time."""
        self.tokens, self.last, self._longest = tokens, last, self._longest + count
        faults, self._faults = self._faults, []
        return faults

    def rearrange(self, rows: Tokens) -> None:
        """Keep these rows, in this order."""
        axes = self._row_axes() if self._is_cached else ()
        state = self.tokens, self.last, self._flat
        self.tokens, self.last, self._flat = caches.taken(state, rows, (0, 0, *axes))

    def kept(self) -> Kept | None:
        """What a later call can go on from."""
        if not self._is_cached or self._encoded:
            return None
        read = [row[:-1] for row in self._on_host()]
        return Kept(self._cache, self.tokens.shape[1], read, jax.tree.flatten(self.model))

    @property
    def _cache(self) -> Any:
        return self._flat.whole()

    @_cache.setter
    def _cache(self, cache: Any) -> None:
        self._flat = caches.flat(cache)

    def _largest_size(self, steps: int) -> int:
        needed, most = self._longest + steps - 1, getattr(self.model, "max_length", None)
        if most is not None and needed > most:
            raise ValueError(
                f"the model has positions for {most} tokens, so after a prompt of {self._longest} "
                f"max_new_tokens can be at most {max(most - self._longest + 1, 0)}, got {steps}"
            )
        if not self._is_cached and not hasattr(self.model, "max_length"):
            return needed  # The model states no limit, so padding might exceed its length.
        size = _rounded(needed, self._room)
        return size if most is None else min(size, int(most))

    def _start(self, prompts: list[Tokens], size: int, kept: Kept | None) -> None:
        ends = np.array([len(prompt) - 1 for prompt in prompts], np.int32)
        buffer = np.full((len(prompts), size), EMPTY, np.int32)
        buffer[np.arange(size) <= ends[:, None]] = np.concatenate(prompts)
        self.tokens, self.last = jax.device_put((buffer, ends))
        self._cache, self._axes = None, None
        if not self._is_cached:
            return
        known = None if kept is None else self._resume(kept, prompts)
        if known is None:
            self._cache, known = self.model.init_cache(len(prompts), size), np.zeros_like(ends)
            if not caches.has_slots(self._cache):  # A step reuses its memory, so it must own it.
                self._cache = jax.tree.map(jnp.copy, self._cache)
        self._read(buffer, known, ends)

    def _resume(self, kept: Kept, prompts: list[Tokens]) -> Tokens | None:
        """Take a copy of a cache, if it can serve. It gives how many tokens of each row it has."""
        (weights, tree), size = jax.tree.flatten(self.model), self.tokens.shape[1]
        if tree != kept.weights[1] or list(map(id, weights)) != list(map(id, kept.weights[0])):
            raise ValueError("cache= was made by another model, or by this one with other weights")
        if len(kept.tokens) not in (1, len(prompts)):
            raise ValueError(
                f"cache= has {len(kept.tokens)} rows, and there are {len(prompts)} prompts"
            )
        rows = np.arange(len(prompts), dtype=np.int32) % len(kept.tokens)
        held = np.array([len(kept.tokens[i]) for i in rows])
        known = np.array([_shared(kept.tokens[i], prompts[n][:-1]) for n, i in enumerate(rows)])
        if caches.has_slots(kept.cache):
            windows = [x.window for x in caches.parts(kept.cache) if isinstance(x, nn.WindowCache)]
            if windows and ((known < held - 1) & (held > min(windows))).any():
                return None
        elif (known < held).any() or not self._is_of_one_size(kept.size, size):
            return None
        self._cache = kept.cache
        self._cache = caches.taken(kept.cache, rows, self._row_axes())
        if size > kept.size and caches.has_slots(kept.cache):
            self._cache = caches.filled(self.model.init_cache(len(rows), size), self._cache)
        return known.astype(np.int32)

    def _read(self, buffer: Tokens, known: Tokens, ends: Tokens) -> None:
        """Put each row's tokens from `known` up to `ends` into the cache."""
        piece = min(max(buffer.shape[1] // _PIECES, 1), _LONGEST_PIECE)
        has_slots = caches.has_slots(self._cache)
        read = Program(_read, self.model, donate=2)
        while (left := ends - known).any():
            # With slots, a row that has ended writes its last token again. A state must not see it.
            if has_slots or left.min() >= piece:
                at = np.minimum(known[:, None] + np.arange(piece, dtype=np.int32), ends[:, None])
                ids = np.take_along_axis(buffer, at, 1)
                self._cache, fault = read(ids, at, self._cache, *self._encoded)
                known = np.minimum(known + piece, ends)
            else:
                is_even = left.all()
                before = None if is_even else jax.tree.map(jnp.copy, self._cache)
                at = jax.device_put(known)
                _, self._flat, fault = self._logits(self.tokens, at, self._flat, *self._encoded)
                if not is_even:
                    self._cache = caches.where(
                        jnp.asarray(left > 0), self._cache, before, self._row_axes()
                    )
                known = np.minimum(known + 1, ends)
            self._faults.append(fault)

    def _grow(self) -> None:
        batch, old = self.tokens.shape
        size = min(old * (_STRIDE if self._is_cached else 2), self._largest)
        if self._is_cached and caches.has_slots(self._cache):
            self._cache = caches.filled(self.model.init_cache(batch, size), self._cache)
        elif self._is_cached and not self._is_of_one_size(old, size):
            return self._start(self._on_host(), size, None)  # Only the model knows its layout.
        self.tokens = jnp.pad(self.tokens, ((0, 0), (0, size - old)), constant_values=EMPTY)
        return None

    def _row_axes(self) -> caches.Axes:
        if self._axes is None:
            self._axes = caches.row_axes(self.model, self._cache, self.tokens.shape[1])
        return self._axes

    def _is_of_one_size(self, a: int, b: int) -> bool:
        return a == b or caches.shapes(self.model, 1, a) == caches.shapes(self.model, 1, b)

    def _on_host(self) -> list[Tokens]:
        tokens = np.pad(self.tokens, ((0, 0), (0, 1)))  # The very last token may have had no room.
        return [row[: last + 1] for row, last in zip(tokens, np.asarray(self.last), strict=True)]


def check(faults: list[jax.Array], is_nan: Any, step: int) -> None:
    """Raise for what went wrong in a step, counted from 0."""
    for fault in faults:
        check_fault(fault)
    if np.any(is_nan):
        raise FloatingPointError(
            f"the model gave NaN for new token {step + 1} of row {np.argmax(is_nan)}, or the rules "
            "left no token. Its weights may hold NaN, or overflow float16"
        )


def _rounded(size: int, least: int) -> int:
    return max(1 << (size - 1).bit_length(), least)


def _shared(a: Tokens, b: Tokens) -> int:
    """The length of the start that two rows have in common."""
    return int(np.cumprod(a[: len(b)] == b[: len(a)]).sum())


def _read(model: Any, ids: jax.Array, positions: jax.Array, cache: Any, *encoded: Any) -> Any:
    """The cache with these tokens in it, and any fault."""
    return model.decode(wrap(ids), wrap(positions), cache, *encoded)[1], first_fault()


def _logits(model: Any, *state: Any) -> Any:
    return *next_logits(model, *state), first_fault()


def next_logits(
    model: Any, buffer: jax.Array, last: jax.Array, flat: caches.Flat, *encoded: Any
) -> Any:
    """The logits of the token after position `last` of each row, and the cache."""
    rows, cache = jnp.arange(len(buffer)), flat.whole()
    if is_cached := cache is not None:
        ids = buffer[rows, last][:, None]
        output, cache = model.decode(wrap(ids), wrap(last[:, None]), cache, *encoded)
    else:
        ids = jnp.where(buffer == EMPTY, buffer[:, :1], buffer)
        output = model(wrap(ids))
    if isinstance(output, Mapping) and "logits" in output:  # As transformers' models give them.
        output = output["logits"]
    shape = getattr(output, "shape", None)
    if shape is None or len(shape) != 3 or shape[:2] != ids.shape:
        raise ValueError(
            f"for ids of shape {ids.shape} the model must give logits (N, T, vocabulary), "
            f"got {type(output).__name__ if shape is None else shape}"
        )
    return raw(output)[rows, 0 if is_cached else last], caches.flat(cache)
