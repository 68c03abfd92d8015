"""Filling the models that a config describes with the weights of transformers."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd import io, nn
from jnd._core.dtypes import DType
from jnd.io._base.placement import Placement, place_for, put
from jnd.models import _text_files
from jnd.models._bert import Bert
from jnd.models._config import GENERATION
from jnd.models._configured import Configured, State, TextModel, as_json
from jnd.models._dinov2 import Dinov2
from jnd.models._gpt2 import GPT2
from jnd.models._llama import Llama
from jnd.models._preprocessing import Preprocessing
from jnd.models._repository import Repository

FAMILIES: dict[str, type[Configured]] = {
    name: cls for cls in (GPT2, Llama, Bert, Dinov2) for name in cls._config_class._families
}
_CLASSIFYING = ("sequence", "image", "token")
# The keys of every family's heads. The rest belong to the body.
_HEAD = re.compile(r"(lm_head|cls|classifier|qa_outputs|score|multiple_choice_head)\..*")


def load(
    repository: Repository,
    fields: Mapping[str, Any],
    dtype: DType | None,
    device: Placement,
    key: jax.Array | None,
    head: str | None,
    num_classes: int | None,
) -> Any:
    """What `models.pretrained` gives for a config of one of the `FAMILIES`."""
    cls = FAMILIES[fields["model_type"]]
    changes = _new_head(cls, head, num_classes)
    with blaming_config(repository):
        config = cls._config_class._from_json(fields, **changes)
        blank = jax.eval_shape(lambda: cls(config, key=jax.random.key(0)))
        extras = _extras(blank, repository, fields, keep_labels=not changes or key is None)
    if key is not None and not changes:
        with staging(device):
            model = cls(config, key=key, dtype=dtype or jnp.float32)
        return placed(model, nn.state_dict(model), device).replace(**extras)

    path = repository.weights()
    if dtype is None:
        dtype = max(io.inspect(path).values(), key=lambda info: np.prod(info.shape)).dtype
        dtype = dtype if dtype in (jnp.bfloat16, jnp.float16) else np.dtype(jnp.float32)
    # Arrays that are bound for other places wait in host memory, where they get their layouts.
    state = read_state(repository, dtype, None if device is None else "cpu")
    if "pooler" in vars(blank) and not any("pooler." in name for name in state):
        config = dataclasses.replace(config, add_pooling_layer=False)  # type: ignore[call-arg]
    blank = jax.eval_shape(lambda: cls(config, key=jax.random.key(0), dtype=dtype))
    with staging(device):
        state = _for_model(blank, state, drop_head=bool(changes), draw_from=key)
    try:
        return placed(blank, state, device).replace(**extras)
    except ValueError as error:
        hint = "\nFor a head that the file lacks, pass key= to draw it" if changes else ""
        raise io.LoadError(f"{repository.name}: {error}{hint}") from None


def read_state(repository: Repository, dtype: DType | None, device: Placement = None) -> State:
    """The repository's state dict."""
    state = io.load(repository.weights(), dtype=dtype, device=device)
    if not isinstance(state, Mapping):
        raise io.LoadError(
            f"{repository.name}: it holds one {type(state).__name__}, not a state dict"
        )
    return {str(name): value for name, value in state.items()}


def staging(device: Placement) -> AbstractContextManager[Any]:
    """A context in which new arrays that are bound for `device` wait in host memory."""
    return nullcontext() if device is None else jax.default_device(place_for("cpu", "", ()))


def placed(model: Any, state: State, device: Placement) -> Any:
    """`model` with the arrays of `state`, each where `device` wants it."""
    if device is not None:
        places = [place_for(device, name, tuple(x.shape)) for name, x in state.items()]
        state = dict(zip(state, put(list(map(np.asarray, state.values())), places), strict=True))
    return nn.load_state_dict(model, state)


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


def labels_of(fields: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The names of the classes in a config of transformers or timm."""
    names = fields.get("id2label") or {}
    return tuple(fields.get("label_names") or [names[str(i)] for i in range(len(names))]) or None


def _new_head(cls: type[Configured], head: str | None, classes: int | None) -> dict[str, Any]:
    heads = cls._config_class._heads
    if head is not None and head not in heads:
        raise ValueError(f"the heads of {cls.__name__} are {', '.join(heads)}, got head={head!r}")
    if classes is None:
        return {} if head is None else {"head": head}
    usable = [name for name in _CLASSIFYING if name in heads and head in (name, None)]
    if not usable:
        raise ValueError(
            f"num_classes= needs a classifying head, and {cls.__name__} with head={head!r} has none"
        )
    return {"head": usable[0], "num_labels": classes}


def _for_model(
    blank: Configured, state: State, drop_head: bool, draw_from: jax.Array | None
) -> State:
    """A file's arrays under the model's keys. With a key, the head is drawn afresh."""
    wanted, prefix = nn.state_dict(blank), f"{blank._prefix}."
    own_prefix = "" if blank.config.head == "none" else prefix
    state = {
        name if _HEAD.fullmatch(name) else own_prefix + name.removeprefix(prefix): x
        for name, x in blank._from_file(state).items()
    }

    def is_kept(name: str) -> bool:
        if _HEAD.fullmatch(name) and drop_head:
            return draw_from is None and name in wanted
        return name in wanted or not re.fullmatch(blank._unused, name)

    state = {name: x for name, x in state.items() if is_kept(name)}
    if draw_from is not None:
        tied = {other for _, other in blank._ties()}
        new = [k for k in wanted if k not in {*state, *tied} and (_HEAD.match(k) or "pooler." in k)]
        for i, name in enumerate(new):
            drawn = blank._first_value(name, wanted[name].shape, jax.random.fold_in(draw_from, i))
            state[name] = drawn.astype(wanted[name].dtype)
    return state


def _extras(
    blank: Configured, repository: Repository, fields: Mapping[str, Any], keep_labels: bool
) -> dict[str, Any]:
    """The attributes that come from the repository's other files."""
    classifies = keep_labels and blank.config.head in _CLASSIFYING
    extras: dict[str, Any] = {"_labels": labels_of(fields) if classifies else None}
    if isinstance(blank, TextModel):
        files = repository.optional(_text_files.NAMES)
        if "tokenizer.json" not in files:
            files |= repository.optional(_text_files.OLDER_NAMES)
        if older := {
            k: v for k, v in fields.items() if re.fullmatch(GENERATION, k) and v is not None
        }:
            files.setdefault("generation_config.json", as_json(older))
        extras["_files"] = _text_files.TextFiles(files)
    elif found := repository.config("preprocessor_config.json"):
        extras["preprocessing"] = Preprocessing._from_transformers(found, fields["model_type"])
    return extras
