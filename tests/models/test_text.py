"""Ids and prompts against transformers', for the folders of each class of tokenizer."""

import json
import pickle
import shutil

import numpy as np
import pytest

from jnd import io, models
from tests.support.tiny_transformers import saved, transformers

tokenizers = pytest.importorskip("tokenizers")

PIECES = [
    *"ab  ,.'1É\n雨",
    "Hi",
    " the",
    "cat",
    "<s>",
    "</s>",
    "[SEP]",
    "<new>",
    "<|endoftext|>",
    "42",
]
RNG = np.random.default_rng(0)
TEXTS = ["".join(RNG.choice(PIECES, size)) for size in RNG.integers(1, 14, 40)]
SPECIAL = ["<s>", "</s>", "<unk>", "<pad>", "<mask>", "<|endoftext|>"]
SPECIAL += ["[UNK]", "[SEP]", "[CLS]", "[PAD]", "[MASK]"]
TURNS = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{{ '<s>assistant\n' if add_generation_prompt }}"
)
USER = [{"role": "user", "content": "Hi a"}]
CHAT = [
    *USER,
    {"role": "assistant", "content": "b cat"},
    *USER,
    {"role": "assistant", "content": "42"},
]


def trained(kind):
    """A tokenizer whose steps are not those of any class, so that it shows who decides them."""
    m, trainers, splitters = tokenizers.models, tokenizers.trainers, tokenizers.pre_tokenizers
    options = {"vocab_size": 330, "special_tokens": SPECIAL, "show_progress": False}
    if kind == "words":
        made = tokenizers.Tokenizer(m.WordPiece(unk_token="[UNK]"))
        made.pre_tokenizer, trainer = splitters.Whitespace(), trainers.WordPieceTrainer(**options)
    elif kind == "bytes":
        made = tokenizers.Tokenizer(m.BPE())
        made.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False)
        made.decoder = tokenizers.decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=splitters.ByteLevel.alphabet(), **options)
    else:
        made = tokenizers.Tokenizer(m.BPE() if kind == "pieces" else m.Unigram())
        made.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        trainer = (trainers.BpeTrainer if kind == "pieces" else trainers.UnigramTrainer)(**options)
    made.train_from_iterator(TEXTS, trainer)
    return made


@pytest.fixture(scope="module")
def bodies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bodies")
    for family in ("Llama", "Bert", "Mistral", "Qwen2"):
        name = family + ("Model" if family == "Bert" else "ForCausalLM")
        saved(folder / family, name, num_hidden_layers=1, vocab_size=450)
    return folder


@pytest.fixture
def both(bodies, tmp_path):
    def load(family, kind, older=False, **settings):
        folder = shutil.copytree(bodies / family, tmp_path / "model", dirs_exist_ok=True)
        made = trained(kind)
        made.model.save(str(folder)) if older else made.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return models.pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)

    return load


ADDED = {"added_tokens_decoder": {"440": {"content": "<new>", "lstrip": True, "special": False}}}


