"""The search that stands where `GridSearchCV` stood."""

from jaxkern.estimators.search.estimator import GradientSearchCV

__all__ = ["GradientSearchCV"]
