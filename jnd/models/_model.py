"""The base of every model that a config describes, and the register of their families."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp

from jnd import nn
from jnd._core.array import ArrayLike, raw, wrap
from jnd._core.dtypes import DType, DTypeLike, is_floating
from jnd._core.errors import check_rank
from jnd.models._hub import saving
from jnd.models._hub.config import Config
from jnd.models._hub.files import Files
from jnd.models._inputs import chat, texts
from jnd.models._vocabulary import resized
from jnd.nn._base import fresh_weights
from jnd.nn._base.parameters import buffers
from jnd.nn._base.pytree import arrays, follow

State = dict[str, Any]
M = TypeVar("M", bound="type[Model]")

FAMILIES: "dict[str, type[Model]]" = {}


class Parts(nn.Layer):
    """Layers and arrays under the names that transformers gives them."""

    def __init__(self, /, **parts: Any) -> None:
        vars(self).update({k: wrap(v) if isinstance(v, jax.Array) else v for k, v in parts.items()})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this part of the model has no {name!r}")


class Model(nn.Layer):
    """A layer that is built from a config, and that `pretrained` and `save_pretrained` know.

    It keeps what came with its weights: the tokenizer, the chat template, the names of the classes
    and the settings of `generate`. For a family of your own, see `models.register`.

    Args:
        config: The model's settings.

    >>> config = jnd.models.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    >>> isinstance(jnd.models.GPT2(config, key=jax.random.key(0)), jnd.models.Model)
    True
    """

    _config_class: ClassVar[type[Config]] = Config
    # The attribute that holds the body, if any. As in transformers, a model with no head has none.
    _prefix: ClassVar[str] = ""
    # Patterns of the keys of heads, and of those that files hold and no model needs.
    _head_keys: ClassVar[str] = (
        r"(lm_head|cls|classifier|qa_outputs|score|multiple_choice_head)\..*"
    )
    _unused: ClassVar[str] = r"(?!)"
    # The dtypes of files that are kept by default. Others become float32.
    _halves: ClassVar[tuple[Any, ...]] = (jnp.bfloat16, jnp.float16)
    _more_files: ClassVar[tuple[str, ...]] = ()

    config: Any

    def __init__(self, config: Any) -> None:
        if not isinstance(config, self._config_class):
            raise TypeError(
                f"config must be a models.{self._config_class.__name__}, got {config!r:.60}. To "
                "load a model by name, use models.pretrained"
            )
        self.config = config
        self._files = Files({})
        self._labels: tuple[str, ...] | None = None

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The names of the classes, if the weights came with them."""
        return self._labels

    @property
    def tokenizer(self) -> Any:
        """The `tokenizers.Tokenizer` that came with the weights. It neither pads nor truncates."""
        return self._files.tokenizer

    def tokenize(
        self,
        text: str | Sequence[str],
        pair: str | Sequence[str] | None = None,
        *,
        max_length: int | None = None,
    ) -> texts.Batch:
        """The model's keyword arguments for some text, as NumPy arrays.

        They are `input_ids` and `attention_mask`, and for pairs perhaps `token_type_ids`. One text
        gives `(T,)`. A list gives `(N, T)`, padded on the right to a power of two, so that few
        lengths are compiled.

        Args:
            text: A string, or a list of them.
            pair: A second text for each, such as the passage to a question.
            max_length: Where to cut a text, in tokens. By default, at the model's limit.
        """
        return texts.tokenize(self, text, pair, max_length)

    def tokenize_chat(
        self,
        messages: str | Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        *,
        reply: bool | None = None,
        max_length: int | None = None,
        **options: Any,
    ) -> texts.Batch:
        """`tokenize` for a conversation, which the model's chat template lays out.

        The result also has `labels`: the ids of the assistant's own tokens, and -100 elsewhere.

        Args:
            messages: Dicts with a "role" and a "content", or a list of such conversations.
            reply: Whether to end with the start of the assistant's turn, as a prompt does. By
                default, unless the last message is the assistant's.
            max_length: Where to cut, in tokens: by default at the model's limit. A prompt that is
                longer is an error.
            **options: Further variables of the template, such as `tools` or `enable_thinking`.
        """
        return chat.tokenize(self, messages, reply, max_length, options)

    def detokenize(self, ids: ArrayLike | Sequence[Any]) -> Any:
        """The text of ids `(T,)`, or a list of texts for several rows, without special tokens.

        Args:
            ids: Token ids, as from `generate`.
        """
        return texts.detokenize(self._files, ids)

    def resize_token_embeddings(self, size: int) -> Self:
        """A copy with a table of `size` tokens. New rows are the mean of the old, and a tie stays.

        Args:
            size: The new number, such as `model.tokenizer.get_vocab_size()` after `add_tokens`.
        """
        model: Self = resized(self, size)
        return model

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, shard_bytes: int | None = None
    ) -> None:
        """Write a folder that `models.pretrained` and transformers' `from_pretrained` both load.

        It has the weights, the config, and the tokenizer or preprocessing that the model came with.
        Each file is replaced atomically, and those of another model are removed. Quantised weights
        stay narrow, and only jnd reads them.

        Args:
            folder: It is made if need be.
            shard_bytes: Split the weights into files of about this size.
        """
        saving.save(self, folder, shard_bytes)

    @classmethod
    def _blank(cls, config: Any) -> Self:
        """The model with shapes in place of its arrays."""
        build: Any = cls
        blank: Self = fresh_weights.shapes_of(lambda key: build(config, key=key))
        if "_files" not in vars(blank):
            raise TypeError(f"{cls.__name__}.__init__ must call super().__init__(config)")
        return blank

    def _float_dtype(self) -> DType:
        """That of the first weight, which is the dtype that the model computes in."""
        weights = (follow(self, route) for route, _ in arrays(self))
        dtype: DType = next(x.dtype for x in weights if is_floating(x.dtype))
        return dtype

    # What follows is for jnd's own families, which have the keys and the first weights of
    # transformers.

    @property
    def _body(self) -> Any:
        return self if self.config.head == "none" else getattr(self, self._prefix)

    def _draw(self, key: jax.Array, dtype: DTypeLike) -> None:
        """In `__init__`, give the model the layers of `_body_parts` and `_head_parts`."""
        first = fresh_weights.split(key, 1)[0]
        if fresh_weights.only_shapes.get():
            parts = self._parts(first)
        else:  # The layers' own first weights are never computed.
            blank, floats = fresh_weights.shapes_of(self._parts), fresh_weights.weight_dtype(dtype)
            keys = iter(fresh_weights.split(key, len(jax.tree.leaves(blank))))

            def first_value(name: str, like: Any) -> jax.Array:
                return self._first_value(name, like.shape, next(keys)).astype(floats)

            parts = nn.map_parameters(first_value, blank)
            for name, like in nn.state_dict(buffers(blank)).items():
                parts = nn.set_at(parts, name, wrap(first_value(name, like)))
        vars(self).update({name: vars(parts)[name] for name in parts._structure.names})
        for source, other in self._ties():
            nn.tie(self, source, other)

    def _parts(self, key: jax.Array) -> Parts:
        body = self._body_parts(key)
        if self.config.head == "none":
            return Parts(**body)
        return Parts(
            **({self._prefix: Parts(**body)} if self._prefix else body), **self._head_parts(key)
        )

    def _body_parts(self, key: jax.Array) -> dict[str, Any]:
        """The layers and arrays below the head. Only their shapes are used, so one key will do."""
        raise NotImplementedError

    def _head_parts(self, key: jax.Array) -> dict[str, Any]:
        """The layers of the head, by attribute name."""
        raise NotImplementedError

    def _first_value(self, name: str, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
        if len(shape) == 1:
            return jnp.zeros(shape) if name.endswith("bias") else jnp.ones(shape)
        spread = float(getattr(self.config, "initializer_range", 0.02))
        return spread * jax.random.normal(key, shape)

    def _new_head(self, shapes: Mapping[str, tuple[int, ...]], key: jax.Array) -> State:
        """First values for these keys."""
        return {
            name: self._first_value(name, shape, jax.random.fold_in(key, i))
            for i, (name, shape) in enumerate(shapes.items())
        }

    def _ties(self) -> list[tuple[str, str]]:
        """Pairs of keys that are one parameter."""
        return []

    def _from_file(self, state: State) -> State:
        """A file's arrays, or those of one of its layers, under the model's keys and layouts."""
        return state

    def _to_file(self, state: State) -> State:
        return state

    def _to_modules(self, state: State) -> State:
        """`_to_file`, but for the names that transformers changes as it loads. peft uses those."""
        return self._to_file(state)


def register(config_class: type[Config]) -> Callable[[M], M]:
    """A decorator that makes a subclass of `Model` the family of a config's `model_type`.

    `pretrained` then builds it as `cls(config, key=key)`, and fills its state dict from the folder.
    If the config has `num_labels`, `num_classes=` and `labels=` draw a new layer `classifier`.

    Args:
        config_class: A subclass of `Config`.

    >>> import dataclasses
    >>> @dataclasses.dataclass(frozen=True, kw_only=True)
    ... class ProbeConfig(jnd.models.Config):
    ...     width: int = 8
    ...     model_type: str = "probe"
    >>> @jnd.models.register(ProbeConfig)
    ... class Probe(jnd.models.Model):
    ...     def __init__(self, config, *, key):
    ...         super().__init__(config)
    ...         self.fc = nn.Linear(config.width, 1, key=key)
    ...
    ...     def __call__(self, x):
    ...         return self.fc(x)
    >>> Probe(ProbeConfig(width=3), key=jax.random.key(0)).save_pretrained("probe")
    >>> jnd.models.pretrained("probe")(jnd.ones((2, 3))).shape
    (2, 1)
    """
    name = getattr(config_class, "model_type", None)
    is_config = isinstance(config_class, type) and issubclass(config_class, Config)
    if not is_config or not isinstance(name, str) or "model_type" not in config_class._names():
        raise TypeError(
            "models.register takes a frozen dataclass that derives from models.Config, and has a "
            f'field such as model_type: str = "mine". Got {config_class!r:.80}'
        )
    names = list(config_class._families) if name in config_class._families else [name]

    def decorate(cls: M) -> M:
        if not issubclass(cls, Model):
            raise TypeError(f"{cls.__name__} must derive from models.Model")
        for each in names:
            if each in FAMILIES and FAMILIES[each].__module__.startswith("jnd."):
                raise ValueError(f"model_type {each!r} is one of jnd's own: choose another name")
        cls._config_class = config_class
        FAMILIES.update(dict.fromkeys(names, cls))
        return cls

    return decorate


def token_count(ids: ArrayLike, most: int | None) -> int:
    """The length of a batch of token ids, which may be at most `most`."""
    is_text = isinstance(ids, list | tuple) and any(isinstance(each, str) for each in ids)
    if is_text or isinstance(ids, str | Mapping) or hasattr(ids, "ids"):
        raise TypeError("a model takes token ids, (N, T): call model(**model.tokenize([text]))")
    shape = raw(ids).shape
    check_rank("input_ids", shape, (2,))
    if most is not None and isinstance(shape[1], int) and shape[1] > most:
        raise ValueError(f"the model has positions for {most} tokens, got {shape[1]}. Cut the text")
    return shape[1]
