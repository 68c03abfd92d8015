"""The files that come with a model's weights: its tokenizer, templates and other settings."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jnd import io
from jnd.models._hub.repository import Repository, as_json, parse_json
from jnd.models._inputs import tokenizer

PREPROCESSOR, GENERATION_FILE = "preprocessor_config.json", "generation_config.json"
TEMPLATES = "additional_chat_templates"
_TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# What a tokenizer is built from, where there is no tokenizer.json.
_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "spiece.model")
_SENTENCES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
NAMES = (*_TOKENIZER, *_VOCABULARIES, *_SENTENCES, PREPROCESSOR, GENERATION_FILE, "normalizer.json")


class Files:
    """Their contents by name. A model holds this as a static value, so it compares quickly.

    "config.json" has only the fields that the model's config has no place for.
    """

    # The names that a repository may have, but that could not be asked for.
    unknown: frozenset[str] = frozenset()

    def __init__(
        self, contents: Mapping[str, bytes], model_type: str = "", source: str | None = None
    ) -> None:
        # Where the model came from. It is not compared, so that two models can be averaged.
        self.source = source
        self.contents, self.model_type = dict(contents), model_type
        self._settings: dict[str, dict[str, Any]] = {}
        self._digests = tuple((k, hashlib.sha256(v).digest()) for k, v in sorted(self._compared()))
        self._own_tokens: dict[int, Any] = {}
        self._current: tuple[dict[int, str], dict[str, bytes]] = {}, self.contents

    def __eq__(self, other: object) -> bool:
        # Else a compiled step could hand back another model's tokenizer, without the added tokens.
        if not isinstance(other, Files) or self._digests != other._digests:
            return False
        return self._added() == other._added()

    def __hash__(self) -> int:
        return hash(self._digests)

    def __reduce__(self) -> tuple[Any, ...]:
        return Files, (self.current(), self.model_type, self.source)

    def settings(self, name: str) -> dict[str, Any]:
        """What a JSON file holds, or nothing if it is absent."""
        if name not in self._settings:
            self._settings[name] = parse_json(self.contents.get(name, b"{}"), name)
        return self._settings[name]

    @property
    def has_tokenizer(self) -> bool:
        """Whether there is a vocabulary in some form."""
        return not self.contents.keys().isdisjoint((_TOKENIZER[0], *_VOCABULARIES))

    @functools.cached_property
    def tokenizer_settings(self) -> dict[str, Any]:
        """Those of tokenizer_config.json and its older companions, over those of its class."""
        return tokenizer.settings(self)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The `tokenizers.Tokenizer`."""
        built = tokenizer.build(self)
        self._own_tokens = built.get_added_tokens_decoder()
        return built

    @contextlib.contextmanager
    def plain_tokenizer(self) -> Iterator[Any]:
        """The tokenizer, without any padding or truncation that its user has turned on."""
        own = self.tokenizer
        padding, truncation = own.padding, own.truncation
        if not padding and not truncation:
            yield own
            return
        own.no_padding()
        own.no_truncation()
        try:
            yield own
        finally:
            if padding:
                own.enable_padding(**padding)
            if truncation:
                own.enable_truncation(**truncation)

    def chat_templates(self) -> dict[str, str]:
        """The Jinja templates for conversations, by name."""
        found = {
            match[1] or "default": contents.decode("utf-8-sig").replace("\r\n", "\n")
            for name, contents in self.contents.items()
            if (match := re.fullmatch(rf"(?:chat_template|{TEMPLATES}/(.+))\.jinja", name))
        }
        inline = self.settings("tokenizer_config.json").get("chat_template") or {}
        if isinstance(inline, list):
            inline = {each["name"]: each["template"] for each in inline}
        return found or ({"default": inline} if isinstance(inline, str) else inline)

    def current(self) -> dict[str, bytes]:
        """The contents, with any tokens that have been added to the tokenizer since."""
        if (added := self._added()) == self._current[0]:
            return self._current[1]
        whole = self.tokenizer.to_str()
        listed = {str(each.pop("id")): each for each in json.loads(whole)["added_tokens"]}
        settings = self.settings("tokenizer_config.json") | {"added_tokens_decoder": listed}
        # Beside that list, transformers no longer reads special_tokens_map.json.
        settings |= tokenizer.special_tokens(self.tokenizer_settings)
        changed = {"tokenizer.json": whole.encode(), "tokenizer_config.json": as_json(settings)}
        self._current = added, self.contents | changed
        return self._current[1]

    def _compared(self) -> Iterator[tuple[str, bytes]]:
        """Not the notes of a config, and not what a model of images holds as its preprocessing."""
        for name, contents in self.contents.items():
            if name != "config.json" and (name != PREPROCESSOR or self.has_tokenizer):
                yield name, contents
        for name, value in self.settings("config.json").items():
            if value is not None and (name == "problem_type" or name.endswith("_token_id")):
                yield name, repr(value).encode()

    def _added(self) -> dict[int, str]:
        if "tokenizer" not in vars(self):
            return {}
        tokens = self.tokenizer.get_added_tokens_decoder()
        return {i: str(token) for i, token in tokens.items() if i not in self._own_tokens}


def text_files(repository: Repository, as_encoder: bool) -> dict[str, bytes]:
    """The repository's files about text. An encoder may have those of sentence-transformers."""
    found = repository.optional((*_TOKENIZER, GENERATION_FILE))
    if "tokenizer.json" not in found or not repository.is_remote:  # Else not worth a download.
        found |= repository.optional((*_VOCABULARIES, "normalizer.json"))
    if "chat_template.jinja" in found:
        found |= repository.optional(repository.listed(TEMPLATES, ["rag.jinja", "tool_use.jinja"]))
    if as_encoder and (modules := repository.optional(_SENTENCES[:1])):
        found |= modules | repository.optional(_SENTENCES[1:])
        for kind, folder in sentence_modules(found):
            names = {"Pooling": ["config.json"], "Dense": ["config.json", "model.safetensors"]}
            found |= repository.optional(f"{folder}/{name}" for name in names.get(kind, ()))
    return found


def sentence_modules(contents: Mapping[str, bytes]) -> list[tuple[str, str]]:
    """The class and the folder of each step of a model of sentence-transformers."""
    try:
        listed = json.loads(contents.get("modules.json", b"[]"))
        steps = [(each["type"].rpartition(".")[2], each["path"]) for each in listed]
        if all(re.fullmatch(r"[\w-]*", folder) for _, folder in steps):
            return steps
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise io.LoadError("modules.json must list a type and a plain folder name for each module")
