"""The files that come with a model of text: its tokenizer, chat template and sampling settings."""

import datetime
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jnd._core.extras import text_library
from jnd.models._repository import parse_json

NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
# What transformers builds a tokenizer from, where there is no tokenizer.json.
OLDER_NAMES = ("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json")


class TextFiles:
    """Their contents by name. A model holds this as a static value, so it compares quickly."""

    def __init__(self, contents: Mapping[str, bytes]) -> None:
        self.contents = dict(contents)
        self._digests = tuple((k, hashlib.sha256(v).digest()) for k, v in sorted(contents.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TextFiles) and self._digests == other._digests

    def __hash__(self) -> int:
        return hash(self._digests)

    def __reduce__(self) -> tuple[Any, ...]:
        return TextFiles, (self.contents,)

    def settings(self, name: str) -> dict[str, Any]:
        """What a JSON file holds, or nothing if it is absent."""
        return parse_json(self.contents[name], name) if name in self.contents else {}

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The `tokenizers.Tokenizer`."""
        if "tokenizer.json" not in self.contents:
            raise FileNotFoundError(
                "this model came without a tokenizer.json. To write one into its folder, run "
                "transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)"
            )
        text = self.contents["tokenizer.json"].decode("utf-8-sig")
        tokenizer = text_library("tokenizers").Tokenizer.from_str(text)
        # Some files were saved with these on, and would cut every text to 128 tokens in silence.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def chat_template(self) -> str | None:
        """The Jinja template for conversations, if there is one."""
        if "chat_template.jinja" in self.contents:
            return self.contents["chat_template.jinja"].decode("utf-8-sig")
        found = self.settings("tokenizer_config.json").get("chat_template")
        if isinstance(found, list):
            found = {each["name"]: each["template"] for each in found}.get("default")
        return found

    def chat_text(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        """A conversation as the text that the model was trained on."""
        if (template := self.chat_template()) is None:
            raise ValueError(
                "this model has no chat template: use model.tokenizer.encode(text).ids"
            )
        settings = self.settings("special_tokens_map.json") | self.settings("tokenizer_config.json")
        special = {
            name: token["content"] if isinstance(token, Mapping) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | Mapping)
        }
        # A template is code from a repository, so it runs in Jinja's sandbox.
        jinja = text_library("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        jinja.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime.now().strftime)
        return str(jinja.from_string(template).render(special | dict(options), messages=messages))


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"the chat template refuses these messages: {reason}")
