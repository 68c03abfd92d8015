"""Recurrent layers and their cells."""

from typing import Any

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._core.bounds import check_probability
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_int, check_choice, check_rank
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context, key_if_training
from jnd.nn._base.layer import Layer
from jnd.nn.functional._recurrent import GATES, CellWeights, recurrence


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
        """Return the last layer's output at every step, and the final state of every layer.

        Args:
            x: `(L, N, features)`, or `(N, L, features)` with `batch_first`, or `(L, features)`.
            hx: The initial state, `(layers * directions, N, hidden_size)`; for an LSTM the pair
                `(h, c)`. Zeros by default.
            ctx: The context, needed in training if there is dropout.
            lengths: How many steps of each sequence are real, in place of torch's packed sequences.
                Outputs past the end are zeros, and the final state is the one at the end.
        """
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


class GRU(_Stack):
    """A stack of gated recurrent units, on `lax.scan`. `dropout` acts between the layers."""

    _kind = "gru"


class LSTM(_Stack):
    """A stack of LSTMs, on `lax.scan`. `dropout` acts between the layers.

    With `proj_size`, each step's `h` is projected down to that width.

    >>> lstm = nn.LSTM(3, 8, batch_first=True, key=jax.random.key(0))
    >>> y, (h, c) = lstm(jnd.zeros((2, 5, 3)))
    >>> y.shape, h.shape
    ((2, 5, 8), (1, 2, 8))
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


class RNN(_Stack):
    """A stack of plain recurrences, with "tanh" or "relu", on `lax.scan`."""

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
        """The next state, from `(N, input_size)` or `(input_size,)` input and the last state."""
        given = raw(x)
        check_rank("input", given.shape, (1, 2))
        added = (0, 1)[: 3 - given.ndim]
        steps = wrap(jnp.expand_dims(given, added))
        _, states = recurrence(self._kind, steps, self._states(hx, added), [self._cell("")])
        return self._result(states, added)


class LSTMCell(_Cell):
    """One step of `LSTM`. Its state is the pair `(h, c)`."""

    _kind = "lstm"


class GRUCell(_Cell):
    """One step of `GRU`."""

    _kind = "gru"


class RNNCell(_Cell):
    """One step of `RNN`."""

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
