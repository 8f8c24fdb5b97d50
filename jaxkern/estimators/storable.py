"""The schemas of the estimators, and the scikit-learn objects that files may hold beside them."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

from scipy import stats
from sklearn import metrics
from sklearn.isotonic import IsotonicRegression
from sklearn.utils._metadata_requests import MetadataRequest, MethodMetadataRequest

from jaxkern import estimators
from jaxkern.estimators.base import held
from jaxkern.estimators.calibration import Calibration
from jaxkern.models import Expansion
from jaxkern.models.pca import Components
from jaxkern.schema import VERBATIM, Migration, Schema, State, of_attributes

_FOREIGN = {
    "calibration": "CalibratedClassifierCV _CalibratedClassifier _SigmoidCalibration "
    "_TemperatureScaling",
    "compose": "ColumnTransformer TransformedTargetRegressor make_column_selector",
    "decomposition": "PCA TruncatedSVD",
    "ensemble": "BaggingClassifier BaggingRegressor",
    "feature_selection": "SelectKBest SelectPercentile VarianceThreshold chi2 f_classif "
    "f_regression mutual_info_classif mutual_info_regression",
    "frozen": "FrozenEstimator",
    "gaussian_process.kernels": "CompoundKernel ConstantKernel DotProduct ExpSineSquared "
    "Exponentiation Matern PairwiseKernel Product RBF RationalQuadratic Sum WhiteKernel",
    "impute": "MissingIndicator SimpleImputer",
    "isotonic": "IsotonicRegression",
    "metrics": " ".join(n for n in metrics.__all__ if n.endswith(("_error", "_loss", "_score")))
    + " matthews_corrcoef",
    "metrics._scorer": "_CurveScorer _PassthroughScorer _Scorer",
    "model_selection": "FixedThresholdClassifier GridSearchCV GroupKFold GroupShuffleSplit KFold "
    "LeaveOneGroupOut LeaveOneOut PredefinedSplit RepeatedKFold RepeatedStratifiedKFold "
    "ShuffleSplit StratifiedGroupKFold StratifiedKFold StratifiedShuffleSplit TimeSeriesSplit "
    "TunedThresholdClassifierCV",
    "multiclass": "OneVsOneClassifier OneVsRestClassifier",
    "multioutput": "MultiOutputClassifier MultiOutputRegressor",
    "pipeline": "FeatureUnion Pipeline",
    "preprocessing": "FunctionTransformer LabelBinarizer MaxAbsScaler MinMaxScaler Normalizer "
    "OneHotEncoder OrdinalEncoder PolynomialFeatures PowerTransformer QuantileTransformer "
    "RobustScaler StandardScaler TargetEncoder",
    "utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
}

NAMES: dict[str, Any] = {
    f"estimators.{name}": getattr(estimators, name) for name in estimators.__all__
} | {
    f"sklearn.{module}.{name}": getattr(importlib.import_module(f"sklearn.{module}"), name)
    for module, names in _FOREIGN.items()
    for name in names.split()
}


def _own(private: dict[str, str], *migrations: Migration) -> Schema:
    return of_attributes(private | {"_metadata_request": "metadata_request"}, *migrations)


def _renamed(**names: str) -> Migration:
    return lambda state: {names.get(name, name): part for name, part in state.items()}


def _with_one_fit(state: State) -> State:
    """Version 1 held the parts of an expansion, each on its own."""
    state = _renamed(_inverse="inverse")(state)
    if "_kernel" not in state:
        return state
    kernel, accuracy = state.pop("_kernel"), state.pop("_accuracy")
    terms = state.pop("_terms", None) or (state["dual_coef_"], state["intercept_"])
    return state | {"fit": Expansion(kernel, kernel and state["X_fit_"], *terms, *accuracy)}


def _with_unit_amplitude(state: State) -> State:
    """Version 1 tuned no amplitude or noise."""
    state = _renamed(_fit="fit", _mean="y_mean", _scale="y_scale")(state)
    return state | {"amplitude_": 1.0, "noise_": 0.0} if "fit" in state else state


_PROCESS = _own({"fitted_": "fit", "_mean": "y_mean", "_scale": "y_scale"}, _with_unit_amplitude)


def _with_bare_fit(state: State) -> State:
    """Without the fit's kernel and centres, which unpacking takes from the rest of the state."""
    if "fit" not in state:
        return state
    return state | {"fit": dataclasses.replace(state["fit"], kernel=None, centers=None)}


def _pack_process(process: Any) -> State:
    """The fit's kernel is a translation of `kernel_`, and so is not stored."""
    return _with_bare_fit(_PROCESS.pack(process))


def _unpack_process(kind: type, state: State) -> Any:
    process = _PROCESS.unpack(kind, state)
    if "fit" in state:
        _complete_fit(process)
    return process


def _complete_fit(process: Any) -> None:
    kernel = process._model(process.kernel_).kernel
    fit = dataclasses.replace(process.fitted_, kernel=kernel, centers=process._rows())
    process.fitted_ = held(process, fit)


_CLASSIFIER = _own({"fitted_": "fit", "_weight": "weight"})


def _pack_classifier(classifier: Any) -> State:
    """Of more than two classes, the fits are those of `estimators_`."""
    state = _CLASSIFIER.pack(classifier)
    return state | {"fit": None} if "estimators_" in state else _with_bare_fit(state)


