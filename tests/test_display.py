"""What a notebook shows."""

import sys

import jax
import matplotlib
import numpy as np
import pytest

import jnd
from jnd import models, nn
from jnd.training import History

matplotlib.use("agg")
KEY = jnd.random.key(0)
HOSTILE = "<img src=x onerror=alert(1)></script>"
pytestmark = pytest.mark.filterwarnings("ignore:FigureCanvasAgg")


@pytest.fixture
def plt():
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "bfloat16", "float32", "complex64"])
def test_an_array_shows_its_facts_and_a_picture(dtype):
    page = jnd.array(np.arange(24).reshape(2, 3, 4)).astype(dtype)._repr_html_()
    assert f"shape=(2, 3, 4), rank=3, dtype={dtype}" in page and "<treescope-container" in page


def test_a_huge_array_is_abridged():
    small, huge = (jnd.array(np.zeros((n, n), "f"))._repr_html_() for n in (60, 4000))
    assert len(huge) < 1.5 * len(small)


def test_arrays_with_nothing_to_draw():
    jax.eval_shape(lambda x: pytest.fail() if x._repr_html_() else None, jnd.zeros(3))
    assert jnd.zeros(0)._repr_html_() is jnd.zeros(())._repr_html_() is None


def test_a_model_is_a_foldable_tree_and_names_stay_text():
    model = nn.Sequential({HOSTILE: nn.Linear(3, 2, key=KEY)})
    assert "float32[2, 3]" in model._repr_html_() and "foldable" in model._repr_html_()
    for page in (model._repr_html_(), nn.summary(model, jnd.zeros(3))._repr_html_()):
        assert "<img" not in page and "&lt;img" in page


def test_summary_counts_what_torch_counts():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    from tests.support.torch_models import resnet18

    with FlopCounterMode(display=False) as counter:
        resnet18()(torch.zeros(2, 3, 64, 64))
    model = nn.set_trainable(jax.eval_shape(lambda: models.resnet18(key=KEY)), False, "fc")
    table = nn.summary(model, jax.ShapeDtypeStruct((2, 3, 64, 64), "f"), depth=1)
    assert table.flops == counter.get_total_flops() == sum(row.flops for row in table.rows[1:])
    assert (table.parameters, table.trainable) == (11_689_512, 11_689_512 - 513_000)
    assert table.rows[-2][:3] == ("layer4", "Sequential", ((2, 512, 2, 2),))


@pytest.mark.parametrize(
    "layer, shape, flops",
    [
        (lambda: nn.Conv2d(4, 8, 3, groups=4, key=KEY), (1, 4, 5, 5), 2 * 8 * 9 * 9),
        (lambda: nn.ConvTranspose2d(4, 8, 2, 2, key=KEY), (1, 4, 5, 5), 2 * 4 * 8 * 4 * 25),
        (lambda: nn.GRU(3, 5, key=KEY), (7, 3), 2 * 7 * 15 * (3 + 5)),
        (lambda: nn.Scan([nn.Linear(3, 3, key=KEY) for _ in range(4)]), (3,), 2 * 4 * 9),
        (lambda: nn.Remat(nn.Linear(3, 3, key=KEY)), (3,), 2 * 9),
    ],
)
def test_summary_flops(layer, shape, flops):
    assert nn.summary(jax.eval_shape(layer), np.zeros(shape, "f")).flops == flops


def test_show(plt):
    batch = np.random.default_rng(0).random((5, 3, 4, 6), "f")
    jnd.image.show(batch, ["$\\oops$", *"bcde"], columns=2, limit=3)
    figure = plt.gcf()
    figure.canvas.draw()
    assert [len(axis.images) for axis in figure.axes] == [1, 1, 1, 0]
    np.testing.assert_array_equal(figure.axes[1].images[0].get_array(), batch[1].transpose(1, 2, 0))
    assert "first 3 of 5" in figure.get_supxlabel()
    jnd.image.show(jnd.array([[-2.0, 0.0, 6.0]]))
    np.testing.assert_array_equal(plt.gca().images[0].get_array(), [[0, 0.25, 1]])
    with pytest.raises(ValueError, match="channels-last"):
        jnd.image.show(np.zeros((8, 8, 3)))


def test_a_history_plots_itself(plt):
    history = History(loss=[3.0, 2.0], accuracy=[0.1, 0.5], val_loss=[4.0, 3.0])
    lines = [[list(line.get_ydata()) for line in axis.lines] for axis in history.plot().axes]
    assert lines == [[[3, 2], [4, 3]], [[0.1, 0.5]]]
    assert history._repr_png_().startswith(b"\x89PNG")


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    assert History(loss=[1.0])._repr_png_() is None
    with pytest.raises(ImportError, match="pip install matplotlib"):
        jnd.image.show(np.zeros((2, 2)))
