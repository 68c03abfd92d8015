"""Telling parameters from buffers, for gradients and optimisers."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jnd._core.array import NDArray
from jnd._kernels.quantized import QuantizedWeight
from jnd._ops import autodiff
from jnd.nn._base.layer import Layer
from jnd.nn._base.pytree import children, with_children

T = TypeVar("T")


def parameters(model: T) -> T:
    """`model` with None in place of its buffers and its frozen weights: what optax should see.

    Args:
        model: A layer, or a tuple, list or dict of layers and arrays.

    >>> list(nn.state_dict(nn.parameters(nn.BatchNorm1d(2))))
    ['weight', 'bias']
    """

    def keep(node: Any) -> Any:
        if isinstance(node, Layer):
            left_out = node._structure.buffers | node._structure.fixed
            kept = {k: None if k in left_out else parameters(v) for k, v in children(node).items()}
            return with_children(node, kept)
        if isinstance(node, QuantizedWeight):
            raise ValueError(
                "quantised weights cannot be trained. Train adapters on them, with "
                "nn.lora(model, rank=8, key=key); or freeze them, with nn.set_trainable"
            )
        dtype = getattr(node.data if isinstance(node, NDArray) else node, "dtype", None)
        return node if dtype is None or jnp.issubdtype(dtype, jnp.inexact) else None

    kept: T = jax.tree.map(keep, model, is_leaf=lambda x: isinstance(x, Layer | NDArray))
    return kept


def buffers(model: Any) -> Any:
    """`model` with None in place of everything but its buffers."""
    held = model._structure.buffers
    return with_children(
        model,
        {k: buffers(v) if isinstance(v, Layer) else None for k, v in children(model).items()}
        | {name: vars(model)[name] for name in held},
    )


def overlay(model: T, part: Any, combine: Callable[[Any, Any], Any] = lambda _, new: new) -> T:
    """`model` with its leaves combined with those of `part`, wherever `part` is not None."""
    merged: T = jax.tree.map(
        lambda new, old: old if new is None else combine(old, new),
        part,
        model,
        is_leaf=lambda x: x is None,
    )
    return merged


def merge(model: T, parameters: T) -> T:
    """`model` with these parameters, which have the structure of `nn.parameters(model)`.

    Args:
        model: It supplies the buffers and the frozen weights.
        parameters: The rest.

    >>> norm = nn.BatchNorm1d(2)
    >>> doubled = jax.tree.map(lambda p: 2 * p, nn.parameters(norm))
    >>> nn.merge(norm, doubled)(jnd.ones((1, 2))).round().tolist()
    [[2.0, 2.0]]
    """
    try:
        return overlay(model, parameters, _in_place_of)
    except ValueError as error:
        raise ValueError(
            "nn.merge: parameters must have the structure of nn.parameters(model), and the model "
            "comes first. For arrays by name, use nn.load_state_dict"
        ) from error


def _in_place_of(old: Any, new: Any) -> Any:
    if old is None:
        raise ValueError("the model has None where the parameters have an array")
    return new


def value_and_grad(
    loss: Callable[..., Any], *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad` with respect to the parameters of the first argument, a model.

    Args:
        loss: Called as `loss(model, *args)`, it returns a scalar.
        has_aux: Whether it returns a pair instead, of which the second is passed through: usually
            the model that `nn.train` gave back.

    Returns:
        A function with the arguments of `loss`. It gives the result of `loss`, and the gradients in
        the structure of `nn.parameters(model)`.

    >>> model = nn.Linear(3, 1, key=jax.random.key(0))
    >>> value, grads = nn.value_and_grad(lambda m, x: m(x).sum())(model, jnd.ones(3))
    >>> grads.weight.tolist()
    [[1.0, 1.0, 1.0]]
    """

    @functools.wraps(loss)
    def differentiated(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        def of_parameters(params: Any) -> Any:
            result = loss(overlay(model, params), *args, **kwargs)
            if isinstance(result, tuple) and not has_aux:
                raise TypeError("nn.value_and_grad: the loss returned a tuple: pass has_aux=True")
            return result

        return autodiff.value_and_grad(of_parameters, has_aux=has_aux)(parameters(model))

    return differentiated


def apply_updates(model: T, updates: Any) -> T:
    """`model` with an optimiser's `updates` added to its parameters, in their own dtypes.

    Args:
        model: The model.
        updates: From optax, in the structure of `nn.parameters(model)`.

    >>> norm = nn.LayerNorm(2)
    >>> nn.apply_updates(norm, nn.parameters(norm)).weight.tolist()
    [2.0, 2.0]
    """

    def add(old: jax.Array, update: jax.Array) -> jax.Array:
        if jnp.shape(update) != old.shape:
            raise ValueError(
                f"nn.apply_updates: an update of shape {jnp.shape(update)} does not fit "
                f"a parameter of shape {old.shape}"
            )
        return (old + update).astype(old.dtype)

    return overlay(model, updates, add)
