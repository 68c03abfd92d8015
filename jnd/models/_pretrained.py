"""Models by name, filled with the weights of torchvision, timm or transformers."""

import functools
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jnd import io, nn
from jnd._core.docstrings import documented
from jnd._core.dtypes import DTypeLike
from jnd.io._base.placement import Placement
from jnd.models import _loading
from jnd.models._classifier import Classifier
from jnd.models._config import check_field
from jnd.models._preprocessing import Preprocessing
from jnd.models._repository import Repository, Weights
from jnd.models._resnet import ResNet
from jnd.models._vit import ViT
from jnd.nn._base.fresh_weights import weight_dtype

_CLASSIFIER = """
It takes images `(N, 3, H, W)`, as from `model.preprocess`, and gives logits `(N, num_classes)`.

Args:
    weights: A Hugging Face repository such as "timm/resnet18.a1_in1k", a folder laid out like one,
        or a file. A ResNet's keys may be those of torchvision, timm or transformers.
    key: Draws fresh weights. Together with `weights`, it draws only a new last layer.
    num_classes: The number of logits: by default that of the weights, or 1000.
"""

C = TypeVar("C", bound=Classifier)

_RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
_IDENTITY = ("architecture", "model_type", "depths")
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


@documented(_CLASSIFIER)
def resnet18(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-18, pretrained or fresh.

    >>> jax.eval_shape(lambda: jnd.models.resnet18(key=jax.random.key(0))).fc.weight.shape
    (1000, 512)
    """
    return _resnet("resnet18", weights, key, num_classes)


@documented(_CLASSIFIER)
def resnet34(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-34, pretrained or fresh."""
    return _resnet("resnet34", weights, key, num_classes)


@documented(_CLASSIFIER)
def resnet50(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-50, pretrained or fresh."""
    return _resnet("resnet50", weights, key, num_classes)


@documented(_CLASSIFIER)
def resnet101(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-101, pretrained or fresh."""
    return _resnet("resnet101", weights, key, num_classes)


@documented(_CLASSIFIER)
def resnet152(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-152, pretrained or fresh."""
    return _resnet("resnet152", weights, key, num_classes)


@documented(_CLASSIFIER)
def vit(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ViT:
    """A Vision Transformer of transformers, such as "google/vit-base-patch16-224".

    Its size comes from the config, and without one is that of ViT-B/16.
    """
    repository, config = _opened(weights)
    return _made(_vit_builder(repository, config), repository, config, key, num_classes)


def pretrained(
    weights: Weights,
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    device: Placement = None,
    head: str | None = None,
    num_classes: int | None = None,
    key: jax.Array | None = None,
) -> Any:
    """The model that the config of a repository or a folder describes, with its weights.

    That is a `GPT2`, a `Llama` (also Mistral, Qwen 2 and Qwen 3), a `Bert` (also RoBERTa), a
    `Dinov2`, a `ViT` or a `ResNet`. A setting that would change the numbers is applied or refused.

    Args:
        weights: A Hugging Face repository, such as "distilbert/distilgpt2", or a folder laid out
            like one. The weights may be safetensors or torch's files, whole or in shards.
        dtype: The dtype of the weights. By default the file's, or float32 for ResNets and ViTs.
        revision: A branch, a tag or a commit of the repository.
        device: Where the weights go, as in `io.load`. A function is given keys of the state dict.
        head: Another head than the config names, such as "none", or a `Bert`'s "token".
        num_classes: The size of a new classifying head.
        key: With `head` or `num_classes`, it draws the new head. Alone, it draws all the weights
            afresh, for training from scratch, and none are downloaded.

    Raises:
        io.LoadError: The config asks for what jnd lacks, or the weights do not fit it.
        ConnectionError: Hugging Face cannot be reached, and the files are not in its cache.

    >>> config = jnd.models.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    >>> jnd.models.GPT2(config, key=jax.random.key(0)).save_pretrained("tiny")
    >>> jnd.models.pretrained("tiny", dtype=jnd.bfloat16)(jnd.array([[3, 1, 4]])).dtype
    dtype(bfloat16)
    """
    repository = Repository(weights, revision)
    config, floats = repository.config(), None if dtype is None else weight_dtype(dtype)
    if str(config.get("model_type")) in _loading.FAMILIES:
        return _loading.load(repository, config, floats, device, key, head, num_classes)
    build = _classifier_builder(repository, config)
    if head is not None:
        raise ValueError("a ResNet or a ViT has one kind of head: for a new one, pass num_classes=")
    with _loading.staging(device):
        if key is not None and num_classes is None:
            classes = config.get("num_classes") or len(config.get("id2label", ())) or 1000
            model = _configured(build(num_classes=classes, key=key), repository, config)
        else:
            model = _made(build, repository, config, key, num_classes)
        model = nn.map_parameters(lambda _, p: p.astype(floats or jnp.float32), model)
    return _loading.placed(model, nn.state_dict(model), device)


def _classifier_builder(repository: Repository, config: Mapping[str, Any]) -> Callable[..., Any]:
    if config.get("model_type") == "vit":
        return _vit_builder(repository, config)
    for name, (depths, bottleneck) in _RESNETS.items():
        layout = (config.get("depths"), config.get("layer_type", "bottleneck") == "bottleneck")
        if name == config.get("architecture") or layout == (list(depths), bottleneck):
            return _resnet_builder(name, repository, config)
    found = config.get("architecture") or config.get("model_type")
    known = ", ".join([*_RESNETS, "vit", *_loading.FAMILIES])
    raise io.LoadError(
        f"{repository.name}: {f'it holds a {found!r:.80}' if found else 'it has no config.json'}. "
        f"Models that load by their config are {known}. For any other, use porting.from_torch, or "
        "export it from torch and use io.load_model"
    )


def _opened(weights: Weights | None) -> tuple[Repository | None, dict[str, Any]]:
    return (None, {}) if weights is None else (found := Repository(weights), found.config())


def _resnet(
    name: str, weights: Weights | None, key: jax.Array | None, num_classes: int | None
) -> ResNet:
    repository, config = _opened(weights)
    return _made(_resnet_builder(name, repository, config), repository, config, key, num_classes)


def _resnet_builder(
    name: str, repository: Repository | None, config: Mapping[str, Any]
) -> Callable[..., ResNet]:
    depths, bottleneck = _RESNETS[name]
    _require(repository, config, architecture=name, model_type="resnet", depths=list(depths))
    widths = [width * (4 if bottleneck else 1) for width in (64, 128, 256, 512)]
    _require(repository, config, hidden_sizes=widths, embedding_size=64, num_channels=3)
    # These would change the results and not the shapes.
    _require(repository, config, downsample_in_bottleneck=False, downsample_in_first_stage=False)
    _require(repository, config, hidden_act="relu", global_pool="avg", model_args={})
    return functools.partial(ResNet, depths, bottleneck)


def _vit_builder(repository: Repository | None, config: Mapping[str, Any]) -> Callable[..., ViT]:
    _require(repository, config, model_type="vit", hidden_act="gelu", architecture="a ViT")
    _require(repository, config, qkv_bias=True, num_channels=3, pruned_heads={})
    settings = {ours: config[theirs] for theirs, ours in _VIT_SETTINGS.items() if theirs in config}
    if repository is not None:
        with _loading.blaming_config(repository):
            for name in _VIT_SETTINGS.keys() & config.keys():
                check_field(name, config[name], float if name == "layer_norm_eps" else int)
    for name in ("hidden_dropout_prob", "attention_probs_dropout_prob"):
        if config.get(name):
            warnings.warn(
                f"ViT has no dropout, so training ignores the config's {name}", stacklevel=3
            )
    return functools.partial(ViT, **settings)


def _require(repository: Repository | None, config: Mapping[str, Any], **expected: Any) -> None:
    for name, value in (expected | {"quantization_config": None}).items():
        if repository is not None and config.get(name, value) != value:
            other = ". models.pretrained picks the model by the config" if name in _IDENTITY else ""
            raise io.LoadError(
                f"{repository.name}: its {name} is {config[name]!r:.80}, where this model needs "
                f"{value!r}{other}"
            )


def _made(
    build: Callable[..., C],
    repository: Repository | None,
    config: Mapping[str, Any],
    key: jax.Array | None,
    num_classes: int | None,
) -> C:
    if repository is None:
        if key is None:
            raise TypeError("give weights= for a pretrained model, or key= for a fresh one")
        return build(num_classes=1000 if num_classes is None else num_classes, key=key)
    state = {_renamed(name): x for name, x in _loading.read_state(repository, None).items()}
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
    with _loading.blaming_config(repository):
        if "pretrained_cfg" in config:
            preprocessing = Preprocessing._from_timm(config["pretrained_cfg"])
        elif "model_type" in config and (found := repository.config("preprocessor_config.json")):
            preprocessing = Preprocessing._from_transformers(found, config["model_type"])
        return model.replace(preprocessing=preprocessing, _labels=_loading.labels_of(config))


def _renamed(key: str) -> str:
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key
