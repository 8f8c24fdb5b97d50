"""The schema of each type in the core: its constructor's arguments, or its mathematical state.

To change what a type stores, change its line and append a migration. Never edit an old migration.
"""

from jaxkern import kernels, models
from jaxkern.kernels.spectral import RandomFeatures
from jaxkern.linalg.inducing import InducingFactor
from jaxkern.models.conformal import Conformal
from jaxkern.models.latent_posterior import LatentPosterior
from jaxkern.models.paths import SampledFunctions
from jaxkern.models.pca import Components
from jaxkern.models.posterior import Posterior
from jaxkern.models.primal import PrimalFit
from jaxkern.models.prior import PriorDraws
from jaxkern.models.sparse_posterior import SparsePosterior
from jaxkern.models.svm.fits import ClassifierFit, OneClassFit, SVMFit
from jaxkern.schema import Migration, Schema, State, of_fields
from jaxkern.selection.tuning import TuningResult
from jaxkern.status import Info


def _without_feature_names(state: State) -> State:
    return state | {"feature_names": None}


def _without_positions(state: State) -> State:
    return state | {"positions": None}


def _without_factor(state: State) -> State:
    """Version 1 held the factor, and a noise for the rows that padded it too."""
    kept = {name: part for name, part in state.items() if name != "factor"}
    return _without_feature_names(kept) | {"row_noise": state["row_noise"][: len(state["coef"])]}


def _with_fixed_centers(state: State) -> State:
    return state | {"tune_centers": False}


def _without_mean_function(state: State) -> State:
    return state | {"mean_function": None}


_SVM = "kernel tol max_steps cache_size"
_FIT = "kernel centers coef intercept info cancellation feature_names"
_POSTERIOR = f"{_FIT} amplitude noise row_noise solver mean_function"
_SVM_FIT = f"{_FIT} support n_support dual_objective steps C"

# The name in files, the class, what it stores, and its migrations.
_TABLE: list[tuple[str, type, str, *tuple[Migration, ...]]] = [
    ("AdditiveChi2", kernels.AdditiveChi2, ""),
    ("Chi2", kernels.Chi2, "gamma"),
    ("Columns", kernels.Columns, "kernel columns positions", _without_positions),
    ("Constant", kernels.Constant, "value"),
    ("Cosine", kernels.Cosine, ""),
    ("Laplacian", kernels.Laplacian, "gamma"),
    ("Linear", kernels.Linear, ""),
    ("Matern", kernels.Matern, "nu gamma"),
    ("Periodic", kernels.Periodic, "length_scale period"),
    ("Polynomial", kernels.Polynomial, "degree gamma coef0"),
    ("Power", kernels.Power, "kernel exponent"),
    ("Precomputed", kernels.Precomputed, "matrix"),
    ("Product", kernels.Product, "k1 k2"),
    ("RBF", kernels.RBF, "gamma"),
    ("RationalQuadratic", kernels.RationalQuadratic, "length_scale alpha"),
    ("Sigmoid", kernels.Sigmoid, "gamma coef0"),
    ("Sum", kernels.Sum, "k1 k2"),
    ("Tanimoto", kernels.Tanimoto, ""),
    ("Warped", kernels.Warped, "kernel function"),
    ("CG", models.CG, "tol max_steps rank progress"),
    ("Cholesky", models.Cholesky, ""),
    (
        "Nystrom",
        models.Nystrom,
        "n_centers seed centers feature_names tune_centers",
        _without_feature_names,
        _with_fixed_centers,
    ),
    ("GaussianProcess", models.GaussianProcess, "kernel noise amplitude mean solver"),
    (
        "GaussianProcessClassifier",
        models.GaussianProcessClassifier,
        "kernel amplitude mean solver n_classes",
    ),
    ("OneClass", models.OneClass, f"{_SVM} nu"),
    ("PCA", models.PCA, "kernel n_components solver"),
    ("Ridge", models.Ridge, "kernel alpha fit_intercept solver"),
    ("SVMClassifier", models.SVMClassifier, f"{_SVM} C n_classes"),
    ("SVMRegressor", models.SVMRegressor, f"{_SVM} C epsilon"),
    ("ClassifierFit", ClassifierFit, f"{_SVM_FIT} labels center_classes", _without_feature_names),
    ("Components", Components, f"{_FIT} eigenvalues eigenvectors", _without_feature_names),
    ("Expansion", models.Expansion, _FIT, _without_feature_names),
    ("LatentPosterior", LatentPosterior, f"{_FIT} amplitude row_noise labels solver"),
    ("OneClassFit", OneClassFit, _SVM_FIT, _without_feature_names),
    ("Posterior", Posterior, _POSTERIOR, _without_factor, _without_mean_function),
    ("SparsePosterior", SparsePosterior, f"{_POSTERIOR} factor"),
    ("InducingFactor", InducingFactor, "whitener root scatter cross"),
    ("PrimalFit", PrimalFit, f"{_FIT} slopes"),
    ("SVMFit", SVMFit, _SVM_FIT, _without_feature_names),
    ("Conformal", Conformal, "kernel X errors weight floors powers scores"),
    ("RandomFeatures", RandomFeatures, "kernel n_features key_data"),
    ("PriorDraws", PriorDraws, "kernel key_data weights anchors whitener roughness"),
    ("SampledFunctions", SampledFunctions, "correction prior mean_function n_samples target_shape"),
    ("Info", Info, "status steps residual"),
    ("TuningResult", TuningResult, "model fitted loss history converged at_bounds message rows"),
]

TYPES: dict[str, type] = {name: kind for name, kind, *_ in _TABLE}
SCHEMAS: dict[type, Schema] = {row[1]: of_fields(*row[1:]) for row in _TABLE}

RETIRED = {"Preconditioner"}
"""Types that old files hold, in fields that a migration drops."""
