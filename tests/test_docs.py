"""The examples in the README and the manual run, and so do the notebooks."""

import re

import pytest

from tests.support.hub import downloaded
from tests.support.shared import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text(), {"__name__": page.stem}
    for block in BLOCK.finditer(text):
        # Padded, so that a traceback has the page's line numbers.
        code = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(code, str(page), "exec"), scope)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # The kernel trains, so it needs optimised code.
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    if "timm/" in path.read_text():
        downloaded("timm/resnet18.a1_in1k")
    notebook = nbformat.read(path, as_version=4)

    nbclient.execute(notebook, str(tmp_path), skip_cells_with_tag="install", timeout=600)
    nbformat.write(notebook, tmp_path / path.name)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 3
