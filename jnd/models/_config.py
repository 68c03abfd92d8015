"""A model's settings, and their form in the config.json of transformers."""

import dataclasses
import functools
import numbers
import re
import typing
import warnings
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
}
# The settings of `generate`, which older configs hold beside the model's.
GENERATION = (
    "do_sample|temperature|top_k|top_p|repetition_penalty|num_beams|no_repeat_ngram_size|"
    r"m(ax|in)_(length|new_tokens)|bad_words_ids|\w*suppress_tokens|\w+_token_id"
)
# Fields that describe a model, or choose among ways to compute the same numbers.
_INERT = re.compile(
    rf"{GENERATION}|_.*|.*_version|transformers\.js_config|(torch_)?dtype|architectures|model_type|"
    r"id2label|label2id|num_labels|use_cache|return_dict|output_\w+|task_specific_params|"
    r"finetuning_task|problem_type|gradient_checkpointing|chunk_size_feed_forward|tokenizer_class|"
    r"summary_\w+|n_ctx|pretraining_tp|reorder_and_upcast_attn|is_llama_config|directionality|"
    r"pooler_\w+|sbert_\w+|sentence_transformers|unsloth\w+|out_features|out_indices|stage_names|"
    r"apply_layernorm|reshape_hidden_states|max_window_layers|initializer_range|tie_word_embeddings"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A subclass has a field for each setting, under the name that transformers gives it."""

    # For each head, the suffix of its class name in transformers. The first head is the default.
    _heads: ClassVar[Mapping[str, str]]
    # For each `model_type`, the prefix of its class names in transformers.
    _families: ClassVar[Mapping[str, str]]
    # Further fields of which only one value is supported.
    _only: ClassVar[Mapping[str, Any]] = {}

    def __post_init__(self) -> None:
        kinds = typing.get_type_hints(type(self))
        for name, value in vars(self).items():
            check_field(name, value, kinds[name])

    @classmethod
    def _from_json(cls, fields: Mapping[str, Any], **changes: Any) -> Self:
        known = {field.name for field in dataclasses.fields(cls)}
        fields = cls._translated(dict(fields))
        for name, value in fields.items():
            if name in (only := {**_ONLY, **cls._only}):
                if value not in (only[name], None):
                    raise ValueError(f"{name}={value!r:.80} is not supported, only {only[name]!r}")
            elif name not in known and value and not _INERT.fullmatch(name):
                message = f"config.json has {name!r:.80}, which jnd does not know and so ignores"
                warnings.warn(message, stacklevel=4)
        found = {name: _tuples(fields[name]) for name in known & fields.keys()}
        if "num_labels" in known and fields.get("id2label"):
            found["num_labels"] = len(fields["id2label"])
        if "head" not in changes:
            found["head"] = cls._head(fields)
        return cls(**found | changes)

    @classmethod
    def _translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields of a file, with older or other spellings changed into those of the class."""
        return fields

    @classmethod
    def _head(cls, fields: Mapping[str, Any]) -> Any:
        named = fields.get("architectures") or [""]
        check_field("architectures", _tuples(named), tuple[str, ...])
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
        end = self._heads[fields.pop("head")]
        return {"architectures": [self._families[fields["model_type"]] + end], **fields}


def check_field(name: str, value: Any, kind: Any) -> None:
    """Raise unless `value` is of the annotated `kind`. No number in a config may be negative."""
    if not _fits(value, kind):
        wanted = kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")
        sign = ", and not negative" if isinstance(value, numbers.Real) and value < 0 else ""
        raise ValueError(f"{name} must be {wanted}{sign}, got {value!r:.80}")


def _fits(value: Any, kind: Any) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return value in parts
    if origin is tuple:
        if not isinstance(value, tuple | list):
            return False
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(value) == len(parts) and all(map(_fits, value, parts))
    if origin is Mapping:
        return isinstance(value, Mapping)
    if parts:
        return any(_fits(value, part) for part in parts)
    if kind in (int, float):
        is_number = isinstance(value, int if kind is int else int | float)
        return is_number and not isinstance(value, bool) and value >= 0
    return isinstance(value, kind)


def _tuples(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
