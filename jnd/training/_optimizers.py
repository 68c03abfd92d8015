"""Optimisers for weights in torch's layout, `(out, in, ...)`. optax expects `(..., in, out)`."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from jnd._core.errors import as_int, check_choice


def muon(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    *,
    ns_steps: int = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original",
    mask: Any = None,
    others: optax.GradientTransformation | None = None,
) -> optax.GradientTransformation:
    """`torch.optim.Muon` for the matrices of a model, and AdamW for its other parameters.

    A matrix moves along its momentum, made nearly orthogonal. That is done in float32, where torch
    rounds to bfloat16.

    Args:
        learning_rate: A rate or a schedule.
        weight_decay: The decoupled decay of the matrices.
        momentum: The decay of the momentum.
        nesterov: Whether to look one step ahead.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: For an `(out, in)` matrix, "original" scales the rate by
            `sqrt(max(1, out / in))`, and "match_rms_adamw" by `0.2 * sqrt(max(out, in))`.
        mask: From `nn.mask`: False for matrices that go to `others`, such as embeddings.
        others: The optimiser of the rest. By default `optax.adamw(learning_rate)` with no decay.

    >>> key = jax.random.key(0)
    >>> state = jnd.training.TrainState.create(
    ...     nn.Linear(2, 3, key=key), jnd.training.muon(0.02), key=key
    ... )
    >>> int(jnd.training.fit(state, (np.eye(2), [0, 1]), progress=False)[0].step)
    1
    """
    check_choice("adjust_lr_fn", adjust_lr_fn, ("original", "match_rms_adamw"))
    steps = as_int("ns_steps", ns_steps, 1)

    def direction(x: jax.Array, _: Any) -> jax.Array:
        rows, columns = x.shape
        is_original = adjust_lr_fn == "original"
        gain = math.sqrt(max(1, rows / max(columns, 1)) if is_original else 0.04 * max(x.shape))
        return gain * _orthogonalized(x, steps)

    def labels(params: Any) -> Any:
        chosen = jax.tree.map(lambda _: True, params) if mask is None else mask
        return jax.tree.map(
            lambda x, on: "muon" if on and x.ndim == 2 else "others", params, chosen
        )

    for_matrices = optax.chain(
        optax.trace(momentum, nesterov),
        optax.stateless_with_tree_map(direction),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
    rest = optax.adamw(learning_rate, weight_decay=0) if others is None else others
    return optax.partition({"muon": for_matrices, "others": rest}, labels)


def transposed(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """An optax transformation that sees each weight as `(..., in, out)`, the layout of Flax.

    It is for those that treat a weight's axes differently, such as `optax.adaptive_grad_clip`.

    Args:
        optimizer: The transformation. Its state is in that layout too.

    >>> import optax
    >>> clip = jnd.training.transposed(optax.adaptive_grad_clip(0.5))
    >>> weight = np.float32([[3, 4], [6, 8]])
    >>> clip.update(weight, clip.init(weight), weight)[0].tolist()
    [[1.5, 2.0], [3.0, 4.0]]
    """

    def moved(tree: Any, source: tuple[int, int], target: tuple[int, int]) -> Any:
        return jax.tree.map(lambda x: jnp.moveaxis(x, source, target) if x.ndim > 1 else x, tree)

    def theirs(tree: Any) -> Any:
        return moved(tree, (0, 1), (-1, -2))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = optimizer.update(theirs(updates), state, theirs(params))
        return moved(updates, (-1, -2), (0, 1)), state

    return optax.GradientTransformation(lambda params: optimizer.init(theirs(params)), update)


def _orthogonalized(x: jax.Array, steps: int) -> jax.Array:
    """`x` with its singular values brought near 1, by a quintic Newton-Schulz iteration."""
    if x.shape[0] > x.shape[1]:  # The Gram matrix is then the smaller one.
        return _orthogonalized(x.T, steps).T

    def iterate(_: Any, y: jax.Array) -> jax.Array:
        gram = y @ y.conj().T
        return 3.4445 * y + (2.0315 * gram @ gram - 4.775 * gram) @ y

    result: jax.Array = jax.lax.fori_loop(
        0, steps, iterate, x / jnp.maximum(jnp.linalg.norm(x), 1e-7)
    )
    return result
