import json
import pkgutil
import runpy
import sys
from pathlib import Path

import pytest
from matplotlib import image
from matplotlib import pyplot as plt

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


def test_notebook_runs(monkeypatch):
    def interact(**sliders):
        """The real one would show an error inside its widget, and not raise it."""
        return lambda function: function(**{name: bar.value for name, bar in sliders.items()})

    monkeypatch.setattr("ipywidgets.interact", interact)
    monkeypatch.setattr(plt, "show", lambda: None)
    notebook = Path(__file__).parents[1] / "experiments" / "tour.ipynb"
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    plt.close("all")
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), {})
    assert len(plt.get_fignums()) == 6
    plt.close("all")