def _unpack_classifier(kind: type, state: State) -> Any:
    classifier = _CLASSIFIER.unpack(kind, state)
    if "estimators_" in state:
        classifier._hold_parts(state["estimators_"])
    elif "fit" in state:
        _complete_fit(classifier)
    return classifier


def _with_components(state: State) -> State:
    """Version 2 held a bare expansion."""
    if "fit" not in state:
        return state
    fit, spectrum = state["fit"], (state["eigenvalues_"], state["eigenvectors_"])
    terms = fit.coef, fit.intercept, fit.info, fit.cancellation
    return state | {"fit": Components(fit.kernel, fit.centers, *terms, *spectrum)}


def _holding(schema: Schema) -> Schema:
    """The schema of an estimator whose `fitted_` must be made ready for traces."""

    def unpack(kind: type, state: State) -> Any:
        estimator = schema.unpack(kind, state)
        if "fit" in state:
            estimator.fitted_ = held(estimator, estimator.fitted_)
        return estimator

    return schema._replace(unpack=unpack)


def _pack_machine(machine: Any) -> State:
    """The fit's kernel and centres are stored beside it, where they may be sparse."""
    return _with_bare_fit(_SVM.pack(machine))


def _unpack_machine(kind: type, state: State) -> Any:
    machine = _SVM.unpack(kind, state)
    if "fit" in state:
        machine._hold(state["fit"])
    return machine


def _pack_ridge_classifier(classifier: Any) -> State:
    state = _PAIRWISE.pack(classifier)
    if "_calibration" in state:
        state["calibration"] = dict(vars(state.pop("_calibration")))
    return state


def _unpack_ridge_classifier(kind: type, state: State) -> Any:
    classifier = _PAIRWISE.unpack(kind, state)
    if "calibration" in state:
        classifier._calibration = Calibration(**vars(classifier).pop("calibration"))
    return classifier


def _with_multimetric(state: State) -> State:
    """Version 1 did not say whether there were several scores."""
    if "cv_results_" not in state:
        return state
    return state | {"multimetric_": isinstance(state["scoring"], dict | list | tuple | set)}


_SEARCH = _own({}, _with_multimetric)


def _pack_search(search: Any) -> State:
    return _with_grid_values(_SEARCH.pack(search), _pack_distribution)


def _unpack_search(kind: type, state: State) -> Any:
    return _SEARCH.unpack(kind, _with_grid_values(state, _unpack_distribution))


def _with_grid_values(state: State, change: Callable[[Any], Any]) -> State:
    def changed(grid: Any) -> Any:
        if isinstance(grid, dict):
            return {name: change(values) for name, values in grid.items()}
        return type(grid)(map(changed, grid)) if isinstance(grid, list | tuple) else grid

    return state | {
        name: changed(state.get(name)) for name in ("param_grid", "param_distributions")
    }


def _pack_distribution(values: Any) -> Any:
    """One of SciPy's as a dict, which a grid's values never are."""
    name = getattr(getattr(values, "dist", None), "name", "")
    if name not in vars(stats) or type(values.dist) is not type(vars(stats)[name]):
        return values
    return {"family": name, "args": values.args, "kwds": values.kwds}


def _unpack_distribution(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    family = vars(stats).get(values["family"])
    if not isinstance(family, stats.rv_continuous | stats.rv_discrete):
        raise ValueError(f"SciPy has no distribution {values['family']!r}")
    return family(*values["args"], **values["kwds"])


def _pack_request(request: Any) -> State:
    """Its owner holds it in turn, and is needed only for its name in messages."""
    owner = request.owner
    return vars(request) | {"owner": owner if isinstance(owner, str) else type(owner).__name__}


def _unpack_isotonic(kind: type, state: State) -> Any:
    curve: Any = object.__new__(kind)
    curve.__setstate__(state)  # Builds its interpolant again.
    return curve


_PAIRWISE = _holding(_own({"fitted_": "fit", "_inverse": "inverse"}, _with_one_fit))
_SVM = _own(
    {"fitted_": "fit", "_kernel": "fitted_kernel", "_centers": "centers"},
    _renamed(_fit="fit", _kernel="fitted_kernel", _centers="centers"),
)
_MACHINE = _SVM._replace(pack=_pack_machine, unpack=_unpack_machine)

SCHEMAS: dict[type, Schema] = {
    estimators.GaussianProcessClassifier: Schema(_pack_classifier, _unpack_classifier),
    estimators.GaussianProcessRegressor: _PROCESS._replace(
        pack=_pack_process, unpack=_unpack_process
    ),
    estimators.GradientSearchCV: _SEARCH._replace(pack=_pack_search, unpack=_unpack_search),
    estimators.KernelPCA: _PAIRWISE._replace(migrations=(_with_one_fit, _with_components)),
    estimators.KernelRidge: _PAIRWISE,
    estimators.KernelRidgeCV: _own({}),
    estimators.KernelRidgeClassifier: _PAIRWISE._replace(
        pack=_pack_ridge_classifier, unpack=_unpack_ridge_classifier
    ),
    estimators.OneClassSVM: _MACHINE,
    estimators.SVC: _MACHINE,
    estimators.SVR: _MACHINE,
    IsotonicRegression: Schema(IsotonicRegression.__getstate__, _unpack_isotonic),
    MetadataRequest: VERBATIM._replace(pack=_pack_request),
    MethodMetadataRequest: VERBATIM._replace(pack=_pack_request),
}
