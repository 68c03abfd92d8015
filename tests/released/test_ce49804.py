"""What release ce49804 wrote still opens. The files are never rewritten."""

import importlib
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jnd
from jnd import io, models, nn, training
from tests.released import write_ce49804 as written
from tests.released.write_ce49804 import FAMILIES, FIT, IDS, IMAGES, LABELS, X

FILES = Path(__file__).with_name("ce49804")
EXPECTED = np.load(FILES / "expected.npz")
run = jax.jit(lambda model, x: model(x))


def unpickled(name):
    return pickle.loads((FILES / f"{name}.pickle").read_bytes())


def assert_gives(output, name, tolerance=1e-4):
    np.testing.assert_allclose(output, EXPECTED[name], atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_pickled_family_gives_what_transformers_gave(name):
    model = unpickled(name)
    assert_gives(run(model, FAMILIES[name][2]), name)
    assert_gives(run(pickle.loads(pickle.dumps(model)), FAMILIES[name][2]), name)


def test_a_pickled_resnet():
    assert_gives(run(written.filled_resnet(unpickled("resnet")), IMAGES), "resnet")


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "vit"])
def test_a_saved_folder_gives_what_transformers_gave(name):
    model = models.pretrained(FILES / name)
    assert_gives(run(model, FAMILIES[name][2]), name)
    assert model.labels == unpickled(name).labels
    assert name != "bert" or list(model.labels) == ["a", "b", "c"]


def test_the_tokenizer_and_the_template_stay_with_a_model():
    pytest.importorskip("tokenizers")
    for model in (unpickled("llama"), models.pretrained(FILES / "llama")):
        assert list(model.chat_ids("a c")) == [3, 4, 6]


def test_adapters():
    adapted = written.with_adapters(models.pretrained(FILES / "llama"))
    saved = io.load(FILES / "adapters.safetensors", like=nn.parameters(adapted))
    assert_gives(run(nn.merge(adapted, saved), IDS), "adapted")
    assert_gives(run(unpickled("adapted"), IDS), "adapted")
    assert_gives(run(nn.merge_lora(unpickled("adapted")), IDS), "adapted")


@pytest.mark.parametrize("name", ["plain", "frozen", "converted"])
def test_a_pickled_model_gives_what_torch_gave(name):
    model = unpickled(name)
    assert_gives(run(model, X), "plain")
    assert list(nn.state_dict(model)) == list(nn.state_dict(unpickled("plain")))


@pytest.mark.parametrize("name", ["tied", "tied_converted", "tied_scripted"])
def test_shared_weights_stay_shared(name):
    model = unpickled(name)
    assert_gives(run(model, IDS), "tied")
    assert len(jax.tree.leaves(model)) == 3
    state = nn.state_dict(jax.tree.map(lambda x: x + 1, model))
    assert set(state) == {"0.weight", "1.weight", "1.bias", "2.weight", "2.bias", "3.weight"}
    np.testing.assert_array_equal(state["0.weight"], state["3.weight"])
    np.testing.assert_array_equal(state["1.bias"], state["2.bias"])
    assert nn.get_at(model, "3.weight") is nn.get_at(model, "0.weight")
    if name != "tied":
        with pytest.raises(ValueError, match="Untie them in torch"):
            nn.untie(model)


def test_an_export_runs():
    assert_gives(jnd.export.load(FILES / "model.jax").call(X), "plain")


def test_every_name_that_a_pickle_can_hold_is_found():
    for line in (FILES / "names.txt").read_text().splitlines():
        public, module, name = line.split()
        home, _, attribute = public.rpartition(".")
        found = pickle.loads(f"c{module}\n{name}\n.".encode())
        assert found is getattr(importlib.import_module(home), attribute), line


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_train_state_with_an_average_opens(dtype):
    state = io.load(FILES / f"run_{dtype}" / "state.safetensors", like=written.start(dtype))
    assert_gives(state.model(X), f"{dtype}_two")
    assert_gives(state.ema(X), f"{dtype}_two_ema")
    assert state.step == 6


# Updates to bfloat16 weights were rounded in that release, so its third epoch is only near ours.
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_a_run_with_callbacks_and_an_average_resumes(tmp_path, dtype, tolerance):
    folder = shutil.copytree(FILES / f"run_{dtype}", tmp_path / "run")
    callbacks = written.callbacks(folder)
    options = {"checkpoints": folder / "checkpoints", "callbacks": callbacks}
    state, history = training.fit(written.start(dtype), (X, LABELS), epochs=3, **options, **FIT)
    assert_gives(state.model(X), f"{dtype}_three", tolerance)
    assert_gives(state.ema(X), f"{dtype}_three_ema", tolerance)
    assert history["val_loss"][:2] == EXPECTED[f"{dtype}_val_loss"].tolist()
    assert callbacks[1].score == min(history["val_loss"])
    assert len((folder / "log.csv").read_text().splitlines()) == 4


def test_a_history_opens():
    assert unpickled("history")["val_loss"] == EXPECTED["bfloat16_val_loss"].tolist()
