"""How the loss depends on the hyperparameters, and how a search went."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator
from scipy.stats import gmean

from jaxkern.models.interface import Task, as_model
from jaxkern.models.labels import codes, votes
from jaxkern.params import full_name, hyperparameters, replace
from jaxkern.plot.style import BLUE, RED, axes, colour, feature_labels
from jaxkern.plot.subjects import (
    core_problem,
    is_estimator,
    kernel_of,
    last_step,
    transformed,
    unwrapped,
)
from jaxkern.runtime.precision import Numbers
from jaxkern.selection.losses import cv_predict
from jaxkern.selection.tuning import loss_surface


def _history(search: Any) -> list[dict[str, Any]]:
    return list(getattr(search, "history", None) or getattr(search, "history_", []))


def cv_surface(
    search: Any,
    X: Numbers,
    y: Numbers,
    grid: Mapping[str, Numbers] | None = None,
    *,
    ax: Axes | None = None,
    **objective: Any,
) -> Axes:
    """The loss over two hyperparameters, with the path of a search on it.

    Args:
        search: A tuning result or a fitted search. A model or an estimator has no path.
        grid: Values for two of the core's names, such as `kernel__gamma` and `alpha`. By default
            13 for each of the first two positive ones, over two decades to either side.
        objective: Passed to `loss_surface`. Repeat the search's `cv` or `groups` here.
    """
    model, X, y, weight = core_problem(search, X, y)
    values = {name: found.value for name, found in hyperparameters(model).items()}
    if grid is None:
        names = [name for name, value in values.items() if np.ndim(value) == 0 and value > 0]
        grid = {name: values[name] * np.logspace(-2, 2, 13) for name in names[:2]}
    if len(grid) != 2:
        raise ValueError(f"A surface needs two hyperparameters that are numbers, not {[*grid]}.")
    first, second = (full_name(model, name) for name in grid)
    losses = loss_surface(model, X, y, grid, sample_weight=weight, **objective)
    ax, (low, high) = axes(ax, first, second), np.nanpercentile(losses, [0, 100])
    scale = LogNorm(low, high) if low > 0 else None
    spaced: Any = np.geomspace if scale else np.linspace
    levels = spaced(low, high + 1e-9 * abs(high), 25)
    image = ax.contourf(*grid.values(), losses.T, levels, norm=scale, cmap="cividis")
    bar = ax.figure.colorbar(image, ax=ax, label="loss", ticks=levels[::6], format="%.3g")
    bar.minorticks_off()
    ax.set(xscale="log", yscale="log")
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    if path := _improvements(_history(search), first, second):
        ax.plot(*np.transpose(path), "wo-", markersize=4, markeredgecolor="black", label="search")
    if np.ndim(values[first]) == np.ndim(values[second]) == 0:
        at = values[first], values[second]
        ax.plot(*at, "*", color=RED, markersize=14, markeredgecolor="white", label="chosen")
        ax.legend(fontsize="small", facecolor="#DDDDDD")
    return ax


def _improvements(rows: list[dict[str, Any]], *names: str) -> list[list[float]]:
    """The points that were the best so far on their sample size."""
    path, best = [], dict[int, float]()
    for row in rows:
        is_drawable = all(np.ndim(row.get(name, [])) == 0 for name in names)
        if is_drawable and row["loss"] < best.get(row["rows"], np.inf):
            best[row["rows"]] = row["loss"]
            path.append([row[name] for name in names])
    return path


def history(search: Any, *, ax: Axes | None = None) -> Axes:
    """The loss at each evaluation of a search, with the best so far on each sample size."""
    if not (rows := _history(search)):
        raise TypeError(f"history needs a tuning result or a fitted search, not {search!r}.")
    losses, sizes = (np.array([row[name] for row in rows]) for name in ("loss", "rows"))
    ax = axes(ax, "evaluation", "loss")
    for number, size in enumerate(np.unique(sizes)):
        at = np.flatnonzero(sizes == size)
        ax.plot(at + 1, losses[at], "o", color=colour(number), markersize=4, label=f"{size:,} rows")
        ax.step(at + 1, np.fmin.accumulate(losses[at]), where="post", color=colour(number))
    ax.set_yscale("log" if np.nanmin(losses) > 0 else "symlog")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(fontsize="small")
    return ax


def validation_curve(
    model: Any,
    X: Numbers,
    y: Numbers,
    values: Numbers = None,
    *,
    name: str = "kernel__gamma",
    cv: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Training and held-out error against one hyperparameter: the error rate, or the RMSE.

    Args:
        values: By default 13, over three decades to either side of the model's own. A vector
            keeps its proportions, and a value is its geometric mean.
        cv: As in `cv_predict`.
    """
    is_classifier = hasattr(last_step(model), "_targets")
    model, X, y, weight = core_problem(model, X, y)
    name = full_name(model, name)
    own = hyperparameters(model)[name].value
    centre = gmean(own) if np.ndim(own) else own
    values = centre * np.logspace(-3, 3, 13) if values is None else values
    measure = _error_rate if is_classifier or as_model(model).task is Task.CLASSIFICATION else _rmse
    y, training, held_out = np.asarray(y), [], []
    for value in values:
        changed = replace(model, {name: np.asarray(value * (own / centre if own.ndim else 1.0))})
        fitted = changed.fit(X, y, weight)
        training.append(measure(y, getattr(fitted, "decision_function", fitted.predict)(X)))
        found = np.asarray(cv_predict(changed, X, y, cv, sample_weight=weight))
        is_tested = ~np.isnan(found.reshape(len(y), -1)).any(1)
        held_out.append(measure(y[is_tested], found[is_tested]))
    ax = axes(ax, name, "RMSE" if measure is _rmse else "error rate")
    ax.semilogx(values, training, "s--", color=BLUE, markersize=4, label="training")
    ax.semilogx(values, held_out, "o-", color=RED, markersize=4, label="held out")
    ax.legend(fontsize="small")
    return ax


