"""Which of scikit-learn's tests run on our estimators, and why some do not count or pass."""

CHECKED_UP_TO = (1, 10)
"""The newest scikit-learn whose tests these tables name."""

REPLACED = [
    "sklearn.decomposition.KernelPCA",
    "sklearn.gaussian_process.GaussianProcessClassifier",
    "sklearn.gaussian_process.GaussianProcessRegressor",
    "sklearn.kernel_ridge.KernelRidge",
    "sklearn.svm.OneClassSVM",
    "sklearn.svm.SVC",
    "sklearn.svm.SVR",
]

MODULES = [
    "sklearn.decomposition.tests.test_kernel_pca",
    "sklearn.gaussian_process.tests.test_gpc",
    "sklearn.gaussian_process.tests.test_gpr",
    "sklearn.svm.tests.test_sparse",
    "sklearn.svm.tests.test_svm",
    "sklearn.tests.test_kernel_ridge",
]

# Below, a key is `module::test`. After a space may follow a pattern for the ids of its cases.

_PROBABILITY = "needs `probability=`, which scikit-learn has deprecated"
_PRIVATE = "needs a private attribute"

LEFT_OUT = {
    "test_gpr::test_constant_target": _PRIVATE,
    "test_sparse::test_sparse_svc_clone_with_callable_kernel": _PROBABILITY,
    "test_sparse::test_svc": _PROBABILITY,
    "test_sparse::test_unsorted_indices": _PROBABILITY,
    "test_svm::test_gamma_scale": _PRIVATE,
    "test_svm::test_hasattr_predict_proba": _PROBABILITY,
    "test_svm::test_probability": _PROBABILITY,
    "test_svm::test_probability_raises_futurewarning": _PROBABILITY,
    "test_svm::test_svc_nusvc_probA_probB_deprecated": _PROBABILITY,
    "test_svm::test_svc_raises_error_internal_representation": _PRIVATE,
    "test_svm::test_tweak_params": _PRIVATE,
}
"""These do not count. Nor does a test that builds none of our estimators."""

_WORDING = "matches a long message of scikit-learn's word for word"
_TOLERANCE = "a stored matrix rounds otherwise than its kernel, so their fits agree only to `tol`"

DIFFERENT = {
    "test_gpc::test_warning_bounds": _WORDING,
    "test_gpr::test_gpr_correct_error_message": _WORDING,
    "test_gpr::test_warning_bounds": _WORDING,
    "test_kernel_pca::test_precomputed_kernel_not_psd randomized": (
        "we find the leading components, where the randomised solver can only refuse"
    ),
    "test_svm::test_bad_input": "we predict sparse rows after a dense fit",
    "test_svm::test_precomputed": _TOLERANCE,
    "test_svm::test_sparse_precomputed": "we accept a sparse precomputed matrix",
    "test_svm::test_svc_clone_with_callable_kernel": _TOLERANCE,
    "test_svm::test_svr_errors": "we refuse a kernel of the wrong shape in `fit`, before `predict`",
}
"""These count as failures. Rounding may let one pass on another machine."""
