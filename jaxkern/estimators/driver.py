"""How both search estimators read `cv` and the settings of the core's search."""

import numbers
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils import check_random_state

from jaxkern.selection.folds import Splits, make_splits
from jaxkern.selection.options import Options


def row_count(X: Any) -> int:
    """The rows of an array, a frame, a sparse matrix or a list."""
    return int(X.shape[0] if hasattr(X, "shape") else len(X))


def strata_of(estimator: Any, X: Any, y: Any) -> np.ndarray:
    """The class of each row, from 0. Unless each row has one class, they are all 0."""
    if y is None or not is_classifier(estimator) or np.shape(y)[1:] not in ((), (1,)):
        return np.zeros(row_count(X), int)
    return np.unique(np.ravel(y), return_inverse=True)[1]


def resolve_splits(estimator: Any, cv: Any, X: Any, y: Any, **params: Any) -> Splits | None:
    """The folds that scikit-learn would make, or None if nothing is asked for.

    scikit-learn ignores `groups` beside a number of folds, which leaks. Here they are respected.
    """
    groups = params.get("groups")
    if groups is not None and isinstance(cv, numbers.Integral | None):
        return make_splits(cv, row_count(X), groups, strata_of(estimator, X, y))
    if cv is None:
        return None
    splitter = check_cv(cv, y, classifier=is_classifier(estimator))
    return make_splits(splitter.split(X, y, **params), row_count(X))


def options_of(owner: Any, **options: Any) -> Options:
    """The settings of a search estimator, as the core's search takes them."""
    seed = owner.random_state
    if not isinstance(seed, int | np.integer):
        seed = check_random_state(seed).randint(2**31 - 1)
    shared = {"max_steps": owner.max_steps, "tol": owner.tol, "progress": owner.progress}
    return Options(seed=int(seed), **shared, **options)
