"""How both search estimators read `cv` and run the core's search."""

import numbers
import warnings
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing, get_tags

from jaxkern.boundary import float64_scope
from jaxkern.estimators.metadata import Metadata
from jaxkern.estimators.wrappers import innermost
from jaxkern.selection.folds import Splits, make_splits, restrict, search_sample
from jaxkern.selection.problem import Problem, search_rows
from jaxkern.selection.search import Options, Search


def class_numbers(estimator: Any, y: Any) -> np.ndarray:
    """The stratum of each row: its class, from 0, or for a regressor 0."""
    if not is_classifier(estimator):
        return np.zeros(len(y), int)
    return np.unique(np.ravel(y), return_inverse=True)[1]


def resolve_splits(estimator: Any, cv: Any, X: Any, y: Any, **params: Any) -> Splits | None:
    """The folds that scikit-learn would make, or None if nothing is asked for.

    scikit-learn ignores `groups` beside a number of folds, which leaks. Here they are respected.
    """
    groups = params.get("groups")
    if groups is not None and isinstance(cv, numbers.Integral | None):
        return make_splits(cv, len(y), groups, class_numbers(estimator, y))
    if cv is None:
        return None
    splitter = check_cv(cv, y, classifier=is_classifier(estimator))
    return make_splits(splitter.split(X, y, **params), len(y))


def limited(
    owner: Any, estimator: Any, data: tuple[Any, Any], metadata: Metadata, splits: Splits | None
) -> tuple[Any, Metadata, Splits | None]:
    """The data, its metadata and its folds, on a subsample if they pass `owner.max_rows`."""
    size, inner = len(data[1]), innermost(estimator)[1]
    most = search_rows(inner._search_rows(), owner.max_rows)
    if size <= most or get_tags(inner).input_tags.pairwise:
        return data, metadata, splits
    kept = search_sample(class_numbers(inner, data[1]), splits, most, owner.random_state)
    rows = np.flatnonzero(kept)
    splits = splits and make_splits(restrict(splits, kept), len(rows))
    return tuple(_safe_indexing(part, rows) for part in data), metadata.on_rows(rows, size), splits


def options_of(owner: Any, **options: Any) -> Options:
    """The settings of a search estimator, as the core's search takes them."""
    shared = {"max_steps": owner.max_steps, "tol": owner.tol, "progress": owner.progress}
    return Options(seed=owner.random_state, **shared, **options)


def run_search(owner: Any, models: list[Any], problem: Problem, **options: Any) -> Search:
    """Search with the settings of the estimator `owner`, and warn as scikit-learn does."""
    with float64_scope():
        search = Search(models, problem, options_of(owner, **options)).run()
    if search.hit_step_limit:
        warnings.warn(search.message, ConvergenceWarning, stacklevel=3)
    return search
