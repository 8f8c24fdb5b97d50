"""Models, and the kernel expansion that they fit."""

from jaxkern.models.expansion import Expansion
from jaxkern.models.gaussian_process import GaussianProcess
from jaxkern.models.nystrom import Nystrom
from jaxkern.models.pca import PCA
from jaxkern.models.ridge import Ridge
from jaxkern.models.solvers import CG, Cholesky
from jaxkern.models.svm import OneClass, SVMClassifier, SVMRegressor

__all__ = [
    "CG",
    "PCA",
    "Cholesky",
    "Expansion",
    "GaussianProcess",
    "Nystrom",
    "OneClass",
    "Ridge",
    "SVMClassifier",
    "SVMRegressor",
]
