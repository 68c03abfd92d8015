"""Writes the files in `ce49804/`. Run it against a checkout of that release alone.

cd <release> && python <this file> <the folder ce49804>
"""

import importlib
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax

import jnd
from jnd import io, models, nn, porting, training

KEY = jax.random.key(0)
_rng = np.random.default_rng(0)
X, LABELS = _rng.standard_normal((12, 4), "f"), _rng.integers(3, size=12)
IDS, IMAGES = _rng.integers(3, 20, (2, 5)), _rng.standard_normal((2, 3, 8, 8), "f")
FIT = {"batch_size": 4, "progress": False, "validation": (X, LABELS)}
PUBLIC = "export fft image io linalg models nn nn.functional porting random special training"
CHAT = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"

_SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _SMALL | {"vocab_size": 20, "intermediate_size": 12, "max_position_embeddings": 16}
_IMAGE = _SMALL | {"image_size": 8, "patch_size": 4}
_STOPS = {"bos_token_id": 1, "eos_token_id": 2}
# The class of transformers, its settings, and its input.
FAMILIES = {
    "gpt2": ("GPT2LMHeadModel", _SMALL | _STOPS | {"vocab_size": 20, "n_positions": 16}, IDS),
    "llama": ("LlamaForCausalLM", _TEXT | _STOPS | {"tie_word_embeddings": True}, IDS),
    "qwen3": ("Qwen3ForCausalLM", _TEXT | {"num_key_value_heads": 1, "head_dim": 4}, IDS),
    "bert": ("BertForSequenceClassification", _TEXT | {"id2label": dict(enumerate("abc"))}, IDS),
    "roberta": ("RobertaForMaskedLM", _TEXT, IDS),
    "dinov2": ("Dinov2ForImageClassification", _IMAGE, IMAGES),
    "vit": ("ViTForImageClassification", _IMAGE | {"intermediate_size": 12}, IMAGES),
}


def network(n, **key):
    """The same layers from `jnd.nn` or `torch.nn`."""
    first = n.Linear(4, 4, bias=False, **key)  # Adam would make steps of a bias's rounding errors.
    return n.Sequential(first, n.BatchNorm1d(4), n.ReLU(), n.Linear(4, 3, **key))


def start(dtype="float32"):
    model = jax.tree.map(
        lambda x: x.astype(dtype) if x.dtype == "float32" else x, network(nn, key=KEY)
    )
    return training.TrainState.create(model, optax.adam(0.05), key=KEY, ema=0.9)


def callbacks(folder):
    return [
        training.EarlyStopping("val_loss", patience=5),
        training.KeepBest("val_loss", folder / "best.safetensors"),
        training.CSVLogger(folder / "log.csv"),
    ]


def with_adapters(model):
    return nn.lora(model, "*.q_proj", "*.embed_tokens", rank=2, alpha=4, key=KEY)


def pickled_names():
    """How a pickle refers to each public class and function."""
    modules = [jnd, *(importlib.import_module(f"jnd.{name}") for name in PUBLIC.split())]
    for module in modules:
        for name in module.__all__:
            value = getattr(module, name)
            home = sys.modules.get(getattr(value, "__module__", ""))
            if getattr(home, "__name__", "").startswith("jnd") and (
                getattr(home, getattr(value, "__name__", ""), None) is value
            ):
                yield f"{module.__name__}.{name} {home.__name__} {value.__name__}"


def _families(folder, scratch, pickles, expected):
    import tokenizers
    import torch
    import transformers

    words = ["?", "<s>", "</s>", "user", *"abcdefghijklmnop"]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    for name, (architecture, settings, x) in FAMILIES.items():
        cls = getattr(transformers, architecture)
        theirs = cls(cls.config_class(**settings)).eval().requires_grad_(False)
        for parameter in theirs.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
        theirs.save_pretrained(scratch / name)
        if name == "llama":
            transformers.PreTrainedTokenizerFast(
                tokenizer_object=inner, chat_template=CHAT, bos_token="<s>", eos_token="</s>"
            ).save_pretrained(scratch / name)
        expected[name] = theirs(torch.from_numpy(x)).logits.numpy()
        pickles[name] = models.pretrained(scratch / name)
        if name != "vit":
            pickles[name].save_pretrained(folder / name)

    adapted = with_adapters(pickles["llama"])
    moved = jax.tree.map(lambda p: p + 0.1, nn.parameters(adapted))
    io.save(folder / "adapters.safetensors", moved)
    pickles["adapted"] = nn.merge(adapted, moved)
    expected["adapted"] = pickles["adapted"](IDS)
    # No ResNet is small, so this one has an element for each weight, which the test repeats.
    resnet = models.ResNet((1, 1, 1, 1), num_classes=3, key=KEY)
    pickles["resnet"] = jax.tree.map(lambda x: x[(slice(1),) * x.ndim], resnet)
    expected["resnet"] = filled_resnet(pickles["resnet"])(IMAGES)


