"""Models, and the kernel expansion that they fit."""

from jaxkern.models.expansion import Expansion
from jaxkern.models.gaussian_process import GaussianProcess
from jaxkern.models.interface import Model, Task
from jaxkern.models.pca import PCA
from jaxkern.models.process_classifier import GaussianProcessClassifier
from jaxkern.models.ridge import Ridge
from jaxkern.models.svm.models import OneClass, SVMClassifier, SVMRegressor
from jaxkern.solvers import CG, Cholesky
from jaxkern.solvers.nystrom import Nystrom

__all__ = [
    "CG",
    "PCA",
    "Cholesky",
    "Expansion",
    "GaussianProcess",
    "GaussianProcessClassifier",
    "Model",
    "Nystrom",
    "OneClass",
    "Ridge",
    "SVMClassifier",
    "SVMRegressor",
    "Task",
]
