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


def outputs_of(path, folder, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # The kernel trains, so it needs optimised code.
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    for repository in re.findall(r"(?:timm|HuggingFaceTB)/[\w.-]+", path.read_text()):
        downloaded(repository)
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, str(folder), skip_cells_with_tag="install", timeout=600)
    nbformat.write(notebook, folder / path.name)
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/[1-4]*.ipynb")), ids=lambda path: path.stem
)
def test_notebook(path, tmp_path, monkeypatch):
    outputs = outputs_of(path, tmp_path, monkeypatch)
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 3


@pytest.mark.slow
def test_the_lora_notebook_teaches_the_model_its_task(tmp_path, monkeypatch):
    last = outputs_of(ROOT / "notebooks/5-lora.ipynb", tmp_path, monkeypatch)[-1]
    assert '{"city": "Nairobi", "item": "lanterns", "n": 8}' in last["data"]["text/plain"]
