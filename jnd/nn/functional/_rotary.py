"""Rotary position embedding."""

import jax.numpy as jnp

from jnd._core.array import ArrayLike, Like, NDArray, R, raw, wrap
from jnd._core.op import op
from jnd._kernels.rotation import Rotation
from jnd.nn.functional._arguments import check_min_rank, floating


@op
def rotary_embedding(
    input: Like[R], positions: ArrayLike, frequencies: ArrayLike, interleaved: bool = False
) -> NDArray[R]:
    """Turn pairs of features by an angle that grows with the position, as in RoFormer and Llama.

    Pair `i` of the token at position `p`, `(a, b)`, becomes `(a cos t - b sin t, a sin t + b cos
    t)` with `t = p * frequencies[i]`. The product of a turned query and key then depends only on
    how far apart they are.

    Args:
        input: Queries or keys, `(..., T, E)`.
        positions: `(T,)`, or `(N, T)` for input whose first axis is the batch.
        frequencies: `(pairs,)`, in radians per position. Features beyond `2 * pairs` are kept.
        interleaved: Whether a pair is two neighbours, as in GPT-J, rather than features `i` and
            `i + pairs`, as in transformers' Llama.

    Returns:
        An array like `input`.

    >>> x = jnd.array([[1.0, 0.0], [1.0, 0.0]])
    >>> F.rotary_embedding(x, jnd.arange(2), jnd.array([np.pi / 2])).round().abs().tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    given, at, speeds = floating("input", input), raw(positions), raw(frequencies)
    check_min_rank("input", given, 2)
    if speeds.ndim != 1 or 2 * len(speeds) > given.shape[-1]:
        raise ValueError(
            f"frequencies must have one entry for each pair of features to turn, got shape "
            f"{speeds.shape} for input of shape {given.shape}"
        )
    tokens = given.shape[-2]
    batched = [(n, tokens) for n in (1, given.shape[0]) if given.ndim > 2]
    if at.shape not in [(tokens,), *batched]:
        raise ValueError(
            f"positions must be (T,) or (N, T) for input (N, ..., T, E), got shapes {at.shape} "
            f"and {given.shape}"
        )
    wide = jnp.promote_types(given.dtype, jnp.float32)
    angles = at.astype(wide)[..., None] * jnp.expand_dims(speeds.astype(wide), range(at.ndim))
    angles = jnp.expand_dims(angles, range(at.ndim - 1, given.ndim - 2))
    return wrap(Rotation(interleaved)(given, jnp.cos(angles), jnp.sin(angles))[0])
