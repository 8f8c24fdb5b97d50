import pkgutil
import runpy
import sys
from pathlib import Path

import nbformat
import pytest
from matplotlib import image
from nbclient import NotebookClient

from experiments import lessons

PRINTED = {
    "local_and_global": "(0, 0) to (1, 1) is 0.368, and to (3, 0) is 0.011",
    "impostors": "tanh(2 x·z − 1): PSDCheck(is_psd=False",
}


@pytest.mark.parametrize("name", [found.name for found in pkgutil.iter_modules(lessons.__path__)])
def test_lesson_prints_and_draws(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--small", "--out", str(tmp_path)])
    runpy.run_module(f"experiments.lessons.{name}", run_name="__main__")
    printed = capsys.readouterr().out
    assert PRINTED.get(name, "") in printed and len(printed.splitlines()) > 1
    assert image.imread(tmp_path / f"{name}.png").std() > 0.05


@pytest.mark.filterwarnings("ignore")
def test_notebook_runs(tmp_path, monkeypatch):
    root = Path(__file__).parents[1]
    monkeypatch.setenv("PYTHONPATH", str(root))
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(root / "experiments" / "tour.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    # A slider's function shows its picture, or its error, inside the widget.
    text = nbformat.writes(notebook)
    assert text.count('"image/png"') >= 6 and '"output_type": "error"' not in text
