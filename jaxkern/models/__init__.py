"""Models, and the kernel expansion that they fit."""

from jaxkern.models.expansion import Expansion
from jaxkern.models.ridge import Cholesky, Ridge
from jaxkern.models.svm import OneClass, SVMClassifier, SVMRegressor

__all__ = ["Cholesky", "Expansion", "OneClass", "Ridge", "SVMClassifier", "SVMRegressor"]
