"""Building the model that a config describes, and filling it with a repository's weights."""

import dataclasses
import inspect
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jnd import io, nn
from jnd._core.array import wrap
from jnd._core.dtypes import DType, is_floating
from jnd._kernels.quantized import STORED_ENDS
from jnd.io._base.byte_reader import open_source
from jnd.io._base.limits import DEFAULT_LIMITS
from jnd.io._base.materialize import materialise
from jnd.io._base.placement import Placement, place_for, put
from jnd.io._formats import detection
from jnd.models._hub.config import GENERATION
from jnd.models._hub.files import GENERATION_FILE, PREPROCESSOR, Files, text_files
from jnd.models._hub.repository import NARROW, Repository, as_json
from jnd.models._inputs.images import Preprocessing
from jnd.models._model import FAMILIES, Model, State
from jnd.nn._base.pytree import path_of
from jnd.nn._tools.quantize import rounded, widths

_CLASSIFYING = ("sequence", "image", "token")
# The fields of a config.json that speak of its head.
_OF_THE_HEAD = ("problem_type", "finetuning_task", "_num_labels")


class Request(NamedTuple):
    """The arguments of `models.pretrained`."""

    dtype: DType | None = None
    device: Placement = None
    key: jax.Array | None = None
    head: str | None = None
    num_classes: int | None = None
    labels: Sequence[str] | None = None
    bits: int | None = None


def load(repository: Repository, fields: Mapping[str, Any], asked: Request) -> Any:
    """The model of a config whose `model_type` is one of the `FAMILIES`."""
    cls, key, device = FAMILIES[fields["model_type"]], asked.key, asked.device
    changes = _new_head(cls, asked)
    with blaming_config(repository):
        config = cls._config_class._from_json(fields, **changes)
        blank = cls._blank(config)
        extras = _extras(blank, repository, fields, same_head=not changes or key is None)
    if asked.labels is not None:
        extras["_labels"] = tuple(asked.labels)
    if key is not None and not changes:
        with _staging(device):
            model = _fresh(cls, config, key, asked.dtype or np.dtype(np.float32))
            model = model if asked.bits is None else nn.quantize(model, bits=asked.bits)
        return _placed(model, nn.state_dict(model), device).replace(**extras)

    path = repository.weights()
    dtype = asked.dtype or _stored_dtype(cls, path)
    with _staging(device):
        state = _read(blank, path, dtype, asked, drop_head=bool(changes))
        if (fitted := _fitted(blank, state)) != config:
            blank = cls._blank(fitted)
        if key is not None:
            state |= _drawn(blank, state, key, dtype)
    blank = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, dtype if is_floating(x.dtype) else x.dtype), blank
    )
    try:
        model = _placed(blank, state, device).replace(**extras)
    except ValueError as error:
        hint = "\nFor a head that the file lacks, pass key= to draw it" if changes else ""
        raise io.LoadError(f"{repository.name}: {error}{hint}") from None
    return model


@contextmanager
def blaming_config(repository: Repository) -> Iterator[None]:
    """Report what goes wrong in the block as a fault of the repository's config."""
    try:
        yield
    except io.LoadError:
        raise
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise io.LoadError(f"{repository.name}: cannot use its config: {reason}") from error


def _new_head(cls: type[Model], asked: Request) -> dict[str, Any]:
    """The fields of the config that the request changes."""
    heads, head, classes = cls._config_class._heads, asked.head, asked.num_classes
    if head is not None and head not in heads:
        known = ", ".join(heads) or "its own alone"
        raise ValueError(f"the heads of {cls.__name__} are {known}, got head={head!r}")
    if (labels := asked.labels) is not None:
        if isinstance(labels, str) or not all(isinstance(label, str) for label in labels):
            raise TypeError(f"labels must be a list of the classes' names, got {labels!r:.80}")
        if classes not in (None, len(labels)) or not 0 < len(set(labels)) == len(labels):
            raise ValueError(f"labels must name each class once, got {labels!r:.80}")
        classes = len(labels)
    if classes is None:
        return {} if head is None else {"head": head}
    if not heads and "num_labels" in cls._config_class._names():
        return {"num_labels": classes}
    usable = [name for name in _CLASSIFYING if name in heads and head in (name, None)]
    if not usable:
        raise ValueError(
            f"num_classes= or labels= needs a classifying head, and {cls.__name__} with "
            f"head={head!r} has none"
        )
    return {"head": usable[0], "num_labels": classes}


def _extras(
    blank: Model, repository: Repository, fields: Mapping[str, Any], same_head: bool
) -> dict[str, Any]:
    """The attributes that come from the repository's other files, and the config's other fields."""
    config, files = blank.config, {}
    head, others = getattr(config, "head", None), config._others(fields)
    names = fields.get("id2label") or {}
    labels = tuple(fields.get("label_names") or [names[str(i)] for i in range(len(names))])
    classifies = same_head and (head in _CLASSIFYING or not config._heads)
    extras: dict[str, Any] = {"_labels": labels if labels and classifies else None}
    if hasattr(config, "vocab_size") or not config._heads:
        files = text_files(repository, as_encoder=head in (None, "none", "encoder"))
        files |= repository.optional(blank._more_files)
        older = {k: v for k, v in fields.items() if GENERATION.fullmatch(k) and v is not None}
        if older and GENERATION_FILE not in files and hasattr(blank, "decode"):
            files[GENERATION_FILE] = as_json(older)
    if "preprocessing" in vars(blank):
        if "pretrained_cfg" in fields:
            extras["preprocessing"] = Preprocessing._from_timm(fields["pretrained_cfg"])
        elif found := repository.config(PREPROCESSOR):
            kind: Any = type(vars(blank)["preprocessing"])
            extras["preprocessing"] = kind._from_transformers(found, config.model_type)
            files[PREPROCESSOR] = as_json(found)
    if kept := {k: v for k, v in others.items() if same_head or k not in _OF_THE_HEAD}:
        files["config.json"] = as_json(kept)
    extras["_files"] = Files(files, config.model_type, repository.source)
    extras["_files"].unknown = frozenset(repository.unknown)
    return extras


