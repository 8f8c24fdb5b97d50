"""What the SVM estimators share: kernels, fitted attributes and decision values."""

import abc
import dataclasses
import warnings
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import issymmetric
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxkern.boundary import float64_scope
from jaxkern.estimators.base import NAMED_KERNELS, KernelEstimator, dense, held
from jaxkern.estimators.sparse import OnSparse, is_wide_and_sparse, on_both, stays_sparse
from jaxkern.kernels import Kernel, Linear, Precomputed
from jaxkern.models.svm.base import SupportVectorMachine, unfinished
from jaxkern.models.svm.fits import SVMFit, support_sums
from jaxkern.runtime.hardware import block_rows, size_class


class SVMEstimator(KernelEstimator, abc.ABC):
    """An estimator with the parameters and fitted attributes of scikit-learn's LIBSVM wrappers."""

    tol: float
    cache_size: float
    verbose: bool
    max_iter: int
    warm_start: bool
    _kernel: Any
    _centers: Any
    fitted_: Any

    @abc.abstractmethod
    def _model(self, kernel: Kernel, **settings: Any) -> SupportVectorMachine:
        """The core model on this kernel."""

    def _default_gamma(self, X: Any) -> float:
        if self.gamma == "auto":
            return 1 / int(X.shape[1])
        if self.gamma != "scale":
            raise ValueError(f'gamma must be "scale", "auto" or numeric, not {self.gamma!r}.')
        variance = X.multiply(X).mean() - X.mean() ** 2 if sparse.issparse(X) else X.var()
        return float(1 / (X.shape[1] * variance)) if X.max() > X.min() and variance > 0 else 1.0

    def _core(self, X: Any, *, differentiable: bool = True) -> tuple[Any, np.ndarray]:
        """The core model that the parameters stand for, and the X to give it."""
        if self._is_native():
            kernel = self._native_kernel(X)
            if differentiable or not stays_sparse(kernel, X):
                return self._configured(kernel), dense(X)
            kernel = OnSparse.of(kernel, X)
        else:
            matrix = self._matrix(X, X)
            if matrix.shape != (X.shape[0],) * 2:
                raise ValueError(f"A precomputed kernel must be square, not shape {matrix.shape}.")
            if not issymmetric(matrix):  # The dual sees only this part, and the solver would cycle.
                matrix = (matrix + matrix.T) / 2
            size = size_class(len(matrix))
            kernel = Precomputed(np.pad(matrix, (0, size - len(matrix))))
        return self._configured(kernel), Precomputed.rows(X.shape[0], X.dtype)

    def _fitted_kernel(self) -> Kernel | None:
        return getattr(self, "_kernel", None)

    def _search_rows(self) -> int:
        return int(SupportVectorMachine.search_rows)

    def _configured(self, kernel: Kernel) -> SupportVectorMachine:
        steps = None if self.max_iter == -1 else self.max_iter
        return self._model(kernel, tol=self.tol, max_steps=steps, cache_size=self.cache_size)

    def _matrix(self, X: Any, Z: Any) -> np.ndarray:
        """The values of a kernel that the core does not evaluate."""
        if callable(self.kernel):
            X = self.kernel(X, Z)
        elif self.kernel in NAMED_KERNELS:
            raise ValueError(f"degree must be a whole number, not {self.degree}.")
        elif self.kernel != "precomputed":
            names = [*NAMED_KERNELS, "precomputed"]
            raise ValueError(f"kernel must be a kernel or one of {names}, not {self.kernel!r}.")
        return dense(check_array(X, accept_sparse=True, dtype=Z.dtype, input_name="kernel"))

    def _solve(self, X: Any, y: Any, weight: Any, order: Any = None) -> SVMFit:
        """Fit the core model, and set the attributes that all three estimators have.

        Args:
            order: The sort key of each row, if support vectors are to be grouped by it.
        """
        model, rows = self._core(X, differentiable=False)
        previous = getattr(self, "fitted_", None) if self.warm_start else None
        with float64_scope():
            fit = model.solve(rows, y, weight, previous, self.verbose or None)
        if not fit.info.ok:
            warnings.warn(unfinished(fit.info, self.tol), ConvergenceWarning, stacklevel=3)
        keys = fit.support if order is None else order[fit.support]
        self.support_ = fit.support[np.argsort(keys, kind="stable")].astype(np.int32)
        self.support_vectors_ = X[self.support_] if self._is_native() else np.empty((0, 0))
        self.intercept_ = np.atleast_1d(fit.intercept)
        self.fit_status_, self.shape_fit_ = int(not fit.info.ok), X.shape
        self.n_support_ = np.array([len(self.support_)], np.int32)
        self.dual_coef_, self.n_iter_ = fit.coef.reshape(1, -1), fit.steps
        # Keep no stored matrix or whole sparse X: predictions need only the support vectors.
        kernel = model.kernel.kernel if isinstance(model.kernel, OnSparse) else model.kernel
        self._kernel = kernel if self._is_native() else None
        self._centers = (
            X[fit.support] if self._is_native() else X if callable(self.kernel) else None
        )
        self._hold(fit)
        return fit

    def _hold(self, fit: SVMFit) -> None:
        """Set `fitted_`, with `_kernel` and `_centers` if the core can work on those."""
        is_whole = self._kernel is not None and not is_wide_and_sparse(self._centers)
        kernel: Any = self._kernel if is_whole else None
        centers = dense(self._centers) if is_whole else None
        self.fitted_ = held(self, dataclasses.replace(fit, kernel=kernel, centers=centers))

    def _respond(self, method: str, X: Any) -> np.ndarray:
        """The result of `predict` or `decision_function`, in batches so that memory stays flat."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, accept_sparse="csr", dtype=self.fitted_.coef.dtype)
        width = np.size(self.fitted_.intercept) + (
            self.shape_fit_[0] if self._kernel is None else 0
        )
        size, classes = 8 * block_rows(width), getattr(self, "classes_", None)
        batches = (X[start : start + size] for start in range(0, X.shape[0], size))
        return np.concatenate([self._output(method, self._decision(b), classes) for b in batches])

    def _decision(self, X: Any) -> np.ndarray:
        """The core fit's decision values, with a column for each pair of classes."""
        fit, kernel, centers = self.fitted_, self._kernel, self._centers
        if kernel is None:
            matrix = self._matrix(X, X if centers is None else centers)
            return np.asarray(matrix[:, fit.support] @ fit.coef + fit.intercept)
        if isinstance(kernel, Linear):
            return np.asarray(X @ safe_sparse_dot(centers.T, fit.coef) + fit.intercept)
        if stays_sparse(kernel, X) or stays_sparse(kernel, centers):
            kernel, X, centers = on_both(kernel, X, centers)
        with float64_scope():
            return support_sums(kernel, dense(centers), fit, dense(X))

    @property
    def coef_(self) -> np.ndarray:
        """The weights of the features, for a linear kernel, with a row for each pair of classes."""
        check_is_fitted(self)
        if not isinstance(self._kernel, Linear):
            raise AttributeError("coef_ is only available when using a linear kernel.")
        return np.atleast_2d(safe_sparse_dot(self._centers.T, self.fitted_.coef).T)
