"""`GradientSearchCV`, which stands where `GridSearchCV` stood."""

import copy
import time
import warnings
from typing import Any, ClassVar, Self

import numpy as np
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import check_scoring
from sklearn.utils import Tags, get_tags, indexable
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.driver import limited, resolve_splits, run_search
from jaxkern.estimators.grid import Choice, read_grid
from jaxkern.estimators.metadata import Metadata, is_routing, router_of
from jaxkern.estimators.task import Task
from jaxkern.selection.folds import Splits
from jaxkern.selection.search import Options, Point, Search
from jaxkern.status import SolveError


def _best_has(name: str) -> Any:
    return lambda self: hasattr(getattr(self, "best_estimator_", self.estimator), name)


class GradientSearchCV(MetaEstimatorMixin, BaseEstimator):
    """Tune an estimator's continuous parameters by gradient, and try the others in turn.

    Args:
        estimator: A kernel estimator, on its own or in a `Pipeline` or a
            `TransformedTargetRegressor`, whose other steps are fitted on each training fold.
        param_grid: A grid, or a list of them. The values of a continuous parameter give its
            range, and one value fixes it. If none is named, all are tuned.
        cv: As in scikit-learn. By default exact leave-one-out for a ridge on its own, scored once
            on the pooled predictions, and otherwise five shuffled folds.
        scoring: As in scikit-learn. Descent follows a smooth loss that suits it.
        ard: Whether to tune one gamma for each feature.
        refit: Whether to fit the best parameters on all rows. With several scorers, the name of
            the one to optimise.
        return_train_score: Whether to score training folds too, which refits each of them.
        n_jobs, verbose: Accepted for `GridSearchCV`'s sake. JAX uses every core.
        max_steps, tol, max_rows, progress: As in `jaxkern.tune`.
        random_state: The seed of the subsamples that the search starts on.

    Attributes:
        cv_results_: As in scikit-learn, with a row for each point that was scored on all rows.
        best_params_, best_score_, best_index_, best_estimator_, scorer_, n_splits_: Likewise.
        history_: The evaluations behind the best parameters, as in `jaxkern.tune`.
        converged_, at_bounds_: How that search ended.
        n_rows_searched_: The rows behind the scores, which `max_rows` limits.
    """

    # The splitter asks for `groups`, and not the search itself.
    __metadata_request__fit: ClassVar[dict[str, str]] = {"groups": UNUSED}

    def __init__(
        self,
        estimator: Any,
        param_grid: Any = None,
        *,
        cv: Any = None,
        scoring: Any = None,
        ard: bool = False,
        refit: bool | str = True,
        return_train_score: bool = False,
        n_jobs: int | None = None,
        verbose: int = 0,
        max_steps: int = Options.max_steps,
        tol: float = Options.tol,
        max_rows: int | None = None,
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        self.estimator = estimator
        self.param_grid = param_grid
        self.cv = cv
        self.scoring = scoring
        self.ard = ard
        self.refit = refit
        self.return_train_score = return_train_score
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.max_steps = max_steps
        self.tol = tol
        self.max_rows = max_rows
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: Any, y: Any, *, groups: Any = None, **params: Any) -> Self:
        """Search, then refit.

        Args:
            groups: A label for each row. Rows with one label are held out together.
            params: For the estimator's `fit`, and `sample_weight` for the scorer too. With
                metadata routing on, each goes to whatever requests it.
        """
        if y is None:
            raise ValueError("GradientSearchCV requires y to be passed, but the target y is None.")
        choices, (metric, scoring) = read_grid(self.estimator, self.param_grid), self._target()
        X, y, groups = indexable(X, y, groups)
        params |= {} if groups is None else {"groups": groups}
        metadata = Metadata.of(self, scoring, len(y), params)
        splits = resolve_splits(self.estimator, self.cv, X, y, **metadata.split)
        data, searched, splits = limited(self, choices[0].estimator, (X, y), metadata, splits)
        self.n_rows_searched_ = len(data[1])
        rows = self._search(choices, data, searched, splits, scoring)

        tried, scores, searches = zip(*rows, strict=True)
        self.cv_results_ = _tabulate(list(tried), list(scores))
        means = self.cv_results_[f"mean_test_{metric}"]
        if np.isnan(means).all():
            raise ValueError("Every score is NaN: the scorer is not defined on these test folds.")
        self.best_index_ = best = int(np.nanargmax(means))
        self.best_params_, self.best_score_ = tried[best], float(means[best])
        self.history_, self.converged_ = searches[best].history, searches[best].converged
        self.at_bounds_ = searches[best].at_bounds
        self.n_splits_ = len(scores[best][f"test_{metric}"])
        if self.refit:
            began, chosen = time.perf_counter(), clone(self.best_params_, safe=False)
            self.best_estimator_ = clone(self.estimator).set_params(**chosen)
            self.best_estimator_.fit(X, y, **metadata.fit)
            self.refit_time_ = time.perf_counter() - began
        return self

    def _search(
        self,
        choices: list[Choice],
        data: tuple[Any, Any],
        metadata: Metadata,
        splits: Splits | None,
        scoring: Any,
    ) -> list[tuple[dict[str, Any], dict[str, list[float]], Search]]:
        """The parameters and the scores of each point, with the search that visited it."""
        scorer, rows, failures = check_scoring(self.estimator, self.scoring), [], []
        for choice in choices:
            task = Task(choice, data, metadata, splits, scoring, self.ard)
            if task.problem.splits is not None:  # Scores compare only on the same folds.
                splits = task.splits
            try:
                search = run_search(self, [task.model], task.problem, **task.options)
            except SolveError as error:
                failures.append((choice.params, error))
                continue
            for point in search.points:
                rows.append(
                    (task.params(point), self._score(scorer, task, point, metadata), search)
                )
                if task.has_leaked:  # This scorer needs real fits, which only folds have.
                    return self._search(choices, data, metadata, task.default_splits(), scoring)
        if not rows:
            raise failures[0][1]
        for failed, cause in failures:
            warnings.warn(f"Skipped {failed}: {cause}", FitFailedWarning, stacklevel=3)
        return rows

    def _target(self) -> tuple[str, Any]:
        """The name of the score to optimise, and its scorer as the user gave it."""
        if not isinstance(self.scoring, dict | list | tuple | set):
            if callable(self.refit):
                raise ValueError("refit must be True or False: the search follows one score.")
            return "score", self.scoring
        if not isinstance(self.refit, str) or self.refit not in self.scoring:
            raise ValueError("With several scorers, refit must name the one to optimise.")
        return self.refit, self.scoring[self.refit] if isinstance(
            self.scoring, dict
        ) else self.refit

    def _score(
        self, scorer: Any, task: Task, point: Point, metadata: Metadata
    ) -> dict[str, list[float]]:
        """The scores of each fold, by a name such as `test_score`."""
        scores: dict[str, list[float]] = {}
        for side in ["test", "train"] if self.return_train_score else ["test"]:
            estimators = task.estimators(point, replay=side == "test")
            for estimator, (train, test) in zip(estimators, task.splits, strict=True):
                rows = test if side == "test" else train
                params = metadata.on_rows(rows, self.n_rows_searched_).score
                found = _weighted(scorer, estimator, *task.rows(rows, train), params)
                for name, value in (found if isinstance(found, dict) else {"score": found}).items():
                    scores.setdefault(f"{side}_{name}", []).append(value)
        return scores

    def _best(self) -> Any:
        check_is_fitted(self, "best_index_")
        if not self.refit:
            raise AttributeError("This search has refit=False. Fit best_params_ yourself.")
        return self.best_estimator_

    def predict(self, X: Any) -> np.ndarray:
        """Predict with the best estimator."""
        return np.asarray(self._best().predict(X))

    @available_if(_best_has("decision_function"))
    def decision_function(self, X: Any) -> np.ndarray:
        """The best estimator's decision function."""
        return np.asarray(self._best().decision_function(X))

    def score(self, X: Any, y: Any, **params: Any) -> float:
        """The best estimator's value of `scoring`."""
        best = self._best()
        if is_routing():
            params = process_routing(self, "score", **params).scorer.score
        found = self.scorer_(best, X, y, **params)
        return float(found[self.refit] if isinstance(found, dict) else found)

    @property
    def scorer_(self) -> Any:
        check_is_fitted(self, "best_index_")
        return check_scoring(self.estimator, self.scoring)

    @property
    def n_features_in_(self) -> int:
        return int(self._best().n_features_in_)

    @property
    def feature_names_in_(self) -> np.ndarray:
        return np.asarray(self._best().feature_names_in_)

    @property
    def classes_(self) -> np.ndarray:
        return np.asarray(self._best().classes_)

    def get_metadata_routing(self) -> MetadataRouter:
        """Where `fit` and `score` send their further arguments, if metadata routing is on."""
        return router_of(self)

    def __sklearn_tags__(self) -> Tags:
        return copy.deepcopy(get_tags(self.estimator))


