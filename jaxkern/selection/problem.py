"""What a search minimises, on all rows and on the subsamples that lead up to them."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from jaxkern.models.interface import Task, as_model
from jaxkern.params import per_row
from jaxkern.selection.copies import can_merge, find_copies, merge_copies
from jaxkern.selection.folds import (
    SMALLEST_CLASS,
    Splits,
    make_splits,
    restrict,
    search_sample,
    subsample,
)
from jaxkern.selection.losses import cv_loss, loo_loss, loo_splits, marginal_loss
from jaxkern.selection.objectives import Custom, Marginal, Objective
from jaxkern.selection.space import Observations
from jaxkern.selection.validation import LossLike, Validation

_SMALLEST_STAGE = 200
# With fewer rows, the exact leave-one-out gradient costs about as little as a sketched one.
_SMALLEST_SKETCH = 700


class Stage(NamedTuple):
    """An objective on so many rows."""

    rows: int
    objective: Objective


class HeldOut(NamedTuple):
    """The rows that were tested, each with a label that those held out together share."""

    X: np.ndarray
    residuals: np.ndarray
    weight: np.ndarray
    folds: np.ndarray


@dataclasses.dataclass(frozen=True)
class Problem:
    """Checked data, and its splits (None for leave-one-out), unless it has another objective.

    `model` is any one of the candidates, which must all be of one kind. `score_weight` weights
    the held-out rows, and is by default `weight`.
    """

    model: Any
    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    splits: Splits | None
    loss: LossLike | None = None
    custom: Custom | None = None
    is_marginal: bool = False
    score_weight: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        models: list[Any],
        dataset: tuple[np.ndarray, np.ndarray, np.ndarray],
        *,
        cv: Any = None,
        groups: Any = None,
        objective: Callable[..., Array] | None = None,
        loss: LossLike | None = None,
    ) -> "Problem":
        """Read the arguments of `tune`."""
        (X, y, weight), model = dataset, models[0]
        kinds = [as_model(one) for one in models]
        if objective is None and len({one.family for one in kinds}) > 1:
            raise ValueError(
                "Candidates must share their task. An SVM can be compared only with candidates of "
                "its own class."
            )
        has_folds = cv is not None or groups is not None
        is_default = objective is None and not has_folds and loss is None
        if is_default and all(one.has_likelihood for one in kinds):
            objective = marginal_loss
        if objective not in (None, loo_loss, cv_loss) and (has_folds or loss is not None):
            raise ValueError("cv, groups and loss have no effect on this objective.")
        if objective is not None and objective not in (loo_loss, cv_loss, marginal_loss):
            options = {} if (weight == 1).all() else {"sample_weight": weight}

            # A new function is compiled anew, and so sees today's values of what it closes over.
            # Labels stay concrete, so that classes can be counted and folds stratified.
            def function(model: Any, X: Array, targets: Array, **options: Array) -> Array:
                is_classifier = as_model(model).task is Task.CLASSIFICATION
                return objective(model, X, y if is_classifier else targets, **options)

            custom = Custom(function, X, y, options)
            return cls(model, X, y, weight, None, custom=custom)
        if objective is loo_loss and has_folds:
            raise ValueError("cv and groups have no effect on loo_loss. Use cv_loss.")
        # Values that a model holds for each row tie it to these very rows.
        model = next(filter(per_row, models), model)
        if groups is not None or not isinstance(cv, numbers.Integral | None):
            problem = cls(
                model,
                X,
                y,
                weight,
                make_splits(cv, len(X), groups, as_model(model).strata(y)),
                loss,
            )
            return problem if per_row(model) else problem.subset(weight > 0)

        if not per_row(model):
            X, y, weight = (part[weight > 0] for part in dataset)
            copies = find_copies(X, y)
            if can_merge(copies, y):
                kept, place, weight = merge_copies(copies, weight)
                X, y = X[kept], y[kept]
                if objective is marginal_loss:  # A copy is not a second observation.
                    weight = (weight / np.bincount(place)).astype(weight.dtype)
            elif objective in (None, cv_loss):
                splits = make_splits(cv, len(X), copies, as_model(model).strata(y))
                return cls(model, X, y, weight, splits, loss)
        if objective is marginal_loss:
            return cls(model, X, y, weight, None, is_marginal=True)
        has_closed_form = all(one.has_leave_one_out for one in kinds)
        if objective is loo_loss or (objective is None and cv is None and has_closed_form):
            return cls(
                model, X, y, weight, None if has_closed_form else loo_splits(None, len(X)), loss
            )
        return cls(
            model, X, y, weight, make_splits(cv, len(X), None, as_model(model).strata(y)), loss
        )

    @property
    def rows(self) -> int:
        """How many rows one fold involves. A pipeline gives each fold its own copy of the data."""
        if self.splits is None:
            return len(self.X)
        return min(len(self.X), max(len(train) + len(test) for train, test in self.splits))

    @functools.cached_property
    def observations(self) -> Observations:
        return Observations.of(self.X, self.y, self.weight)

    @property
    def distinct_rows(self) -> int:
        return min(self.rows, len(self.observations.X))

    def subset(self, kept: np.ndarray) -> "Problem":
        splits = None if self.splits is None else restrict(self.splits, kept)
        rows = {"X": self.X, "y": self.y, "weight": self.weight, "score_weight": self._scores}
        return dataclasses.replace(self, splits=splits, **{n: v[kept] for n, v in rows.items()})

    def held_out(self, predictions: np.ndarray) -> HeldOut:
        """From an objective's predictions. A row that several folds test counts in the first."""
        tests = [np.arange(len(self.X))] if self.splits is None else [t for _, t in self.splits]
        rows, first = np.unique(np.concatenate(tests), return_index=True)
        values = np.concatenate([own[: len(t)] for own, t in zip(predictions, tests, strict=True)])
        folds = np.repeat(np.arange(len(tests)), [*map(len, tests)])[first]
        residuals = self.y[rows] - values[first]
        return HeldOut(
            self.X[rows], residuals, self.weight[rows], rows if self.splits is None else folds
        )

    def stage(self, sketch: bool = False, cautious: bool = False) -> Stage:
        if self.custom is not None:
            return Stage(self.rows, self.custom)
        if self.is_marginal:
            data = self.X, self.y, self.weight
            return Stage(self.rows, Marginal.of(self.model, *data, cautious=cautious))
        if self.splits == []:
            raise ValueError("No fold in cv has both training and test rows of positive weight.")
        sketch = sketch and (self.splits is not None or self.rows >= _SMALLEST_SKETCH)
        scored = self.X, self.y, self.weight, self._scores
        return Stage(self.rows, Validation.of(self.model, scored, self.splits, self.loss, sketch))

    def limited(self, max_rows: int | None, seed: int) -> "Problem":
        """The problem on a subsample, if it has more rows than a search should take."""
        most = search_rows(as_model(self.model).search_rows, max_rows)
        if self.rows <= most or not self._is_divisible:
            return self
        return self.subset(search_sample(self._strata, self.splits, most, seed))

    def stages(self, seed: int, sketch: bool) -> list[Stage]:
        """Nested subsamples, then all rows. A step on half of the rows costs an eighth."""
        stages, rows = (
            [self.stage(sketch, cautious=True)],
            self.rows // 2 if self._is_divisible else 0,
        )
        whole = stages[0].objective
        while rows >= _SMALLEST_STAGE:
            least = SMALLEST_CLASS * len(self.X) / self.rows
            part = self.subset(kept := subsample(self._strata, rows / self.rows, least, seed))
            if part.splits == [] or part.rows > 0.7 * stages[0].rows:
                break
            objective = (
                whole.thinned(kept, part.rows) or part.stage(sketch, cautious=True).objective
            )
            stages.insert(0, Stage(part.rows, objective))
            rows = max(rows // 4, _SMALLEST_STAGE) if rows >= 3 * _SMALLEST_STAGE else 0
        return stages

    @property
    def _scores(self) -> np.ndarray:
        return self.weight if self.score_weight is None else self.score_weight

    @property
    def _is_divisible(self) -> bool:
        """A custom objective may rely on the row numbers."""
        return self.custom is None and not per_row(self.model)

    @property
    def _strata(self) -> np.ndarray:
        strata = as_model(self.model).strata(self.y)
        return np.zeros(len(self.X), int) if strata is None else strata


def search_rows(default: float, max_rows: Any) -> float:
    """The most rows that a search takes: the user's limit, or else the model's."""
    if max_rows is None:
        return default
    if not (isinstance(max_rows, numbers.Real) and float(max_rows) >= 2):
        raise ValueError(f"max_rows must be None, or 2 or more, not {max_rows!r}.")
    return float(max_rows)
