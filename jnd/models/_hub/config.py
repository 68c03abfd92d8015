"""A model's settings, and their form in the config.json of transformers."""

import dataclasses
import functools
import numbers
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self

from jnd.nn import functional as F

_TANH_GELU = functools.partial(F.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "gelu": F.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_fast": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
    "tanh": F.tanh,
}
Activation = Literal[
    "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish", "tanh"
]

# Fields that change the numbers of any model of transformers, with the one value that jnd has.
_ONLY: dict[str, Any] = {
    "quantization_config": None,
    "pruned_heads": {},
    "add_cross_attention": False,
    "position_embedding_type": "absolute",
}
# The settings of `generate`, which older configs hold beside the model's.
GENERATION = re.compile(
    r"do_sample|temperature|top_k|top_p|typical_p|\w*(repetition|length|diversity)_penalty|"
    r"num_beam(s|_groups)|num_return_sequences|early_stopping|\w*no_repeat_ngram_size|"
    r"m(ax|in)_(length|new_tokens)|bad_words_ids|\w*suppress_tokens|forced_decoder_ids|"
    r"remove_invalid_values|\w+_token_id"
)
# Fields that describe a model, or choose among ways to compute the same numbers.
_INERT = re.compile(
    r"_.*|.*_(version|cache)|transformers\.js_config|auto_map|output_\w+|return_dict\w*|"
    r"chunk_size_feed_forward|summary_\w+|reorder_and_upcast_attn|pooler_\w+|unsloth\w+|"
    r"apply_layernorm|reshape_hidden_states|max_window_layers|initializer_\w+|n_positions|"
    r"max_position_embeddings|\w*(flash|efficient)_att\w+|"
    r"attn_implementation|tie_word_embeddings|tie_weights_|is_encoder_decoder|"
    r"sbert_\w+|sentence_transformers|task_specific_params|finetuning_task|problem_type|n_ctx|"
    r"tokenizer_class|pretraining_tp|is_llama_config|directionality|out_(features|indices)|"
    r"stage_names|"
    r"gradient_checkpointing|(torch_)?dtype|architectures|model_type|id2label|label2id|num_labels"
)
# The words of which the settings of networks are made. Other fields are notes, and are only kept.
_OF_NUMBERS = re.compile(
    r"act|activation|alibi|alpha|attention|attn|bias|(soft)?cap(ping)?|causal|clamp|clip|dropout|"
    r"embeddings?|eps(ilon)?|experts?|factor|gated?|heads?|logits?|mlp|moe|multiplier|mup|"
    r"\w*norm|parallel|position(al)?|qkv?|residual|m?rope|rotary|router|scal(e|ing)|shift|sliding|"
    r"softmax|window"
)
# What saving writes afresh.
_REWRITTEN = re.compile(r"architectures|(torch_)?dtype|id2label|label2id|transformers_version")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The base of a model's settings: a frozen dataclass whose fields are those of config.json.

    A subclass has a field `model_type`, whose default names its family. Each value is checked
    against its annotation, and must be one that JSON can hold. See `models.register`.

    >>> import dataclasses
    >>> @dataclasses.dataclass(frozen=True, kw_only=True)
    ... class MixerConfig(jnd.models.Config):
    ...     width: int = 8
    ...     model_type: str = "mixer"
    >>> MixerConfig(width=16).width
    16
    """

    # For each head, the suffix of its class name in transformers. The first head is the default.
    _heads: ClassVar[Mapping[str, str]] = {}
    # For each `model_type`, the prefix of its class names in transformers.
    _families: ClassVar[Mapping[str, str]] = {}
    # Further fields of which only one value is supported.
    _only: ClassVar[Mapping[str, Any]] = {}
    # A pattern of further fields that files hold and transformers does not compute with.
    _unread: ClassVar[str] = r"(?!)"

    def __post_init__(self) -> None:
        kinds = typing.get_type_hints(type(self))
        for name, value in vars(self).items():
            check_field(name, value, kinds[name], signed=not self._families)

    @classmethod
    def _from_json(cls, fields: Mapping[str, Any], **changes: Any) -> Self:
        kinds, only = typing.get_type_hints(cls), {**_ONLY, **cls._only}
        for name, value in cls._others(fields).items():
            if name in only:
                if value not in (only[name], None):
                    raise ValueError(f"{name}={value!r:.80} is not supported, only {only[name]!r}")
            elif value and cls._may_matter(name, has_own_code="auto_map" in fields):
                raise ValueError(
                    f"it has {name!r:.80}, which jnd does not apply, and which may change the "
                    f"numbers. If you know that it does not, pass config={{{name!r:.80}: None}}"
                )
        fields, known = cls._translated(dict(fields)), cls._names()
        found = {name: _as_kind(fields[name], kinds[name]) for name in known & fields.keys()}
        if "num_labels" in known and fields.get("id2label"):
            found["num_labels"] = len(fields["id2label"])
        if cls._heads and "head" not in changes:
            found["head"] = cls._head(fields)
        return cls(**found | changes)

    @classmethod
    def _names(cls) -> set[str]:
        return {field.name for field in dataclasses.fields(cls)}

    @classmethod
    def _others(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of a file that the class has no place for, and that saving has to keep."""
        known, fields = cls._names(), cls._translated(dict(fields))
        return {k: v for k, v in fields.items() if k not in known and not _REWRITTEN.fullmatch(k)}

    @classmethod
    def _may_matter(cls, name: str, has_own_code: bool) -> bool:
        if any(re.fullmatch(pattern, name) for pattern in (_INERT, GENERATION, cls._unread)):
            return False
        return has_own_code or any(map(_OF_NUMBERS.fullmatch, name.lower().split("_")))

    @classmethod
    def _translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields of a file, with older or other spellings changed into those of the class."""
        return fields

    @classmethod
    def _head(cls, fields: Mapping[str, Any]) -> Any:
        named = fields.get("architectures") or [""]
        check_field("architectures", named, tuple[str, ...])
        family = cls._families[fields["model_type"]]
        heads = {family + end: head for head, end in cls._heads.items()}
        if named[0] and named[0] not in heads:
            raise ValueError(
                f"its architecture is {named[0]!r:.80}, and jnd has {', '.join(heads)}. To load "
                'the body alone, pass head="none"'
            )
        return heads.get(named[0], next(iter(cls._heads)))

    def _to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        if not self._heads:
            return fields
        end = self._heads[fields.pop("head")]
        return {"architectures": [self._families[fields["model_type"]] + end], **fields}


def check_field(name: str, value: Any, kind: Any, signed: bool = False) -> None:
    """Raise unless `value` is of the annotated `kind`, and unless `signed`, not negative."""
    if not _fits(value, kind, signed):
        wanted = kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")
        is_negative = isinstance(value, numbers.Real) and value < 0 and not signed
        sign = ", and not negative" if is_negative else ""
        raise ValueError(f"{name} must be {wanted}{sign}, got {value!r:.80}")


def _fits(value: Any, kind: Any, signed: bool) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return value in parts
    if origin is tuple:
        if not isinstance(value, tuple | list):
            return False
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(value) == len(parts) and all(map(_fits, value, parts, [signed] * len(parts)))
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, part, signed) for part in parts)
    if kind in (int, float):
        is_number = isinstance(value, int if kind is int else int | float)
        return is_number and not isinstance(value, bool) and (signed or value >= 0)
    return kind is Any or isinstance(value, origin or kind)


def _as_kind(value: Any, kind: Any) -> Any:
    """A value from JSON, with the tuples and the dataclasses that it had before."""
    options = [typing.get_origin(each) or each for each in (kind, *typing.get_args(kind))]
    if isinstance(value, list) and list not in options:
        return tuple(_as_kind(item, Any) for item in value)
    for option in options:
        if isinstance(value, dict) and hasattr(option, "__dataclass_fields__"):
            kinds = typing.get_type_hints(option)
            return option(**{name: _as_kind(x, kinds[name]) for name, x in value.items()})
    return value
