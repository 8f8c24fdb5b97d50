"""Kernel ridge, for regression and for classes."""

import warnings
from typing import Any, Self

import numpy as np
from scipy.linalg import LinAlgWarning, issymmetric
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.extmath import row_norms
from sklearn.utils.validation import validate_data

from jaxkern.boundary import float64_scope
from jaxkern.estimators.base import dense
from jaxkern.estimators.calibration import Calibration
from jaxkern.estimators.classifier import Classifier
from jaxkern.estimators.pairwise import PairwiseEstimator
from jaxkern.inputs import as_weights
from jaxkern.models import Expansion, Ridge
from jaxkern.models.labels import class_scores, favouring
from jaxkern.models.primal import has_few_features, joined
from jaxkern.runtime.hardware import working_dtype
from jaxkern.runtime.precision import on_host
from jaxkern.selection.losses import loo_predict
from jaxkern.solvers import as_solver
from jaxkern.status import KernelOverflowError, SolveError


class _RidgeEstimator(PairwiseEstimator):
    alpha: Any
    fit_intercept: bool

    _model_hyperparameters = ("alpha",)

    def _solve(self, X: Any, y: np.ndarray, sample_weight: Any) -> None:
        Y, weight = y.reshape(len(y), -1), as_weights(sample_weight, len(y), X.dtype)
        models, choice, rows, stored = self._models(X, Y.shape[1])
        with float64_scope():
            if len(models) == 1:
                fit = _fit(models[0], rows, y, weight)
            else:
                own = [Y[:, choice == number] for number in range(len(models))]
                fits = [
                    _fit(one, rows, part, weight) for one, part in zip(models, own, strict=True)
                ]
                fit = joined(fits, np.argsort(np.argsort(choice, kind="stable")))
        self._hold(X, fit, stored=stored)

    def _models(self, X: Any, targets: int) -> tuple[list[Ridge], np.ndarray, np.ndarray, bool]:
        """A model for each alpha, each target's choice of one, their X, and whether K is stored."""
        alphas = np.asarray(self.alpha).ravel()
        if len(alphas) not in (1, targets):
            raise ValueError(f"alpha has {len(alphas)} values, but y has {targets} targets.")
        stored = self._needs_matrix(X) and not self._is_spoiled_by_matrix(X)
        kernel, rows = self._kernel_and_rows(X, stored=stored)
        values, choice = np.unique(np.resize(alphas, targets), return_inverse=True)
        models = [Ridge(kernel, alpha, self.fit_intercept, self.solver) for alpha in values]
        return models, choice, rows, stored

    def _hold(self, X: Any, fit: Expansion, *, stored: bool) -> None:
        self.dual_coef_, self.intercept_ = fit.coef, fit.intercept[()]
        self._keep(X, fit, stored=stored)

    def _training_matrix(self, X: Any) -> np.ndarray:
        matrix = super()._training_matrix(X)
        if self.kernel != "precomputed" or issymmetric(matrix):
            return matrix
        # scikit-learn's Cholesky factorisation reads only the upper half.
        return np.where(np.tri(len(matrix), dtype=bool), matrix.T, matrix)

    def _is_spoiled_by_matrix(self, X: Any) -> bool:
        """Whether a linear kernel's matrix would round alpha away, and dense rows can serve."""
        if not (self.kernel == "linear" and has_few_features(self._native_kernel(X), X)):
            return False
        rounding = np.finfo(X.dtype).eps ** 0.5 * row_norms(X, squared=True).max()
        return bool(rounding > np.min(self.alpha))

    def _search_rows(self) -> int:
        return as_solver(self.solver).search_rows

    def _core(self, X: Any) -> tuple[Ridge, np.ndarray]:
        """The core model that the parameters stand for, and the X to give it."""
        if np.size(self.alpha) != 1:
            raise ValueError("A search tunes one alpha for all targets, but alpha is a vector.")
        kernel, rows = self._kernel_and_rows(X, stored=not self._is_native())
        return Ridge(kernel, np.ravel(self.alpha)[0], self.fit_intercept, self.solver), rows


