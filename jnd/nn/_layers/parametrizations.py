"""Layers whose weight is computed from other arrays, with the state dict keys of torch's."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._core.errors import as_axis, as_int
from jnd._ops.linalg import vector_norm
from jnd._ops.numerics import widened
from jnd.nn._base import fresh_weights
from jnd.nn._base.context import Context, call, in_training
from jnd.nn._base.layer import Layer, ModuleDict
from jnd.nn._base.pytree import with_children
from jnd.nn._base.sealing import buffer
from jnd.nn._layers.conv import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from jnd.nn.functional import normalize

# torch runs this many rounds of the power method before the first call.
_FIRST_ROUNDS = 15


class Parametrized(Layer):
    """What `weight_norm` and `spectral_norm` return. It has the attributes of the layer inside."""

    _wrapped = "layer"

    def __init__(self, layer: Layer, parametrizations: dict[str, Layer]) -> None:
        self.layer = layer
        self.parametrizations = ModuleDict(parametrizations)

    def __call__(self, *args: Any, ctx: Context | None = None, **kwargs: Any) -> Any:
        weights = {name: compute(ctx) for name, compute in self.parametrizations.items()}
        return call(with_children(self.layer, weights), args, kwargs, ctx)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "parametrizations" not in vars(self):
            raise AttributeError(name)
        if name in self.parametrizations:
            return self.parametrizations[name](Context.inference())
        return getattr(self.layer, name)


def _parametrized(layer: Layer, name: str, parametrization: Layer) -> Parametrized:
    inner, others = layer, {}
    if isinstance(layer, Parametrized):
        inner, others = layer.layer, dict(layer.parametrizations.items())
    if name in inner._structure.fixed or name in inner._structure.buffers:
        held = parametrization._structure.children
        parametrization = with_children(parametrization, {}, fixed=frozenset(held) - {"0"})
    return Parametrized(inner.replace(**{name: None}), others | {name: parametrization})


def _weight(layer: Layer, name: str) -> NDArray:
    owner = layer.layer if isinstance(layer, Parametrized) else layer
    weight = vars(owner).get(name) if isinstance(owner, Layer) else None
    if not isinstance(weight, NDArray | jax.Array):
        raise ValueError(
            f"this {type(owner).__name__} has no plain array {name!r} to normalise. Give the layer "
            "that holds it, and its name=; nn.map_layers reaches those inside a model"
        )
    return NDArray(weight)


def norm_except_dim(v: ArrayLike, dim: int | None, p: float = 2) -> NDArray:
    """The norm of each slice along `dim`, at the same rank. With None or -1, that of the whole."""
    if dim is None or dim == -1:
        return vector_norm(v, ord=p)
    kept = as_axis("dim", dim, rank := raw(v).ndim)
    return vector_norm(v, axis=[a for a in range(rank) if a != kept], keepdims=True, ord=p)


def with_norm(v: ArrayLike, g: ArrayLike, dim: int | None = 0) -> NDArray:
    """`v`, scaled so that its `norm_except_dim` is `g`."""
    return wrap(raw(v)) * (wrap(raw(g)) / norm_except_dim(v, dim))


class _WeightNorm(Layer):
    def __init__(self, weight: NDArray, dim: int | None) -> None:
        self.original0 = norm_except_dim(weight, dim)
        self.original1 = weight
        self.dim = dim

    def __call__(self, ctx: Context | None = None) -> NDArray:
        return with_norm(self.original1, self.original0, self.dim)


def weight_norm(layer: Layer, name: str = "weight", dim: int | None = 0) -> Parametrized:
    """`layer` with a weight that is `g * v / norm(v)`, so that length and direction train apart.

    The keys are `parametrizations.weight.original0` for `g` and `original1` for `v`. torch's older
    `weight_g` and `weight_v` load too.

    Args:
        layer: A layer that holds the weight itself.
        name: The weight's attribute.
        dim: Each slice along this axis has a length of its own. With None, the whole has one.

    >>> list(nn.state_dict(nn.weight_norm(nn.Linear(3, 2, key=jax.random.key(0)))))
    ['bias', 'parametrizations.weight.original0', 'parametrizations.weight.original1']
    """
    return _parametrized(layer, name, _WeightNorm(_weight(layer, name), dim))


class _SingularVectors(Layer):
    def __init__(self, u: ArrayLike, v: ArrayLike) -> None:
        self._u, self._v = buffer(u), buffer(v)


class _SpectralNorm(Layer):
    def __init__(self, weight: NDArray, rounds: int, eps: float, dim: int, key: jax.Array) -> None:
        self.original = weight
        self.n_power_iterations, self.eps, self.dim = rounds, eps, dim
        if weight.ndim > 1:
            start = jax.random.normal(fresh_weights.split(key, 1)[0], self._matrix().shape[1:])
            u, v = self._refined(start, _FIRST_ROUNDS)
            setattr(self, "0", _SingularVectors(u.astype(weight.dtype), v.astype(weight.dtype)))

    def __call__(self, ctx: Context | None = None) -> NDArray:
        if self.original.ndim == 1:
            return normalize(self.original, dim=0, eps=self.eps)
        vectors = getattr(self, "0")
        active = None if vectors._structure.fixed else in_training(ctx)
        u, v = raw(vectors._u), raw(vectors._v)
        if active:
            refined = self._refined(raw(active.current(vectors)._v), self.n_power_iterations)
            u, v = lax.stop_gradient(refined)
            active.update(vectors, _u=u, _v=v)
        u, v = lax.stop_gradient((widened(u), widened(v)))
        return (self.original / (u @ self._matrix() @ v)).astype(self.original.dtype)

    def _matrix(self) -> jax.Array:
        rows = jnp.moveaxis(widened(raw(self.original)), self.dim, 0)
        return rows.reshape(len(rows), math.prod(rows.shape[1:]))

    def _refined(self, v: jax.Array, rounds: int) -> tuple[jax.Array, jax.Array]:
        """The first left and right singular vectors, by the power method from `v`."""
        matrix = lax.stop_gradient(self._matrix())
        for _ in range(rounds):
            u = normalize(matrix @ widened(v), dim=0, eps=self.eps).data
            v = normalize(u @ matrix, dim=0, eps=self.eps).data
        return u, v


def spectral_norm(
    layer: Layer,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
    *,
    key: jax.Array,
) -> Parametrized:
    """`layer` with its weight divided by its largest singular value, as in a GAN's discriminator.

    The estimate is refined on each call under `nn.train`, so pass `ctx` on to the layer. The keys
    are `parametrizations.weight.original`, `0._u` and `0._v`. torch's older `weight_orig`,
    `weight_u` and `weight_v` load too.

    Args:
        layer: A layer that holds the weight itself.
        name: The weight's attribute.
        n_power_iterations: Rounds of the power method in each call.
        eps: The least norm that a vector is divided by.
        dim: The axis of the outputs: by default 0, or 1 for a transposed convolution.
        key: Draws the first guess at the singular vectors.

    >>> key = jax.random.key(0)
    >>> layer = nn.spectral_norm(nn.Linear(3, 2, key=key), key=key)
    >>> round(jnd.linalg.svdvals(layer.weight)[0].item(), 2)
    1.0
    """
    weight, rounds = _weight(layer, name), as_int("n_power_iterations", n_power_iterations, 1)
    if dim is None:
        dim = int(isinstance(layer, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d))
    along = as_axis("dim", dim, weight.ndim)
    return _parametrized(layer, name, _SpectralNorm(weight, rounds, eps, along, key))
