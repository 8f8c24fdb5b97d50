"""Kernel ridge, for regression and for classes."""

import warnings
from typing import Any, Self

import jax
import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxkern.estimators.base import dense
from jaxkern.estimators.classifier import Classifier
from jaxkern.estimators.pairwise import PairwiseEstimator
from jaxkern.hardware import working_dtype
from jaxkern.inputs import as_weights
from jaxkern.kernels import RBF
from jaxkern.models import Expansion, Ridge
from jaxkern.precision import on_host
from jaxkern.status import KernelOverflowError, SolveError


class _RidgeEstimator(PairwiseEstimator):
    alpha: Any
    fit_intercept: bool

    _model_hyperparameters = ("alpha",)

    def _solve(self, X: Any, y: np.ndarray, sample_weight: Any) -> None:
        alphas, Y = np.asarray(self.alpha).ravel(), y.reshape(len(y), -1)
        if len(alphas) not in (1, Y.shape[1]):
            raise ValueError(f"alpha has {len(alphas)} values, but y has {Y.shape[1]} targets.")
        weight = as_weights(sample_weight, len(y), X.dtype)
        kernel, rows = self._kernel_and_rows(X, stored=self._needs_matrix(X))
        models = [
            Ridge(kernel, alpha, self.fit_intercept, self.solver) for alpha in np.unique(alphas)
        ]
        columns = [slice(None)] if len(models) == 1 else [alphas == one.alpha for one in models]
        fits = [
            _fit(one, rows, Y[:, own], weight) for one, own in zip(models, columns, strict=True)
        ]
        coef, intercept = np.empty((len(fits[0].coef), Y.shape[1]), X.dtype), np.empty_like(Y[0])
        for fit, own in zip(fits, columns, strict=True):
            coef[:, own], intercept[own] = fit.coef, fit.intercept
        self.dual_coef_ = coef.reshape(-1, *y.shape[1:])
        self.intercept_ = intercept.reshape(y.shape[1:])[()]
        self._keep(X, max(fits, key=lambda fit: fit.cancellation))

    def _values(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._expand(X, self.dual_coef_, self.intercept_)

    def _search_rows(self) -> int:
        return Ridge(RBF(), solver=self.solver).search_rows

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
        return self._values(X)

    def _validate(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        dtype = working_dtype(self.dtype)
        X, y = validate_data(
            self, X, y, accept_sparse="csr", dtype=dtype, multi_output=True, y_numeric=True
        )
        return X, dense(y).astype(dtype)


class KernelRidgeClassifier(Classifier, _RidgeEstimator):
    """Kernel ridge on targets of 1 for a row's class and -1 for the others.

    One factorisation serves every class, and `GradientSearchCV` tunes it by exact leave-one-out.

    Args:
        class_weight: A weight for each class, or `"balanced"`.
        alpha, kernel, gamma, degree, coef0, kernel_params, fit_intercept, solver, dtype: As in
            `KernelRidge`, but by default with an RBF kernel and an intercept.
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
        X, classes, _, labels, weight = self._read(X, y, sample_weight)
        self._solve(X, self._targets(labels, len(classes)).astype(X.dtype), weight)
        self.classes_ = classes
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """A value for each class, or with two classes one that is positive for the second."""
        return self._values(X)

    def predict(self, X: Any) -> np.ndarray:
        """The class with the largest value."""
        return self._output("predict", self._values(X), self.classes_)

    def _targets(self, labels: np.ndarray, classes: int) -> np.ndarray:
        return np.where(
            labels == 1 if classes == 2 else labels[:, None] == np.arange(classes), 1, -1
        )

    def _output(self, method: str, decision: np.ndarray, classes: Any) -> np.ndarray:
        if method != "predict":
            return decision
        return np.asarray(classes[decision.argmax(1) if decision.ndim == 2 else 1 * (decision > 0)])


def _fit(model: Ridge, X: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Expansion:
    try:
        with jax.enable_x64(True):
            return model.solve(X, y, weight)
    except KernelOverflowError:
        raise
    except SolveError as error:
        if not model.is_dense:
            raise
        warnings.warn(f"{error} Using the least-squares solution.", LinAlgWarning, stacklevel=4)
        return on_host(model.fit_least_squares(X, y, weight))
