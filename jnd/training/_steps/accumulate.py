"""Gradient accumulation: a batch that goes through the model a part at a time."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jnd import nn
from jnd.nn._base.parameters import buffers, overlay
from jnd.training._data.trees import ordered, row_count, wrapped
from jnd.training._sharding import Sharding

C = TypeVar("C")
# For each size of part, that size and the stacked results of those parts.
Stacks: TypeAlias = list[tuple[int, Any]]


def parts_for(rows: int, full: int, parts: int) -> int:
    """The number of parts for a batch of `rows`, if one of `full` rows goes in `parts`."""
    # Batch norm refuses a single row, so parts get two or more unless a full batch's get one.
    return 1 if parts == 1 else max(1, min(parts, rows // min(2, max(1, full // parts))))


def scan_parts(
    f: Callable[[C, Any, jax.Array], tuple[C, Any]],
    carry: C,
    batch: Any,
    key: jax.Array,
    parts: int,
    sharding: Sharding,
) -> tuple[C, Stacks]:
    """Run `carry, result = f(carry, part, key)` on each part of `batch` in turn.

    If the rows do not divide, some parts have one more.
    """

    def run_part(carry: C, part: tuple[Any, jax.Array]) -> tuple[C, Any]:
        carry, result = f(carry, wrapped(part[0]), part[1])
        return carry, ordered(result)

    def cut(first: int, size: int, count: int) -> Any:
        # A part takes every nth row, so that each device has its share of it already.
        return jax.tree.map(
            lambda x: (
                x[first : first + size * count].reshape(size, count, *x.shape[1:]).swapaxes(0, 1)
            ),
            ordered(batch),
        )

    small, larger = divmod(row_count(batch), parts)
    keys, results = jax.random.split(key, parts), []
    for first, size, own in (
        (0, small + 1, keys[:larger]),
        (larger * (small + 1), small, keys[larger:]),
    ):
        if len(own):
            each = sharding.split_along(cut(first, size, len(own)), 1), own
            carry, stacked = lax.scan(run_part, carry, each)
            results.append((size, stacked))
    return carry, results


def in_parts(
    f: Callable[[nn.Layer, Any, jax.Array], tuple[Any, nn.Layer]],
    model: nn.Layer,
    batch: Any,
    key: jax.Array,
    parts: int,
    sharding: Sharding,
) -> tuple[Stacks, nn.Layer]:
    """Run `result, model = f(model, part, key)` on each part, holding one's activations at a time.

    A backward pass through this runs each part again.

    Returns:
        The results, and the model with its buffers updated by every part.
    """

    def run_part(state: nn.Layer, part: Any, key: jax.Array) -> tuple[nn.Layer, Any]:
        def run() -> tuple[nn.Layer, Any]:
            result, trained = f(overlay(model, state), part, key)
            return buffers(trained), ordered(result)

        stepped: tuple[nn.Layer, Any] = jax.checkpoint(run, prevent_cse=False)()
        return stepped

    state, results = scan_parts(run_part, buffers(model), batch, key, parts, sharding)
    return results, overlay(model, state)


def joined_outputs(results: Stacks, rows: int, parts: int, sharding: Sharding) -> Any:
    """The model's output for a batch, from those for its parts."""
    sizes = [size for size, _ in results]

    def join(*stacks: jax.Array) -> Any:
        if stacks[0].ndim == 1:  # A scalar, such as an auxiliary loss.
            return sum(y.sum() * (size / rows) for size, y in zip(sizes, stacks, strict=True))
        for size, y in zip(sizes, stacks, strict=True):
            if y.shape[1] != size:
                raise ValueError(
                    f"with accumulate={parts}, each output of the model must be a scalar or have "
                    f"one row a sample, but for {size} samples one has shape {y.shape[1:]}. "
                    "An objective= has no such limit"
                )
        each = [y.swapaxes(0, 1).reshape(len(y) * y.shape[1], *y.shape[2:]) for y in stacks]
        return sharding.split_along(jnp.concatenate(each), 0)

    return jax.tree.map(join, *(stacked for _, stacked in results))
