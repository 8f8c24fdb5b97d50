"""The sigmoid that turns a ridge classifier's values into probabilities."""

import copy
import dataclasses
from typing import Any

import numpy as np

from jaxkern.estimators.search.rows import copies_in, equal_rows
from jaxkern.estimators.search.validation import is_pairwise
from jaxkern.models.labels import class_scores
from jaxkern.models.platt import Sigmoid
from jaxkern.selection.copies import merge_copies, row_numbers
from jaxkern.selection.folds import search_sample
from jaxkern.solvers import as_solver
from jaxkern.status import SolveError


@dataclasses.dataclass(eq=False)
class Calibration:
    """What `fit` puts by, so that only those who ask for probabilities pay for leave-one-out.

    Attributes:
        params: The classifier's, as they were when it was fitted.
        rows: The numbers of the training rows to calibrate on. A large set gives only a sample.
        X: Those rows, unless the classifier's `X_fit_` has them.
        labels, weight: Their classes and weights.
        sigmoid: The slope and the offset of a `Sigmoid`, once they have been needed.
    """

    params: dict[str, Any]
    rows: np.ndarray
    X: Any
    labels: np.ndarray
    weight: np.ndarray
    sigmoid: tuple[float, ...] | None = None

    @classmethod
    def of(cls, classifier: Any, X: Any, labels: np.ndarray, weight: np.ndarray) -> "Calibration":
        rows, solver = np.flatnonzero(weight), as_solver(classifier.solver)
        if len(rows) > solver.search_rows:
            rows = rows[search_sample(labels[rows], None, solver.search_rows, 0)]
        # A sample carries the weight of all rows, so that alpha shrinks its values as much.
        own_weight = weight[rows] * (weight.sum() / weight[rows].sum())
        own_rows = None if solver.is_exact else X[rows]
        return cls(classifier.get_params(deep=False), rows, own_rows, labels[rows], own_weight)

    def log_probabilities(self, classifier: Any, decision: np.ndarray) -> np.ndarray:
        if self.sigmoid is None:
            self.sigmoid = tuple(self._fitted(copy.copy(classifier).set_params(**self.params)))
        return Sigmoid(*self.sigmoid).log_probabilities(class_scores(decision))

    def _fitted(self, classifier: Any) -> Sigmoid:
        X = classifier.X_fit_[self.rows] if self.X is None else self.X
        kept, _, weight = merge_copies(self._copies(X, is_pairwise(classifier)), self.weight)
        X, labels = X[kept], self.labels[kept]
        X = X[:, self.rows[kept]] if is_pairwise(classifier) else X
        try:
            held_out = classifier._leave_one_out(X, labels, weight)
        except SolveError as error:
            raise SolveError(f"Probabilities need leave-one-out, which failed. {error}") from error
        return Sigmoid.fitted(labels, class_scores(held_out), weight.astype(float))

    def _copies(self, X: Any, is_matrix: bool) -> np.ndarray:
        """A label for each row. A copy that stayed in would make its held-out twin look certain."""
        copies = equal_rows(X)
        # Equal rows may be replicates instead, but not those of fewer settings than features.
        if is_matrix or copies.max() + 1 >= X.shape[1]:
            copies = copies_in(X, None, self.labels)
        return row_numbers(np.column_stack([copies, self.labels]))
