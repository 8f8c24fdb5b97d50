"""The scores of a search, as rows and as the table that scikit-learn calls `cv_results_`."""

import collections
import numbers
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata
from sklearn.exceptions import FitFailedWarning

from jaxkern.status import SolveError

_MOST_CAUSES = 5


class FoldResult(NamedTuple):
    """What came of one point on one fold.

    Attributes:
        scores: By a name such as `test_score`. Those that failed are missing.
        error: Why the fit failed, if it did.
    """

    scores: dict[str, float]
    fit_time: float
    score_time: float = 0.0
    error: Exception | None = None


class Row(NamedTuple):
    """One point, on every fold."""

    params: dict[str, Any]
    folds: list[FoldResult]

    def scores(self, column: str, error_score: float) -> np.ndarray:
        return np.array([fold.scores.get(column, error_score) for fold in self.folds], float)


class AllFitsFailedError(SolveError, TypeError):
    """No fit of a search succeeded. It is each kind of error that bad input gives a single fit."""


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def summarise(causes: Iterable[str]) -> str:
    """A line for each of the commonest causes."""
    commonest = collections.Counter(causes).most_common(_MOST_CAUSES)
    return "".join(f"\n  {count} × {cause}" for cause, count in commonest)


def report_failed_fits(rows: list[Row], error_score: float) -> None:
    """Warn of them, or raise if there is no other."""
    folds = [fold for row in rows for fold in row.folds]
    errors = [fold.error for fold in folds if fold.error is not None]
    causes = summarise(map(describe, errors))
    advice = "With error_score='raise', the first is raised."
    if len(errors) == len(folds):
        raise AllFitsFailedError(f"All the {len(folds)} fits failed. {advice}{causes}") from errors[
            0
        ]
    if errors:
        count = f"{len(errors)} fits failed out of a total of {len(folds)}"
        message = f"{count}, and score {error_score}. {advice}{causes}"
        warnings.warn(message, FitFailedWarning, stacklevel=3)


def tabulate(rows: list[Row], columns: list[str], error_score: float) -> dict[str, Any]:
    """`cv_results_`, with the scores in `columns`."""
    table: dict[str, Any] = {}
    for name in ("fit_time", "score_time"):
        times = np.array([[getattr(fold, name) for fold in row.folds] for row in rows])
        table[f"mean_{name}"], table[f"std_{name}"] = times.mean(1), times.std(1)
    for name in dict.fromkeys(name for row in rows for name in row.params):
        table[f"param_{name}"] = _parameter_column(rows, name)
    table["params"] = [row.params for row in rows]
    for name in columns:
        by_fold = np.array([row.scores(name, error_score) for row in rows])
        table |= {f"split{fold}_{name}": values for fold, values in enumerate(by_fold.T)}
        with np.errstate(invalid="ignore"):
            means = table[f"mean_{name}"] = by_fold.mean(1)
            table[f"std_{name}"] = by_fold.std(1)
        if name.startswith("test"):
            badness = np.where(np.isnan(means), np.inf, -means)
            table[f"rank_{name}"] = rankdata(badness, method="min").astype(np.int32)
        if not np.isfinite(means).all():
            side = name.partition("_")[0]
            warnings.warn(f"One or more of the {side} scores are non-finite: {means}", stacklevel=3)
    return table


def _parameter_column(rows: list[Row], name: str) -> np.ma.MaskedArray:
    """Masked in the rows that lack the parameter."""
    values = {index: row.params[name] for index, row in enumerate(rows) if name in row.params}
    is_numeric = all(isinstance(value, numbers.Real) for value in values.values())
    column = np.ma.masked_all(
        len(rows), np.array([*values.values()]).dtype if is_numeric else object
    )
    for index, value in values.items():
        column[index] = value
    return column
