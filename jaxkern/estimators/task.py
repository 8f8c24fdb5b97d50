"""One choice from a grid, laid out on its folds as a problem for the core's search."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.utils import _safe_indexing, get_tags

from jaxkern.estimators.driver import class_numbers
from jaxkern.estimators.grid import Choice
from jaxkern.estimators.metadata import Metadata
from jaxkern.estimators.rows import copies_in
from jaxkern.estimators.scoring import loss_for
from jaxkern.estimators.wrappers import Fold, innermost
from jaxkern.inputs import as_weights
from jaxkern.models.labels import require_two_classes
from jaxkern.params import hyperparameters
from jaxkern.runtime.hardware import require_memory
from jaxkern.selection.copies import can_merge, merge_copies
from jaxkern.selection.folds import Splits, make_splits
from jaxkern.selection.problem import Problem
from jaxkern.selection.search import Point


class Task:
    """Translates between a scikit-learn estimator on raw data and a core model on arrays.

    Attributes:
        model: The core model to tune.
        problem: Its data and folds.
        options: The `ard`, `fixed` and `bounds` of the search.
        splits: The folds on the raw rows. Leave-one-out is one fold that pools all rows.
        has_leaked: Whether a scorer asked that fold for more than its held-out predictions, and
            so got the answers of a fit to the rows that it scores.
    """

    def __init__(
        self,
        choice: Choice,
        data: tuple[Any, Any],
        metadata: Metadata,
        splits: Splits | None,
        scoring: Any,
        ard: bool,
    ) -> None:
        self._choice, self._data, self._metadata = choice, data, metadata
        self._prefix, self._inner = innermost(choice.estimator)
        # This fit to all rows only sets the scale of the search and finds copies.
        everything = np.arange(len(data[1]))
        self._whole = whole = self._fold(
            everything, everything if splits is None else everything[:1]
        )
        self._classes = np.unique(whole.train[1]) if is_classifier(self._inner) else None
        self._loss_weight = metadata.loss.get("sample_weight", whole.train[2])
        self.model, X, y, weight = self._arrays(*whole.train)
        scores = self._arrays(*whole.train[:2], self._loss_weight)[3] if metadata.loss else weight
        if self._classes is not None:
            require_two_classes(np.ravel(whole.train[1]), weight)
        self._tuned, self.options = self._read_ranges(ard)
        self._replays, self._place, loss = [True], None, loss_for(scoring, y, scores, self._classes)
        self._y, self.has_leaked = y, False

        has_closed_form = not self._prefix and self.model.has_leave_one_out
        if splits is None and has_closed_form and can_merge(self._copies, y):
            self.splits, self._folds = [(everything, everything)], [whole]
            kept, self._place, weight, scores = merge_copies(self._copies, weight, scores)
            merged = X[kept], y[kept], weight
            self.problem = Problem(self.model, *merged, None, loss, score_weight=scores)
            return
        self.splits = splits or self.default_splits()
        self._folds = [self._fold(*split) for split in self.splits]
        # Balanced class weights are learned from the training fold, as a transformer is.
        is_balanced = getattr(self._inner, "class_weight", None) == "balanced"
        if self._prefix or (is_balanced and self._inner._is_native()):
            self.problem = Problem(self.model, *self._stack(X.shape[1]), loss)
        else:
            self.problem = Problem(self.model, X, y, weight, self.splits, loss, score_weight=scores)
        self._replays = [
            self._is_replayable(fold) if self._inner._is_native() else not is_balanced
            for fold in self._folds
        ]

    def default_splits(self) -> Splits:
        """Shuffled folds that keep copies together."""
        strata = class_numbers(self._inner, self._whole.train[1])
        return make_splits(None, len(strata), self._copies, strata)

    def params(self, point: Point) -> dict[str, Any]:
        """The estimator parameters of a point of the search."""
        found = hyperparameters(point.model)
        values = {name: np.asarray(found[core].value) for name, core in self._tuned.items()}
        return self._choice.params | {n: v if v.ndim else float(v) for n, v in values.items()}

    def estimators(self, point: Point, *, replay: bool) -> Iterator[Any]:
        """For each fold, an object that acts as the estimator fitted there at this point."""
        params = clone(self.params(point), safe=False)  # A grid may hold the user's own steps.
        acted = innermost(clone(self._choice.estimator).set_params(**params))[1]
        for fold, (_, test), predictions, replays in zip(
            self._folds, self.splits, point.predictions, self._replays, strict=True
        ):
            held_out = predictions[slice(len(test)) if self._place is None else self._place]
            fold.stand_in.answer(acted, held_out if replay and replays else None, self._classes)
            yield fold.wrapper
            self.has_leaked |= replay and fold is self._whole and fold.stand_in.has_fitted

    def rows(self, rows: np.ndarray, train: np.ndarray) -> tuple[Any, Any]:
        """Raw X and y on some rows. A precomputed kernel keeps the columns of the training rows."""
        X, y = (_safe_indexing(part, rows) for part in self._data)
        is_matrix = get_tags(self._inner).input_tags.pairwise
        return (_safe_indexing(X, train, axis=1) if is_matrix else X), y

    @functools.cached_property
    def _copies(self) -> np.ndarray:
        is_computed = self._prefix or get_tags(self._inner).input_tags.pairwise
        return copies_in(self._data[0], self._whole.test[0] if is_computed else None, self._y)

    def _fold(self, train: np.ndarray, test: np.ndarray) -> Fold:
        params = self._metadata.on_rows(train, len(self._data[1])).fit
        return Fold(self._choice.estimator, self.rows(train, train), self.rows(test, train), params)

    def _arrays(self, X: Any, y: Any, weight: Any, fitted: int | None = None) -> tuple[Any, ...]:
        """The core model, and checked X, y and weights, of which the first `fitted` are to fit."""
        X, y = clone(self._inner)._validate(X, y)
        weight = as_weights(weight, len(y), X.dtype)
        if self._classes is not None:
            factors = self._inner._class_weights(y[:fitted], self._classes)
            labels = np.searchsorted(self._classes, y)
            y = self._inner._targets(labels, len(self._classes)).astype(X.dtype)
            weight = (weight * factors[labels]).astype(X.dtype)
        return *self._inner._core(X), y, weight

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
            "bounds": {names[name]: span for name, span in ranges.items() if span},
        }

    def _is_replayable(self, fold: Fold) -> bool:
        """Whether a fold has every class, and the same value of an untuned `gamma="scale"`."""
        X, y, _ = fold.train
        if self._classes is not None and len(np.unique(y)) < len(self._classes):
            return False
        kernel = self._inner._native_kernel(clone(self._inner)._validate(X, y)[0])
        shared = hyperparameters(self.model.kernel)
        return all(
            f"kernel__{name}" in self._tuned.values() or np.array_equal(value, shared[name].value)
            for name, (value, *_) in hyperparameters(kernel).items()
        )

    def _stack(self, features: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, Splits]:
        """Each fold's transformed rows, one after another, with splits that stay within them."""
        scores = as_weights(self._loss_weight, len(self._data[1]), float)
        rows = sum(len(train) + len(test) for train, test in self.splits)
        work = f"A dense copy of each fold's {features:,} features"
        require_memory(6 * 8 * rows * features, work, "Use fewer features or folds.")
        parts, splits, start = [], [], 0
        for fold, (_, test) in zip(self._folds, self.splits, strict=True):
            X, y = (_concatenate(*pair) for pair in zip(fold.train[:2], fold.test, strict=True))
            fitted = as_weights(fold.train[2], len(y) - len(test), float)
            parts.append(self._arrays(X, y, np.r_[fitted, scores[test]], len(fitted))[1:])
            own = np.arange(start, start := start + len(y))
            splits.append((own[: len(fitted)], own[len(fitted) :]))
        Xs, ys, ws = zip(*parts, strict=True)
        widths = {features, *(X.shape[1] for X in Xs)}
        if len(widths) > 1 and self.options["ard"]:
            raise ValueError(
                f"ard=True needs the same features in every fold, but the pipeline makes "
                f"{sorted(widths)}. Give encoders their categories explicitly."
            )
        # Columns of zeros change neither distances nor inner products.
        X = np.vstack([np.pad(X, ((0, 0), (0, max(widths) - X.shape[1]))) for X in Xs])
        return X, np.concatenate(ys), np.concatenate(ws), splits


def _concatenate(first: Any, second: Any) -> Any:
    stack = sparse.vstack if sparse.issparse(first) else np.concatenate
    return stack([first, second])
