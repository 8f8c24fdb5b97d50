"""Colours, labels and axes that all the plots share."""

from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

# Okabe and Ito's palette, which stays distinct under each kind of colour blindness.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#F0E442", "#000000"]
BLUE, RED = COLOURS[:2]
GREY = "#555555"
MARKERS = "os^Dv"


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def axes(ax: Axes | None, x: str, y: str) -> Axes:
    """The given axes or new ones, with these labels."""
    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    ax.set(xlabel=x, ylabel=y)
    return ax


def feature_labels(X: Any, count: int) -> list[str]:
    """A DataFrame's or a Series's own names, or else numbered ones."""
    name = getattr(X, "name", None)
    numbered = [name or "x"] if count == 1 else [f"$x_{{{j + 1}}}$" for j in range(count)]
    return [str(label) for label in getattr(X, "columns", numbered)]


def padded_span(values: np.ndarray, points: int) -> np.ndarray:
    margin = 0.08 * (np.ptp(values) or 1)
    return np.linspace(values.min() - margin, values.max() + margin, points)
