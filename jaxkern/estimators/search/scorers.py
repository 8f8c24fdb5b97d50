"""The user's `scoring`, `refit` and `error_score`: which scores there are, and which to follow."""

import numbers
import warnings
from typing import Any

import numpy as np
from sklearn.metrics import check_scoring

from jaxkern.estimators.search.metadata import is_routing
from jaxkern.estimators.search.results import describe, summarise


def named_scorers(scoring: Any) -> dict[str, Any] | None:
    """Each of several scorers by its name, or None for a single one."""
    if isinstance(scoring, list | tuple | set):
        return {name: name for name in (sorted(scoring) if isinstance(scoring, set) else scoring)}
    return scoring if isinstance(scoring, dict) else None


def arguments(X: Any, y: Any) -> tuple[Any, ...]:
    """What a `fit` or a scorer is called with. Without targets, it need not take any."""
    return (X,) if y is None else (X, y)


class Scorers:
    """Scores fitted estimators, and remembers what went wrong.

    Attributes:
        names: Of the scores. A function shows only by its result whether it has several.
        leading: The scorer for descent to follow, as the user gave it.
        error_score: The number that stands for a failure.
        raises: Whether a failure ends the search instead.
    """

    def __init__(self, estimator: Any, scoring: Any, refit: Any, error_score: Any) -> None:
        self.raises = isinstance(error_score, str) and error_score == "raise"
        if not (self.raises or isinstance(error_score, numbers.Real)):
            raise ValueError(f"error_score must be 'raise' or a number, not {error_score!r}.")
        self.error_score = np.nan if self.raises else float(error_score)
        self._scorer = check_scoring(estimator, scoring, raise_exc=self.raises)
        self._refit, self._is_unweighted = refit, False
        self.failures: list[str] = []
        self.names, self.is_multimetric, self.leading = ["score"], False, scoring
        if several := named_scorers(scoring):
            self._learn(several)
            self.leading = several[self.targets[0]]

    @property
    def targets(self) -> list[str]:
        """The scores to maximise: the one that `refit` names, or else all."""
        return [self._refit] if self.is_multimetric and isinstance(self._refit, str) else self.names

    def __call__(self, estimator: Any, X: Any, y: Any, params: dict[str, Any]) -> dict[str, float]:
        """The scores by name, less those that fail."""
        try:
            found = self._weighted(estimator, arguments(X, y), params)
        except Exception as error:
            if self.raises:
                raise
            self.failures.append(describe(error))
            return {}
        if not isinstance(found, dict):
            return {"score": _as_number(found)}
        self._learn(found)
        # In place of a score, scikit-learn gives the traceback of one of several scorers.
        failed = {name: text for name, text in found.items() if str(text).startswith("Traceback")}
        self.failures += [f"{name}: {text.splitlines()[-1]}" for name, text in failed.items()]
        return {name: _as_number(score) for name, score in found.items() if name not in failed}

    def report(self) -> None:
        """Warn once of all that went wrong."""
        if self._is_unweighted:
            message = f"{self._scorer} takes no sample_weight: scores are unweighted."
            warnings.warn(message, stacklevel=3)
        if self.failures:
            message = f"Scoring failed, and those scores are {self.error_score}."
            warnings.warn(message + summarise(self.failures), stacklevel=3)

    def _learn(self, several: dict[str, Any]) -> None:
        self.names, self.is_multimetric, refit = list(several), True, self._refit
        if refit and not (callable(refit) or refit in several):
            raise ValueError(
                "For multi-metric scoring, the parameter refit must name the score to optimise "
                f"(one of {self.names}), or be a function or False, not {refit!r}."
            )

    def _weighted(self, estimator: Any, data: tuple[Any, ...], params: dict[str, Any]) -> Any:
        """As in scikit-learn, a scorer that takes no weights is called without."""
        try:
            return self._scorer(estimator, *data, **params)
        except TypeError as error:
            if is_routing() or not params or "sample_weight" not in str(error):
                raise
        self._is_unweighted = True
        return self._scorer(estimator, *data)


def _as_number(score: Any) -> float:
    if np.size(score) != 1 or np.asarray(score).dtype.kind not in "biuf":
        raise ValueError(f"scoring must return a number, or a dict of them, not {score!r}.")
    return float(np.asarray(score).item())
