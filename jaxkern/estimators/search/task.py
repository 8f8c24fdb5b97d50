"""One choice from a grid, laid out on its folds as a problem for the core's search."""

import functools
import time
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.utils import check_array

from jaxkern.estimators.scoring import PROBABILITY_SCORERS, loss_for
from jaxkern.estimators.search.grid import Choice
from jaxkern.estimators.search.results import FoldResult, Row
from jaxkern.estimators.search.rows import copies_in
from jaxkern.estimators.search.validation import NeedsFolds, Validation, is_pairwise
from jaxkern.estimators.search.wrappers import Fold, innermost
from jaxkern.inputs import as_weights
from jaxkern.models.labels import require_two_classes
from jaxkern.params import hyperparameters
from jaxkern.runtime.hardware import require_memory
from jaxkern.selection.copies import can_merge, merge_copies
from jaxkern.selection.folds import Splits
from jaxkern.selection.merit import Point
from jaxkern.selection.problem import Problem


class Task:
    """Translates between a scikit-learn estimator on raw data and a core model on arrays.

    Attributes:
        model: The core model to tune.
        problem: Its data and folds.
        tuned: The core's name for each parameter to tune.
        options: The `ard`, `fixed` and `bounds` of the search.
        widths: The numbers of features that the folds give the kernel.
        is_faithful: Whether the loss sees the targets and the weights that the scorer sees.
    """

    def __init__(self, choice: Choice, validation: Validation, scorer: str, ard: bool) -> None:
        self._choice, self._validation = choice, validation
        self._estimator = choice.at({})
        self._prefix, self._inner = innermost(self._estimator)
        metadata, is_pooled = validation.metadata, validation.is_pooled
        if is_pairwise(self._inner) and not _is_symmetric(validation.X):
            raise ValueError("Held-out predictions in closed form need a symmetric matrix.")
        # This fit to all rows only sets the scale of the search and finds copies.
        everything = np.arange(validation.size)
        self._whole = whole = self._fold(everything, everything if is_pooled else everything[:1])
        self._classes = np.unique(whole.train[1]) if is_classifier(self._inner) else None
        self._loss_weight = metadata.loss.get("sample_weight", whole.train[2])
        self.model, X, y, weight = self._arrays(*whole.train)
        scores = self._arrays(*whole.train[:2], self._loss_weight)[3] if metadata.loss else weight
        if self._classes is not None:
            require_two_classes(np.ravel(whole.train[1]), weight)
        self.tuned, self.options = self._read_ranges(ard)
        self._replays, self._place, loss = [True], None, loss_for(scorer, y, scores, self._classes)
        self._y, self.widths = y, {X.shape[1]}
        self.is_faithful = self._has_scorers_weights() and self._has_scorers_targets()

        if is_pooled:
            needs_refits = self._prefix or scorer in PROBABILITY_SCORERS
            if needs_refits or not (self.model.has_leave_one_out and can_merge(self._copies, y)):
                raise NeedsFolds(self._copies)
            self._folds = [whole]
            kept, self._place, weight, scores = merge_copies(self._copies, weight, scores)
            merged = X[kept], y[kept], weight
            self.problem = Problem(self.model, *merged, None, loss, score_weight=scores)
            return
        splits = validation.splits
        self._folds = [self._fold(*split) for split in splits]
        # Balanced class weights are learned from the training fold, as a transformer is.
        is_balanced = getattr(self._inner, "class_weight", None) == "balanced"
        if self._prefix or (is_balanced and self._inner._is_native()):
            self.problem = Problem(self.model, *self._stack(X.shape[1]), loss)
        else:
            self.problem = Problem(self.model, X, y, weight, splits, loss, score_weight=scores)
        self._replays = [
            self._is_replayable(fold) if self._inner._is_native() else not is_balanced
            for fold in self._folds
        ]

    def values(self, point: Point) -> dict[str, Any]:
        """The tuned parameters of the estimator at a point of the search."""
        found = hyperparameters(point.model)
        values = {name: np.asarray(found[core].value) for name, core in self.tuned.items()}
        return {name: value if value.ndim else float(value) for name, value in values.items()}

    def score(self, values: dict[str, Any], point: Point, seconds: float) -> Row:
        """Score the predictions at a point, whose evaluation served all folds in this time."""
        validation, results = self._validation, []
        acted = innermost(self._choice.at(values))[1]
        for fold, split, predictions, replays in zip(
            self._folds, validation.splits, point.predictions, self._replays, strict=True
        ):
            held_out = predictions[slice(len(split[1])) if self._place is None else self._place]
            fold.stand_in.answer(acted, held_out if replays else None, self._classes)
            began = time.perf_counter()
            scores = validation.score(fold.wrapper, split, "test")
            times = seconds / len(self._folds), time.perf_counter() - began
            if validation.is_pooled and fold.stand_in.has_fitted:
                raise NeedsFolds(self._copies)  # The scorer saw a fit to the rows that it scores.
            if validation.scores_training:
                fold.stand_in.answer(acted, None, self._classes)
                scores |= validation.score(fold.wrapper, split, "train")
            results.append(FoldResult(scores, *times))
        return Row(self._choice.params | values, results)

    @functools.cached_property
    def _copies(self) -> np.ndarray:
        is_computed = self._prefix or is_pairwise(self._inner)
        return copies_in(self._validation.X, self._whole.test[0] if is_computed else None, self._y)

    def _has_scorers_weights(self) -> bool:
        metadata = self._validation.metadata
        is_weighted_alike = bool(metadata.loss or metadata.score) or self._loss_weight is None
        return is_weighted_alike and getattr(self._inner, "class_weight", None) is None

    def _has_scorers_targets(self) -> bool:
        """Whether the targets reach the estimator as they are, or only in other units."""
        if self._classes is not None or not self._prefix:
            return True
        return np.allclose(_standardised(self._validation.y), _standardised(self._y), atol=1e-4)

    def _fold(self, train: np.ndarray, test: np.ndarray) -> Fold:
        rows = functools.partial(self._validation.rows, self._estimator, train=train)
        return Fold(self._estimator, rows(train), rows(test), self._validation.fit_params(train))

    def _arrays(self, X: Any, y: Any, weight: Any, fitted: int | None = None) -> tuple[Any, ...]:
        """The core model, and checked X, y and weights, of which the first `fitted` are to fit."""
        inner = clone(self._inner)
        X, y = inner._validate(X, y)
        weight = as_weights(weight, len(y), X.dtype)
        if self._classes is not None:
            factors = self._inner._class_weights(y[:fitted], self._classes)
            labels = np.searchsorted(self._classes, y)
            y = self._inner._targets(labels, len(self._classes)).astype(X.dtype)
            weight = (weight * factors[labels]).astype(X.dtype)
        return *inner._core(X), y, weight

    def _read_ranges(self, ard: bool) -> tuple[dict[str, str], dict[str, Any]]:
        """The core's name for each tuned parameter, and the options that tune only those."""
        found, ranges = hyperparameters(self.model), self._choice.ranges
        names = {self._prefix + n: core for n, core in self._inner._continuous().items() if core}
        widths = [n for n, core in names.items() if found[core].per_feature]
        wanted = [*ranges, *(n for n in widths if ard and n not in self._choice.params)]
        tuned = {name: names[name] for name in wanted}
        return tuned, {
            "ard": ard and bool(widths),
            "fixed": [core for core in found if core not in tuned.values()],
            "bounds": {names[name]: span.bounds for name, span in ranges.items() if span},
        }

    def _is_replayable(self, fold: Fold) -> bool:
        """Whether a fold has every class, and the same value of an untuned `gamma="scale"`."""
        X, y, _ = fold.train
        if self._classes is not None and len(np.unique(y)) < len(self._classes):
            return False
        kernel = self._inner._native_kernel(clone(self._inner)._validate(X, y)[0])
        shared = hyperparameters(self.model.kernel)
        return all(
            f"kernel__{name}" in self.tuned.values() or np.array_equal(value, shared[name].value)
            for name, (value, *_) in hyperparameters(kernel).items()
        )

    def _stack(self, features: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, Splits]:
        """Each fold's transformed rows, one after another, with splits that stay within them."""
        scores = as_weights(self._loss_weight, self._validation.size, float)
        rows = sum(len(train) + len(test) for train, test in self._validation.splits)
        work = f"A dense copy of each fold's {features:,} features"
        require_memory(6 * 8 * rows * features, work, "Use fewer features or folds.")
        parts, splits, start = [], [], 0
        for fold, (_, test) in zip(self._folds, self._validation.splits, strict=True):
            X, y = (_concatenate(*pair) for pair in zip(fold.train[:2], fold.test, strict=True))
            fitted = as_weights(fold.train[2], len(y) - len(test), float)
            parts.append(self._arrays(X, y, np.r_[fitted, scores[test]], len(fitted))[1:])
            own = np.arange(start, start := start + len(y))
            splits.append((own[: len(fitted)], own[len(fitted) :]))
        Xs, ys, ws = zip(*parts, strict=True)
        self.widths |= {X.shape[1] for X in Xs}
        # Columns of zeros change neither distances nor inner products.
        X = np.vstack([np.pad(X, ((0, 0), (0, max(self.widths) - X.shape[1]))) for X in Xs])
        return X, np.concatenate(ys), np.concatenate(ws), splits


def _concatenate(first: Any, second: Any) -> Any:
    stack = sparse.vstack if sparse.issparse(first) else np.concatenate
    return stack([first, second])


def _is_symmetric(matrix: Any) -> bool:
    """Up to rounding."""
    matrix = check_array(matrix, accept_sparse="csr", dtype=[np.float64, np.float32])
    rounding = 100 * np.finfo(matrix.dtype).eps * abs(matrix).max()
    return bool(abs(matrix - matrix.T).max() <= rounding)


def _standardised(y: Any) -> np.ndarray:
    y = np.asarray(y, float).reshape(len(y), -1)
    return (y - y.mean(0)) / np.where(y.std(0) > 0, y.std(0), 1)
