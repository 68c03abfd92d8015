"""Writing a model as a folder."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from jnd import io, nn
from jnd._kernels.quantized import STORED_ENDS, QuantizedWeight
from jnd.io._base.atomic import writing
from jnd.models._hub.files import NAMES, PREPROCESSOR, TEMPLATES
from jnd.models._hub.repository import INDEX, NARROW, NARROW_INDEX, WEIGHTS, as_json, parse_json
from jnd.models._inputs.images import Preprocessing
from jnd.nn._base.pytree import arrays
from jnd.nn._tools.lora import has_adapters


def save(model: Any, folder: str | os.PathLike[str], shard_bytes: int | None) -> None:
    """`Model.save_pretrained`."""
    if has_adapters(model):
        raise ValueError(
            "the model has LoRA adapters: save nn.merge_lora(model), or the adapters alone with "
            "models.save_adapter"
        )
    if "config" not in vars(model):
        raise ValueError(
            "this model comes from an older pickle, and has no config. Build one like it, and "
            "fill that with nn.load_state_dict(new, nn.state_dict(model))"
        )
    state, is_tied = _state(model)
    is_narrow = any(isinstance(x, QuantizedWeight) for _, x in arrays(model))
    files = _files(model, is_tied)
    path = Path(folder).expanduser()
    path.mkdir(parents=True, exist_ok=True)
    name = ((WEIGHTS, INDEX), (NARROW, NARROW_INDEX))[is_narrow][shard_bytes is not None]
    stale = _weight_files(path, (WEIGHTS, INDEX, NARROW, NARROW_INDEX))
    # A tokenizer that the user put beside this very model stays.
    old = path / "config.json"
    if model._files.has_tokenizer or (old.is_file() and old.read_bytes() != files["config.json"]):
        stale |= {
            *NAMES,
            *(f"{TEMPLATES}/{file.name}" for file in path.glob(f"{TEMPLATES}/*.jinja")),
        }
    io.save(path / name, state if is_narrow else model._to_file(state), shard_bytes=shard_bytes)
    for each, contents in files.items():
        (path / each).parent.mkdir(exist_ok=True)
        with writing(path / each) as file:
            file.write(contents)
    for each in stale - _weight_files(path, [name]) - files.keys():
        (path / each).unlink(missing_ok=True)


def _state(model: Any) -> tuple[dict[str, Any], bool]:
    """The arrays to write, and whether those that the config ties still are."""
    state, wanted = nn.state_dict(model), nn.state_dict(model._blank(model.config))
    narrow = {k for k in wanted if k + STORED_ENDS[-1] in state}
    beside = {key + end for key in narrow for end in STORED_ENDS[1:]}
    shapes = {
        k: (nn.get_at(model, k) if k in narrow else state[k]).shape for k in state.keys() - beside
    }
    if odd := sorted({k for k, _ in shapes.items() ^ {(k, x.shape) for k, x in wanted.items()}}):
        raise ValueError(
            f"the model no longer fits its config, at {', '.join(odd[:4])}. Bring the config "
            "up to date with model.replace(config=dataclasses.replace(model.config, ...)), or "
            "save the weights alone with io.save"
        )
    # Tied weights may differ by now, for instance after a LoRA merge into one of them.
    if not all(nn.get_at(model, a) is nn.get_at(model, b) for a, b in model._ties()):
        return state, False
    twins = {other + end for _, other in model._ties() for end in STORED_ENDS}
    return {name: x for name, x in state.items() if name not in twins}, True


def _files(model: Any, is_tied: bool) -> dict[str, bytes]:
    fields = model._files.settings("config.json") | model.config._to_json()
    if not is_tied:
        fields["tie_word_embeddings"] = False
    if model.labels:
        fields["id2label"] = dict(enumerate(model.labels))
        fields["label2id"] = {label: i for i, label in enumerate(model.labels)}
    fields["dtype"] = fields["torch_dtype"] = str(model._float_dtype())
    files: dict[str, bytes] = model._files.current() | {"config.json": as_json(fields)}
    if isinstance(steps := getattr(model, "preprocessing", None), Preprocessing):
        own = model._files.settings(PREPROCESSOR)
        if not own or steps != Preprocessing._from_transformers(own, fields["model_type"]):
            files[PREPROCESSOR] = as_json(steps._to_transformers())
    return files


def _weight_files(folder: Path, names: Iterable[str]) -> set[str]:
    """These, and the shards that those among them which are indexes list."""
    found = set(names)
    for index in [folder / name for name in found if name.endswith(".json")]:
        with suppress(OSError, io.LoadError, AttributeError, TypeError):
            shards = set(parse_json(index.read_bytes(), index).get("weight_map", {}).values())
            found |= {file.name for file in folder.glob("*.safetensors")} & shards
    return found
