import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import jnd
from jnd import io, models, nn
from tests.support.hub import downloaded
from tests.support.shared import shared

KEY = jnd.random.key(0)
TIMM = "timm/resnet18.a1_in1k"
CATS = range(281, 286)
run = jax.jit(lambda model, x: model(x))


# The counts that torchvision's documentation gives, and that of ViT-B/16 in transformers.
@pytest.mark.parametrize(
    "make, count",
    [
        (models.resnet18, 11_689_512),
        (models.resnet34, 21_797_672),
        (models.resnet50, 25_557_032),
        (models.resnet101, 44_549_160),
        (models.resnet152, 60_192_808),
        (models.vit, 86_567_656),
    ],
)
def test_sizes(make, count):
    model = jax.eval_shape(lambda: make(key=KEY))
    assert sum(x.size for x in jax.tree.leaves(nn.parameters(model))) == count
    assert jax.eval_shape(run, model, np.zeros((2, 3, 224, 224), "f")).shape == (2, 1000)


def test_pretrained_resnet_gives_torchs_logits_and_sees_a_cat():
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    from tests.support.torch_models import resnet18

    theirs = resnet18().eval()
    theirs.load_state_dict(load_file(downloaded(TIMM)))
    model = models.resnet18(weights=TIMM)
    x = model.preprocess(shared("data/photos/chelsea.png"))
    logits = run(model, x)
    with torch.no_grad():
        np.testing.assert_allclose(logits, theirs(torch.tensor(np.array(x))), atol=1e-3)
    assert int(logits.argmax()) in CATS


def test_preprocessing_follows_timms_config(tmp_path):
    downloaded(TIMM)
    pixels = np.random.default_rng(0).integers(256, size=(300, 451, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "noise.png")
    # crop_pct 0.95 makes the shorter side 235.
    want = Image.fromarray(pixels).resize((353, 235), Image.BICUBIC).crop((64, 6, 288, 230))
    want = (np.asarray(want) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    got = models.pretrained(TIMM).preprocess(tmp_path / "noise.png")
    np.testing.assert_allclose(got, want.transpose(2, 0, 1)[None], atol=1e-5)


def test_a_local_file_and_a_new_head(tmp_path):
    state = io.load(downloaded(TIMM))
    io.save(tmp_path / "weights.pth", {f"module.{k}": v for k, v in state.items()})
    model = models.resnet18(tmp_path / "weights.pth", key=KEY, num_classes=3)
    np.testing.assert_array_equal(model.conv1.weight, state["conv1.weight"])
    assert model.fc.weight.shape == (3, 512)
    io.save(tmp_path / "tuned.safetensors", model)
    np.testing.assert_array_equal(
        models.resnet18(tmp_path / "tuned.safetensors").fc.bias, model.fc.bias
    )
    with pytest.raises(ValueError, match="needs key="):
        models.resnet18(tmp_path / "weights.pth", num_classes=3)


def test_mistakes(tmp_path):
    with pytest.raises(TypeError, match="weights= for a pretrained model, or key="):
        models.resnet18()
    for name in ["weights.pth", "runs/best.pt", tmp_path / "absent"]:
        with pytest.raises(FileNotFoundError, match="no file or folder"):
            models.resnet18(name)
    with pytest.raises(io.LoadError, match=r"no config\.json"):
        models.pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet34"}))
    with pytest.raises(io.LoadError, match="'resnet34', where this model needs 'resnet18'"):
        models.resnet18(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        models.resnet34(tmp_path)
    small = jax.eval_shape(lambda: models.ViT(32, 16, 8, 1, 2, 8, key=KEY))
    with pytest.raises(ValueError, match="expected images of 32×32"):
        run(jax.tree.map(jax.numpy.zeros_like, small), np.zeros((1, 3, 48, 48), "f"))


def test_a_folder_with_the_vit_weights_of_transformers(tmp_path):
    downloaded("google/vit-base-patch16-224")
    for name in ["config.json", "preprocessor_config.json"]:
        shutil.copy(downloaded("google/vit-base-patch16-224", name), tmp_path)
    (tmp_path / "model.safetensors").symlink_to(downloaded("google/vit-base-patch16-224"))
    model = models.vit(tmp_path)
    best = int(run(model, model.preprocess(shared("data/photos/chelsea.png"))).argmax())
    assert best in CATS and "cat" in model.labels[best]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_inputs_and_logits_are_those_of_transformers(name):
    transformers = pytest.importorskip("transformers")
    photo, model = shared("data/photos/china.jpg"), models.pretrained(name)
    processor = "ViTImageProcessorPil" if "vit" in name else "ConvNextImageProcessorPil"
    processor = getattr(transformers, processor).from_pretrained(name)
    x = processor(Image.open(photo), return_tensors="pt").pixel_values
    theirs = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    np.testing.assert_allclose(model.preprocess(photo), x, atol=1e-5)
    np.testing.assert_allclose(run(model, x.numpy()), theirs(x).logits.detach(), atol=1e-3)
