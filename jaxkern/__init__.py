"""Differentiable kernel methods on JAX. The scikit-learn interface is in `jaxkern.estimators`."""

from jaxkern.hyperparameters import Range, Tunable, positive, real, unconstrain
from jaxkern.kernels import (
    RBF,
    Constant,
    Kernel,
    Linear,
    Matern,
    Polynomial,
    Precomputed,
    Product,
    Sigmoid,
    Sum,
)
from jaxkern.models import Cholesky, Expansion, OneClass, Ridge, SVMClassifier, SVMRegressor
from jaxkern.selection.objectives import cv_loss, cv_predict, loo_loss, loo_predict
from jaxkern.selection.tuning import TuningResult, loss_surface, tune
from jaxkern.status import ConvergenceWarning, Info, SolveError, Status

__version__ = "0.1.0"

__all__ = [
    "RBF",
    "Cholesky",
    "Constant",
    "ConvergenceWarning",
    "Expansion",
    "Info",
    "Kernel",
    "Linear",
    "Matern",
    "OneClass",
    "Polynomial",
    "Precomputed",
    "Product",
    "Range",
    "Ridge",
    "SVMClassifier",
    "SVMRegressor",
    "Sigmoid",
    "SolveError",
    "Status",
    "Sum",
    "Tunable",
    "TuningResult",
    "cv_loss",
    "cv_predict",
    "loo_loss",
    "loo_predict",
    "loss_surface",
    "positive",
    "real",
    "tune",
    "unconstrain",
]
