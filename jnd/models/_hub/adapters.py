"""LoRA adapters in the folders of Hugging Face's peft."""

import collections
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jnd import io, nn
from jnd._core.array import NDArray
from jnd._core.errors import printable
from jnd._kernels.quantized import QuantizedWeight
from jnd.io._base.atomic import writing
from jnd.models._hub.repository import ADAPTER, Repository, Weights, as_json
from jnd.models._image_classifier import Classifier
from jnd.models._model import Model
from jnd.nn._base.layer import L
from jnd.nn._base.pytree import path_of
from jnd.nn._tools.lora import adapters, has_adapters, with_adapter
from jnd.nn._tools.paths import find, own_place
from jnd.nn._tools.quantize import rounded

_FILES, _PREFIX = ("adapter_model.safetensors", "adapter_model.bin"), "base_model.model."
_FACTOR = re.compile(r"(.*)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# peft's name for the task of each head, and the layers that it then expects in the file.
_TASKS = {"lm": "CAUSAL_LM", "sequence": "SEQ_CLS", "token": "TOKEN_CLS", "span": "QUESTION_ANS"}
_TASK_LAYERS: dict[str, tuple[str, ...]] = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}
# The fields that are read here, and those that the file's own keys make needless.
_KNOWN = """alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config
exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform
lora_alpha lora_dropout megatron_core modules_to_save peft_type peft_version qalora_group_size r
rank_pattern revision runtime_config target_modules task_type use_rslora"""
# Other ways to begin change the base model's weights too.
_BEGINNINGS = (True, False, "gaussian", "eva", "orthogonal")


def load_adapter(model: L, adapter: Weights, *, revision: str | None = None) -> L:
    """`model` with the LoRA adapters that peft, or `save_adapter`, wrote.

    As after `nn.lora`, the rest is frozen, but for the layers of peft's `modules_to_save`. Other
    methods than plain LoRA and rsLoRA, such as DoRA, are refused by name.

    Args:
        model: The base model, which may be quantised.
        adapter: A folder, or a Hugging Face repository.
        revision: A branch, a tag or a commit of the repository.

    >>> key = jax.random.key(0)
    >>> model = nn.GatedMLP(16, 64, key=key)
    >>> jnd.models.save_adapter(nn.lora(model, "up_proj", rank=2, key=key), "adapter")
    >>> list(nn.state_dict(nn.parameters(jnd.models.load_adapter(model, "adapter"))))
    ['up_proj.lora.weight.A', 'up_proj.lora.weight.B']
    """
    if not isinstance(model, nn.Layer):
        raise TypeError(f"load_adapter: the model comes first, got {type(model).__name__}")
    if has_adapters(model):
        raise ValueError("load_adapter: the model has adapters already. Use nn.without_lora(model)")
    return Adapter(Repository(adapter, revision)).applied_to(model)