class KernelRidge(MultiOutputMixin, RegressorMixin, _RidgeEstimator):
    """Kernel ridge regression, with the interface of scikit-learn's `KernelRidge`.

    Args:
        alpha: The ridge λ, one for all targets or one for each.
        kernel: One of scikit-learn's names, `"precomputed"`, a function of two rows, or a
            jaxkern kernel.
        gamma: A number, one number for each feature, or None for `1 / n_features`.
        degree: Of the polynomial kernel.
        coef0: Of the polynomial and sigmoid kernels.
        kernel_params: Keyword arguments for a kernel function.
        fit_intercept: Whether to add a constant that is not penalised.
        solver: As in `jaxkern.Ridge`.
        dtype: `"float64"`, the default except on a TPU, or `"float32"`.

    Attributes:
        fitted_: The core fit, whose predictions JAX can differentiate.
        X_fit_: The training rows, or with `Nystrom` the centres.
        dual_coef_: The coefficient of each.
        intercept_: The constant, zero unless it is fitted.
    """

    def __init__(
        self,
        alpha: Any = 1,
        *,
        kernel: Any = "linear",
        gamma: Any = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        fit_intercept: bool = False,
        solver: Any = None,
        dtype: Any = None,
    ) -> None:
        self._remember(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. A singular system warns, and gets its least-squares solution."""
        self._solve(*self._validate(X, y), sample_weight)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets of each row of X."""
        return self._expand(X)

    def _validate(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        dtype = working_dtype(self.dtype)
        X, y = validate_data(
            self, X, y, accept_sparse="csr", dtype=dtype, multi_output=True, y_numeric=True
        )
        return X, dense(y).astype(dtype)


class KernelRidgeClassifier(Classifier, _RidgeEstimator):
    """Kernel ridge on targets of 1 for a row's class and -1 for the others.

    One factorisation serves every class, and `GradientSearchCV` tunes it by exact leave-one-out.
    Its probabilities come from one sigmoid for all classes, which is fitted to its leave-one-out
    values. The first call that needs them does that, at the cost of about two fits.

    Args:
        class_weight: A weight for each class, or `"balanced"`.
        alpha, kernel, gamma, degree, coef0, kernel_params, fit_intercept, solver, dtype: As in
            `KernelRidge`, but by default with an RBF kernel and an intercept.

    Attributes:
        fitted_: The core fit, whose `predict` is this estimator's `decision_function`.
        classes_: The labels, in the order of the columns of `predict_proba`.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> KernelRidgeClassifier().fit(X, y).predict_proba(X[:1]).round(1)
        array([[1., 0., 0.]])
    """

    def __init__(
        self,
        alpha: Any = 1,
        *,
        kernel: Any = "rbf",
        gamma: Any = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: Any = None,
        dtype: Any = None,
    ) -> None:
        self._remember(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit all classes at once."""
        X, y = self._validate(X, y)
        classes, _, labels, weight = self._encode(y, as_weights(sample_weight, len(y), X.dtype))
        self._solve(X, self._targets(labels, len(classes)).astype(X.dtype), weight)
        self.classes_ = classes
        self._calibration = Calibration.of(self, X, labels, weight)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """A value for each class, or with two classes one that is positive for the second."""
        return self._expand(X)

    def predict(self, X: Any) -> np.ndarray:
        """The class with the largest value."""
        return self._output("predict", self._expand(X), self.classes_)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class. The largest is always that of `predict`'s class."""
        decision = self._expand(X)
        return favouring(np.exp(self._log_probabilities(decision)), decision)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, which is finite where that rounds to zero."""
        decision = self._expand(X)
        return favouring(self._log_probabilities(decision), decision)

    def _log_probabilities(self, decision: np.ndarray) -> np.ndarray:
        if not hasattr(self, "_calibration"):
            raise ValueError(
                "This classifier was saved by a version that kept nothing to calibrate its "
                "probabilities on. Fit it again."
            )
        return self._calibration.log_probabilities(self, decision)

    def _leave_one_out(self, X: Any, labels: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Each row's decision values from a fit to all others."""
        y = self._targets(labels, len(self.classes_)).astype(X.dtype)
        Y = y.reshape(len(y), -1)
        (models, choice, rows, _), values = self._models(X, Y.shape[1]), np.empty(Y.shape)
        for number, model in enumerate(models):
            own = choice == number
            values[:, own] = loo_predict(model, rows, Y[:, own], sample_weight=weight)
        return values.reshape(y.shape)

    def _targets(self, labels: np.ndarray, classes: int) -> np.ndarray:
        return np.where(
            labels == 1 if classes == 2 else labels[:, None] == np.arange(classes), 1, -1
        )

    def _output(self, method: str, decision: np.ndarray, classes: Any) -> np.ndarray:
        if method != "predict":
            return decision
        return np.asarray(classes[class_scores(decision).argmax(1)])


def _fit(model: Ridge, X: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Expansion:
    try:
        return model.solve(X, y, weight)
    except KernelOverflowError:
        raise
    except SolveError as error:
        if not model.is_dense:
            raise
        warnings.warn(f"{error} Using the least-squares solution.", LinAlgWarning, stacklevel=4)
        return on_host(model.fit_least_squares(X, y, weight))