def _rmse(y: np.ndarray, found: Numbers) -> float:
    return float(np.sqrt(np.mean((np.reshape(found, y.shape) - y) ** 2)))


def _error_rate(y: np.ndarray, decision: Numbers) -> float:
    """From a value for each class if y has a column for each, and otherwise for each pair."""
    decision = np.asarray(decision).reshape(len(y), -1)
    if y[0].size > 1:
        return float(np.mean(decision.argmax(1) != y.argmax(1)))
    classes = int(np.sqrt(2 * decision.shape[1])) + 1
    return float(np.mean(votes(decision, classes).argmax(1) != codes(y.ravel())))


def relevance(
    subject: Any, names: Sequence[str] | None = None, *, X: Numbers = None, ax: Axes | None = None
) -> Axes:
    """The γ of each feature, largest first. A feature with a small one hardly matters.

    Args:
        names: By default the columns of X, or those that the estimator was fitted on.
        X: Multiply each γ by its feature's variance here, so that units do not matter.
    """
    kernel = kernel_of(subject, np.zeros((1, 1)))
    parts = [kernel]
    for part in parts:
        parts += [getattr(part, name) for name in ("k1", "k2") if hasattr(part, name)]
    found = [part.gamma for part in parts if np.ndim(getattr(part, "gamma", 0)) == 1]  # type: ignore[attr-defined]
    if len(found) != 1:
        raise ValueError(f"{kernel} does not have one γ for each feature. Tune with ard=True.")
    gamma = np.asarray(found[0]) * (1 if X is None else transformed(subject, X).var(0))
    names = _feature_names(subject, X, len(gamma)) if names is None else names
    if len(names) != len(gamma):
        raise ValueError(f"There are {len(names)} names for {len(gamma)} features.")
    order, ax = np.argsort(gamma), axes(ax, "γ" if X is None else "γ × variance", "feature")
    ax.plot(gamma[order], range(len(gamma)), "o", color=BLUE)
    ax.set_yticks(range(len(gamma)), [str(name) for name in np.asarray(names)[order]])
    ax.set_xscale("log")
    ax.grid(axis="y", linestyle=":")
    return ax


def _feature_names(subject: Any, X: Any, count: int) -> Any:
    fit = unwrapped(subject)
    if is_estimator(fit) and hasattr(fit, "steps") and hasattr(fit[:-1], "get_feature_names_out"):
        return fit[:-1].get_feature_names_out()
    return getattr(subject, "feature_names_in_", feature_labels(X, count))
