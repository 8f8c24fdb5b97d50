"""Differentiable kernel methods on JAX. The scikit-learn interface is in `jaxkern.estimators`."""

import importlib
from types import ModuleType

from jaxkern.kernels import (
    RBF,
    AdditiveChi2,
    Chi2,
    Columns,
    Constant,
    Cosine,
    Kernel,
    Laplacian,
    Linear,
    Matern,
    Periodic,
    Polynomial,
    Power,
    Precomputed,
    Product,
    RationalQuadratic,
    Sigmoid,
    Sum,
    Tanimoto,
    Warped,
    check_psd,
    random_features,
)
from jaxkern.models import (
    CG,
    PCA,
    Cholesky,
    Expansion,
    GaussianProcess,
    GaussianProcessClassifier,
    Model,
    Nystrom,
    OneClass,
    Ridge,
    SVMClassifier,
    SVMRegressor,
    Task,
)
from jaxkern.params import Range, Tunable, positive, real, unconstrain
from jaxkern.selection.losses import cv_loss, cv_predict, loo_loss, loo_predict, marginal_loss
from jaxkern.selection.tuning import TuningResult, loss_surface, tune
from jaxkern.status import ConvergenceWarning, Info, SolveError, Status
from jaxkern.storage import load, register, save

__version__ = "0.3.0"

__all__ = [
    "CG",
    "PCA",
    "RBF",
    "AdditiveChi2",
    "Chi2",
    "Cholesky",
    "Columns",
    "Constant",
    "ConvergenceWarning",
    "Cosine",
    "Expansion",
    "GaussianProcess",
    "GaussianProcessClassifier",
    "Info",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "Model",
    "Nystrom",
    "OneClass",
    "Periodic",
    "Polynomial",
    "Power",
    "Precomputed",
    "Product",
    "Range",
    "RationalQuadratic",
    "Ridge",
    "SVMClassifier",
    "SVMRegressor",
    "Sigmoid",
    "SolveError",
    "Status",
    "Sum",
    "Tanimoto",
    "Task",
    "Tunable",
    "TuningResult",
    "Warped",
    "check_psd",
    "cv_loss",
    "cv_predict",
    "load",
    "loo_loss",
    "loo_predict",
    "loss_surface",
    "marginal_loss",
    "positive",
    "random_features",
    "real",
    "register",
    "save",
    "tune",
    "unconstrain",
]


def __getattr__(name: str) -> ModuleType:
    """`jk.plot` and `jk.estimators` import their large libraries on first use."""
    if name not in ("estimators", "plot"):
        raise AttributeError(f"module 'jaxkern' has no attribute {name!r}")
    return importlib.import_module(f"jaxkern.{name}")