class Adapter:
    """What a folder of peft's holds."""

    def __init__(self, repository: Repository) -> None:
        self.name, self.config = repository.name, repository.config(ADAPTER)
        if not self.config:
            raise FileNotFoundError(f"{self.name!r} has no {ADAPTER}, so it holds no adapter")
        usual = {"peft_type": ("LORA",), "init_lora_weights": _BEGINNINGS}
        for field, value in self.config.items():
            if (
                value not in usual[field]
                if field in usual
                else value and field not in _KNOWN.split()
            ):
                raise self._error(f"jnd does not support {field}={value!r:.60}, only plain LoRA")
        stored = io.load(repository.weights(_FILES))
        self.state = {name.removeprefix(_PREFIX): x for name, x in stored.items()}

    def applied_to(self, model: L) -> L:
        """The base model with the adapters, and with the other weights that came with them."""
        factors: dict[str, dict[str, NDArray]] = collections.defaultdict(dict)
        others = {}
        for name, x in self.state.items():
            if found := _FACTOR.fullmatch(name):
                factors[found[1]][found[2] or found[3]] = x.astype("float32")
            elif not re.search(r"\.(original_module|modules_to_save)\.", name):  # Second copies.
                others[name.replace(".base_layer.", ".")] = x
        if not factors:
            raise self._error("its file has no LoRA weights")
        model = self._with_weights(nn.set_trainable(model, False), others)
        for name, pair in factors.items():
            route, layer = self._layer(model, _renamed(model, name, to_file=False))
            if pair.keys() != {"A", "B"} or not isinstance(
                layer, (nn.Linear, nn.Embedding, *_CONVOLUTIONS)
            ):
                raise self._error(f"{name} lacks a factor, or is a layer that takes no adapter")
            a, b = (x.flatten(1) for x in (pair["A"], pair["B"]))
            a, b = (b.T, a.T) if isinstance(layer, nn.Embedding) else (a, b)
            shape = len(layer.weight), math.prod(layer.weight.shape[1:])
            if (len(b), a.shape[1]) != shape or len(a) != b.shape[1]:
                raise self._misfit(name, (len(b), a.shape[1]), shape)
            dropout = float(self.config.get("lora_dropout") or 0)
            model = with_adapter(model, route, a, b, self._scale(name, len(a)), dropout)
        return model

    def head(self) -> dict[str, Any]:
        """The arguments of `pretrained` that give the base model this adapter's kind of head."""
        task = str(self.config.get("task_type"))
        names = [
            f"{layer}{end}.weight"
            for layer in _TASK_LAYERS.get(task, ())
            for end in ("", ".out_proj")
        ]
        if not (sizes := [len(self.state[name]) for name in names if name in self.state]):
            return {}
        head = next(head for head, name in _TASKS.items() if name == task)
        return {"head": head, "num_classes": None if head == "span" else sizes[0]}

    def _with_weights(self, model: L, others: dict[str, NDArray]) -> L:
        saved = tuple(self.config.get("modules_to_save") or ())
        saved += _TASK_LAYERS.get(str(self.config.get("task_type")), ())
        for name, x in (model._from_file(others) if isinstance(model, Model) else others).items():
            owner, _, last = name.rpartition(".")
            route, layer = self._layer(model, owner)
            steps = _renamed(model, owner, to_file=True).split(".")
            old, path = getattr(layer, last, None), path_of(model, (*route, last))
            if old is None or old.shape != x.shape:
                raise self._misfit(name, x.shape, None if old is None else old.shape)
            is_own = any(".".join(steps[: n + 1]).endswith(saved) for n in range(len(steps)))
            if is_own and not self.config.get("ensure_weight_tying"):  # peft trains a copy.
                model = nn.untie(model, path)
            source = path_of(model, own_place(model, (*route, last)))
            new = x.astype(old.dtype)
            if isinstance(old, QuantizedWeight) and not is_own:
                new = rounded(path, new, old.layout.bits)
            model = nn.set_at(model, source, new)
            if is_own or last == "bias":
                model = nn.set_trainable(model, True, path)
        return model

    def _layer(self, model: nn.Layer, name: str) -> tuple[tuple[str, ...], Any]:
        # An adapter of a bare body fits a model with a head, and the other way about.
        prefix = f"{getattr(model, '_prefix', '')}."
        for path in (name, prefix + name, name.removeprefix(prefix)):
            try:
                (route,) = find(model, re.sub(r"[*?\[]", "_", path)).values()
            except AttributeError:
                continue
            return own_place(model, route), nn.get_at(model, path)
        raise self._error(f"it adapts {name}, which this model lacks. Is it the adapter's base?")

    def _scale(self, name: str, rank: int) -> float:
        patterns = (self.config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", name))
        alpha = next(own, self.config.get("lora_alpha", 8))
        return float(alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank))

    def _misfit(self, name: str, theirs: Any, ours: Any) -> io.LoadError:
        return self._error(
            f"its {name} is for the shape {theirs}, and the model's has {ours}. Load its base "
            "model with the same head, classes and number of tokens"
        )

    def _error(self, text: str) -> io.LoadError:
        return io.LoadError(f"{self.name}: {printable(text)}")


