"""Runs each notebook in a kernel of its own, and checks the outputs that are committed."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def test_the_manual_lists_the_notebooks():
    page = (Path(__file__).parent.parent / "docs/inspecting.md").read_text("utf-8")
    assert re.findall(r"`(\w+\.ipynb)`", page) == [path.name for path in NOTEBOOKS]


@each_notebook
@pytest.mark.slow
def test_every_cell_runs_twice(path, tmp_path, monkeypatch):
    # A cell's second run defines its functions anew. This spares compiling them again.
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.3")
    sources = [cell.source for cell in code_cells(path)]
    # The first cell comes once more at the end, since it sets up JAX, which has then started.
    order = [source for source in sources for _ in range(2)] + sources[:1]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(x) for x in order])
    NotebookClient(notebook, timeout=600, kernel_name="python3").execute(cwd=str(tmp_path))


@each_notebook
def test_committed_outputs_are_whole_small_and_clean(path):
    cells = code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert path.stat().st_size < 300_000
    outputs = [output for cell in cells for output in cell.outputs]
    pictures = [output.get("data", {}).pop("image/png", None) for output in outputs]
    assert any(pictures)
    assert not [x for x in outputs if x.output_type == "error" or x.get("name") == "stderr"]
    assert not re.search(r"Warning|site-packages|(?<![\w<])/\w+/\w+", json.dumps(outputs))
