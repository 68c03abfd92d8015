import inspect
import re

import jax
import numpy as np
import pytest

import jnd
from tests.support.shared import ROOT


def test_static_and_traced_arguments():
    traces = []

    @jnd.op
    def top(x: jnd.Rank2, rows: int, gain: float = 1.0) -> jnd.Rank2:
        """The first rows."""
        traces.append(type(x))
        return x[:rows] * gain

    for x in (jnd.ones((3, 1)), np.ones((3, 1)), [[1.0]] * 3, jax.numpy.ones((3, 1))):
        assert top(x, 2, 2.0).tolist() == [[2], [2]]
        assert top(x, 2, 3.0).tolist() == [[3], [3]]
    assert traces == [jnd.NDArray]
    assert top(x, rows=1).shape == (1, 1)
    assert (top.__doc__, list(inspect.signature(top).parameters)) == (
        "The first rows.",
        ["x", "rows", "gain"],
    )
    with pytest.raises(TypeError, match="top: rows must be known at trace time"):
        jax.jit(top)(x, 2)


def test_a_wrong_rank_is_caught_at_trace_time():
    @jnd.op
    def rows(x: "jnd.Rank2 | jnd.Rank3") -> jnd.Rank1:
        return x.sum(-1)

    assert jax.vmap(rows)(jnd.ones((4, 2, 3))).shape == (4, 2)
    with pytest.raises(ValueError, match=r"rows: x must have rank 2 or 3, got rank 1 .* \(3,\)"):
        jax.eval_shape(rows, jnd.ones(3))
    with pytest.raises(ValueError, match="rows: the result must have rank 1, got rank 2"):
        rows(jnd.ones((4, 2, 3)))


TYPED = """
import jnd

@jnd.op
def pool(x: jnd.Rank4, size: int = 2) -> jnd.Rank4:
    return x.relu() * 2

def use(images: jnd.Rank4, matrix: jnd.Rank2) -> None:
    pool(jnd.sqrt(images).astype(jnd.float32).at[0].set(1) - 1)
    pool(matrix.reshape(1, 1, 2, 2))
    pool(matrix)  # wrong
    pool(jnd.exp(matrix).T.relu() + 1)  # wrong
    pool(images.sum())  # wrong
    pool(images, "2")  # wrong
    jnd.image.resize(matrix, 2)  # wrong
    jnd.linalg.nonsense(matrix)  # wrong
    matrix.nonsense()  # wrong
"""


@pytest.mark.end_to_end
def test_a_wrong_rank_is_caught_by_mypy(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(ROOT)  # Shares the cache of `mypy`, without which this takes long.
    (tmp_path / "typed.py").write_text(TYPED)
    report = api.run([str(tmp_path / "typed.py")])[0]
    flagged = {int(line) for line in re.findall(r"typed\.py:(\d+): error", report)}
    wrong = {i for i, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, report