@pytest.mark.parametrize(
    "family, kind, settings",
    [
        ("Bert", "words", {}),
        ("Bert", "words", {"do_lower_case": False, "older": True, "truncation_side": "left"}),
        ("Bert", "bytes", {"tokenizer_class": "RobertaTokenizerFast", "add_prefix_space": True}),
        ("Bert", "unigram", {"tokenizer_class": "XLMRobertaTokenizer"}),
        ("Bert", "unigram", {"tokenizer_class": "T5Tokenizer", "extra_ids": 3}),
        (
            "Llama",
            "bytes",
            {"tokenizer_class": "GPT2Tokenizer", "older": True, "add_bos_token": True},
        ),
        ("Llama", "bytes", {"tokenizer_class": "PreTrainedTokenizerFast", **ADDED}),
        ("Llama", "bytes", {"tokenizer_class": "LlamaTokenizer", "split_special_tokens": True}),
        ("Llama", "pieces", {"tokenizer_class": "LlamaTokenizer", "legacy": False, **ADDED}),
        ("Llama", "pieces", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("Llama", "pieces", {"additional_special_tokens": ["<new>"], "pad_token": "cat"}),
        ("Mistral", "pieces", {"tokenizer_class": "LlamaTokenizer"}),
        ("Qwen2", "bytes", {"tokenizer_class": "LlamaTokenizerFast"}),
    ],
)
def test_ids_and_texts_are_those_of_transformers(both, family, kind, settings):
    model, theirs = both(family, kind, **settings, clean_up_tokenization_spaces=True)
    for inputs, most in [((TEXTS,), 40), ((TEXTS,), 5), ((TEXTS, TEXTS[::-1]), 11)]:
        got, want = (
            model.tokenize(*inputs, max_length=most),
            theirs(*inputs, truncation=True, max_length=most),
        )
        for name in got.keys() & want.keys():
            rows = [
                row[real == 1].tolist()
                for row, real in zip(got[name], got["attention_mask"], strict=True)
            ]
            assert rows == want[name], name
    assert model.detokenize(want.input_ids) == theirs.decode(
        want.input_ids, skip_special_tokens=True
    )


def test_a_list_is_padded_to_few_lengths_and_cut_at_the_limit(both):
    model, theirs = both("Bert", "words")
    model.tokenizer.enable_padding(length=99)  # As the user may, for a use of their own.
    lengths = {model.tokenize(["a " * n, "b"])["input_ids"].shape[1] for n in range(60)}
    assert lengths == {16, 32, 40} and len(model.tokenizer.encode("a")) == 99
    one = model.tokenize("a cat")
    assert list(one) == ["input_ids", "attention_mask"]
    assert one["input_ids"].tolist() == theirs("a cat").input_ids
    assert model.tokenize(["a"])["input_ids"][0, -1] == theirs.pad_token_id
    for text, error in [
        ([], "empty"),
        (["a", None], "index 1"),
        (b"a", "string"),
        ("\udcff", "UTF-8"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            model.tokenize(text)


NAMED = [
    {"name": "default", "template": TURNS},
    {"name": "tool_use", "template": "{{ tools | tojson(indent=1) }}" + TURNS},
]


@pytest.mark.parametrize(
    "template, messages, options",
    [
        ("{% if tools is not none or documents is not none %}a{% endif %}" + TURNS, USER, {}),
        ("{{ messages[0].keys() | sort }}", [USER[0] | {"tool_calls": None, "reasoning": "a"}], {}),
        ("{% generation %}{% set x = 1 %}{{ bos_token }}{% endgeneration %}{{ x }}", USER, {}),
        (NAMED, USER, {"tools": [{"name": "É<"}]}),
        (NAMED, CHAT, {"continue_final_message": True}),
    ],
)
def test_prompts_are_those_of_transformers(both, template, messages, options):
    model, theirs = both(
        "Llama", "bytes", chat_template=template, bos_token="<s>", eos_token="</s>"
    )
    reply = "continue_final_message" not in options
    want = theirs.apply_chat_template(messages, add_generation_prompt=reply, **options).input_ids
    assert model.chat_ids(messages, **options) == want
    assert model.tokenize_chat(messages, **options)["input_ids"].tolist() == want


@pytest.mark.parametrize(
    "template, spoken",
    [
        (TURNS, "b cat</s>42</s>"),
        (
            TURNS.replace(
                "{{ m.content }}", "{{ '1 ' if loop.last and m.role != 'user' }}{{ m.content }}"
            ),
            "b cat</s>1 42</s>",
        ),
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}\n{% else %}"
            "{% generation %}{{ m.content }}{% endgeneration %}</s>{% endif %}{% endfor %}",
            "b cat42",
        ),
    ],
)
def test_only_the_assistants_tokens_have_labels(both, template, spoken):
    model, _ = both("Llama", "bytes", chat_template=template, eos_token="</s>")
    sample, batch = model.tokenize_chat(CHAT), model.tokenize_chat([CHAT[:2], CHAT])
    own = sample["labels"] != -100
    assert model.tokenizer.decode(sample["labels"][own].tolist(), False) == spoken
    assert (sample["labels"] == sample["input_ids"])[own].all()
    assert batch["labels"][1][batch["labels"][1] != -100].tolist() == sample["labels"][own].tolist()
    with pytest.raises(ValueError, match="the limit is 2"):
        model.tokenize_chat(USER * 3, max_length=2)


@pytest.mark.parametrize("family, kind", [("Llama", "bytes"), ("Bert", "words")])
def test_added_tokens_are_saved(both, tmp_path, family, kind):
    model, theirs = both(family, kind, **ADDED)
    for each in (model.tokenizer, theirs):
        each.add_tokens(["<more>"])
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path / "again")
    want = theirs("a<more> <new>").input_ids
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "again")("a<more> <new>").input_ids
        == want
    )
    assert (
        models.pretrained(tmp_path / "again").tokenize("a<more> <new>")["input_ids"].tolist()
        == want
    )


def test_saving_leaves_no_file_of_another_model(both, tmp_path):
    model, theirs = both("Llama", "bytes", chat_template="b" + TURNS)
    out = tmp_path / "out"
    theirs.chat_template = {"default": "a", "tool_use": "a"}
    theirs.save_pretrained(out)
    model.save_pretrained(out, shard_bytes=9000)
    model.save_pretrained(out)
    assert models.pretrained(out).chat_ids(USER, tools=[]) == model.chat_ids(USER)
    assert [file.name for file in out.glob("model*")] == ["model.safetensors"]


def test_a_damaged_tokenizer_is_named(both, tmp_path):
    both("Llama", "bytes")
    (tmp_path / "model" / "tokenizer.json").write_text("{}")
    with pytest.raises(io.LoadError, match="tokenizer files are damaged"):
        models.pretrained(tmp_path / "model").tokenize("a")
