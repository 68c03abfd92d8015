import os
import subprocess
import sys

import numpy as np
import pytest

import jnd
from jnd import io
from jnd.__main__ import _write, main
from jnd.models._inputs.pieces import pieces
from tests.support.hub import downloaded
from tests.support.shared import shared


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jnd, "tune_cpu", lambda: False)  # It would outlast the test.
    monkeypatch.setattr("jnd.__main__.keep_programs", lambda: None)


@pytest.mark.parametrize("model", ["microsoft/resnet-50", "timm/resnet18.a1_in1k"])
def test_classify(model, capsys):
    downloaded(model)
    photos = [str(shared("data/photos/chelsea.png")), __file__]
    assert main(["classify", "--model", model, *photos]) == 1
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 6 and "cat" in out.splitlines()[1]
    assert "test_command_line.py" in err.splitlines()[-1]


def test_inspect_spells_out_control_characters(capsys):
    io.save("a.pt", {"epoch": 3, "net": {"w\x1b[2J": np.zeros((2, 3), "f")}})
    assert main(["inspect", "a.pt"]) == 0
    assert capsys.readouterr().out.split() == [
        *[r"net.w\x1b[2J", "float32", "(2,", "3)", "arrays:", "1,", "values:", "6"]
    ]


def test_convert_keeps_64_bit_values():
    np.savez("a.npz", big=np.array([2**40]), fine=np.array([0.1]))
    for source, target in [
        ("a.npz", "b.pt"),
        ("b.pt", "c.safetensors"),
        ("c.safetensors", "d.npz"),
    ]:
        assert main(["convert", source, target]) == 0
    assert dict(np.load("d.npz")) == {"big": [2**40], "fine": [0.1]}
    assert main(["convert", "b.pt", "e.npy", "--key", "fine"]) == 0
    assert np.load("e.npy") == [0.1]


def test_saved_models(capsys):
    torch = pytest.importorskip("torch")

    class Odd(torch.nn.Module):
        def forward(self, x):
            return torch.special.airy_ai(x)

    linear = torch.nn.Linear(3, 2)
    for name, model in {"fine.pt2": linear, "odd.pt2": Odd()}.items():
        torch.export.save(torch.export.export(model, (torch.ones(3),)), name)
    assert (main(["inspect", "fine.pt2"]), main(["inspect", "odd.pt2"])) == (0, 1)
    out = capsys.readouterr().out
    assert "weight" in out and "airy_ai" in out
    assert main(["convert", "fine.pt2", "weights.npz"]) == 0
    np.testing.assert_array_equal(np.load("weights.npz")["bias"], linear.bias.detach())


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "absent.pt"],
        ["inspect", "."],
        ["convert", __file__, "b.npy"],
        ["classify", "a.png"],
        ["transcribe", __file__],
    ],
)
def test_an_error_is_one_line(arguments, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("jnd: ") and arguments[1] in line


def test_as_a_module():
    run = subprocess.run([sys.executable, "-m", "jnd", "sing"], capture_output=True, text=True)
    assert run.returncode == 2 and len(run.stderr.splitlines()) == 1


def test_generate_follows_the_chat_template_and_spells_out_control_characters(capsys):
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel

    from tests.support.tiny_transformers import saved, transformers

    theirs = saved("model", "LlamaForCausalLM")
    words = Tokenizer(WordLevel({f"w{i}" + "\x1b" * (i > 9): i for i in range(37)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w1")
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %} {{ 'w2' if m.role == 'user' else 'w3' }} "
        "{{ m.content }}{% endfor %}{{ ' w4' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained("model")
    messages = [{"role": "system", "content": "w5"}, {"role": "user", "content": "w6 w7"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    reply = theirs.generate(inputs.input_ids, max_new_tokens=6)[0, -6:]
    assert main(["generate", "w6 w7", "--system=w5", "--model=model", "--max-new-tokens=6"]) == 0
    want = tokenizer.decode(reply, skip_special_tokens=True)
    assert "\x1b" in want and capsys.readouterr().out == want.replace("\x1b", r"\x1b") + "\n"
    assert main(["classify", __file__, "--model=model"]) == 1
    assert "does not classify images" in capsys.readouterr().err


def test_text_is_written_as_it_is_and_survives_a_stray_byte(capsys):
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    text = "\U0001f9d1\u200d\U0001f373 5\u00a0km\n\u96e8"
    for piece in pieces(tokenizer, [*text.encode(), 0xFF, 256, *"\x9b\u202e".encode(), 256, 0xE9]):
        _write(piece)
    assert capsys.readouterr().out == text + "\ufffda" + r"\x9b\u202e" + "a\ufffd"


@pytest.mark.end_to_end
def test_a_second_run_compiles_nothing(tmp_path):
    jnd.models.ViT(8, 4, 4, 1, 1, 4, 3, key=jnd.random.key(0)).save_pretrained("model")
    io.save_image("a.png", np.zeros((3, 8, 8)))
    command = [sys.executable, "-m", "jnd", "classify", "a.png", "--model=model"]
    own = {"XDG_CACHE_HOME": str(tmp_path), "JND_NATIVE": "0", "JAX_LOG_COMPILES": "1"}
    own["PYTHONPATH"] = os.path.dirname(jnd.__path__[0])
    runs = [
        subprocess.run(command, env=os.environ | own, capture_output=True, text=True) for _ in "12"
    ]
    assert runs[0].stdout == runs[1].stdout != ""
    hits, compiled = (runs[1].stderr.count(text) for text in ("cache hit for", "Finished XLA"))
    assert hits == compiled > 0