def _fresh(cls: Any, config: Any, key: jax.Array, dtype: DType) -> Any:
    if "dtype" in inspect.signature(cls).parameters:
        return cls(config, key=key, dtype=dtype)
    model = cls(config, key=key)
    return jax.tree.map(lambda x: x.astype(dtype) if is_floating(x.dtype) else x, model)


def _stored_dtype(cls: type[Model], path: Path) -> DType:
    floats = [info for info in io.inspect(path).values() if is_floating(info.dtype)]
    dtype = max(floats, key=lambda info: math.prod(info.shape)).dtype if floats else None
    return np.dtype(dtype if dtype in cls._halves else np.float32)


def _read(blank: Model, path: Path, dtype: DType, asked: Request, drop_head: bool) -> State:
    """A file's arrays under the model's keys. With `bits`, one layer at a time is wide."""
    wanted, is_narrow = nn.state_dict(blank), path.name.startswith(NARROW)
    bits = _bits_by_key(blank, asked.bits)
    if is_narrow and asked.bits is not None:
        raise ValueError(f"the weights in {path.parent} are quantised already: leave out bits=")

    def is_kept(name: str) -> bool:
        whole = re.sub(f"({'|'.join(STORED_ENDS[1:])})$", "", name) if is_narrow else name
        if drop_head and re.fullmatch(blank._head_keys, name):
            return asked.key is None and whole in wanted
        return whole in wanted or not re.fullmatch(blank._unused, name)

    state: State = {}
    # Arrays that are bound for other places wait in host memory, where they get their layouts.
    for part in _parts(path, dtype, None if asked.device is None else "cpu", bool(bits)):
        renamed = part if is_narrow else blank._from_file(part)
        for name, x in ((_own_key(blank, name), x) for name, x in renamed.items()):
            if is_kept(name):
                fits = name in bits and x.shape == wanted[name].shape
                state |= _narrowed(name, x, bits[name]) if fits else {name: x}
    return state


def _parts(path: Path, dtype: DType, device: Placement, by_layer: bool) -> Iterator[State]:
    """A file's state dict: whole, or in a piece for each layer."""
    with open_source(detection.entry_point(path), DEFAULT_LIMITS) as source:
        if not isinstance(stored := detection.read(source), Mapping):
            raise io.LoadError("it holds one array or object, not a state dict")
        pieces: dict[str, State] = {}
        for name, entry in stored.items():
            # Experts are stacked, which takes a copy, so those of each layer come apart anyway.
            layer = re.sub(r"\.experts\..*|\.[^.]*$", "", str(name))
            layer = layer if by_layer or ".experts." in str(name) else ""
            pieces.setdefault(layer, {})[str(name)] = entry
        for piece in pieces.values():
            yield materialise(piece, source, dtype, device)


def _own_key(blank: Model, name: str) -> str:
    """Files of a bare body have no prefix, and others have."""
    if not blank._prefix or re.fullmatch(blank._head_keys, name):
        return name
    prefix = f"{blank._prefix}."
    return ("" if blank.config.head == "none" else prefix) + name.removeprefix(prefix)


def _bits_by_key(blank: Model, bits: int | None) -> dict[str, int]:
    if bits is None:
        return {}
    found = {path_of(blank, route): width for route, width in widths(blank, (), bits).items()}
    return found | {other: found[source] for source, other in blank._ties() if source in found}


def _narrowed(name: str, x: Any, bits: int) -> State:
    return {name + end: wrap(part) for end, part in rounded(name, x, bits).stored().items()}


def _fitted(blank: Model, state: State) -> Any:
    """The config, changed where the file's arrays say otherwise, as transformers would have it."""
    config = blank.config
    has_pooler = getattr(config, "add_pooling_layer", False) and "pooler" in vars(blank)
    if has_pooler and not any("pooler." in name for name in state):
        config = dataclasses.replace(config, add_pooling_layer=False)
    for source, other in blank._ties():
        pair = [state[name] for name in (source, other) if name in state]
        if re.fullmatch(blank._head_keys, other) and len(pair) == 2 and not np.array_equal(*pair):
            config = dataclasses.replace(config, tie_word_embeddings=False)
    return config


def _drawn(blank: Model, state: State, key: jax.Array, dtype: DType) -> State:
    """The arrays of a new head, and of a pooler that it needs and the file lacks."""
    held = {*state, *(other for _, other in blank._ties())}
    shapes = {
        name: tuple(x.shape)
        for name, x in nn.state_dict(blank).items()
        if name not in held and (re.fullmatch(blank._head_keys, name) or "pooler." in name)
    }
    return {name: x.astype(dtype) for name, x in blank._new_head(shapes, key).items()}


def _staging(device: Placement) -> AbstractContextManager[Any]:
    """A context in which new arrays that are bound for `device` wait in host memory."""
    return nullcontext() if device is None else jax.default_device(place_for("cpu", "", ()))


def _placed(model: Any, state: State, device: Placement) -> Any:
    """`model` with the arrays of `state`, each where `device` wants it."""
    if device is not None:
        names = [name for name in state if not name.endswith(STORED_ENDS[-1])]
        places = [place_for(device, name, tuple(state[name].shape)) for name in names]
        state = state | dict(
            zip(names, put([np.asarray(state[k]) for k in names], places), strict=True)
        )
    return nn.load_state_dict(model, state)
