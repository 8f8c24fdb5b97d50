"""Search one choice: by descent where gradients reach its ranges, and then on the scorer itself."""

import abc
import dataclasses
import functools
import math
import time
import warnings
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning

from jaxkern.boundary import float64_scope
from jaxkern.estimators.scoring import name_of
from jaxkern.estimators.search import effort
from jaxkern.estimators.search.grid import ROUNDING, Choice
from jaxkern.estimators.search.lattices import around_descent, around_fit, level
from jaxkern.estimators.search.results import Row
from jaxkern.estimators.search.task import Task
from jaxkern.estimators.search.validation import NeedsFolds, Validation
from jaxkern.estimators.search.wrappers import is_differentiable
from jaxkern.selection.direct import Estimate, maximise
from jaxkern.selection.options import Options
from jaxkern.selection.search import Search
from jaxkern.status import SolveError


class Explorer(abc.ABC):
    """Scores the points of one choice.

    Attributes:
        rows: All that have been scored.
        competitors: Those among them that may be chosen.
    """

    def __init__(self, choice: Choice, validation: Validation) -> None:
        self._choice, self._validation = choice, validation
        self._tested = sum(len(test) for _, test in validation.splits)
        self.rows: list[Row] = []
        self._on_grid: list[Row] | None = None

    @property
    def competitors(self) -> list[Row]:
        return self._on_grid or self.rows

    @property
    @abc.abstractmethod
    def lattice(self) -> dict[str, list[float]]:
        """The values to start from, for each range that a direct search can move in."""

    @property
    @abc.abstractmethod
    def history(self) -> list[dict[str, Any]]:
        """A row for each evaluation, as in `jaxkern.tune`."""

    @property
    def converged(self) -> bool:
        return True

    def at_bounds(self, row: Row) -> list[str]:
        """The parameters that are at an end of their range in this row."""
        return [
            name
            for name, span in self._choice.ranges.items()
            if span and np.isclose(np.c_[row.params[name]], span.bounds, ROUNDING, 0).any()
        ]

    def explore(self, is_exhaustive: bool) -> None:
        """Search on each score that is to be maximised."""
        targets = self._validation.scorers.targets
        finished = [self._maximise(target, is_exhaustive) for target in targets]
        if all(finished) and not self._validation.is_pooled:
            self._prefer_the_grid()

    def _maximise(self, target: str, is_exhaustive: bool) -> bool:
        """Whether all of the lattice that could hold the best score has been seen."""
        budget = math.inf if is_exhaustive else self._budget(target)
        if not (budget and self.lattice):
            return False
        known = [
            ([level(row.params[name]) for name in self.lattice], self._estimate(target, row))
            for row in self.rows
        ]
        score, axes = functools.partial(self._score, target), [*self.lattice.values()]
        return maximise(score, axes, known, budget=budget, is_exhaustive=is_exhaustive)

    def _prefer_the_grid(self) -> None:
        """Keep only the grid's points, in its order, unless another is better by a standard error.

        A smaller lead is mostly the luck of the folds, and its model is as often worse as better.
        """
        ranges = self._choice.ranges
        on_grid = [
            row
            for row in self.rows
            if all(span and span.holds(row.params[name]) for name, span in ranges.items())
        ]
        for target in self._validation.scorers.targets:
            theirs, ours = (self._best(target, rows) for rows in (on_grid, self.rows))
            if not ours.score <= theirs.score + theirs.noise:
                return
        self._on_grid = sorted(
            on_grid, key=lambda row: [row.params[name] for name in sorted(ranges)]
        )

    def _best(self, target: str, rows: list[Row]) -> Estimate:
        estimates = (self._estimate(target, row) for row in rows)
        return max(
            (one for one in estimates if not math.isnan(one.score)), default=Estimate(math.nan)
        )

    @abc.abstractmethod
    def _visit(self, values: dict[str, float]) -> Row | None:
        """The row of a new point, or None if it has nothing to add."""

    def _budget(self, target: str) -> float:
        return math.inf

    def _score(self, target: str, values: list[float]) -> Estimate:
        if (row := self._visit(dict(zip(self.lattice, values, strict=True)))) is None:
            return Estimate(math.nan)
        self.rows.append(row)
        return self._estimate(target, row)

    def _estimate(self, target: str, row: Row) -> Estimate:
        scores = row.scores(f"test_{target}", self._validation.scorers.error_score)
        return effort.estimate(scores, self._tested)


