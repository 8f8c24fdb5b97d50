"""See through `Pipeline` and `TransformedTargetRegressor` to the kernel estimator inside.

A stand-in takes that estimator's place while scikit-learn fits the wrappers on a fold. It notes
the data that reaches it, and later answers a scorer with predictions that the search has made.
"""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.compose import TransformedTargetRegressor
from sklearn.metrics import accuracy_score, r2_score
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from jaxkern.estimators.base import KernelEstimator
from jaxkern.estimators.search.rows import values_at


def innermost(estimator: Any) -> tuple[str, Any]:
    """The estimator inside all wrappers, and the prefix of its parameters' names."""
    if isinstance(estimator, Pipeline):
        name, step = estimator.steps[-1]
    elif isinstance(estimator, TransformedTargetRegressor):
        name, step = "regressor", estimator.regressor
    else:
        return "", estimator
    prefix, inner = innermost(step)
    return f"{name}__{prefix}", inner


def is_differentiable(estimator: Any) -> bool:
    """Whether the core can follow gradients of this estimator's held-out loss."""
    prefix, inner = innermost(estimator)
    if not (isinstance(inner, KernelEstimator) and (is_classifier(inner) or is_regressor(inner))):
        return False
    # Each fold of a pipeline has a stored matrix of its own, and the core takes only one.
    return not prefix or inner._is_native()


class StandIn(BaseEstimator):
    """Acts as `estimator`, but fits it only if asked for more than the known predictions."""

    def __init__(self, estimator: KernelEstimator) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self.seen_ = X, y, sample_weight
        self.queries_: Any = None
        if is_classifier(self):
            self.classes_ = np.unique(y)
        self.answer(self.estimator, None, None)
        return self

    def answer(self, estimator: KernelEstimator, decision: np.ndarray | None, classes: Any) -> None:
        """From now on act as `estimator`, whose core model has these values on the queries."""
        self._acted, self._decision, self._classes = estimator, decision, classes
        self._fitted: Any = None

    def predict(self, X: Any) -> np.ndarray:
        if self.queries_ is None:
            self.queries_ = X
            return np.asarray(self.seen_[1])[np.zeros(np.shape(X)[0], int)]
        return self._respond("predict", X)

    @available_if(is_classifier)
    def decision_function(self, X: Any) -> np.ndarray:
        return self._respond("decision_function", X)

    @available_if(lambda stand_in: hasattr(stand_in.estimator, "predict_proba"))
    def predict_proba(self, X: Any) -> np.ndarray:
        """From a real fit, so that it is calibrated on this fold's training rows alone."""
        return np.asarray(self._real().predict_proba(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        metric = accuracy_score if is_classifier(self) else r2_score
        return float(metric(y, self.predict(X), sample_weight=sample_weight))

    def _respond(self, method: str, X: Any) -> np.ndarray:
        if self._decision is not None:
            known = values_at(X, self.queries_, self._decision)
            if known is not None:
                return self._acted._output(method, known, self._classes)
        return np.asarray(getattr(self._real(), method)(X))

    @property
    def has_fitted(self) -> bool:
        """Whether the known predictions were not enough, since the last `answer`."""
        return self._fitted is not None

    def _real(self) -> Any:
        if self._fitted is None:
            self._fitted = clone(self._acted).fit(*self.seen_)
        return self._fitted

    def __getattr__(self, name: str) -> Any:
        """A custom scorer may read parameters and fitted attributes, and call other methods."""
        if name.startswith("_") or "_acted" not in vars(self):
            raise AttributeError(name)
        if name in vars(self._acted) or not (name.endswith("_") or hasattr(self._acted, name)):
            return getattr(self._acted, name)
        return getattr(self._real(), name)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params: dict[str, Any] = vars(self).get("_acted", super()).get_params(deep)
        return params

    def __sklearn_clone__(self) -> Any:
        return clone(self._acted) if "_acted" in vars(self) else StandIn(self.estimator)

    def get_metadata_routing(self) -> Any:
        return self.estimator.get_metadata_routing()

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimator)


class Fold:
    """A wrapped estimator, fitted on one fold up to its stand-in.

    Attributes:
        wrapper: What to give a scorer.
        train: The X, y and weights that reach the kernel estimator.
        test: The held-out X and y, transformed likewise.
    """

    def __init__(
        self, estimator: Any, train: tuple[Any, Any], test: tuple[Any, Any], params: dict[str, Any]
    ) -> None:
        prefix, inner = innermost(estimator)
        stand_in = StandIn(inner)
        wrapper = clone(estimator).set_params(**{prefix[:-2]: stand_in}) if prefix else stand_in
        self.wrapper = step = wrapper.fit(*train, **params)
        X, y = test
        wrapper.predict(X)
        while not isinstance(step, StandIn):
            if isinstance(step, Pipeline):
                step = step[-1]
            else:
                y = step.transformer_.transform(np.asarray(y, float).reshape(len(y), -1))
                step = step.regressor_
        self.stand_in = step
        self.train = step.seen_
        self.test = step.queries_, np.asarray(y).reshape(len(y), *np.shape(step.seen_[1])[1:])
