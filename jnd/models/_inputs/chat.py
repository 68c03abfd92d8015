"""Conversations, laid out by a model's Jinja template as transformers does it."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from jnd._core.extras import text_library
from jnd.models._inputs import texts
from jnd.models._inputs.tokenizer import special_tokens

Messages = list[dict[str, Any]]

# Unicode keeps these out of text, for a program's own marks.
_OPEN, _CLOSE, _MARK = "\ufdd0", "\ufdd1", "\ufdd2"
_REASONING = ("reasoning_content", "thinking", "reasoning")


def rendered(files: Any, messages: Any, reply: bool, options: Mapping[str, Any]) -> str:
    """A conversation as the text that the model was trained on."""
    messages, options = _checked(messages), dict(options)
    if options.pop(
        "sanitize_control_tokens", files.tokenizer_settings.get("sanitize_control_tokens")
    ):
        written = json.dumps(messages, ensure_ascii=False, default=str)
        if found_token := next((x for x in _added_tokens(files) if x in written), None):
            raise ValueError(
                f"a message has {found_token!r}, and sanitize_control_tokens is on: remove it"
            )
    if not options.pop("continue_final_message", False):
        return _renderer(files, options)(messages, reply)
    if not isinstance(content := messages[-1].get("content"), str):
        raise ValueError("continue_final_message needs a last message whose content is a string")
    marked = [*messages[:-1], messages[-1] | {"content": f"{content}{_MARK} "}]
    text, found, rest = _renderer(files, options)(marked, False).rpartition(_MARK)
    if not found:
        raise ValueError("the chat template leaves out the last message, so it cannot be continued")
    return text if rest.startswith(" ") else text.rstrip()  # The template trims its messages.


def encoded(files: Any, text: str) -> Any:
    """The tokenizer's encoding of a conversation, whose template has written the special tokens."""
    with files.plain_tokenizer() as tokenizer:
        return tokenizer.encode(*texts.as_texts("messages", text), add_special_tokens=False)


def tokenize(
    model: Any, given: Any, reply: bool | None, max_length: int | None, options: Mapping[str, Any]
) -> texts.Batch:
    """`Model.tokenize_chat`."""
    is_many = isinstance(given, list | tuple) and any(isinstance(x, list | tuple) for x in given)
    most, rows = texts.limit(model, max_length), []
    for messages in map(_checked, given if is_many else [given]):
        is_prompt = messages[-1].get("role") != "assistant" if reply is None else reply
        text = rendered(model._files, messages, is_prompt, options)
        spans = _assistant_spans(model._files, messages, text, is_prompt, options)
        found = encoded(model._files, text)
        if is_prompt and most is not None and len(found) > most:
            raise ValueError(f"the prompt has {len(found)} tokens, and the limit is {most}")
        labels = [
            token if any(a < end and start < b for a, b in spans) else texts.IGNORED
            for token, (start, end) in zip(found.ids, _untrimmed(found.offsets), strict=True)
        ]
        rows.append({"input_ids": found.ids[:most], "labels": labels[:most]})
    return texts.collated(model, rows, most, alone=not is_many)


