"""Models by name, filled with the weights of torchvision, timm or transformers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

import jax

from jnd import io
from jnd._core.docstrings import documented
from jnd._core.dtypes import DTypeLike
from jnd.io._base.placement import Placement
from jnd.models._families.resnet import NAMED, ResNet
from jnd.models._families.vit import ViT
from jnd.models._hub.adapters import Adapter
from jnd.models._hub.loading import Request, load
from jnd.models._hub.repository import Repository, Weights
from jnd.models._model import FAMILIES
from jnd.nn._base.fresh_weights import weight_dtype

C = TypeVar("C", ResNet, ViT)

_CLASSIFIER = """
It takes images `(N, 3, H, W)`, as from `model.preprocess`, and gives logits `(N, num_classes)`.

Args:
    weights: A Hugging Face repository such as "timm/resnet18.a1_in1k", a folder laid out like one,
        or a file. A ResNet's keys may be those of torchvision, timm or transformers.
    key: Draws fresh weights. Together with `weights`, it draws only a new last layer.
    num_classes: The number of logits: by default that of the weights, or 1000.
"""


@documented(_CLASSIFIER)
def resnet18(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-18, pretrained or fresh.

    >>> jax.eval_shape(lambda: jnd.models.resnet18(key=jax.random.key(0))).fc.weight.shape
    (1000, 512)
    """
    return _named(ResNet, "resnet18", weights, key, num_classes)


