"""ChAI's model folders: `specification.json`, and a .chdata file for each tensor."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jnd import nn
from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._core.dtypes import narrow_dtype
from jnd.io._base.byte_reader import Source, open_source
from jnd.io._base.errors import LoadError, UnsupportedOps, naming, parsing
from jnd.io._base.limits import Limits, check_limit
from jnd.io._base.materialize import materialise
from jnd.io._formats import chdata
from jnd.nn._base.pytree import join

_SPECIFICATION = "specification.json"


class Flatten(nn.Flatten):
    """`nn.Flatten`, for which a `(C, H, W)` image or a vector has no batch axis to keep."""

    def __call__(self, x: ArrayLike) -> NDArray:  # type: ignore[override]
        return wrap(raw(x).ravel()) if raw(x).ndim in (1, 3) else super().__call__(x)


class LogSoftmax(nn.Layer):
    """`nn.LogSoftmax`, which takes a vector as one sample whatever `dim` is."""

    def __init__(self, dim: int | None) -> None:
        self.dim = dim

    def __call__(self, x: ArrayLike) -> NDArray:
        return nn.functional.log_softmax(x, 0 if raw(x).ndim == 1 else self.dim)


def matches(path: Path) -> bool:
    """Whether `path` is a folder, or the specification in one."""
    return path.is_dir() or path.name == _SPECIFICATION


def read(path: Path, limits: Limits, guess: bool) -> nn.Layer:
    """The model in a folder, made of ordinary layers."""
    if path.is_dir() and not (path := path / _SPECIFICATION).exists():
        raise LoadError(f"{path.parent}: it is not a ChAI model folder: it has no {_SPECIFICATION}")
    with open_source(path, limits) as source, parsing("the specification"):
        tree = json.loads(source.read(0, source.size, "the specification"))
        if unknown := _unknown_types(tree, limits, 1):
            raise UnsupportedOps(unknown, "A ChAI folder may hold " + ", ".join(_LEAVES))
        return _build(tree, "", source, guess)


def _unknown_types(node: dict[str, Any], limits: Limits, depth: int) -> list[str]:
    check_limit(limits, "nesting", depth, "its layers are nested to depth")
    if inner := node.get("subModules"):
        return [name for sub in inner.values() for name in _unknown_types(sub, limits, depth + 1)]
    return [] if node["layerType"] in (*_LEAVES, "Sequential") else [node["layerType"]]


def _build(node: dict[str, Any], path: str, source: Source, guess: bool) -> nn.Layer:
    if (kind := node["layerType"]) not in _LEAVES:
        inner = node.get("subModules", {})
        order = node.get("subModuleOrder", inner)
        if kind != "Sequential" and not guess:
            raise _unknown(
                path,
                f"is a {kind!r:.80}, whose forward is not in the folder. If that only runs its "
                "children in order, with no skip connection, activation or reshape between them",
            )
        return nn.Sequential(
            {name: _build(inner[name], join(path, name), source, guess) for name in order}
        )
    settings = {name: _parsed(text) for name, text in node.get("attributes", {}).items()}
    weights = _weights(path, source) if kind in ("Conv2d", "Linear") else {}
    if kind == "Conv2d" and len(set(kernel := weights["weight"].shape[2:])) > 1 and not guess:
        raise _unknown(
            path,
            f"has a kernel of shape {kernel}, and the folder has only the first number of a tuple. "
            "If its stride, padding and dilation are the same along both axes",
        )
    with naming(f"layer {path!r}"), parsing(f"the {kind}"):
        # No weights are drawn only to be replaced.
        layer = jax.eval_shape(lambda: _LEAVES[kind](settings, weights))
        return nn.load_state_dict(layer, weights)  # type: ignore[no-any-return]


def _unknown(path: str, what: str) -> LoadError:
    subject = f"the layer {path!r:.120}" if path else "the model"
    return LoadError(f"{subject} {what}, pass guess=True")


def _weights(path: str, source: Source) -> dict[str, NDArray]:
    weights = {}
    for name in ("weight", "bias"):
        file = join(path, name, "chdata")
        if Path(file).name != file:
            raise LoadError(f"the layer name {path!r:.80} points outside the folder")
        try:
            with naming(file):
                stored = chdata.read(source.sibling(file))
                dtype = narrow_dtype(np.promote_types(stored.dtype, np.float32))
                weights[name] = materialise(stored, source, dtype)
        except FileNotFoundError:
            if name == "weight":
                raise LoadError(f"the file {file!r} is missing") from None
    return weights


def _parsed(text: Any) -> Any:
    """Every attribute is written as a string."""
    try:
        return json.loads(str(text).lower().replace("none", "null"))
    except ValueError:
        return text


def _chosen(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: settings[name] for name in names if name in settings}


def _weighted(weights: dict[str, NDArray]) -> dict[str, Any]:
    return {"bias": "bias" in weights, "dtype": weights["weight"].dtype, "key": jax.random.key(0)}


def _conv(settings: dict[str, Any], weights: dict[str, NDArray]) -> nn.Layer:
    # Only the weight tells both sides of the kernel.
    outputs, inputs, *kernel = weights["weight"].shape
    return nn.Conv2d(
        settings.get("in_channels", inputs * settings.get("groups", 1)),
        settings.get("out_channels", outputs),
        tuple(kernel),
        **_chosen(settings, "stride", "padding", "dilation", "groups", "padding_mode"),
        **_weighted(weights),
    )


def _linear(settings: dict[str, Any], weights: dict[str, NDArray]) -> nn.Layer:
    outputs, inputs = weights["weight"].shape
    sizes = settings.get("in_features", inputs), settings.get("out_features", outputs)
    return nn.Linear(*sizes, **_weighted(weights))


_LEAVES: dict[str, Callable[[dict[str, Any], dict[str, NDArray]], nn.Layer]] = {
    "Conv2d": _conv,
    "Linear": _linear,
    "Dropout": lambda settings, _: nn.Dropout(**_chosen(settings, "p")),
    "Flatten": lambda settings, _: Flatten(**_chosen(settings, "start_dim", "end_dim")),
    "ReLU": lambda settings, _: nn.ReLU(),
    "MaxPool2d": lambda settings, _: nn.MaxPool2d(
        **_chosen(settings, "kernel_size", "stride", "padding", "dilation", "ceil_mode")
    ),
    "AdaptiveAvgPool2d": lambda settings, _: nn.AdaptiveAvgPool2d(settings["output_size"]),
    "LogSoftmax": lambda settings, _: LogSoftmax(settings.get("dim")),
}