def _untrimmed(offsets: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Some tokenizers give a token of spaces an empty span, just after them."""
    return [(start - (start == end), end) for start, end in offsets]


def _checked(messages: Any) -> Messages:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    is_list = isinstance(messages, Sequence) and len(messages) > 0
    if not is_list or not all(isinstance(message, Mapping) for message in messages):
        raise TypeError(
            'messages must be a list of dicts such as {"role": "user", "content": "Hi"}, got '
            f"{messages!r:.80}"
        )
    # A table of conversations gives every message every key, and templates test for keys.
    messages = [{k: v for k, v in message.items() if v is not None} for message in messages]
    for message in messages:
        if thoughts := [message[name] for name in _REASONING if name in message]:
            message.setdefault("thinking", thoughts[0])
            message["reasoning_content"] = thoughts[0]
    return list(messages)


def _renderer(files: Any, options: Mapping[str, Any], marks: bool = False) -> Callable[..., str]:
    """A function of messages and `reply`. With `marks`, it marks the blocks of `generation`."""
    variables = {"tools": None, "documents": None, **options}
    templates, name = files.chat_templates(), variables.pop("chat_template", None)
    variables.pop("continue_final_message", None)
    if name is None:
        name = (
            "tool_use" if variables["tools"] is not None and "tool_use" in templates else "default"
        )
        if name not in templates:
            named = f"pass chat_template= with one of {sorted(templates)}"
            raise ValueError(
                f"this model has no default chat template: {named}"
                if templates
                else "this model has no chat template: use model.tokenize(text)"
            )
    if not all(isinstance(tool, Mapping) for tool in variables["tools"] or ()):
        raise TypeError("tools must be a list of dicts, each the JSON schema of a function")
    template = _compiled(templates.get(name, name), marks)
    variables = special_tokens(files.tokenizer_settings) | variables

    def render(messages: Messages, reply: bool) -> str:
        try:
            return str(
                template.render({"add_generation_prompt": reply} | variables, messages=messages)
            )
        except text_library("jinja2").TemplateError as error:
            _refuse(str(error))

    return render


@functools.lru_cache(maxsize=16)
def _compiled(source: str, marks: bool) -> Any:
    jinja, extensions = text_library("jinja2"), text_library("jinja2.ext")

    def parse(self: Any, parser: Any) -> Any:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        first, last = (jinja.nodes.Output([jinja.nodes.Const(x * marks)]) for x in (_OPEN, _CLOSE))
        return jinja.nodes.Scope([first, *body, last])

    tag = type("Generation", (extensions.Extension,), {"tags": {"generation"}, "parse": parse})
    # A template is code from a repository, so it runs in Jinja's sandbox.
    environment = text_library("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[tag, extensions.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_now)
    try:
        return environment.from_string(source)
    except jinja.TemplateSyntaxError as error:
        raise ValueError(f"the chat template is broken at line {error.lineno}: {error}") from None


def _assistant_spans(
    files: Any, messages: Messages, text: str, reply: bool, options: Mapping[str, Any]
) -> list[tuple[int, int]]:
    """Where in `text` the assistant speaks: as the template marks it, or else as it grows."""
    turns = [i for i, message in enumerate(messages) if message.get("role") == "assistant"]
    if not turns:
        return []
    marked = _renderer(files, options, marks=True)(messages, reply)
    places = [
        found.start() - i for i, found in enumerate(re.finditer(f"[{_OPEN}{_CLOSE}]", marked))
    ]
    if places and re.sub(f"[{_OPEN}{_CLOSE}]", "", marked) == text:
        return list(zip(places[::2], places[1::2], strict=True))
    render = _renderer(files, options)
    special, spans = _added_tokens(files), []
    for i in turns:
        upto = render(messages[: i + 1], False)
        before = render(messages[:i], True) if i else ""
        start = _shared(before, text)
        if i and start == len(before) and (text.startswith(upto) or upto.startswith(text)):
            end = len(upto)
        else:
            start, end = _found_by_marks(render, messages, i, text, reply)
        # What follows the token that ends a turn is not the assistant's to write.
        if (own := text[start:end].rstrip()).endswith(special):
            end = start + len(own)
        spans.append((start, end))
    return spans


def _found_by_marks(
    render: Callable[..., str], messages: Messages, i: int, text: str, reply: bool
) -> tuple[int, int]:
    """The span of turn `i`, for a template that writes a turn otherwise once others follow it."""
    blank = {"role": "assistant", "content": _MARK}
    head, found, tail = render([*messages[:i], blank, *messages[i + 1 :]], reply).partition(_MARK)
    ending = render([*messages[:i], blank], False).partition(_MARK)[2]
    if not found:
        raise ValueError(
            "cannot tell which tokens are the assistant's: put {% generation %} around them in "
            "the chat template"
        )
    start = _shared(head, text)
    after = _shared(tail[::-1], text[start:][::-1])
    return start, len(text) - after + _shared(ending, tail)


def _added_tokens(files: Any) -> tuple[str, ...]:
    return tuple(map(str, files.tokenizer.get_added_tokens_decoder().values()))


def _shared(a: str, b: str) -> int:
    """The length of the start that two texts have in common."""
    if b.startswith(a):
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))


def _to_json(x: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, **options)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"the chat template refuses these messages: {reason}")