@documented(_CLASSIFIER)
def resnet34(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-34, pretrained or fresh."""
    return _named(ResNet, "resnet34", weights, key, num_classes)


@documented(_CLASSIFIER)
def resnet50(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-50, pretrained or fresh."""
    return _named(ResNet, "resnet50", weights, key, num_classes)


@documented(_CLASSIFIER)
def resnet101(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-101, pretrained or fresh."""
    return _named(ResNet, "resnet101", weights, key, num_classes)


@documented(_CLASSIFIER)
def resnet152(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ResNet:
    """ResNet-152, pretrained or fresh."""
    return _named(ResNet, "resnet152", weights, key, num_classes)


@documented(_CLASSIFIER)
def vit(
    weights: Weights | None = None, *, key: jax.Array | None = None, num_classes: int | None = None
) -> ViT:
    """A Vision Transformer of transformers, such as "google/vit-base-patch16-224".

    Its size comes from the config, and without one is that of ViT-B/16.
    """
    return _named(ViT, "vit", weights, key, num_classes)


def pretrained(
    weights: Weights,
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    device: Placement = None,
    head: str | None = None,
    num_classes: int | None = None,
    labels: Sequence[str] | None = None,
    bits: int | None = None,
    config: Mapping[str, Any] | None = None,
    key: jax.Array | None = None,
) -> Any:
    """The model that the config of a repository or a folder describes, with its weights.

    Its class is the family of the config's `model_type`: one of jnd's, or one from `register`. A
    setting that would change the numbers is applied or refused.

    Args:
        weights: A Hugging Face repository, such as "distilbert/distilgpt2", or a folder laid out
            like one. The weights may be safetensors or torch's files, whole or in shards. With
            one of peft's adapters, the base model is loaded too, and the other arguments are its.
        dtype: The dtype of the weights. By default the file's, or float32 for ResNets and ViTs.
        revision: A branch, a tag or a commit of the repository.
        device: Where the weights go, as in `io.load`. A function is given keys of the state dict.
        head: Another head than the config names, such as "none", or a `Bert`'s "token".
        num_classes: The size of a new classifying head.
        labels: The names of its classes, which also give their number.
        bits: 8 or 4, for what `nn.quantize` would give. Only one layer at a time is held wide.
        config: Fields to change in config.json, such as `{"attention_dropout": 0.1}`.
        key: With `head`, `num_classes` or `labels`, it draws the new head. Alone, it draws all the
            weights afresh, for training from scratch, and none are downloaded.

    Raises:
        io.LoadError: The config asks for what jnd lacks, or the weights do not fit it.
        ConnectionError: Hugging Face cannot be reached, and the files are not in its cache.

    >>> config = jnd.models.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    >>> jnd.models.GPT2(config, key=jax.random.key(0)).save_pretrained("tiny")
    >>> jnd.models.pretrained("tiny", dtype=jnd.bfloat16)(jnd.array([[3, 1, 4]])).dtype
    dtype(bfloat16)
    """
    repository = Repository(weights, revision)
    if repository.is_adapter:
        adapter = Adapter(repository)
        if (
            not (base := adapter.config.get("base_model_name_or_path"))
            or Repository(base).is_adapter
        ):
            raise io.LoadError(
                f"{repository.name}: the adapter names no base model. Load that, and give it to "
                "models.load_adapter"
            )
        own: dict[str, Any] = adapter.head()
        if own and key is None:  # The adapter's weights replace all that this draws.
            key = jax.random.key(0)
        own |= {k: x for k, x in [("head", head), ("num_classes", num_classes)] if x is not None}
        own |= {"dtype": dtype, "device": device, "labels": labels, "bits": bits, "config": config}
        model = pretrained(base, revision=adapter.config.get("revision"), key=key, **own)
        return adapter.applied_to(model)
    fields, floats = _fields(repository), None if dtype is None else weight_dtype(dtype)
    if str(fields.get("model_type")) not in FAMILIES:
        found = fields.get("architecture") or fields.get("model_type")
        what = f"it holds a {found!r:.80}" if found else "it has no config.json"
        raise io.LoadError(
            f"{repository.name}: {what}. Models that load by their config are "
            f"{', '.join([*FAMILIES, *NAMED])}. For any other, use models.register or "
            "porting.from_torch, or export it from torch and use io.load_model"
        )
    known = {*fields, *FAMILIES[fields["model_type"]]._config_class._names()} - {"head"}
    if unknown := sorted((config or {}).keys() - known):
        raise ValueError(f"config= has {unknown[0]!r}, which is no field of this model's config")
    labels = labels if labels is None or isinstance(labels, str) else list(labels)
    asked = Request(floats, device, key, head, num_classes, labels, bits)
    return load(repository, {**fields, **(config or {})}, asked)


def _fields(repository: Repository) -> dict[str, Any]:
    """Those of config.json. timm's names an architecture where transformers' has a type."""
    fields = repository.config()
    return {"model_type": "resnet"} | fields if str(fields.get("architecture")) in NAMED else fields


def _named(
    cls: type[C], name: str, weights: Weights | None, key: jax.Array | None, classes: int | None
) -> C:
    """The model of an architecture that the caller names, so that the weights need no config."""
    usual: dict[str, Any] = (
        {"model_type": "vit"} if cls is ViT else {"model_type": "resnet", **NAMED[name]}
    )
    if weights is None:
        if key is None:
            raise TypeError("give weights= for a pretrained model, or key= for a fresh one")
        build: Any = cls
        config = build._config_class(**usual, num_labels=1000 if classes is None else classes)
        return cast(C, build(config, key=key))
    fields = _fields(repository := Repository(weights))
    needed: dict[str, Any] = {"architecture": name, **usual}
    for field, value in needed.items():
        if fields.get(field, value) not in (value, list(value)):
            raise io.LoadError(
                f"{repository.name}: its {field} is {fields[field]!r:.80}, where this model needs "
                f"{value!r}. models.pretrained picks the model by the config"
            )
    biases = io.inspect(repository.weights()).items()
    saved = [x.shape[0] for k, x in biases if re.search(r"\b(fc|classifier(\.1)?)\.bias$", k)]
    if key is None and saved and classes not in (None, saved[0]):
        raise ValueError(f"the weights have {saved[0]} classes: a new last layer needs key=")
    count = saved[0] if saved else 1000
    asked = Request(key=key, num_classes=None if key is None and not classes else classes or count)
    return cast(C, load(repository, usual | {"num_labels": count} | fields, asked))
