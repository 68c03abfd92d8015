import subprocess
import sys

import pytest

from tests.support.shared import ROOT

PROGRAM = """
import jax
import jnd
import jnd.nn.functional as F
from jnd import nn

class Residual(nn.Layer):
    def __init__(self, width: int, *, key: jax.Array):
        self.conv = nn.Conv2d(width, width, 3, padding=1, key=key)
        self.norm = nn.BatchNorm2d(width)
        self.drop = nn.Dropout2d(0.1)

    def __call__(self, x: jnd.Rank4, ctx: nn.Context | None = None) -> jnd.Rank4:
        return x + self.drop(F.relu(self.norm(self.conv(x), ctx)), ctx)

def use(block: Residual, images: jnd.Rank4, rows: jnd.Rank2, bare: jax.Array) -> None:
    y = block.conv(bare)
    block(rows)  # wrong
    block.conv(rows)  # wrong
    block.norm(F.relu(rows))  # wrong
    F.max_pool2d(rows, 2)  # wrong
    flat: jnd.Rank2 = block.conv(images)  # wrong
    nn.LeakyReLU("steep")  # wrong
"""


def test_mypy_catches_wrong_ranks(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", str(tmp_path / "program.py")]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = [line.split(":") for line in report.splitlines() if ": error:" in line]
    flagged = {int(parts[1]) for parts in errors if parts[0].endswith("program.py")}
    assert flagged == {i for i, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}
