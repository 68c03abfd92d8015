"""A sparse mixture of gated perceptrons."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd._core.array import ArrayLike, Like, NDArray, R, raw, wrap
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import as_int
from jnd.nn import functional as F
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context
from jnd.nn._base.layer import Layer
from jnd.nn._layers.linear import Linear

_LARGEST_TILE = 256


class Experts(Layer):
    """The weights of all the perceptrons, stacked. The call runs each token through its own."""

    def __init__(
        self,
        count: int,
        width: int,
        hidden: int,
        activation: Callable[..., Any],
        key: jax.Array,
        dtype: DTypeLike,
    ) -> None:
        keys = fresh_weights.split(key, 2)
        self.gate_up_proj = fresh_weights.uniform(keys[0], (count, 2 * hidden, width), width, dtype)
        self.down_proj = fresh_weights.uniform(keys[1], (count, width, hidden), hidden, dtype)
        self.activation = activation

    def __call__(self, x: jax.Array, chosen: jax.Array) -> jax.Array:
        """From tokens `(T, width)` and their experts `(T, k)` to `(T, k, width)`.

        The pairs of a token and an expert are sorted into tiles that each have one expert. There is
        room for any routing, so no token is dropped, and tiles that stay empty are skipped.
        """
        count, pairs = self.down_proj.shape[0], chosen.size
        # Each tile reads its weights anew, so one should hold a little more than an even share.
        share = 16 if jax.export.is_symbolic_dim(pairs) else 5 * pairs // (4 * count)
        size = min(max(share, 1), _LARGEST_TILE)
        size -= size % 8 if size > 8 else 0
        tiles = (pairs + jax.core.min_dim(count, pairs) * (size - 1)) // size
        experts = chosen.ravel()
        order, loads = jnp.argsort(experts), jnp.bincount(experts, length=count)
        own_tiles = (loads + size - 1) // size
        ends = jnp.cumsum(own_tiles)
        shifts = (ends - own_tiles) * size - (jnp.cumsum(loads) - loads)
        rows = jnp.zeros_like(order).at[order].set(jnp.arange(pairs) + shifts[experts[order]])
        tokens = (
            jnp.zeros(tiles * size, rows.dtype).at[rows].set(jnp.arange(pairs) // chosen.shape[1])
        )
        owners = (jnp.arange(tiles)[:, None] >= ends[None]).sum(1)

        def run(tile: jax.Array, owner: jax.Array) -> jax.Array:
            # The gradient of a gather is added in place. That of a slice takes a pass over all.
            first, second = jax.tree.map(
                lambda w: jnp.take(w, owner[None], 0, mode="clip")[0],
                (self.gate_up_proj, self.down_proj),
            )

            def perceptron() -> jax.Array:
                gate, up = jnp.split(raw(F.linear(tile, first)), 2, -1)
                return raw(F.linear(raw(self.activation(wrap(gate))) * up, second))

            y: jax.Array = lax.cond(owner < count, perceptron, lambda: jnp.zeros_like(tile))
            return y

        given = x[tokens].reshape(tiles, size, x.shape[1]), owners
        y = lax.map(lambda each: jax.checkpoint(run, prevent_cse=False)(*each), given)
        found: jax.Array = y.reshape(-1, x.shape[1])[rows].reshape(*chosen.shape, x.shape[1])
        return found

    def _linear_weights(self) -> list[tuple[str, ...]]:
        return [("gate_up_proj",), ("down_proj",)]


class MixtureOfExperts(Layer):
    """Each token goes through the `k` gated perceptrons that a router picks, of `num_experts`.

    The result is `sum(p[e] * expert[e](x))` over the `k` largest `p = softmax(gate(x))`, and has
    the input's shape. No token is dropped, and the work follows `k`, not the number of experts.
    The parameters are `gate.weight`, `experts.gate_up_proj` and `experts.down_proj`.

    In training the layer adds the loss "balance": `balance * num_experts * sum(f * P)`, where `f`
    is the share of tokens that go to each expert and `P` its mean probability.

    Args:
        embed_dim: The width of the input and the output.
        hidden_dim: The width inside each expert.
        num_experts: The number of experts.
        k: How many of them each token goes through.
        activation: That of the experts' gates, as in `GatedMLP`.
        normalize: Whether the `k` probabilities are scaled to add up to 1.
        balance: The weight of the balancing loss. 0 adds none.
        key: Draws the weights.
        dtype: The dtype of the weights.

    Inputs:
        input: `(..., embed_dim)`.
        mask: `(...)`, with 0 for padding, which the balancing loss then leaves out.

    >>> layer = nn.MixtureOfExperts(8, 16, num_experts=4, k=2, key=jax.random.key(0))
    >>> y, _, losses = nn.train_with_losses(layer, jnd.ones((2, 5, 8)))
    >>> y.shape, list(losses)
    ((2, 5, 8), ['balance'])
    """

    def __init__(
        self,
        embed_dim: int,
        hidden_dim: int,
        num_experts: int,
        k: int = 2,
        activation: Callable[..., Any] = F.silu,
        *,
        normalize: bool = True,
        balance: float = 0.01,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        if as_int("k", k, 1) > as_int("num_experts", num_experts, 1):
            raise ValueError(f"k={k} must be at most num_experts={num_experts}")
        if not callable(activation):
            raise TypeError(f"activation must be a function such as F.silu, got {activation!r}")
        keys, hidden_dim = fresh_weights.split(key, 2), as_int("hidden_dim", hidden_dim, 1)
        self.num_experts, self.k, self.normalize, self.balance = num_experts, k, normalize, balance
        self.gate = Linear(embed_dim, num_experts, False, key=keys[0], dtype=dtype)
        self.experts = Experts(num_experts, embed_dim, hidden_dim, activation, keys[1], dtype)

    def __call__(
        self, x: Like[R], mask: ArrayLike | None = None, ctx: Context | None = None
    ) -> NDArray[R]:
        given, chances = raw(x), self._chances(x, ctx)
        if self.balance and ctx is not None and ctx.training:
            ctx.add_loss("balance", self.balance * imbalance(self._usage(chances, mask, given)))
        if not given.size:
            return wrap(given)
        weights, chosen = lax.top_k(chances, self.k)
        if self.normalize:
            weights /= weights.sum(1, keepdims=True)
        y = self.experts(given.reshape(-1, given.shape[-1]), chosen)
        return wrap((weights[..., None] * y).sum(1).astype(given.dtype).reshape(given.shape))

    def _chances(self, x: ArrayLike, ctx: Context | None) -> jax.Array:
        """The router's probabilities, `(tokens, num_experts)`."""
        logits = raw(self.gate(x, ctx)).reshape(-1, self.num_experts)
        return jax.nn.softmax(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)))

    def _usage(self, chances: jax.Array, mask: ArrayLike | None, x: jax.Array) -> jax.Array:
        """`f` and `P`, as `(2, num_experts)`."""
        real = jnp.ones(x.shape[:-1], bool) if mask is None else raw(mask) != 0
        if real.shape != x.shape[:-1]:
            raise ValueError(f"mask must have shape {x.shape[:-1]}, got {real.shape}")
        picked = jax.nn.one_hot(lax.top_k(chances, self.k)[1], self.num_experts).sum(1)
        both = jnp.where(real.reshape(1, -1, 1), jnp.stack([picked, chances]), 0)
        return both.sum(1) / jnp.maximum(real.sum(), 1)


def imbalance(usage: jax.Array) -> jax.Array:
    """The balancing loss, which is `k` where all experts are used alike."""
    return usage.shape[1] * usage.prod(0).sum()
