"""scikit-learn estimators over the core."""

from jaxkern.estimators.gaussian_process import GaussianProcessRegressor
from jaxkern.estimators.pca import KernelPCA
from jaxkern.estimators.process_classifier import GaussianProcessClassifier
from jaxkern.estimators.ridge import KernelRidge, KernelRidgeClassifier
from jaxkern.estimators.ridge_cv import KernelRidgeCV
from jaxkern.estimators.search import GradientSearchCV
from jaxkern.estimators.svm import SVC, SVR, OneClassSVM

__all__ = [
    "SVC",
    "SVR",
    "GaussianProcessClassifier",
    "GaussianProcessRegressor",
    "GradientSearchCV",
    "KernelPCA",
    "KernelRidge",
    "KernelRidgeCV",
    "KernelRidgeClassifier",
    "OneClassSVM",
]
