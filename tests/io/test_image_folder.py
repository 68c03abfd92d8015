import jax
import numpy as np
import optax
import pytest
from PIL import Image

import jnd
from jnd import io, nn, training


@pytest.fixture
def root(tmp_path):
    for name, level in {"dog/b.PNG": 30, "dog/a.bmp": 20, "cat/old/c.png": 10}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 4), level).save(tmp_path / name)
    for name in (".DS_Store", "x.png", "dog/._a.png", "dog/Thumbs.db", ".git/a.png", "__MACOSX/a"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("stray")
    (tmp_path / "cat/loop").symlink_to(tmp_path / "cat")
    return tmp_path


def test_classes_labels_and_pixels(root):
    folder = io.ImageFolder(root)
    images, labels = folder.take(np.array([2, 0, 1]))
    assert (len(folder), folder.classes, labels.tolist()) == (3, ["cat", "dog"], [1, 0, 1])
    assert (images.shape, images.dtype, labels.dtype) == ((3, 3, 4, 6), np.float32, np.int32)
    np.testing.assert_allclose(images.mean(axis=(1, 2, 3)) * 255, [30, 10, 20], rtol=1e-5)
    assert folder.take([])[0].shape == (0, 3, 4, 6)
    with pytest.raises(IndexError):
        folder.take([3])


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_size_scales_and_crops_the_centre(root, mode, dtype):
    wide = np.zeros((8, 60), dtype)
    wide[:, 20:40] = np.iinfo(dtype).max
    Image.fromarray(wide).save(root / "dog/wide.png")
    with pytest.raises(io.LoadError, match=r"wide\.png.*size="):
        io.ImageFolder(root).take([0, 3])
    images, _ = io.ImageFolder(root, (2, 3), mode).take([0, 3])
    assert images.shape == (2, len(mode), 2, 3)
    assert (images[1] == 1).all()


def test_a_broken_image_is_named(root):
    (root / "dog/a.bmp").write_bytes(b"")
    with pytest.raises(io.LoadError, match=r"a\.bmp: .*empty"):
        io.ImageFolder(root).take([0, 1])


def test_a_folder_without_classes(root):
    with pytest.raises(io.LoadError, match="each class a folder"):
        io.ImageFolder(root / "dog")


def test_training_from_a_folder_resumes_from_a_file(root):
    def fresh(seed):
        key = jax.random.key(seed)
        model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, key=key))
        return training.TrainState.create(model, optimizer, key=key)

    def trained(state):
        return training.fit(state, io.ImageFolder(root, 2, "L"), batch_size=3, progress=False)[0]

    optimizer = optax.adam(0.1)
    io.save(path := root / "state.safetensors", state := trained(fresh(0)))
    resumed, unbroken = trained(io.load(path, like=fresh(1))), trained(state)
    assert int(resumed.step) == 2
    jax.tree.map(np.testing.assert_array_equal, resumed, unbroken)


def test_classes_fix_the_labels(root):
    folder = io.ImageFolder(root, classes=["dog", "ant", "cat"])
    assert [(p.name, i) for p, i in zip(folder.paths, folder.labels, strict=True)] == [
        ("a.bmp", 0),
        ("b.PNG", 0),
        ("c.png", 2),
    ]
    with pytest.raises(ValueError, match="images in 'dog', which is not one of the classes"):
        io.ImageFolder(root, classes=["cat"])
    for bad in ("cat", {"cat", "dog"}, ["cat", "dog", "cat"]):
        with pytest.raises(ValueError, match="distinct names"):
            io.ImageFolder(root, classes=bad)


def test_a_transform_gets_each_image(root):
    folder = io.ImageFolder(root, transform=lambda x: jnd.image.center_crop(x, 2)[:1] * 255)
    np.testing.assert_allclose(folder.take([0, 2])[0][:, 0, 0], [[10, 10], [30, 30]], rtol=1e-5)
    with pytest.raises(ZeroDivisionError) as caught:
        io.ImageFolder(root, transform=lambda x: 1 / 0).take([0])
    assert "c.png" in caught.value.__notes__[0]


def test_validation_that_lacks_a_class_is_not_scored_against_shifted_labels(tmp_path):
    colours = {"a": "red", "b": "lime", "c": "blue"}
    for split, name in ["ta", "tb", "tc", "vb", "vc"]:
        (tmp_path / split / name).mkdir(parents=True)
        Image.new("RGB", (1, 1), colours[name]).save(tmp_path / split / name / "1.png")
    state = training.TrainState.create(nn.Flatten(), optax.sgd(1.0), key=jax.random.key(0))
    train = io.ImageFolder(tmp_path / "t")
    with pytest.raises(ValueError, match=r"label 0 is 'a' .* 'b' .*classes=train\.classes"):
        training.fit(state, train, validation=io.ImageFolder(tmp_path / "v"))
    held_out = io.ImageFolder(tmp_path / "v", classes=train.classes)
    assert training.fit(state, train, validation=held_out)[1]["val_accuracy"] == [1]
