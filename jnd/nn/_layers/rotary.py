"""Rotary position embedding as a layer."""

from collections.abc import Sequence

import numpy as np

from jnd._core.array import ArrayLike, Like, NDArray, R, raw
from jnd._core.errors import as_int
from jnd.nn import functional as F
from jnd.nn._base.context import Context
from jnd.nn._base.layer import Layer


class RotaryEmbedding(Layer):
    """`F.rotary_embedding` with the frequencies `base ** (-2 * i / dim)`. It has no weights.

    Call it on queries or keys of shape `(..., T, E)`, and perhaps their `positions`, `(T,)` or
    `(N, T)`, which count from 0 by default. The result has the input's shape.

    Args:
        dim: How many of each head's features are turned: an even number, usually all of them.
        base: The larger it is, the slower the slowest pair turns.
        interleaved: Whether a pair is two neighbours, rather than features `i` and `i + dim / 2`.
        stretch: Divides the frequencies, to reach beyond the length that a model was trained on.
            One number, or one for each pair.
        gain: Multiplies the result, as YaRN does.

    >>> nn.RotaryEmbedding(8)(jnd.ones((2, 4, 5, 8))).shape
    (2, 4, 5, 8)
    """

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        *,
        stretch: float | Sequence[float] = 1.0,
        gain: float = 1.0,
    ) -> None:
        if as_int("dim", dim, 2) % 2:
            raise ValueError(f"dim must be even, as features turn in pairs, got dim={dim}")
        if np.shape(stretch) not in ((), (dim // 2,)) or not min(base, np.min(stretch)) > 0:
            raise ValueError(
                f"base must be above 0, and stretch one such number or {dim // 2} of them, "
                f"got base={base} and stretch={stretch}"
            )
        self.dim, self.base, self.interleaved, self.gain = dim, base, interleaved, gain
        self._stretch = np.asarray(stretch).tolist()

    def __call__(
        self, x: Like[R], positions: ArrayLike | None = None, ctx: Context | None = None
    ) -> NDArray[R]:
        if positions is None:
            positions = np.arange(raw(x).shape[-2] if raw(x).ndim > 1 else 0, dtype=np.int32)
        periods = self.base ** (np.arange(0, self.dim, 2) / self.dim) * self._stretch
        y = F.rotary_embedding(x, positions, np.float32(1 / periods), self.interleaved)
        return y if self.gain == 1 else y * self.gain
