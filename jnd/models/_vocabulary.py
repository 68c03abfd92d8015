"""Changing the number of tokens that a model knows."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jnd import nn
from jnd._core.array import raw, wrap
from jnd._core.errors import as_int
from jnd._kernels.quantized import QuantizedWeight
from jnd.nn._base.pytree import arrays, follow, path_of
from jnd.nn._tools.lora import has_adapters


def resized(model: Any, size: int) -> Any:
    """`Model.resize_token_embeddings`."""
    if not hasattr(getattr(model, "config", None), "vocab_size"):
        raise TypeError(f"a {type(model).__name__} has no table of tokens")
    config = dataclasses.replace(model.config, vocab_size=as_int("size", size, 1))
    weights = {path_of(model, route): follow(model, route) for route, _ in arrays(model)}
    if has_adapters(model) or any(isinstance(x, QuantizedWeight) for x in weights.values()):
        raise ValueError("resize the table of tokens first, and then quantise or add adapters")
    before, after = (nn.state_dict(model._blank(each)) for each in (model.config, config))
    for name in (name for name in after if after[name].shape != before[name].shape):
        if name in weights:  # The others are tied to one of these.
            old = raw(weights[name])
            mean = old.mean(0, dtype=jnp.float32).astype(old.dtype)
            new = jnp.broadcast_to(mean, (max(size - len(old), 0), *mean.shape))
            model = nn.set_at(model, name, wrap(jnp.concatenate([old[:size], new])))
        layer = name.rpartition(".")[0]
        for count in ("num_embeddings", "out_features"):
            if count in vars(nn.get_at(model, layer) if layer else model):
                model = nn.set_at(model, f"{layer}.{count}", size)
    return model.replace(config=config)
