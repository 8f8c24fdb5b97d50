"""How both search estimators read `cv` and run the core's search."""

import numbers
import warnings
from typing import Any

import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import check_cv

from jaxkern.selection.folds import Splits, make_splits
from jaxkern.selection.problem import Problem
from jaxkern.selection.search import Options, Search


def resolve_splits(cv: Any, X: Any, y: Any, groups: Any, *, classifier: bool) -> Splits | None:
    """The folds that scikit-learn would make, or None if nothing is asked for.

    scikit-learn ignores `groups` beside a number of folds, which leaks. Here they are respected.
    """
    if groups is not None and isinstance(cv, numbers.Integral | None):
        strata = np.unique(np.ravel(y), return_inverse=True)[1] if classifier else None
        return make_splits(cv, len(y), groups, strata)
    if cv is None:
        return None
    return make_splits(check_cv(cv, y, classifier=classifier).split(X, y, groups), len(y))


def run_search(owner: Any, models: list[Any], problem: Problem, **options: Any) -> Search:
    """Search with the settings of the estimator `owner`, and warn as scikit-learn does."""
    shared = {"max_steps": owner.max_steps, "tol": owner.tol, "progress": owner.progress}
    with jax.enable_x64(True):
        search = Search(
            models, problem, Options(seed=owner.random_state, **shared, **options)
        ).run()
    if search.hit_step_limit:
        warnings.warn(search.message, ConvergenceWarning, stacklevel=3)
    return search