def save_adapter(
    model: nn.Layer, folder: str | os.PathLike[str], *, base: str | None = None
) -> None:
    """Write a model's LoRA adapters as a folder that `load_adapter` and peft both load.

    Weights that train beside them, such as a new head, are written too, as `modules_to_save`.

    Args:
        model: What `nn.lora` or `load_adapter` returned, usually after training.
        folder: It is made if need be. Each file is replaced atomically.
        base: The repository or the folder of the base model: by default, where it was loaded from.

    >>> key = jax.random.key(0)
    >>> jnd.models.save_adapter(nn.lora(nn.GatedMLP(16, 64, key=key), rank=2, key=key), "adapter")
    >>> len(jnd.io.inspect("adapter/adapter_model.safetensors"))
    6
    """
    if not has_adapters(model):
        raise ValueError("save_adapter: the model has no adapters. nn.lora adds them")
    plain: Any = nn.without_lora(model)
    state: dict[str, Any] = {}
    adapted, ranks, alphas, dropout = [], {}, {}, 0.0
    for key, adapter in adapters(model):
        layer = nn.get_at(plain, own := key.removesuffix(".weight"))
        adapted.append(own)
        name = _renamed(plain, own, to_file=True)
        state |= _factors(name, layer, np.asarray(adapter.A), np.asarray(adapter.B))
        ranks[name], alphas[name] = len(adapter.A), adapter.scale * len(adapter.A)
        dropout = max(dropout, adapter.dropout)
    task = _TASKS.get(getattr(getattr(plain, "config", None), "head", ""))
    task = "SEQ_2_SEQ_LM" if task == "CAUSAL_LM" and hasattr(plain, "encode") else task
    saved, biases, others = _trained(plain, adapted, _TASK_LAYERS.get(str(task), ()))
    config = {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": base
        or (plain._files.source if isinstance(plain, Model) else None),
        **_with_pattern("r", "rank_pattern", ranks),
        **_with_pattern("lora_alpha", "alpha_pattern", alphas),
        "lora_dropout": dropout,
        "target_modules": "|".join(map(re.escape, ranks)),
        "fan_in_fan_out": getattr(getattr(plain, "config", None), "model_type", None) == "gpt2",
        "modules_to_save": saved or None,
        "bias": "lora_only" if biases else "none",
        "inference_mode": True,
    }
    path = Path(folder).expanduser()
    path.mkdir(parents=True, exist_ok=True)
    with writing(path / ADAPTER) as file:
        file.write(as_json(config))
        io.save(path / _FILES[0], {_PREFIX + name: x for name, x in (state | others).items()})


def _factors(name: str, layer: Any, a: Any, b: Any) -> dict[str, Any]:
    if isinstance(layer, nn.Embedding):
        return {f"{name}.lora_embedding_A": b.T, f"{name}.lora_embedding_B": a.T}
    if not isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) or getattr(layer, "groups", 1) != 1:
        raise ValueError(
            f"save_adapter: peft adapts linear layers, embeddings and convolutions of one group, "
            f"and {name} is none. Use io.save(path, nn.parameters(model))"
        )
    window = layer.weight.shape[2:]
    return {
        f"{name}.lora_A.weight": a.reshape(len(a), -1, *window),
        f"{name}.lora_B.weight": b.reshape(*b.shape, *[1] * len(window)),
    }


def _trained(plain: Any, adapted: list[str], heads: tuple[str, ...]) -> tuple[Any, Any, Any]:
    """The layers to save whole, the biases of adapted ones that train, and the arrays of both."""
    trained = list(nn.state_dict(nn.parameters(plain)))
    biases = [key for key in trained if key.removesuffix(".bias") in adapted]
    owners = tuple(dict.fromkeys(key.rpartition(".")[0] for key in trained if key not in biases))
    # peft takes every layer whose name ends like one of them.
    layers = [name for name, _ in nn.named_layers(plain) if name and name.endswith(owners + heads)]
    if clash := [
        a for a in adapted if "" in owners or f"{a}.".startswith(tuple(f"{n}." for n in layers))
    ]:
        raise ValueError(
            f"save_adapter: peft cannot both adapt {clash[0]} and save it whole. Leave it out of "
            "nn.lora's globs, and train it with nn.set_trainable"
        )
    whole = dict(item for name in layers for item in _state(plain, name))
    whole = plain._to_modules(whole) if isinstance(plain, Model) else whole
    for key in biases:
        name = _renamed(plain, key.removesuffix(".bias"), to_file=True)
        whole[f"{name}.base_layer.bias"] = nn.get_at(plain, key)
    return [_renamed(plain, name, to_file=True) for name in owners], biases, whole


def _renamed(model: Any, layer: str, to_file: bool) -> str:
    """Only the classifiers of images name their layers otherwise than transformers does."""
    if not (isinstance(model, Classifier) and isinstance(model, Model)):
        return layer
    (key,) = (model._to_modules if to_file else model._from_file)({f"{layer}.weight": None})
    return key.removesuffix(".weight")


def _state(model: nn.Layer, name: str) -> Iterator[tuple[str, Any]]:
    layer = nn.dequantize(nn.get_at(model, name))
    yield from ((f"{name}.{key}", x) for key, x in nn.state_dict(layer).items())


def _with_pattern(field: str, pattern: str, values: Mapping[str, float]) -> dict[str, Any]:
    ((usual, _),) = collections.Counter(values.values()).most_common(1)
    return {field: usual, pattern: {f"^{re.escape(k)}": x for k, x in values.items() if x != usual}}