class Refits(Explorer):
    """Fits a clone to each fold at each point, which works for any estimator."""

    def start(self) -> None:
        """Score the middle of the lattice, from which the scorer's names become known."""
        middle = {name: values[len(values) // 2] for name, values in self.lattice.items()}
        self.rows.append(self._visit(middle))

    @functools.cached_property
    def lattice(self) -> dict[str, list[float]]:
        return around_fit(self._choice, self._validation)

    @property
    def history(self) -> list[dict[str, Any]]:
        target, size = self._validation.scorers.targets[0], self._validation.size
        spent = [sum(fold.fit_time + fold.score_time for fold in row.folds) for row in self.rows]
        return [
            {"seconds": float(seconds), "rows": size, "loss": -self._estimate(target, row).score}
            | {name: row.params[name] for name in self.lattice}
            for row, seconds in zip(self.rows, np.cumsum(spent), strict=True)
        ]

    def explore(self, is_exhaustive: bool) -> None:
        """With no descent to say where to look, only the whole lattice is as safe as the grid."""
        if not self._validation.is_pooled:
            super().explore(is_exhaustive=True)

    def _visit(self, values: dict[str, float]) -> Row:
        return self._validation.refit(self._choice, values)


class Descent(Explorer):
    """Follows the gradient of a smooth loss, and scores the core's own held-out predictions."""

    def __init__(self, choice: Choice, validation: Validation, task: Task, search: Search) -> None:
        super().__init__(choice, validation)
        self._task, self._search = task, search
        ends = [evaluation["seconds"] for evaluation in search.history]
        losses = [evaluation["loss"] for evaluation in search.history]
        seconds = dict(zip(losses, np.diff(ends, prepend=0), strict=True))
        self.rows = [task.score(task.values(one), one, seconds[one.loss]) for one in search.points]
        self._descended = list(self.rows)

    @functools.cached_property
    def lattice(self) -> dict[str, list[float]]:
        return around_descent(self._choice, self._task, self._search.best)

    @property
    def history(self) -> list[dict[str, Any]]:
        return self._search.history

    @property
    def converged(self) -> bool:
        return self._search.converged

    def at_bounds(self, row: Row) -> list[str]:
        described = zip(self._descended, self._search.points, strict=False)
        if any(row is other and point is self._search.best for other, point in described):
            return self._search.at_bounds
        return [self._task.tuned[name] for name in super().at_bounds(row)]

    def _budget(self, target: str) -> float:
        validation = self._validation
        if target != validation.scorers.targets[0] or not self._task.is_faithful:
            return math.inf
        descended = [self._estimate(target, row) for row in self._descended]
        scorer = _leading_name(self._choice, validation)
        return effort.budget(
            scorer, descended, validation.size, validation.is_pooled, self._task.model.has_kinks
        )

    def _visit(self, values: dict[str, float]) -> Row | None:
        task, began = self._task, time.perf_counter()
        best = task.values(self._search.best)
        # A width for each feature keeps its proportions.
        wanted = best | {
            name: best[name] * (value / level(best[name])) if np.ndim(best[name]) else float(value)
            for name, value in values.items()
        }
        with float64_scope(), np.errstate(divide="ignore"):  # Zero becomes the lowest bound.
            point = self._search.visit({task.tuned[name]: wanted[name] for name in values})
        if point is None:
            # The grid would try a real fit here, which may manage by least squares, or say why not.
            is_asked_for = all(self._choice.ranges.get(name) for name in values)
            can_refit = is_asked_for and not self._validation.is_pooled
            return self._validation.refit(self._choice, wanted) if can_refit else None
        found = task.values(point)
        found |= {n: wanted[n] for n in values if np.allclose(found[n], wanted[n], ROUNDING, 0)}
        return task.score(found, point, time.perf_counter() - began)


def search_choice(
    choice: Choice, validation: Validation, options: Options, is_exhaustive: bool
) -> Explorer:
    """The finished search of one choice.

    Args:
        is_exhaustive: Whether the whole lattice is wanted, and not only its best point.
    """
    explorer = _descend(choice, validation, options)
    if explorer is None:
        explorer = Refits(choice, validation)
        explorer.start()
    explorer.explore(is_exhaustive)
    return explorer


def _descend(choice: Choice, validation: Validation, options: Options) -> Explorer | None:
    """None where descent cannot serve. Real fits then either succeed or show the cause."""
    if not is_differentiable(choice.estimator):
        if options.ard:
            raise ValueError(
                "ard=True needs gradients, so a kernel ridge, SVC or SVR, alone or with a named or "
                f"jaxkern kernel in a Pipeline or TransformedTargetRegressor: {choice.estimator!r}."
            )
        return None
    try:
        task = Task(choice, validation, _leading_name(choice, validation), options.ard)
    except NeedsFolds:
        raise
    except Exception:  # Such as a step that fails, or a dense copy that would not fit.
        return None
    if task.options["ard"] and len(task.widths) > 1:
        raise ValueError(
            "ard=True needs the same features in every fold, but the pipeline makes "
            f"{sorted(task.widths)}. Give encoders their categories explicitly."
        )
    try:
        with float64_scope():
            options = dataclasses.replace(options, **task.options)
            search = Search([task.model], task.problem, options).run()
    except ValueError as error:
        if options.ard and not isinstance(error, SolveError):  # Real fits would ignore it.
            raise
        if not (validation.is_pooled and isinstance(error, SolveError)):
            return None
        # One singular choice must not cost all the others their leave-one-out.
        failed = Refits(choice._replace(ranges={}), validation)
        failed.rows.append(Row(choice.params, [validation.failure(error)]))
        return failed
    if search.hit_step_limit:
        warnings.warn(search.message, ConvergenceWarning, stacklevel=5)
    return Descent(choice, validation, task, search)


def _leading_name(choice: Choice, validation: Validation) -> str:
    """scikit-learn's name for the scorer that descent follows, if it has one."""
    if validation.scorers.leading is None:
        return "accuracy" if is_classifier(choice.estimator) else "r2"
    return name_of(validation.scorers.leading)
