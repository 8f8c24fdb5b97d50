"""The user's data on its folds, and the scores of real fits to them."""

import copy
import functools
import math
import time
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.parallel import Parallel, delayed

from jaxkern.estimators.driver import resolve_splits, row_count, strata_of
from jaxkern.estimators.search.grid import Choice
from jaxkern.estimators.search.metadata import Metadata
from jaxkern.estimators.search.results import FoldResult, Row
from jaxkern.estimators.search.rows import copies_in
from jaxkern.estimators.search.scorers import Scorers, arguments
from jaxkern.estimators.search.wrappers import innermost, is_differentiable
from jaxkern.selection.folds import make_splits, restrict, search_sample
from jaxkern.selection.problem import search_rows

Split = tuple[np.ndarray, np.ndarray]


class NeedsFolds(Exception):
    """Leave-one-out has no closed form for some choice, so the search must start again on folds.

    Attributes:
        copies: A label for each row, which copies share, if that is known already.
    """

    def __init__(self, copies: np.ndarray | None = None) -> None:
        self.copies = copies


def is_pairwise(estimator: Any) -> bool:
    """Whether X is a kernel matrix."""
    return bool(get_tags(estimator).input_tags.pairwise)


def fit(estimator: Any, X: Any, y: Any, params: dict[str, Any]) -> Any:
    estimator.fit(*arguments(X, y), **params)
    return estimator


class Validation:
    """What all choices of one search are scored on.

    Attributes:
        is_pooled: Whether this is leave-one-out, whose one split trains and tests on all rows.
        scores_training: Whether the training rows are scored too.
    """

    def __init__(
        self, search: Any, X: Any, y: Any, params: dict[str, Any], scorers: Scorers
    ) -> None:
        self._search, self.X, self.y, self.size = search, X, y, row_count(X)
        self.scorers, self.scores_training = scorers, search.return_train_score
        self.metadata = Metadata.of(search, scorers.leading, self.size, params)
        self._splits = resolve_splits(search.estimator, search.cv, X, y, **self.metadata.split)

    @property
    def is_pooled(self) -> bool:
        return self._splits is None

    @property
    def splits(self) -> list[Split]:
        return self._splits or [(np.arange(self.size), np.arange(self.size))]

    def limited(self, estimator: Any, seed: int) -> Self:
        """On a subsample, if there are more rows than a search of this estimator should take."""
        usual = innermost(estimator)[1]._search_rows() if is_differentiable(estimator) else math.inf
        most = search_rows(usual, self._search.max_rows)
        if self.size <= most or is_pairwise(estimator):
            return self
        kept = search_sample(strata_of(estimator, self.X, self.y), self._splits, most, seed)
        rows, part = np.flatnonzero(kept), copy.copy(self)
        part.X, part.y = self.rows(estimator, rows, rows)
        part.size, part.metadata = len(rows), self.metadata.on_rows(rows, self.size)
        part._splits = self._splits and make_splits(restrict(self._splits, kept), len(rows))
        return part

    def on_default_folds(self, copies: np.ndarray | None) -> Self:
        """On shuffled folds that keep copies together."""
        if self.size < 2:
            raise ValueError("Cross-validation needs at least 2 rows, but there is only 1 sample.")
        copies = copies_in(self.X, None, self.y) if copies is None else copies
        strata, other = strata_of(self._search.estimator, self.X, self.y), copy.copy(self)
        other._splits = make_splits(None, self.size, copies, strata)
        return other

    def rows(self, estimator: Any, rows: np.ndarray, train: np.ndarray) -> tuple[Any, Any]:
        """Raw X and y on some rows. A kernel matrix keeps the columns of the training rows."""
        X = _safe_indexing(self.X, rows)
        if is_pairwise(estimator):
            if np.shape(self.X) != (self.size, self.size):
                raise ValueError(f"A precomputed kernel must be square, not {np.shape(self.X)}.")
            X = _safe_indexing(np.asarray(X) if isinstance(X, list) else X, train, axis=1)
        return X, None if self.y is None else _safe_indexing(self.y, rows)

    def fit_params(self, train: np.ndarray) -> dict[str, Any]:
        return self.metadata.on_rows(train, self.size).fit

    def score(self, fitted: Any, split: Split, side: str) -> dict[str, float]:
        """The scores on the "train" or "test" side of a split, by a name such as `test_score`."""
        rows = split[side == "test"]
        params = self.metadata.on_rows(rows, self.size).score
        found = self.scorers(fitted, *self.rows(fitted, rows, split[0]), params)
        return {f"{side}_{name}": score for name, score in found.items()}

    def refit(self, choice: Choice, values: dict[str, Any]) -> Row:
        """Fit a clone to each fold, and score it."""
        search, make = self._search, functools.partial(choice.at, values)
        # Processes would each compile anew, and JAX releases the interpreter's lock.
        parallel = Parallel(search.n_jobs, pre_dispatch=search.pre_dispatch, require="sharedmem")
        folds = parallel(delayed(self._refit_fold)(make, split) for split in self.splits)
        return Row(choice.params | values, folds)

    def failure(self, error: Exception, seconds: float = 0.0) -> FoldResult:
        """The result of a fit that raised, unless the user wants the error."""
        if self.scorers.raises:
            raise error
        return FoldResult({}, seconds, error=error.with_traceback(None))  # Frames hold matrices.

    def _refit_fold(self, make: Callable[[], Any], split: Split) -> FoldResult:
        began, train = time.perf_counter(), split[0]
        try:
            estimator = make()
            fit(estimator, *self.rows(estimator, train, train), self.fit_params(train))
        except Exception as error:
            return self.failure(error, time.perf_counter() - began)
        if self.is_pooled:  # Only a failure can be told from a fit to all rows.
            raise NeedsFolds
        fitted = time.perf_counter()
        scores = self.score(estimator, split, "test")
        times = fitted - began, time.perf_counter() - fitted
        if self.scores_training:
            scores |= self.score(estimator, split, "train")
        return FoldResult(scores, *times)
