"""Models by name, filled with the weights of torchvision, timm or transformers."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

from jnd import io, nn
from jnd.models._classifier import Classifier
from jnd.models._preprocessing import Preprocessing
from jnd.models._repository import Repository, Weights
from jnd.models._resnet import ResNet
from jnd.models._vit import ViT

C = TypeVar("C", bound=Classifier)

_RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
_VIT_SETTINGS = {
    "image_size": "image_size",
    "patch_size": "patch_size",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "intermediate_size": "hidden",
    "layer_norm_eps": "eps",
}
# From the keys of transformers to ours, applied in order.
_RENAMES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^classifier(\.1)?\.": "fc.",
    r"^resnet\.embedder\.embedder\.": "layer.0.",
    r"^resnet\.encoder\.stages\.(\d)\.layers\.": lambda m: f"layer{int(m[1]) + 1}.",
    r"layer\.(\d)\.convolution": lambda m: f"conv{int(m[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda m: f"bn{int(m[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    r"^vit\.(embeddings\.)?": "",
    r"^position_embeddings": "positions",
    r"^patch_embeddings\.projection": "patches",
    r"^encoder\.layer\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"attention\.attention\.": "",
    r"attention\.output\.dense": "proj",
    r"intermediate\.dense": "fc1",
    r"output\.dense": "fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
}


def resnet18(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-18, pretrained or fresh.

    Args:
        weights: A Hugging Face repository such as "timm/resnet18.a1_in1k", a folder laid out like
            one, or a file. The keys may be those of torchvision, timm or transformers.
        key: Draws fresh weights. Together with `weights`, it draws only a new last layer.
        num_classes: The number of logits: by default that of the weights, or 1000.

    >>> jax.eval_shape(lambda: jnd.models.resnet18(key=jax.random.key(0))).fc.weight.shape
    (1000, 512)
    """
    return _resnet("resnet18", weights, key, num_classes)


def resnet34(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-34, with the arguments of `resnet18`."""
    return _resnet("resnet34", weights, key, num_classes)


def resnet50(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-50, with the arguments of `resnet18`."""
    return _resnet("resnet50", weights, key, num_classes)


def resnet101(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-101, with the arguments of `resnet18`."""
    return _resnet("resnet101", weights, key, num_classes)


def resnet152(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-152, with the arguments of `resnet18`."""
    return _resnet("resnet152", weights, key, num_classes)


def vit(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ViT:
    """A Vision Transformer of transformers, such as "google/vit-base-patch16-224".

    Its size comes from the config, and without one is that of ViT-B/16. The arguments are those of
    `resnet18`.
    """
    config = {} if weights is None else Repository(weights).config()
    _require(weights, config, model_type="vit", hidden_act="gelu", architecture="a ViT")
    settings = {ours: config[theirs] for theirs, ours in _VIT_SETTINGS.items() if theirs in config}
    return _made(functools.partial(ViT, **settings), weights, config, key, num_classes)


def pretrained(weights: Weights) -> Classifier:
    """The ResNet or ViT that the config of a repository or folder describes, with its weights."""
    config = Repository(weights).config()
    if config.get("model_type") == "vit":
        return vit(weights)
    layout = (tuple(config.get("depths", ())), config.get("layer_type") == "bottleneck")
    for name, known in _RESNETS.items():
        if name == config.get("architecture") or layout == known:
            return _resnet(name, weights, None, None)
    found = config.get("architecture") or config.get("model_type")
    raise io.LoadError(
        f"{weights}: {f'it holds a {found!r}' if found else 'it has no config.json'}. Models that "
        f"load by their config are {', '.join(_RESNETS)} and vit. For any other, export it from "
        "torch and use io.load_model"
    )


def _resnet(
    name: str, weights: Weights | None, key: jax.Array | None, num_classes: int | None
) -> ResNet:
    depths, bottleneck = _RESNETS[name]
    config = {} if weights is None else Repository(weights).config()
    _require(weights, config, architecture=name, model_type="resnet", depths=list(depths))
    # These would change the results and not the shapes.
    _require(weights, config, hidden_act="relu", downsample_in_bottleneck=False)
    return _made(functools.partial(ResNet, depths, bottleneck), weights, config, key, num_classes)


def _require(weights: Weights | None, config: Mapping[str, Any], **expected: Any) -> None:
    for name, value in expected.items():
        if config.get(name, value) != value:
            raise io.LoadError(
                f"{weights}: its {name} is {config[name]!r}, where this model needs {value!r}. "
                "models.pretrained picks the model by the config"
            )


def _made(
    build: Callable[..., C],
    weights: Weights | None,
    config: Mapping[str, Any],
    key: jax.Array | None,
    num_classes: int | None,
) -> C:
    if weights is None:
        if key is None:
            raise TypeError("give weights= for a pretrained model, or key= for a fresh one")
        return build(num_classes=1000 if num_classes is None else num_classes, key=key)
    repository = Repository(weights)
    state = repository.state()
    if not isinstance(state, Mapping):
        raise io.LoadError(f"{weights}: it holds one {type(state).__name__}, not a state dict")
    state = {_renamed(str(name)): value for name, value in state.items()}
    saved = next((len(v) for k, v in state.items() if f".{k}".endswith(".fc.bias")), 1000)
    blank = jax.eval_shape(lambda: build(num_classes=saved, key=jax.random.key(0)))
    model: C = nn.load_state_dict(blank, state)
    model = _configured(model, repository, config)
    if key is None:
        if num_classes not in (None, saved):
            raise ValueError(f"the weights have {saved} classes: a new last layer needs key=")
        return model
    head = nn.Linear(nn.get_at(model, "fc").in_features, num_classes or saved, key=key)
    return model.replace(fc=head, _labels=None)


def _configured(model: C, repository: Repository, config: Mapping[str, Any]) -> C:
    """`model`, with the preprocessing and the class names that came with its weights."""
    preprocessing = model.preprocessing
    try:
        if "pretrained_cfg" in config:
            preprocessing = Preprocessing._from_timm(config["pretrained_cfg"])
        elif "model_type" in config and (found := repository.config("preprocessor_config.json")):
            preprocessing = Preprocessing._from_transformers(found)
        names = config.get("id2label", {})
        labels = config.get("label_names") or [names[str(i)] for i in range(len(names))]
    except (LookupError, TypeError, ValueError) as error:
        raise io.LoadError(f"{repository.name}: cannot use its config: {error!r}") from error
    return model.replace(preprocessing=preprocessing, _labels=tuple(labels) or None)


def _renamed(key: str) -> str:
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key
