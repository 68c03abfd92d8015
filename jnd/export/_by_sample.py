"""A symbolic batch size for a model that can be traced only at a real one."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

# The positional inputs, and the named ones.
Inputs: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

# Loose enough for half precision and for an accelerator's fast products.
_TOLERANCE = 1e-2
# Between two runs of the same program.
_ROUNDING = 1e-6


def by_sample(model: Callable[..., Any], examples: Inputs) -> Callable[..., Any]:
    """`model` at a batch of one, mapped over any batch. One that mixes its samples is refused."""
    axes = jax.tree.map(lambda x: 0 if x.ndim else None, examples)

    def of_one(sample: Inputs) -> Any:
        args, kwargs = jax.tree.map(
            lambda x, example: x[None] if example.ndim else x, sample, examples
        )
        return jax.tree.map(_only_row, model(*args, **kwargs))

    def main(*args: Any, **kwargs: Any) -> Any:
        return jax.vmap(of_one, in_axes=(axes,))((args, kwargs))

    rows = max(x.shape[0] if x.ndim else 1 for x in jax.tree.leaves(examples))
    args, kwargs = drawn = _random_like(examples, rows=3)
    others, named = jax.tree.map(lambda x: x[[0, 0, 0]] if x.ndim else x, drawn)
    alone, whole = jax.jit(main)(*args, **kwargs), jax.jit(model)
    try:
        together, repeated = whole(*args, **kwargs), whole(*others, **named)
    except Exception:
        if rows == 1:  # It was made for single samples, so there is no other answer to match.
            return main
        raise
    outputs = zip(*map(jax.tree.leaves, (alone, together, repeated)), strict=True)
    # The first sample's result must not move with the others, however little they add to it.
    if not all(_close(a, b, _TOLERANCE) and _close(b[0], c[0], _ROUNDING) for a, b, c in outputs):
        raise ValueError(
            "export: the model cannot be traced with a symbolic batch size, and its samples "
            "affect one another, so it cannot be run on each alone either"
        )
    return main


def _only_row(y: jax.Array) -> jax.Array:
    if y.shape[:1] != (1,):
        raise ValueError(
            "export: the model cannot be traced with a symbolic batch size, and for one sample it "
            f"gives an output of shape {y.shape}, so it cannot be run on each alone either"
        )
    return y[0]


def _random_like(examples: Inputs, rows: int) -> Inputs:
    """Distinct samples, since the example's may be all zeros. Integers are 0 or 1: any index."""
    rng = np.random.default_rng(0)

    def draw(x: jax.ShapeDtypeStruct) -> Any:
        values = rng.random((rows, *x.shape[1:]) if x.ndim else ())
        return (values if jnp.issubdtype(x.dtype, jnp.inexact) else values > 0.5).astype(x.dtype)

    drawn: Inputs = jax.tree.map(draw, examples)
    return drawn


def _close(a: jax.Array, b: jax.Array, tolerance: float) -> bool:
    x, y = (np.nan_to_num(np.asarray(z).astype(complex), posinf=0, neginf=0) for z in (a, b))
    return x.shape == y.shape and np.allclose(x, y, 0, tolerance * np.abs(y).max(initial=0))
