"""A field that changes the numbers is applied, or named in an error."""

import dataclasses
import json
import types

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors
from PIL import Image

from jnd import io, models
from jnd.models._model import FAMILIES
from tests.support.tiny_transformers import saved, transformers

RESNET = {"model_type": "resnet", "depths": [2, 2, 2, 2], "layer_type": "basic"}


@pytest.mark.parametrize(
    "config, named",
    [
        ({"model_type": "llama", "hidden_size": "64"}, "hidden_size must be int, got '64'"),
        ({"model_type": "llama", "rms_norm_eps": None}, "rms_norm_eps"),
        ({"model_type": "llama", "num_hidden_layers": -1}, "not negative"),
        ({"model_type": "llama", "hidden_act": "relu2"}, "hidden_act"),
        ({"model_type": "llama", "num_key_value_heads": 5}, "num_kv_heads=5 must divide"),
        ({"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"model_type": "llama", "rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"model_type": "qwen2", "rope_scaling": {"type": "yarn", "mscale": 2}}, "mscale"),
        ({"model_type": "llama", "rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rot"),
        ({"model_type": "llama", "sliding_window": 8}, "sliding_window"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "llama", "architectures": ["LlamaForTokenClassification"]}, "ForToken"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "gpt2", "n_head": 0}, "heads"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "position_embedding"),
        ({"model_type": "bert", "is_decoder": True}, "is_decoder"),
        ({"model_type": "xlnet"}, "it holds a 'xlnet'"),
        ({"model_type": "vit", "patch_size": "16"}, "patch_size"),
        ({"model_type": "llama", "embedding_multiplier": 12}, "embedding_multiplier"),
        ({"model_type": "bert", "auto_map": {"AutoModel": "x.X"}, "twist": 2}, "twist"),
        ({"architecture": "resnet18", "global_pool": "max"}, "global_pool"),
        ({"architecture": "resnet18", "model_args": {"act_layer": "gelu"}}, "model_args"),
        (RESNET | {"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_refusals_name_the_field(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(io.LoadError, match=named):
        models.pretrained(tmp_path)


@pytest.mark.parametrize(
    "family", sorted(k for k, cls in FAMILIES.items() if cls._config_class._heads)
)
def test_a_field_that_is_left_out_has_its_own_familys_default(family):
    theirs, cls = transformers.AutoConfig.for_model(family), FAMILIES[family]._config_class
    ours = cls._from_json({"model_type": family})
    want = json.loads(theirs.to_json_string(use_diff=False))
    cls._from_json(want)  # None of the fields that transformers writes is refused.
    want |= {"layer_types": None, **want.get("rope_parameters", {})}
    got = {name: x for name, x in json.loads(json.dumps(vars(ours))).items() if x is not None}
    assert {name: want.get(name) or x for name, x in got.items()} == got


def test_an_unknown_field_is_refused_unless_it_is_a_note(tmp_path):
    saved(
        tmp_path,
        "GPT2Model",
        logit_cap=30,
        trained_by="me",
        sbert_ce_default_activation_function="a",
    )
    with pytest.raises(io.LoadError, match="'logit_cap', which jnd does not apply"):
        models.pretrained(tmp_path)
    model = models.pretrained(tmp_path, config={"logit_cap": None, "attn_pdrop": 0.3})
    model.save_pretrained(tmp_path)
    again = transformers.AutoConfig.from_pretrained(tmp_path)
    assert (again.trained_by, again.attn_pdrop) == ("me", 0.3)
    with pytest.raises(ValueError, match="'atn_pdrop', which is no field"):
        models.pretrained(tmp_path, config={"atn_pdrop": 0.3})


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dino")
    saved(folder, "Dinov2Model", num_hidden_layers=1)
    pixels = np.random.default_rng(0).integers(256, size=(37, 52, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(folder / "noise.png")
    return folder


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("Bit", {}),
        ("Bit", {"do_resize": False, "crop_size": {"height": 40, "width": 21}}),
        ("Bit", {"size": 20, "do_center_crop": False, "do_rescale": False}),
        ("ViT", {"size": 24, "rescale_factor": 1 / 127.5, "resample": 1}),
        ("ViT", {"size": {"height": 9, "width": 30}, "do_normalize": False}),
        ("DeiT", {"size": 30, "crop_size": 25, "image_mean": 0.2, "image_std": 2.0}),
        ("ConvNext", {"size": 28}),
        ("ConvNext", {"do_resize": False}),
    ],
)
def test_preprocessing_is_that_of_transformers(dino, tmp_path, kind, settings):
    fields = settings | {"image_processor_type": f"{kind}ImageProcessor"}
    (dino / "preprocessor_config.json").write_text(json.dumps(fields))
    model, photo = models.pretrained(dino), dino / "noise.png"
    # Changed steps are written in the form of one processor that has them all.
    changed = dataclasses.replace(model.preprocessing, white=model.preprocessing.white + 1e-9)
    model.replace(preprocessing=changed).save_pretrained(tmp_path)
    for name, folder in [(kind, dino), ("Bit", tmp_path)]:
        theirs = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(folder)
        want = theirs(Image.open(photo)).pixel_values
        np.testing.assert_allclose(model.preprocess(photo), want, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "settings", [{"do_pad": True}, {"size": {"longest_edge": 9}}, {"rescale_factor": "1/255"}]
)
def test_other_preprocessing_is_refused(dino, settings):
    (dino / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(io.LoadError, match=next(iter(settings))):
        models.pretrained(dino)


@pytest.mark.parametrize("turned", [False, True])
def test_a_thin_image_is_resized_only_where_it_is_kept(tmp_path, monkeypatch, turned):
    pixels = np.random.default_rng(0).integers(256, size=(3, 400, 3), dtype=np.uint8)
    want = np.asarray(Image.fromarray(pixels).resize((34133, 256), Image.BILINEAR))
    want = want[16:240, 16954:17178] / 255
    if turned:
        pixels, want = pixels.swapaxes(0, 1), want.swapaxes(0, 1)
    Image.fromarray(pixels).save(tmp_path / "thin.png")
    sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *a: sizes.append(a[1]) or resize(*a))
    got = models.Preprocessing(mean=(0, 0, 0), std=(1, 1, 1))(tmp_path / "thin.png")
    assert sizes == [(224, 224)]
    np.testing.assert_allclose(got[0], want.transpose(2, 0, 1), atol=1.01 / 255)


def hub(monkeypatch, folder, status):
    """A stand-in for the hub that has `folder`, and answers `status` or nothing for the rest."""
    asked = []

    def download(repository, name, revision, local_files_only):
        asked.append((name, revision))
        if (folder / name).exists():
            return folder / name
        cause = OSError()
        cause.response = status and types.SimpleNamespace(status_code=status)
        raise errors.LocalEntryNotFoundError("") from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


@pytest.mark.parametrize(
    "status, error", [(None, ConnectionError), (503, ConnectionError), (404, FileNotFoundError)]
)
def test_a_network_failure_is_not_a_missing_file(monkeypatch, tmp_path, status, error):
    hub(monkeypatch, tmp_path, status)
    with pytest.raises(error, match="owner/name"):
        models.pretrained("owner/name")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1}')
    with pytest.raises(error, match=r"model\.safetensors"):
        models.pretrained("owner/name")


def test_every_shard_comes_from_the_commit_of_the_revision(monkeypatch, tmp_path):
    folder = tmp_path / "snapshots" / "c0ffee"
    saved(tmp_path, "GPT2Model").save_pretrained(folder, max_shard_size=5000)
    asked = hub(monkeypatch, folder, 404)
    models.pretrained("owner/name", revision="v2")
    assert asked[0] == ("config.json", "v2") and {at for _, at in asked[1:]} == {"c0ffee"}
    assert {name for name, _ in asked} > {path.name for path in folder.glob("*.safetensors")}


def test_a_cached_model_asks_once_and_loads_without_the_network(monkeypatch, tmp_path):
    home, commit, asked = tmp_path / "models--owner--name", "c0ffee00" * 5, []
    saved(home / "snapshots" / commit, "GPT2Model")
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text(commit)

    def unreachable(*args, **kwargs):
        asked.append(kwargs)
        raise OSError("the network is down")

    download = huggingface_hub.hf_hub_download
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda *a, **k: download(*a, **k) if k["local_files_only"] else unreachable(),
    )
    model = models.pretrained("owner/name")
    assert isinstance(model, models.GPT2) and len(asked) == 1
    with pytest.raises(ConnectionError, match=r"modules\.json"):
        models.embed(model, "a")
