"""What a search minimises, on all rows and on the subsamples that lead up to them."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array

from jaxkern.hyperparameters import cast
from jaxkern.precision import Numbers
from jaxkern.selection.folds import (
    Splits,
    distinct_rows,
    find_copies,
    make_splits,
    merge_copies,
    restrict,
    strata_of,
)
from jaxkern.selection.objectives import Loss, Outcome, Validation, cv_loss, loo_loss, loo_splits

_SMALLEST_STAGE, _SMALLEST_CLASS = 200, 25
# With fewer rows, the exact gradient costs about as little as a sketched one.
_SMALLEST_SKETCH = 700


class Stage(NamedTuple):
    """An objective, from a model to its loss and held-out predictions, on so many rows."""

    rows: int
    objective: Any


class _Custom(eqx.Module):
    function: Callable[..., Array]
    X: Numbers
    y: Numbers
    options: dict[str, Numbers]

    is_iterative: ClassVar[bool] = False

    def prepared(self, model: Any, starts: Numbers = None) -> "_Custom":
        return self

    def __call__(self, model: Any) -> tuple[Array, Outcome]:
        return self.function(cast(model, self.X.dtype), self.X, self.y, **self.options), Outcome()


@dataclasses.dataclass(frozen=True)
class Problem:
    """Checked data, and either its splits (None for leave-one-out) or a user's objective.

    `model` is any one of the candidates, which must all be of one kind.
    """

    model: Any
    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    splits: Splits | None
    loss: Loss | None = None
    custom: _Custom | None = None

    @classmethod
    def of(
        cls,
        models: list[Any],
        dataset: tuple[np.ndarray, np.ndarray, np.ndarray],
        *,
        cv: Any = None,
        groups: Any = None,
        objective: Callable[..., Array] | None = None,
        loss: Loss | None = None,
    ) -> "Problem":
        """Read the arguments of `tune`."""
        (X, y, weight), model = dataset, models[0]
        if (
            objective is None
            and len({getattr(one, "dual_shape", 0) and type(one) for one in models}) > 1
        ):
            raise ValueError("An SVM can be compared only with candidates of its own class.")
        has_folds = cv is not None or groups is not None
        if objective is not None and objective not in (loo_loss, cv_loss):
            if has_folds or loss is not None:
                raise ValueError("cv, groups and loss have no effect on a custom objective.")
            options = {} if (weight == 1).all() else {"sample_weight": weight}

            # A new function is compiled anew, and so sees today's values of what it closes over.
            # Labels stay concrete, so that classes can be counted and folds stratified.
            def function(model: Any, X: Array, targets: Array, **options: Array) -> Array:
                return objective(model, X, y if hasattr(model, "strata") else targets, **options)

            custom = _Custom(function, X, y, options)
            return cls(model, X, y, weight, None, custom=custom)
        if objective is loo_loss and has_folds:
            raise ValueError("cv and groups have no effect on loo_loss. Use cv_loss.")
        if groups is not None or not isinstance(cv, numbers.Integral | None):
            return cls(
                model, X, y, weight, make_splits(cv, len(X), groups, strata_of(model, y)), loss
            ).subset(weight > 0)

        X, y, weight = (part[weight > 0] for part in dataset)
        X, y, weight, _ = merge_copies(X, y, weight, find_copies(X, y))
        has_closed_form = all(hasattr(one, "leave_one_out") for one in models)
        if objective is loo_loss or (objective is None and cv is None and has_closed_form):
            return cls(
                model, X, y, weight, None if has_closed_form else loo_splits(None, len(X)), loss
            )
        return cls(model, X, y, weight, make_splits(cv, len(X), None, strata_of(model, y)), loss)

    @property
    def rows(self) -> int:
        """How many rows one fold involves. A pipeline gives each fold its own copy of the data."""
        if self.splits is None:
            return len(self.X)
        return min(len(self.X), max(len(train) + len(test) for train, test in self.splits))

    @functools.cached_property
    def distinct(self) -> np.ndarray:
        """The rows that starts and bounds are scaled to, so that weights act as repetitions do."""
        return distinct_rows(self.X[self.weight > 0])

    def subset(self, kept: np.ndarray) -> "Problem":
        splits = None if self.splits is None else restrict(self.splits, kept)
        return dataclasses.replace(
            self, X=self.X[kept], y=self.y[kept], weight=self.weight[kept], splits=splits
        )

    def stage(self, sketch: bool = False) -> Stage:
        if self.custom is not None:
            return Stage(self.rows, self.custom)
        if self.splits == []:
            raise ValueError("No fold in cv has both training and test rows of positive weight.")
        sketch = sketch and self.splits is None and self.rows >= _SMALLEST_SKETCH
        data = self.X, self.y, self.weight, self.weight
        return Stage(self.rows, Validation.of(self.model, data, self.splits, self.loss, sketch))

    def stages(self, seed: int, sketch: bool) -> list[Stage]:
        """Nested subsamples, then all rows. A step on half of the rows costs an eighth."""
        stages = [self.stage(sketch)]
        if self.custom is not None:  # It may rely on the row numbers.
            return stages
        strata = strata_of(self.model, self.y)
        strata = np.zeros(len(self.X), int) if strata is None else strata
        sizes, order = np.bincount(strata), np.random.default_rng(seed).permutation(len(self.X))
        order = order[np.argsort(strata[order], stable=True)]
        rank = np.argsort(order) - (sizes.cumsum() - sizes)[strata]  # Within its class.
        least = _SMALLEST_CLASS * len(self.X) / self.rows
        rows = self.rows // 2
        while rows >= _SMALLEST_STAGE:
            kept = rank < np.maximum(sizes * rows / self.rows, least)[strata]
            subsample, whole = self.subset(kept), stages[-1].objective
            if subsample.splits == [] or subsample.rows > 0.7 * stages[0].rows:
                break
            if whole.is_iterative:  # Its cost follows the rows in use, so one program serves all.
                folds = whole.folds.thinned(kept, 0.9 * subsample.rows)
                stages.insert(0, Stage(subsample.rows, dataclasses.replace(whole, folds=folds)))
            else:
                stages.insert(0, subsample.stage(sketch))
            rows = max(rows // 4, _SMALLEST_STAGE) if rows >= 3 * _SMALLEST_STAGE else 0
        return stages
