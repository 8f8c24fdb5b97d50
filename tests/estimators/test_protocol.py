import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxkern.estimators import GradientSearchCV, KernelRidge, KernelRidgeCV

ESTIMATORS = [
    KernelRidge(),
    KernelRidge(kernel="rbf", fit_intercept=True),
    KernelRidgeCV(),
    GradientSearchCV(KernelRidge(kernel="rbf")),
]


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(ESTIMATORS)
def test_scikit_learn_check(estimator, check):
    check(estimator)
