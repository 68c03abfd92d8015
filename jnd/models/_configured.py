"""What the models that a config describes have in common: fresh weights, and saving."""

import abc
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jnd import io, nn
from jnd._core.array import ArrayLike, raw, wrap
from jnd._core.dtypes import DTypeLike
from jnd._core.errors import check_rank
from jnd.io._base.atomic import writing
from jnd.models._config import Config
from jnd.models._repository import INDEX, WEIGHTS
from jnd.models._text_files import TextFiles
from jnd.nn._base import fresh_weights
from jnd.nn._tools.lora import has_adapters

State = dict[str, Any]


class Parts(nn.Layer):
    """Layers and arrays under the names that transformers gives them."""

    def __init__(self, /, **parts: Any) -> None:
        vars(self).update({k: wrap(v) if isinstance(v, jax.Array) else v for k, v in parts.items()})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this part of the model has no {name!r}")


class Configured(nn.Layer):
    """A model that is built from a config, and has the state dict keys of transformers."""

    _config_class: ClassVar[type[Config]]
    # Keys that files hold and no model needs.
    _unused: ClassVar[str] = r"(?!)"

    config: Any

    def __init__(self, config: Any, *, key: jax.Array, dtype: DTypeLike = jnp.float32) -> None:
        if not isinstance(config, self._config_class):
            raise TypeError(
                f"config must be a models.{self._config_class.__name__}, got {config!r:.60}. To "
                "load a model by name, use models.pretrained"
            )
        self.config = config
        self._files = TextFiles({})
        self._labels: tuple[str, ...] | None = None
        # The layers' own first weights are never computed: `_first_value` draws those of the
        # family.
        blank = jax.eval_shape(lambda: self._parts(fresh_weights.split(key, 1)[0]))
        keys = iter(fresh_weights.split(key, len(jax.tree.leaves(blank))))
        dtype = fresh_weights.weight_dtype(dtype)
        drawn = nn.map_parameters(
            lambda name, p: self._first_value(name, p.shape, next(keys)).astype(dtype), blank
        )
        vars(self).update({name: vars(drawn)[name] for name in drawn._structure.names})
        for source, other in self._ties():
            nn.tie(self, source, other)

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The names of the classes, if the weights came with them."""
        return self._labels

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, shard_bytes: int | None = None
    ) -> None:
        """Write a folder that `models.pretrained` and transformers' `from_pretrained` both load.

        It has the weights, the config, and the tokenizer or preprocessing that the model came with.
        Each file is replaced atomically.

        Args:
            folder: It is made if need be.
            shard_bytes: Split the weights into files of about this size.
        """
        if has_adapters(self):
            raise ValueError(
                "the model has LoRA adapters: save nn.merge_lora(model), or the adapters alone "
                "with io.save(path, nn.parameters(model))"
            )
        state, fields = nn.state_dict(self), self.config._to_json()
        self._check_fits(state)
        if (ties := self._ties()) and all(state[a].data is state[b].data for a, b in ties):
            state = {name: x for name, x in state.items() if name not in {b for _, b in ties}}
        elif ties:  # The tied weights differ now, for instance after a LoRA merge into one.
            fields["tie_word_embeddings"] = False
        if self._labels:
            fields["id2label"] = dict(enumerate(self._labels))
            fields["label2id"] = {label: i for i, label in enumerate(self._labels)}
        fields["dtype"] = fields["torch_dtype"] = str(next(iter(state.values())).dtype)
        path = Path(folder).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        new, old = (WEIGHTS, INDEX) if shard_bytes is None else (INDEX, WEIGHTS)
        io.save(path / new, self._to_file(state), shard_bytes=shard_bytes)
        (path / old).unlink(missing_ok=True)
        for name, contents in (self._other_files() | {"config.json": as_json(fields)}).items():
            with writing(path / name) as file:
                file.write(contents)

    def _check_fits(self, state: State) -> None:
        blank = jax.eval_shape(lambda: type(self)(self.config, key=jax.random.key(0)))
        shapes = [{(k, x.shape) for k, x in each.items()} for each in (state, nn.state_dict(blank))]
        if odd := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
            raise ValueError(
                f"the model no longer fits its config, at {', '.join(odd[:4])}. Bring the config "
                "up to date with model.replace(config=dataclasses.replace(model.config, ...)), or "
                "save the weights alone with io.save"
            )

    @property
    @abc.abstractmethod
    def _prefix(self) -> str:
        """The attribute that holds the body. As in transformers, a model with no head has none."""

    @property
    def _body(self) -> Any:
        return self if self.config.head == "none" else getattr(self, self._prefix)

    def _parts(self, key: jax.Array) -> Parts:
        body = self._body_parts(key)
        if self.config.head == "none":
            return Parts(**body)
        return Parts(**{self._prefix: Parts(**body)}, **self._head_parts(key))

    @abc.abstractmethod
    def _body_parts(self, key: jax.Array) -> dict[str, Any]:
        """The layers and arrays below the head. Only their shapes are used, so one key will do."""

    @abc.abstractmethod
    def _head_parts(self, key: jax.Array) -> dict[str, Any]:
        """The layers of the head, by attribute name."""

    def _first_value(self, name: str, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
        if len(shape) == 1:
            return jnp.zeros(shape) if name.endswith("bias") else jnp.ones(shape)
        return float(self.config.initializer_range) * jax.random.normal(key, shape)

    def _ties(self) -> list[tuple[str, str]]:
        """Pairs of keys that are one parameter."""
        return []

    def _from_file(self, state: State) -> State:
        """A file's arrays, under the model's keys and in its layouts."""
        return state

    def _to_file(self, state: State) -> State:
        return state

    def _other_files(self) -> dict[str, bytes]:
        return self._files.contents


class TextModel(Configured):
    """A model of text, which knows its tokenizer."""

    @property
    def tokenizer(self) -> Any:
        """The `tokenizers.Tokenizer` that came with the weights. It neither pads nor truncates."""
        return self._files.tokenizer


def token_count(ids: ArrayLike, most: int | None) -> int:
    """The length of a batch of token ids, which may be at most `most`."""
    if isinstance(ids, str) or hasattr(ids, "ids"):
        raise TypeError("a model takes token ids, (N, T): pass [model.tokenizer.encode(text).ids]")
    shape = raw(ids).shape
    check_rank("input_ids", shape, (2,))
    if most is not None and isinstance(shape[1], int) and shape[1] > most:
        raise ValueError(f"the model has positions for {most} tokens, got {shape[1]}. Cut the text")
    return shape[1]


def as_json(fields: Mapping[str, Any]) -> bytes:
    """The contents of a config file."""
    return json.dumps(fields, indent=2).encode() + b"\n"
