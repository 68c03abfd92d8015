"""Building the tokenizer that transformers builds from a folder.

For the classes that it has code for, transformers takes only the vocabulary from tokenizer.json.
How a text is normalised and split then follows from the class and tokenizer_config.json.
"""

import json
from collections.abc import Mapping
from typing import Any

from jnd import io
from jnd._core.extras import text_library
from jnd.models._inputs.languages import language_token

_END = "<|endoftext|>"
_SENTENCE = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_ROBERTA = _SENTENCE | {"sep_token": "</s>", "cls_token": "<s>", "pad_token": "<pad>"}
# What each class assumes of a setting that the files leave out.
_CLASSES: dict[str, dict[str, Any]] = {
    "Bert": {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
    "GPT2": dict.fromkeys(_SENTENCE, _END),
    "Llama": _SENTENCE,
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END),
    "Roberta": _ROBERTA | {"mask_token": "<mask>"},
    "T5": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>", "extra_ids": 100},
    "Whisper": dict.fromkeys(_SENTENCE, _END),
    "XLMRoberta": _ROBERTA | {"mask_token": "<mask>"},
}
# The class of a family whose files name none.
_USUAL = {"bert": "Bert", "distilbert": "Bert", "gpt2": "GPT2", "roberta": "Roberta", "t5": "T5"}
_USUAL |= {
    "qwen3": "Qwen2",
    "qwen3_moe": "Qwen2",
    "whisper": "Whisper",
    "xlm-roberta": "XLMRoberta",
}
# The families for which transformers passes over the class that the files name.
_FORCED = {"qwen2": "Qwen2", "mistral": "", "mixtral": ""}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ORDER = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def settings(files: Any) -> dict[str, Any]:
    """`Files.tokenizer_settings`. "class" is a key of `_CLASSES`, or else empty."""
    found = dict(files.settings("tokenizer_config.json"))
    if "added_tokens_decoder" not in found:
        found |= files.settings("special_tokens_map.json")
    named = found.get("tokenizer_class") or files.settings("config.json").get("tokenizer_class")
    kind = str(named or _USUAL.get(files.model_type)).removesuffix("Fast").removesuffix("Tokenizer")
    kind = _FORCED.get(files.model_type, "Bert" if kind == "DistilBert" else kind)
    is_mislabelled = kind == "Llama" and b'"ByteLevel"' in files.contents.get("tokenizer.json", b"")
    kind = kind if kind in _CLASSES and not is_mislabelled else ""
    return _CLASSES.get(kind, {}) | found | {"class": kind}


def special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The texts of the tokens that have a name, such as "eos_token"."""
    extra = settings.get("extra_special_tokens")
    named = {k: settings[k] for k in (*_ORDER, *settings) if k.endswith("_token") and k in settings}
    named |= extra if isinstance(extra, Mapping) else {}
    return {k: _text(token) for k, token in named.items() if isinstance(token, str | Mapping)}


def build(files: Any) -> Any:
    """The `tokenizers.Tokenizer` of a model's `Files`. It neither pads nor truncates."""
    library, given = text_library("tokenizers"), files.tokenizer_settings
    if not files.has_tokenizer:
        raise FileNotFoundError(
            "this model came without a tokenizer.json or a vocabulary, so it takes no text. Put "
            "a tokenizer's files into its folder, and load it again"
        )
    try:
        spec = _saved(files, given["class"])
        added = _added_tokens(files, given, spec.get("added_tokens", []))
        if given["class"]:
            spec |= _steps(spec, given) | {"added_tokens": []}
        tokenizer = library.Tokenizer.from_str(
            json.dumps(spec | {"truncation": None, "padding": None})
        )
        held = {str(token): token for token in tokenizer.get_added_tokens_decoder().values()}
        tokens = [library.AddedToken(text, **flags) for text, flags in added.items()]
        tokenizer.add_tokens([token for token in tokens if held.get(str(token)) != token])
        _add_ends(tokenizer, given, is_saved="tokenizer.json" in files.contents)
    except (io.LoadError, FileNotFoundError):
        raise
    except Exception as error:  # The library raises no narrower kind.
        raise io.LoadError(f"the model's tokenizer files are damaged: {error}") from error
    tokenizer.encode_special_tokens = bool(given.get("split_special_tokens"))
    return tokenizer


def _saved(files: Any, kind: str) -> dict[str, Any]:
    """tokenizer.json, or the part of it that the older files of a vocabulary make up."""
    texts = {k: v.decode("utf-8-sig") for k, v in files.contents.items() if k.endswith(".txt")}
    if "tokenizer.json" in files.contents:
        return dict(json.loads(files.contents["tokenizer.json"]))
    if kind == "Bert" and "vocab.txt" in texts:
        words = texts["vocab.txt"].removesuffix("\n").split("\n")
        return {"model": {"vocab": {word.rstrip(): i for i, word in enumerate(words)}}}
    if kind in ("GPT2", "Qwen2", "Roberta", "Whisper") and "merges.txt" in texts:
        lines = texts["merges.txt"].replace("\r\n", "\n").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
        return {"model": {"vocab": json.loads(files.contents["vocab.json"]), "merges": merges}}
    raise FileNotFoundError(
        "this model came without a tokenizer.json. To write one into its folder, run "
        "transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)"
    )


