"""scikit-learn estimators over the core."""

from jaxkern.estimators.ridge import KernelRidge, KernelRidgeCV
from jaxkern.estimators.search import GradientSearchCV
from jaxkern.estimators.svm import SVC, SVR, OneClassSVM

__all__ = ["SVC", "SVR", "GradientSearchCV", "KernelRidge", "KernelRidgeCV", "OneClassSVM"]
