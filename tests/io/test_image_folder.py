import jax
import numpy as np
import optax
import pytest
from PIL import Image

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
