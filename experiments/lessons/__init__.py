"""Short scripts that each show one idea, print its figures and save its picture."""

import argparse
from pathlib import Path

from matplotlib import pyplot as plt


def panels(rows, columns, size=(3.6, 3.2), **options):
    width, height = size
    figsize = columns * width, rows * height
    return plt.subplots(rows, columns, figsize=figsize, layout="constrained", **options)


def run(lesson, path):
    """Call `lesson(small)`, and save the figure that it returns under the script's name."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="a folder")
    parser.add_argument("--small", action="store_true", help="use little data, to finish quickly")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    picture = arguments.out / f"{Path(path).stem}.png"
    lesson(arguments.small).savefig(picture, dpi=130)
    plt.close("all")
    print("Saved", picture)
