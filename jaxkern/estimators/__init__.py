"""scikit-learn estimators over the core."""

from jaxkern.estimators.ridge import KernelRidge, KernelRidgeCV
from jaxkern.estimators.search import GradientSearchCV

__all__ = ["GradientSearchCV", "KernelRidge", "KernelRidgeCV"]