def _added_tokens(
    files: Any, given: Mapping[str, Any], saved: list[dict[str, Any]]
) -> dict[str, dict[str, bool]]:
    """The flags of each token that is matched whole, in the order in which they get their ids."""
    named = special_tokens(given)
    extra = given.get("extra_special_tokens") or given.get("additional_special_tokens") or []
    extra = list(extra) if isinstance(extra, list) else []
    if given["class"] == "T5" and not any("<extra_id_" in _text(token) for token in extra):
        extra += [f"<extra_id_{i}>" for i in range(given["extra_ids"])]
    special = {*named.values(), *map(_text, extra)}
    if "added_tokens_decoder" in given:
        listed = {int(i): token for i, token in given["added_tokens_decoder"].items()}
    else:
        older = files.settings("added_tokens.json").items()
        listed = {i: {"content": text, "special": text in special} for text, i in older}
        listed |= {token["id"]: token for token in saved}
    tokens = {_text(token): _flags(token) for _, token in sorted(listed.items())}
    kept = set() if given["class"] else {token["content"] for token in saved}
    for token in [*(given.get(name, text) for name, text in named.items()), *extra]:
        if _text(token) not in kept:
            tokens.setdefault(_text(token), _flags(token) | {"special": True})
    for text in (tokens.keys() & named.values()) - kept:
        tokens[text]["special"] = True
    return tokens


def _steps(spec: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The parts of a tokenizer.json that the class decides."""
    kind, vocab = given["class"], spec["model"]["vocab"]
    spaced = given.get("add_prefix_space")
    spaced = kind in ("Llama", "XLMRoberta") if spaced is None else bool(spaced)
    pairs = {"type": "BPE", "vocab": vocab, "merges": spec["model"].get("merges", [])}
    steps: tuple[Any, ...]
    if kind == "Bert":
        model = {"type": "WordPiece", "vocab": vocab, "unk_token": _text(given["unk_token"])}
        model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        normalizer = {"type": "BertNormalizer", "clean_text": True}
        normalizer |= {"handle_chinese_chars": given.get("tokenize_chinese_chars", True)}
        normalizer |= {"strip_accents": given.get("strip_accents")}
        normalizer |= {"lowercase": given.get("do_lower_case", True)}
        joiner = {"type": "WordPiece", "prefix": "##", "cleanup": True}
        steps = model, normalizer, {"type": "BertPreTokenizer"}, joiner
    elif kind == "Llama":
        scheme = "never" if not spaced else "always" if given.get("legacy") else "first"
        joiners: list[Any] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
        joiners += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        joiners += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * spaced
        model = pairs | {"fuse_unk": True, "byte_fallback": True}
        steps = model, None, _metaspace(scheme, False), {"type": "Sequence", "decoders": joiners}
    elif kind in ("T5", "XLMRoberta"):
        model = {"type": "Unigram", "vocab": vocab, "unk_id": 2 if kind == "T5" else 3}
        saved = spec.get("normalizer") or {}
        tables = [x for x in saved.get("normalizers", [saved]) if x.get("type") == "Precompiled"]
        spaces = _metaspace("always" if spaced or kind == "T5" else "never", True)
        splitter = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]}
        steps = model, tables[0] if tables else None, splitter, spaces
    else:
        as_bytes = {"type": "ByteLevel", "add_prefix_space": spaced, "trim_offsets": True}
        steps = pairs, None, as_bytes, as_bytes
        if kind == "Qwen2":
            words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated"}
            both = [words | {"invert": False}, as_bytes | {"use_regex": False}]
            steps = pairs, {"type": "NFC"}, {"type": "Sequence", "pretokenizers": both}, as_bytes
    return dict(zip(("model", "normalizer", "pre_tokenizer", "decoder"), steps, strict=True))


def _add_ends(tokenizer: Any, given: Mapping[str, Any], is_saved: bool) -> None:
    """Set the tokens that go around a text and a pair, where the class decides them."""
    named, kind = special_tokens(given), given["class"]
    first, between = named.get("cls_token"), named.get("sep_token")
    start, end = named.get("bos_token"), named.get("eos_token")
    single: list[Any]
    if kind == "Bert":
        single, second = [first, "$A", between], ["$B:1", f"{between}:1"]
    elif kind in ("Roberta", "XLMRoberta"):
        first, between = (first, between) if kind == "Roberta" else (start, end)
        single, second = [first, "$A", between], [str(between), "$B", str(between)]
    elif kind == "T5":
        single, second = ["$A", end], ["$B", str(end)]
    elif kind == "Whisper":
        task = [language_token(given[name]) for name in ("language", "task") if given.get(name)]
        stamps = [] if given.get("predict_timestamps") else ["<|notimestamps|>"]
        single, second = ["<|startoftranscript|>", *task, *stamps, "$A", end], ["$B:1", f"{end}:1"]
        if any(tokenizer.token_to_id(text) is None for text in single[:-2]):
            return
    elif not is_saved:
        ends = [[named[k]] * bool(given.get(f"add_{k}")) if k in named else [] for k in _ORDER[:2]]
        single = [*ends[0], "$A", *ends[1]]
        second = [f"{text}:1".replace("$A", "$B") for text in single]
    else:
        return
    ids = [(text, tokenizer.token_to_id(text)) for text in dict.fromkeys(single) if text != "$A"]
    template = text_library("tokenizers.processors").TemplateProcessing
    pair = [*single[: -1 if kind == "Whisper" else None], *second]
    tokenizer.post_processor = template(single, pair, ids)


def _metaspace(scheme: str, split: bool) -> dict[str, Any]:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def _text(token: Any) -> str:
    return str(token["content"] if isinstance(token, Mapping) else token)


def _flags(token: Any) -> dict[str, bool]:
    return (
        {name: token[name] for name in _FLAGS if name in token}
        if isinstance(token, Mapping)
        else {}
    )
