"""What the SVM estimators share: kernels, fitted attributes and decision values."""

import abc
import dataclasses
import warnings
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import issymmetric
from sklearn import get_config
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxkern.boundary import float64_scope
from jaxkern.estimators.base import NAMED_KERNELS, KernelEstimator, dense, held
from jaxkern.estimators.objects import are_objects, as_objects, validate_objects
from jaxkern.estimators.sparse import OnSparse, is_wide_and_sparse, on_both, stays_sparse
from jaxkern.inputs import as_numbers, as_weights
from jaxkern.kernels import Kernel, Linear, Precomputed
from jaxkern.models.svm.base import SupportVectorMachine, unfinished
from jaxkern.models.svm.fits import SVMFit, support_sums
from jaxkern.runtime.hardware import block_rows, size_class, working_dtype
from jaxkern.status import Info, Status

# Stands for an infinite C. No variable reaches it, and it leaves room for weights in float32.
_HARD_MARGIN = 1e25


class SVMEstimator(KernelEstimator, abc.ABC):
    """An estimator with the parameters and fitted attributes of scikit-learn's LIBSVM wrappers."""

    C: float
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

    @abc.abstractmethod
    def _validate(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        """Checked rows of numbers, and their targets."""

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, np.ndarray, np.ndarray]:
        """Checked samples, targets and weights."""
        if self._takes_objects(X):
            X, y = validate_objects(self, self._validate, X, y)
        else:
            X, y = self._validate(X, y)
        return (
            X,
            y,
            as_weights(_without_negatives(sample_weight), len(y), working_dtype(self.dtype)),
        )

    def _takes_objects(self, X: Any) -> bool:
        return callable(self.kernel) and not self._is_native() and are_objects(X)

    def _has_hard_margin(self) -> bool:
        return np.array_equal(getattr(self, "C", 1), np.inf)

    def _finite_C(self) -> float:
        return _HARD_MARGIN if self._has_hard_margin() else self.C

    def _continuous(self) -> dict[str, str | None]:
        names = super()._continuous()
        if self._has_hard_margin():
            del names["C"]
        return names

    def _default_gamma(self, X: Any) -> float:
        if self.gamma == "auto":
            return 1 / int(X.shape[1])
        if self.gamma != "scale":
            raise ValueError(f'gamma must be "scale", "auto" or numeric, not {self.gamma!r}.')
        with np.errstate(over="ignore", invalid="ignore"):
            variance = X.multiply(X).mean() - X.mean() ** 2 if sparse.issparse(X) else X.var()
        if not np.isfinite(variance):
            raise ValueError(
                'The dual coefficients or intercepts are not finite with gamma="scale", since the '
                f"variance of X overflows {X.dtype}. Scale X."
            )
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
        return self._configured(kernel), Precomputed.rows(X.shape[0], working_dtype(self.dtype))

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
        dtype = working_dtype(self.dtype)
        return dense(check_array(X, accept_sparse=True, dtype=dtype, input_name="kernel"))

    def _solve(self, X: Any, y: Any, weight: Any, order: Any = None) -> SVMFit:
        """Fit the core model, and set the attributes that all three estimators have.

        Args:
            order: The sort key of each row, if support vectors are to be grouped by it.
        """
        model, rows = self._core(X, differentiable=False)
        is_warm = self.warm_start and not self._has_hard_margin()  # A start is scaled by C.
        previous = getattr(self, "fitted_", None) if is_warm else None
        with float64_scope():
            fit = model.solve(rows, y, weight, previous, self.verbose or None)
        if not fit.info.ok:
            warnings.warn(self._unfinished(fit.info), ConvergenceWarning, stacklevel=3)
        keys = fit.support if order is None else order[fit.support]
        self.support_ = fit.support[np.argsort(keys, kind="stable")].astype(np.int32)
        self.support_vectors_ = X[self.support_] if self._is_native() else np.empty((0, 0))
        self.intercept_ = np.atleast_1d(fit.intercept)
        self.fit_status_, self.shape_fit_ = int(not fit.info.ok), X.shape
        self.n_support_ = np.array([len(self.support_)], np.int32)
        # Keep no stored matrix or whole sparse X: predictions need only the support vectors.
        kernel = model.kernel.kernel if isinstance(model.kernel, OnSparse) else model.kernel
        self._kernel = kernel if self._is_native() else None
        self._centers = (
            X[fit.support] if self._is_native() else X if callable(self.kernel) else None
        )
        self.dual_coef_, self.n_iter_ = (
            self._like_support_vectors(fit.coef.reshape(1, -1)),
            fit.steps,
        )
        self._hold(fit)
        return fit

    def _unfinished(self, info: Info) -> str:
        """At the step limit it opens as scikit-learn's warning does, so that filters match it."""
        if info.status != Status.STEP_LIMIT:
            return unfinished(info, self.tol)
        return (
            f"Solver terminated early (max_iter={self.max_iter}).  Consider pre-processing your "
            f"data with StandardScaler or MinMaxScaler. The gap is {info.gap:.3g}, above "
            f"tol={self.tol:g}. Besides scaling, a smaller C or a larger tol would help."
        )

    def _like_support_vectors(self, values: np.ndarray) -> Any:
        """Coefficients, as a sparse matrix if the support vectors are one."""
        return _as_configured(values) if sparse.issparse(self.support_vectors_) else values

    def _hold(self, fit: SVMFit) -> None:
        """Set `fitted_`, with `_kernel` and `_centers` if the core can work on those."""
        is_whole = self._kernel is not None and not is_wide_and_sparse(self._centers)
        kernel: Any = self._kernel if is_whole else None
        centers = dense(self._centers) if is_whole else None
        self.fitted_ = held(self, dataclasses.replace(fit, kernel=kernel, centers=centers))

    def _respond(self, method: str, X: Any) -> np.ndarray:
        """The result of `predict` or `decision_function`, in batches so that memory stays flat."""
        check_is_fitted(self)
        if hasattr(self, "n_features_in_"):
            dtype = self.fitted_.coef.dtype
            X = validate_data(self, X, reset=False, accept_sparse="csr", dtype=dtype)
        else:
            X = as_objects(X)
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
    def coef_(self) -> Any:
        """The weights of the features, for a linear kernel, with a row for each pair of classes."""
        check_is_fitted(self)
        if not isinstance(self._kernel, Linear):
            raise AttributeError("coef_ is only available when using a linear kernel.")
        by_pair = np.atleast_2d(self.fitted_.coef.T)
        if sparse.issparse(self.dual_coef_):
            coef = _as_configured(sparse.csr_array(by_pair) @ self._centers)
            coef.sort_indices()
            values = coef.data
        else:
            values = coef = safe_sparse_dot(by_pair, self._centers)
        values.flags.writeable = False  # It is computed on request, so a change would be lost.
        return coef


def _as_configured(matrix: Any) -> Any:
    """In the kind of CSR container that scikit-learn is set to return."""
    is_array = get_config()["sparse_interface"] == "sparray"
    return sparse.csr_array(matrix) if is_array else sparse.csr_matrix(matrix)


def _without_negatives(sample_weight: Any) -> Any:
    """As in LIBSVM, a negative weight leaves its row out."""
    if sample_weight is None:
        return None
    weight = np.asarray(as_numbers(sample_weight, "sample_weight"))
    if not (weight > 0).any():
        raise ValueError("Invalid input - all samples have zero or negative weights.")
    if (weight < 0).any():
        warnings.warn("Rows with a negative sample_weight are left out of the fit.", stacklevel=4)
    return np.maximum(weight, 0)