def filled_resnet(model):
    like = jax.eval_shape(lambda: models.ResNet((1, 1, 1, 1), num_classes=3, key=KEY))
    leaves = zip(jax.tree.leaves(model), jax.tree.leaves(like), strict=True)
    repeated = [np.broadcast_to(leaf, full.shape) for leaf, full in leaves]
    return jax.tree.unflatten(jax.tree.structure(model), map(jax.numpy.asarray, repeated))


def _programs(folder, scratch, pickles, expected):
    import torch

    theirs, x = network(torch.nn), torch.from_numpy(X)
    theirs(x)  # So that batch norm has statistics of its own.
    expected["plain"] = theirs.eval()(x).detach().numpy()
    pickles["plain"] = nn.load_state_dict(network(nn, key=KEY), theirs.state_dict())
    pickles["frozen"] = nn.freeze(pickles["plain"])
    pickles["converted"] = porting.from_torch(theirs.train(), x, training=True)
    jnd.export.save(folder / "model.jax", pickles["plain"], X)

    # Each way of sharing: a layer under two names, an array under two, and a saved model's keys.
    table, mix = torch.nn.Embedding(20, 4), torch.nn.Linear(4, 4)
    theirs = torch.nn.Sequential(table, mix, mix, torch.nn.Linear(4, 20, bias=False)).eval()
    theirs[3].weight, ids = table.weight, torch.from_numpy(IDS)
    expected["tied"] = theirs(ids).detach().numpy()
    mix = nn.Linear(4, 4, key=KEY)
    ours = nn.Sequential(nn.Embedding(20, 4, key=KEY), mix, mix, nn.Linear(4, 20, False, key=KEY))
    pickles["tied"] = nn.load_state_dict(nn.tie(ours, "0.weight", "3.weight"), theirs.state_dict())
    pickles["tied_converted"] = porting.from_torch(theirs, ids)
    torch.jit.script(theirs).save(scratch / "tied.pt")
    pickles["tied_scripted"] = io.load_model(scratch / "tied.pt")


def _runs(folder, scratch, pickles, expected):
    for dtype in ("float32", "bfloat16"):
        run, whole = folder / f"run_{dtype}", scratch / dtype
        run.mkdir(), whole.mkdir()
        options = {"checkpoints": run / "checkpoints", "callbacks": callbacks(run)}
        state, history = training.fit(start(dtype), (X, LABELS), epochs=2, **options, **FIT)
        io.save(run / "state.safetensors", state)
        final, _ = training.fit(start(dtype), (X, LABELS), epochs=3, **FIT)
        for name, model in [("two", state.model), ("two_ema", state.ema), ("three", final.model)]:
            expected[f"{dtype}_{name}"] = model(X)
        expected[f"{dtype}_three_ema"] = final.ema(X)
        expected[f"{dtype}_val_loss"] = history["val_loss"]
    pickles["history"] = history
    for note in folder.rglob("commit_success.txt"):  # Orbax writes the local path into these.
        note.write_text(note.read_text().replace(str(folder), ""))


def write(folder):
    import torch

    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps local paths out of the export.
    torch.manual_seed(0)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    pickles, expected = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for part in (_families, _programs, _runs):
            part(folder, Path(scratch), pickles, expected)
    for name, each in pickles.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(each))
    np.savez(folder / "expected.npz", **expected)
    (folder / "names.txt").write_text("\n".join(pickled_names()) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
