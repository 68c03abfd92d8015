"""The time loop of a recurrent layer, with torch's gate order."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd._kernels import native
from jnd._kernels.dispatch import Arrays, ByPosition, Kernel
from jnd._kernels.product import Product, sum_of_rows

# `h` and `c`. Only an LSTM's `c` has any width.
State = tuple[jax.Array, jax.Array]


def _lstm(from_input: jax.Array, from_hidden: jax.Array, state: State) -> State:
    i, f, g, o = jnp.split(from_input + from_hidden, 4, -1)
    c = lax.logistic(f) * state[1] + lax.logistic(i) * jnp.tanh(g)
    return lax.logistic(o) * jnp.tanh(c), c


def _gru(from_input: jax.Array, from_hidden: jax.Array, state: State) -> State:
    (ri, zi, ni), (rh, zh, nh) = jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1)
    new = jnp.tanh(ni + lax.logistic(ri + rh) * nh)
    return new + lax.logistic(zi + zh) * (state[0] - new), state[1]


CELLS: dict[str, Callable[[jax.Array, jax.Array, State], State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "tanh": lambda a, b, state: (jnp.tanh(a + b), state[1]),
    "relu": lambda a, b, state: (jnp.where(a + b <= 0, 0, a + b), state[1]),
}


@dataclasses.dataclass(frozen=True)
class Recurrence(Kernel):
    """One layer in one direction.

    It takes the input's share of the gates `(T, B, gates)`, the first `h` and `c`, the state's
    weight and bias, and `(T, B)` booleans that say which steps count. An LSTM may also take a
    projection. It gives `h` and `c` after every step, and if it `keeps` them for its gradients, the
    state's share of the gates.
    """

    cell: str
    reverse: bool
    keeps: bool = False
    kept = (0, 1, 2)

    def keeping(self) -> tuple[Kernel, int | None]:
        return dataclasses.replace(self, keeps=True), 2 + self.keeps

    def abstract(self, from_input: jax.Array, h: jax.Array, c: jax.Array, *_: jax.Array) -> Arrays:
        return [from_input[..., : h.shape[1]], from_input[..., : c.shape[1]], from_input][
            : 2 + self.keeps
        ]

    def plain(self, *operands: jax.Array) -> Arrays:
        from_input, h, c, weight, bias, live, *projection = operands

        def step(state: State, now: Arrays) -> tuple[State, Arrays]:
            from_hidden = state[0] @ weight.T + bias[None]
            state = self._step(now[0], from_hidden, state, now[1], *projection)
            return state, [*state, from_hidden][: 2 + self.keeps]

        return lax.scan(step, (h, c), [from_input, live], reverse=self.reverse)[1]

    def backward(self, operands: Arrays, kept: Arrays, cotangents: ByPosition) -> ByPosition | None:
        from_input, h, c, weight, _, live, *projection = operands
        if projection or 2 in cotangents:
            return None

        def step(carried: State, now: Any) -> tuple[State, Any]:
            *given, alive, (dh, dc) = now
            pull = jax.vjp(lambda a, b, state: self._step(a, b, state, alive), *given)[1]
            dinput, dhidden, (dh, dc) = pull((carried[0] + dh, carried[1] + dc))
            return (dh + dhidden @ weight, dc), [dinput, dhidden]

        before = self._before(h, kept[0]), self._before(c, kept[1])
        given = [cotangents.get(i, jnp.zeros_like(kept[i])) for i in (0, 1)]
        start = jnp.zeros_like(h), jnp.zeros_like(c)
        steps = (from_input, kept[2], before, live, given)
        first, (dinput, dhidden) = lax.scan(step, start, steps, reverse=not self.reverse)
        return _gradients(dinput, dhidden, first, before[0])

    def native(self, *operands: jax.Array) -> Arrays | None:
        if not self._suits(operands):
            return None
        from_input, h, c, _, bias, live = operands
        states = {
            name: native.shaped((*live.shape, x.shape[1]), x.dtype)
            for name, x in {"h": h, "c": c}.items()
        }
        outputs = states | {"from_hidden": from_input if self.keeps else None}
        return native.call("recurrence", outputs, bias=bias, **self._arguments(operands))[
            : 2 + self.keeps
        ]

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        if 2 in cotangents or not self._suits(operands):
            return None
        from_input, h, c = operands[:3]
        arguments = self._arguments(operands) | dict(
            zip(("h", "c", "from_hidden"), kept, strict=True)
        )
        arguments |= {"dh": cotangents.get(0, jnp.zeros_like(kept[0])), "dc": cotangents.get(1)}
        # Other cells add the input's and the state's gate terms, so both have the same gradient.
        outputs = {
            "dfrom_input": from_input,
            "dfrom_hidden": from_input if self.cell == "gru" else None,
        }
        dinput, dhidden, *first = native.call(
            "recurrence_backward", outputs | {"dfirst_h": h, "dfirst_c": c}, **arguments
        )
        dhidden = dinput if dhidden is None else dhidden
        return _gradients(dinput, dhidden, first, self._before(h, kept[0]))

    def mapped(self, operands: Arrays, axes: Sequence[int | None]) -> Arrays | None:
        if 0 in (*axes[3:5], *axes[6:]):
            return None
        # If the weights are shared, the mapped axis can join the batch.
        count, joined = len(operands[axes.index(0)]), list(operands)
        for i, axis in {0: 1, 1: 0, 2: 0, 5: 1}.items():
            x = operands[i] if axes[i] == 0 else lax.broadcast(operands[i], [count])
            joined[i] = lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)
        batch = operands[1].shape[-2]
        return [y.reshape(len(y), count, batch, y.shape[2]).swapaxes(0, 1) for y in self(*joined)]

    def _step(
        self, from_input: Any, from_hidden: Any, state: Any, alive: Any, projection: Any = None
    ) -> State:
        h, c = CELLS[self.cell](from_input, from_hidden, state)
        h = h if projection is None else h @ projection.T
        return jnp.where(alive[:, None], h, state[0]), jnp.where(alive[:, None], c, state[1])

    def _before(self, first: jax.Array, after: jax.Array) -> jax.Array:
        """The state with which each step begins."""
        parts = [after[1:], first[None]] if self.reverse else [first[None], after[:-1]]
        return jnp.concatenate(parts)

    def _suits(self, operands: Arrays) -> bool:
        from_input, h = operands[:2]
        return len(operands) == 6 and native.suits(from_input.size * h.shape[1], from_input, h)

    def _arguments(self, operands: Arrays) -> dict[str, Any]:
        from_input, h, c, weight, _, live = operands
        arrays = {
            "from_input": from_input,
            "first_h": h,
            "first_c": c,
            "weight": weight,
            "live": live,
        }
        return arrays | {"cell": self.cell, "reverse": self.reverse, "exact": native.is_exact()}


def _gradients(
    dinput: jax.Array, dhidden: jax.Array, first: Arrays, before: jax.Array
) -> ByPosition:
    # One large product over all the steps.
    dweight = Product("tbg", "tbh", "gh", before.dtype, before.dtype, False).apply(dhidden, before)
    return dict(enumerate([dinput, *first, dweight, sum_of_rows(dhidden, before.dtype)]))