def _weighted(scorer: Any, estimator: Any, X: Any, y: Any, params: dict[str, Any]) -> Any:
    """As in scikit-learn, a scorer that takes no weights is called without, with a warning."""
    try:
        return scorer(estimator, X, y, **params)
    except TypeError as error:
        if is_routing() or not params or "sample_weight" not in str(error):
            raise
    warnings.warn(f"{scorer} takes no sample_weight: scores are unweighted.", stacklevel=5)
    return scorer(estimator, X, y)


def _tabulate(params: list[dict[str, Any]], scores: list[dict[str, list[float]]]) -> dict[str, Any]:
    """The table that scikit-learn calls `cv_results_`."""
    table: dict[str, Any] = {"params": params}
    for name in dict.fromkeys(name for row in params for name in row):
        is_number = all(isinstance(row.get(name, 0.0), float) for row in params)
        table[f"param_{name}"] = column = np.ma.masked_all(
            len(params), float if is_number else object
        )
        for index, row in enumerate(params):
            if name in row:
                column[index] = row[name]
    for name in scores[0]:
        by_fold = np.array([row[name] for row in scores], float)
        table |= {f"split{fold}_{name}": values for fold, values in enumerate(by_fold.T)}
        table[f"mean_{name}"], table[f"std_{name}"] = by_fold.mean(1), by_fold.std(1)
        if name.startswith("test"):
            badness = np.nan_to_num(-by_fold.mean(1), nan=np.inf)
            table[f"rank_{name}"] = rankdata(badness, method="min").astype(np.int32)
    return table
