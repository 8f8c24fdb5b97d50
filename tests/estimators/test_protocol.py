import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxkern.estimators import (
    SVC,
    SVR,
    GaussianProcessClassifier,
    GaussianProcessRegressor,
    GradientSearchCV,
    KernelPCA,
    KernelRidge,
    KernelRidgeClassifier,
    KernelRidgeCV,
    OneClassSVM,
)

ESTIMATORS = [
    KernelRidge(),
    KernelRidge(kernel="rbf", fit_intercept=True),
    KernelRidgeCV(),
    GradientSearchCV(KernelRidge(kernel="rbf")),
    SVC(),
    SVR(),
    OneClassSVM(),
    KernelRidgeClassifier(),
    KernelPCA(),
    GaussianProcessRegressor(),
    GaussianProcessClassifier(),
]


def fails_in_scikit_learn_too(estimator):
    """An SVM stops at a tolerance, and `gamma="scale"` does not see the weights."""
    if not isinstance(estimator, SVC | SVR | OneClassSVM):
        return {}
    kinds = ("dense", "sparse")
    return {f"check_sample_weight_equivalence_on_{kind}_data": "as LIBSVM" for kind in kinds}


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=fails_in_scikit_learn_too)
def test_scikit_learn_check(estimator, check):
    check(estimator)
