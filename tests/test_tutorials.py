import runpy
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).parents[1] / "tutorials"


def plots(notebook):
    return sum(
        "image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    )


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_it_runs_at_a_reduced_size_and_is_stored_with_its_plots(path, monkeypatch):
    monkeypatch.setenv("TUTORIAL_QUICK", "1")
    ran = runpy.run_path(FOLDER / "execute.py")["execute"](path)
    assert plots(nbformat.read(path, as_version=4)) == plots(ran) > 0
