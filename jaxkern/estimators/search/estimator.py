"""`GradientSearchCV`, which stands where `GridSearchCV` stood."""

import copy
import numbers
import time
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.metrics import check_scoring
from sklearn.utils import Tags, get_tags, indexable
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.driver import options_of
from jaxkern.estimators.search.explorers import Explorer, search_choice
from jaxkern.estimators.search.grid import Choice, read_grid
from jaxkern.estimators.search.metadata import is_routing, router_of
from jaxkern.estimators.search.results import report_failed_fits, summarise, tabulate
from jaxkern.estimators.search.scorers import Scorers, arguments, named_scorers
from jaxkern.estimators.search.validation import NeedsFolds, Validation, fit
from jaxkern.selection.options import Options


def _delegated(name: str) -> Any:
    """The best estimator's method of this name, where it has one."""

    def is_available(search: "GradientSearchCV") -> bool:
        search._require_refit()
        return hasattr(getattr(search, "best_estimator_", search.estimator), name)

    def method(self: "GradientSearchCV", X: Any, **params: Any) -> Any:
        return getattr(self._best(), name)(X, **params)

    method.__name__, method.__qualname__ = name, f"GradientSearchCV.{name}"
    method.__doc__ = f"The best estimator's `{name}`."
    return available_if(is_available)(method)


