"""Recurrent layers and their cells."""

from typing import Any

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._core.bounds import check_probability
from jnd._core.docstrings import documented
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_int, check_choice, check_rank
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context, key_if_training
from jnd.nn._base.layer import Layer
from jnd.nn.functional._recurrent import GATES, CellWeights, recurrence

_PLAIN = """
A step is `h = nonlinearity(W x + U h)`, where each product has a bias.
"""
_GRU = """
A step has the gates `r` and `z`, each a sigmoid of its own `W x + U h`, where each product has a
bias. It gives `h = (1 - z) * tanh(W x + r * (U h)) + z * h`.
"""
_LSTM = """
A step has the gates `i`, `f` and `o`, each a sigmoid of its own `W x + U h`, where each product has
a bias. It gives `c = f * c + i * tanh(W x + U h)` and `h = o * tanh(c)`. The state is `(h, c)`.
"""
_GATES = """
Args:
    input_size: The width of the input.
    hidden_size: The width of the state.
    bias: Whether the products have biases.
    nonlinearity: "tanh" or "relu".
"""
_STACK = """
Args:
    num_layers: How many layers, of which each reads the outputs of the one below.
    batch_first: Whether the batch is the first axis of the input and the output, not the second.
    dropout: The rate of dropout between the layers.
    bidirectional: Whether each layer also runs backwards, which doubles the output's width.
    proj_size: If above 0, each step's `h` is projected down to this width.

Inputs:
    input: `(L, N, input_size)`, `(N, L, input_size)` with `batch_first`, or `(L, input_size)`.
    hx: Optional: the first state, `(layers * directions, N, hidden_size)`. Zeros by default.
    lengths: Optional, by name: how many steps of each sequence are real, in place of torch's packed
        sequences. Later outputs are zeros, and the last state is the one at that step.

Returns:
    The top layer's output at every step, `(L, N, directions * hidden_size)` or with `N` first,
    and the last state of every layer.
"""
_CELL = """
Inputs:
    input: `(N, input_size)` or `(input_size,)`.
    hx: Optional: the state so far, `(N, hidden_size)`. Zeros by default.

Returns:
    The next state.
"""


class _Gates(Layer):
    """What layers and cells share: the weights of a cell, and the form of its state."""

    _kind: str
    hidden_size: int

    def _draw(
        self, suffix: str, inputs: int, bias: bool, proj: int, key: jax.Array, dtype: DTypeLike
    ) -> None:
        hidden = self.hidden_size
        rows = GATES[self._kind] * hidden
        shapes = [(rows, inputs), (rows, proj or hidden), (rows,), (rows,), (proj, hidden)]
        present = [True, True, bias, bias, proj > 0]
        for name, shape, wanted, own in zip(
            CellWeights._fields, shapes, present, fresh_weights.split(key, 5), strict=True
        ):
            if wanted:
                setattr(self, name + suffix, fresh_weights.uniform(own, shape, hidden, dtype))

    def _cell(self, suffix: str) -> CellWeights:
        return CellWeights(*(vars(self).get(name + suffix) for name in CellWeights._fields))  # type: ignore[arg-type]

    def _states(self, hx: Any, axis: Any) -> list[NDArray] | None:
        """The initial states as a list, with new axes at `axis`."""
        if hx is None:
            return None
        if self._kind == "lstm" and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError(f"hx must be the pair (h, c), got {type(hx).__name__}")
        return [wrap(jnp.expand_dims(raw(s), axis)) for s in (hx if self._kind == "lstm" else [hx])]

    def _result(self, states: tuple[NDArray, ...], axis: Any) -> Any:
        results = tuple(wrap(s.data.squeeze(axis)) for s in states)
        return results if self._kind == "lstm" else results[0]


class _Stack(_Gates):
    _proj_size = 0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        check_probability("dropout", dropout)
        self.input_size = as_int("input_size", input_size, 1)
        self.hidden_size = as_int("hidden_size", hidden_size, 1)
        self.num_layers = as_int("num_layers", num_layers, 1)
        self.batch_first = batch_first
        self.dropout = dropout
        self.bidirectional = bidirectional
        suffixes, directions = self._suffixes(), 1 + bidirectional
        for i, own in enumerate(fresh_weights.split(key, len(suffixes))):
            inputs = input_size if i < directions else directions * (self._proj_size or hidden_size)
            self._draw(suffixes[i], inputs, bias, self._proj_size, own, dtype)

    def __call__(
        self,
        x: ArrayLike,
        hx: Any = None,
        ctx: Context | None = None,
        *,
        lengths: ArrayLike | None = None,
    ) -> tuple[NDArray, Any]:
        given = raw(x)
        check_rank("input", given.shape, (2, 3))
        added = (1,) if given.ndim == 2 else ()
        order = (1, 0, 2) if self.batch_first and not added else (0, 1, 2)
        y, states = recurrence(
            self._kind,
            wrap(jnp.expand_dims(given, added).transpose(order)),
            self._states(hx, added),
            [self._cell(suffix) for suffix in self._suffixes()],
            self.bidirectional,
            lengths,
            self.dropout,
            key_if_training(ctx, needed=self.dropout > 0 and self.num_layers > 1),
        )
        return wrap(y.data.transpose(order).squeeze(added)), self._result(states, added)

    def _suffixes(self) -> list[str]:
        ways = ("", "_reverse")[: 1 + self.bidirectional]
        return [f"_l{layer}{way}" for layer in range(self.num_layers) for way in ways]


