"""What a fitted model predicts, in one or two dimensions."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, ListedColormap

from jaxkern.inputs import as_rows
from jaxkern.plot.style import BLUE, GREY, MARKERS, RED, axes, colour, feature_labels, padded_span
from jaxkern.plot.subjects import is_estimator, kernel_of, last_step, like, predictor, transformed
from jaxkern.runtime.precision import Numbers

_SIGNED = LinearSegmentedColormap.from_list("signed", ["#66AAD1", "white", "#E69E66"])


def decision_boundary(
    fit: Any, X: Numbers, y: Numbers = None, *, colorbar: bool = True, ax: Axes | None = None
) -> Axes:
    """The signed decision value over two features, with its zero line and its margins at ±1.

    With more than two classes, the region of each. Support vectors get rings, if X is the
    training set.
    """
    rows, fit, step = as_rows(X, features=2), predictor(fit), last_step(fit)
    across, up = np.meshgrid(*(padded_span(column, 250) for column in rows.T))
    grid, ax = like(X, np.c_[across.ravel(), up.ravel()]), axes(ax, *feature_labels(X, 2))
    classes = np.asarray(getattr(step, "classes_", getattr(step, "labels", [])))
    if len(classes) > 2:
        regions = np.searchsorted(classes, np.asarray(fit.predict(grid))).reshape(up.shape)
        shades = ListedColormap([colour(number) for number in range(len(classes))])
        ax.contourf(across, up, regions, np.arange(len(classes) + 1) - 0.5, cmap=shades, alpha=0.2)
    else:
        values = np.reshape(getattr(fit, "decision_function", fit.predict)(grid), up.shape)
        image = _draw_values(ax, across, up, values, margins=len(classes) == 2)
        if colorbar:
            ax.figure.colorbar(image, ax=ax, label="decision value", extend="both")
    _draw_rows(ax, rows, y, classes)
    if len(rings := _support_vectors(fit, X, rows)):
        hollow: dict[str, Any] = {"facecolors": "none", "edgecolors": "black", "linewidths": 0.5}
        ax.scatter(rings[:, 0], rings[:, 1], 48, label="support vector", **hollow)
    if len(rings) or y is not None:
        ax.legend(fontsize="x-small", loc="upper right")
    return ax


def _draw_values(ax: Axes, across: Any, up: Any, values: np.ndarray, margins: bool) -> Any:
    for level in (-1, 0, 1) if margins else (0,):
        if values.min() < level < values.max():
            dashes, width = ("--", 0.6) if level else ("-", 1.4)
            ax.contour(across, up, values, [level], colors="k", linestyles=dashes, linewidths=width)
    reach = min(float(np.abs(values).max()), 2.0) or 1.0
    return ax.pcolormesh(across, up, values, cmap=_SIGNED, vmin=-reach, vmax=reach, rasterized=True)


def _draw_rows(ax: Axes, rows: np.ndarray, y: Numbers, classes: np.ndarray) -> None:
    if y is None:
        ax.scatter(rows[:, 0], rows[:, 1], 12, GREY, linewidths=0)
        return
    # Each class keeps its region's colour, whichever of them are among these rows.
    for number, name in enumerate(np.union1d(classes, y) if len(classes) else np.unique(y)):
        own, marker = rows[np.ravel(y) == name], MARKERS[number % len(MARKERS)]
        ax.scatter(
            own[:, 0], own[:, 1], 16, colour(number), marker=marker, ec="w", lw=0.4, label=str(name)
        )


def _support_vectors(fit: Any, X: Any, rows: np.ndarray) -> np.ndarray:
    """The rows of X that are support vectors, compared in the space that the kernel sees."""
    step = last_step(fit)
    if hasattr(step, "n_support"):
        vectors = np.asarray(step.centers)[: int(step.n_support)]
    else:
        vectors = getattr(step, "support_vectors_", rows[:0])
    known = {row.tobytes() for row in np.asarray(vectors, np.float32)}
    return rows[[row.tobytes() in known for row in transformed(fit, X).astype(np.float32)]]


def regression(
    fit: Any, X: Numbers, y: Numbers = None, *, bumps: bool = False, ax: Axes | None = None
) -> Axes:
    """A fit to one feature. A Gaussian process gets a band of two standard deviations.

    Args:
        bumps: Also draw each term ``coef[i] k(centers[i], ·)``, coloured by its sign.
    """
    column, fit, step = as_rows(X, features=1)[:, 0], predictor(fit), last_step(fit)
    line = padded_span(column, 400)
    ax = axes(ax, feature_labels(X, 1)[0], getattr(y, "name", None) or "y")
    queries = like(X, line[:, None])
    if bumps:
        terms = _bumps(step, transformed(fit, queries))
        for shade, sign, name in [(RED, 1, "positive"), (BLUE, -1, "negative")]:
            curves = ax.plot(
                line, terms[:, sign * terms.sum(0) > 0], color=shade, alpha=0.45, linewidth=0.7
            )
            for curve in curves[:1]:
                curve.set_label(f"{name} bump")
    mean = np.asarray(fit.predict(queries))
    if mean.size != len(line):
        raise ValueError(f"regression draws one target, but this fit has {mean[0].size}.")
    if hasattr(step, "variance") or hasattr(step, "sample_y"):
        if is_estimator(fit):
            _, deviation = fit.predict(queries, return_std=True)
        else:
            deviation = np.sqrt(fit.variance(queries))
        band = (mean.ravel() + side * np.asarray(deviation) for side in (-2, 2))
        ax.fill_between(line, *band, color=BLUE, alpha=0.2, linewidth=0, label="±2 deviations")
    if y is not None:
        ax.scatter(column, y, color=GREY, s=10, linewidths=0, label="data", zorder=3)
    ax.plot(line, mean, color="black", label="fit")
    ax.legend(fontsize="x-small")
    return ax


def _bumps(step: Any, queries: np.ndarray) -> np.ndarray:
    """A column for each centre."""
    names = [
        ("centers", "coef"),
        ("X_fit_", "dual_coef_"),
        ("support_vectors_", "dual_coef_"),
        ("X_train_", "alpha_"),
    ]
    centers, coef = next(
        [getattr(step, name) for name in pair] for pair in names if hasattr(step, pair[0])
    )
    return np.asarray(kernel_of(step, queries)(queries, centers)) * np.reshape(coef, (1, -1))