class GradientSearchCV(MetaEstimatorMixin, BaseEstimator):
    """Search an estimator's continuous parameters within ranges, and try the others in turn.

    For a kernel ridge, `SVC` or `SVR`, it descends a smooth loss by gradient, and then searches
    on the scorer itself as far as the two may disagree. Where no gradient reaches, it fits clones
    on the grid's points, and then between the best of them.

    Args:
        estimator: One of jaxkern's, on its own or inside any wrapper or pipeline.
        param_grid: A grid, or a list of them. The values of a continuous parameter, or a SciPy
            distribution, give its range, and one value fixes it. If none is named, all are tuned.
        param_distributions: `RandomizedSearchCV`'s name for `param_grid`.
        n_iter: The most values to take from a discrete distribution.
        cv: As in scikit-learn. By default exact leave-one-out for a ridge on its own, scored once
            on the pooled predictions, and otherwise five shuffled folds.
        scoring: A name, a scorer, several of them, or a function that returns a dict.
        ard: Whether to tune one gamma for each feature.
        refit: Whether to fit the best parameters on all rows. With several scorers, the name of
            the one to optimise, or False. A function of `cv_results_` returns `best_index_`.
        error_score: The score of a fit or a scorer that fails, which warns, or `"raise"`.
        return_train_score: Whether to score training folds too, which refits each of them.
        n_jobs, pre_dispatch: The threads that fit clones to the folds, and the fits queued for
            them. Descent uses every core anyway.
        verbose: Accepted for `GridSearchCV`'s sake.
        max_steps, tol, max_rows, progress: As in `jaxkern.tune`.
        random_state: The seed of the subsamples that the search starts on.

    Attributes:
        cv_results_: As in scikit-learn, with a row for each point that competed. On noisy scores,
            those between the grid's own compete only if one is better by a standard error.
        best_index_, best_params_: The chosen row, unless there are several scorers and no `refit`.
        best_score_: Its mean score, unless `refit` is a function.
        best_estimator_, refit_time_: Its fit to all rows, and the seconds that took.
        scorer_: The scorer, or a dict of them.
        multimetric_: Whether there are several scores.
        n_splits_: The number of folds, which is 1 for leave-one-out.
        history_: The evaluations of the best choice, as in `jaxkern.tune`.
        converged_, at_bounds_: Whether its descent converged, and the parameters at a range's end.
        n_rows_searched_: The rows behind the scores, which `max_rows` limits.
        classes_, n_features_in_, feature_names_in_: The best estimator's.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from jaxkern.estimators import SVC, GradientSearchCV
        >>> grid = {"C": [0.1, 1, 10, 100], "gamma": [0.01, 0.1, 1]}
        >>> search = GradientSearchCV(SVC(), grid, cv=5, scoring="f1_macro")
        >>> search.fit(*load_iris(return_X_y=True)).best_score_ > 0.97
        True
    """

    # The splitter asks for `groups`, and not the search itself.
    __metadata_request__fit: ClassVar[dict[str, str]] = {"groups": UNUSED}

    def __init__(
        self,
        estimator: Any,
        param_grid: Any = None,
        *,
        param_distributions: Any = None,
        n_iter: int = 10,
        cv: Any = None,
        scoring: Any = None,
        ard: bool = False,
        refit: Any = True,
        error_score: float | str = np.nan,
        return_train_score: bool = False,
        n_jobs: int | None = None,
        pre_dispatch: int | str = "2*n_jobs",
        verbose: int = 0,
        max_steps: int = Options.max_steps,
        tol: float = Options.tol,
        max_rows: int | None = None,
        random_state: Any = 0,
        progress: bool | None = None,
    ) -> None:
        self.estimator = estimator
        self.param_grid = param_grid
        self.param_distributions = param_distributions
        self.n_iter = n_iter
        self.cv = cv
        self.scoring = scoring
        self.ard = ard
        self.refit = refit
        self.error_score = error_score
        self.return_train_score = return_train_score
        self.n_jobs = n_jobs
        self.pre_dispatch = pre_dispatch
        self.verbose = verbose
        self.max_steps = max_steps
        self.tol = tol
        self.max_rows = max_rows
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: Any, y: Any = None, *, groups: Any = None, **params: Any) -> Self:
        """Search, then refit.

        Args:
            groups: A label for each row. Rows with one label are held out together.
            params: For the estimator's `fit`, and `sample_weight` for the scorer too. With
                metadata routing on, each goes to whatever requests it.
        """
        if y is None and get_tags(self.estimator).target_tags.required:
            raise ValueError("GradientSearchCV requires y to be passed, but the target y is None.")
        options = options_of(self, ard=self.ard)
        choices = self._choices(options.seed)
        scorers = Scorers(self.estimator, self.scoring, self.refit, self.error_score)
        X, y, groups = indexable(X, y, groups)
        params |= {} if groups is None else {"groups": groups}
        whole = Validation(self, X, y, params, scorers)
        searched = whole.limited(choices[0].estimator, options.seed)
        explorers = self._search(choices, searched, options)

        rows = [row for explorer in explorers for row in explorer.competitors]
        report_failed_fits(rows, scorers.error_score)
        self._require_a_score(explorers, scorers)
        scorers.report()
        sides = ["test", "train"] if self.return_train_score else ["test"]
        columns = [f"{side}_{name}" for name in scorers.names for side in sides]
        for name in [name for name in vars(self) if name.startswith(("best_", "refit_"))]:
            delattr(self, name)  # An earlier fit may have had another `refit`.
        self.cv_results_ = tabulate(rows, columns, scorers.error_score)
        self.multimetric_ = scorers.is_multimetric
        self.n_splits_, self.n_rows_searched_ = len(rows[0].folds), searched.size
        self._select(explorers, scorers.targets[0])
        if self.refit:
            began, chosen = time.perf_counter(), clone(self.best_params_, safe=False)
            best = clone(self.estimator).set_params(**chosen)
            self.best_estimator_ = fit(best, X, y, whole.metadata.fit)
            self.refit_time_ = time.perf_counter() - began
        return self

    def _choices(self, seed: int) -> list[Choice]:
        if self.param_grid is not None and self.param_distributions is not None:
            raise ValueError("Pass either param_grid or param_distributions, and not both.")
        if not (isinstance(self.n_iter, numbers.Integral) and self.n_iter >= 1):
            raise ValueError(f"n_iter must be a whole number, 1 or more, not {self.n_iter!r}.")
        grid = self.param_distributions if self.param_grid is None else self.param_grid
        return read_grid(self.estimator, grid, self.n_iter, seed)

    def _search(
        self, choices: list[Choice], validation: Validation, options: Options
    ) -> list[Explorer]:
        # A function may choose by any rule, such as the simplest model near the best.
        is_exhaustive = callable(self.refit)
        try:
            return [search_choice(one, validation, options, is_exhaustive) for one in choices]
        except NeedsFolds as need:  # Scores compare only on the same folds.
            copies = need.copies
        validation.scorers.failures.clear()
        return self._search(choices, validation.on_default_folds(copies), options)

    @staticmethod
    def _require_a_score(explorers: list[Explorer], scorers: Scorers) -> None:
        scores = [
            row.scores(f"test_{target}", scorers.error_score)
            for explorer in explorers
            for row in explorer.competitors
            for target in scorers.targets
        ]
        if np.isnan(np.array(scores)).any(1).all():
            raise ValueError(
                "Every score is NaN: at each point, the fit fails on some fold or the scorer is "
                f"not defined there.{summarise(scorers.failures)}"
            )

    def _select(self, explorers: list[Explorer], target: str) -> None:
        """Set the attributes that describe the best row."""
        table = self.cv_results_
        if callable(self.refit):
            index = self.refit(table)
            if not isinstance(index, numbers.Integral):
                raise TypeError(f"best_index_ returned is not an integer: refit gave {index!r}.")
            if index not in range(len(table["params"])):
                raise IndexError(f"best_index_ index out of range: refit gave {index}.")
        else:
            index = table[f"rank_test_{target}"].argmin()
        explorer, row = [(one, row) for one in explorers for row in one.competitors][int(index)]
        self.history_, self.converged_ = explorer.history, explorer.converged
        self.at_bounds_ = explorer.at_bounds(row)
        if self.refit or not self.multimetric_:
            self.best_index_, self.best_params_ = int(index), row.params
            if not callable(self.refit):
                self.best_score_ = float(table[f"mean_test_{target}"][index])

    def _require_refit(self) -> None:
        if not self.refit:
            raise AttributeError("This search has refit=False. Fit best_params_ yourself.")

    def _best(self) -> Any:
        check_is_fitted(self, "cv_results_")
        self._require_refit()
        return self.best_estimator_

    predict = _delegated("predict")
    predict_proba = _delegated("predict_proba")
    predict_log_proba = _delegated("predict_log_proba")
    decision_function = _delegated("decision_function")
    score_samples = _delegated("score_samples")
    transform = _delegated("transform")
    inverse_transform = _delegated("inverse_transform")

    def score(self, X: Any, y: Any = None, **params: Any) -> float:
        """The best estimator's value of `scoring`, or of the scorer that `refit` names."""
        best = self._best()
        if self.multimetric_ and callable(self.refit):
            raise ValueError("refit names none of the several scores. Call one of scorer_.")
        if is_routing():
            params = process_routing(self, "score", **params).scorer.score
        scorer = check_scoring(self.estimator, self.scoring)
        found = scorer(best, *arguments(X, y), **params)
        return float(found[self.refit] if self.multimetric_ else found)

    @property
    def scorer_(self) -> Any:
        check_is_fitted(self, "cv_results_")
        if several := named_scorers(self.scoring):
            return {name: check_scoring(self.estimator, one) for name, one in several.items()}
        return check_scoring(self.estimator, self.scoring)

    @property
    def n_features_in_(self) -> int:
        return int(self._best().n_features_in_)

    @property
    def feature_names_in_(self) -> np.ndarray:
        return np.asarray(self._best().feature_names_in_)

    @property
    def classes_(self) -> Any:
        return self._best().classes_

    def get_metadata_routing(self) -> MetadataRouter:
        """Where `fit` and `score` send their further arguments, if metadata routing is on."""
        return router_of(self)

    def __sklearn_tags__(self) -> Tags:
        return copy.deepcopy(get_tags(self.estimator))