@documented(_GRU, _STACK, _GATES, fresh_weights.ARGUMENTS)
class GRU(_Stack):
    """Layers of gated recurrent units, run over a sequence.

    >>> layer = nn.GRU(3, 8, num_layers=2, batch_first=True, key=jax.random.key(0))
    >>> y, h = layer(jnd.zeros((4, 5, 3)))
    >>> y.shape, h.shape
    ((4, 5, 8), (2, 4, 8))
    """

    _kind = "gru"


@documented(_LSTM, _STACK, _GATES, fresh_weights.ARGUMENTS)
class LSTM(_Stack):
    """Layers of long short-term memory, run over a sequence.

    >>> layer = nn.LSTM(3, 8, num_layers=2, batch_first=True, key=jax.random.key(0))
    >>> y, (h, c) = layer(jnd.zeros((4, 5, 3)))
    >>> y.shape, h.shape
    ((4, 5, 8), (2, 4, 8))
    """

    _kind = "lstm"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        if as_int("proj_size", proj_size, 0) >= as_int("hidden_size", hidden_size, 1):
            raise ValueError(f"proj_size={proj_size} must be below hidden_size={hidden_size}")
        self._proj_size = proj_size
        options = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, *options, key=key, dtype=dtype)


@documented(_PLAIN, _STACK, _GATES, fresh_weights.ARGUMENTS)
class RNN(_Stack):
    """Layers of Elman's plain recurrence, run over a sequence.

    >>> layer = nn.RNN(3, 8, num_layers=2, batch_first=True, key=jax.random.key(0))
    >>> y, h = layer(jnd.zeros((4, 5, 3)))
    >>> y.shape, h.shape
    ((4, 5, 8), (2, 4, 8))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        check_choice("nonlinearity", nonlinearity, ("tanh", "relu"))
        self._kind = nonlinearity
        options = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, *options, key=key, dtype=dtype)


class _Cell(_Gates):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.input_size = fresh_weights.count("input_size", input_size)
        self.hidden_size = fresh_weights.count("hidden_size", hidden_size)
        self._draw("", input_size, bias, 0, key, dtype)

    def __call__(self, x: ArrayLike, hx: Any = None, ctx: Context | None = None) -> Any:
        given = raw(x)
        check_rank("input", given.shape, (1, 2))
        added = (0, 1)[: 3 - given.ndim]
        steps = wrap(jnp.expand_dims(given, added))
        _, states = recurrence(self._kind, steps, self._states(hx, added), [self._cell("")])
        return self._result(states, added)


@documented(_LSTM, _CELL, _GATES, fresh_weights.ARGUMENTS)
class LSTMCell(_Cell):
    """One step of `LSTM`, for a loop of your own.

    >>> cell, x = nn.LSTMCell(3, 8, key=jax.random.key(0)), jnd.zeros((4, 3))
    >>> h, c = cell(x, cell(x))
    >>> h.shape
    (4, 8)
    """

    _kind = "lstm"


@documented(_GRU, _CELL, _GATES, fresh_weights.ARGUMENTS)
class GRUCell(_Cell):
    """One step of `GRU`, for a loop of your own.

    >>> cell, x = nn.GRUCell(3, 8, key=jax.random.key(0)), jnd.zeros((4, 3))
    >>> h = cell(x, cell(x))
    >>> h.shape
    (4, 8)
    """

    _kind = "gru"


@documented(_PLAIN, _CELL, _GATES, fresh_weights.ARGUMENTS)
class RNNCell(_Cell):
    """One step of `RNN`, for a loop of your own.

    >>> cell, x = nn.RNNCell(3, 8, key=jax.random.key(0)), jnd.zeros((4, 3))
    >>> h = cell(x, cell(x))
    >>> h.shape
    (4, 8)
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        *,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        check_choice("nonlinearity", nonlinearity, ("tanh", "relu"))
        self._kind = nonlinearity
        super().__init__(input_size, hidden_size, bias, key=key, dtype=dtype)
