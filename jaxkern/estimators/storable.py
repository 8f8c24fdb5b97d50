"""The estimators that model files may hold, and the scikit-learn objects that they may contain."""

from typing import Any

from sklearn import (
    compose,
    decomposition,
    feature_selection,
    impute,
    model_selection,
    pipeline,
    preprocessing,
)
from sklearn.gaussian_process import kernels

from jaxkern import estimators

_FOREIGN = {
    compose: "ColumnTransformer TransformedTargetRegressor make_column_selector",
    decomposition: "PCA TruncatedSVD",
    feature_selection: "SelectKBest SelectPercentile VarianceThreshold chi2 f_classif f_regression "
    "mutual_info_classif mutual_info_regression",
    impute: "MissingIndicator SimpleImputer",
    kernels: "ConstantKernel DotProduct ExpSineSquared Exponentiation Matern PairwiseKernel "
    "Product RBF RationalQuadratic Sum WhiteKernel",
    model_selection: "GroupKFold GroupShuffleSplit KFold LeaveOneGroupOut LeaveOneOut "
    "PredefinedSplit ShuffleSplit StratifiedGroupKFold StratifiedKFold StratifiedShuffleSplit "
    "TimeSeriesSplit",
    pipeline: "FeatureUnion Pipeline",
    preprocessing: "FunctionTransformer MaxAbsScaler MinMaxScaler Normalizer OneHotEncoder "
    "OrdinalEncoder PolynomialFeatures PowerTransformer QuantileTransformer RobustScaler "
    "StandardScaler",
}


def storable() -> dict[str, Any]:
    """Each by the name that files use."""
    return {f"estimators.{name}": getattr(estimators, name) for name in estimators.__all__} | {
        f"{module.__name__}.{name}": getattr(module, name)
        for module, names in _FOREIGN.items()
        for name in names.split()
    }
