"""Estimators that read `kernel` as scikit-learn's `pairwise_kernels` does, and fit an expansion."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
from sklearn.metrics.pairwise import kernel_metrics, pairwise_kernels
from sklearn.utils import gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxkern.boundary import float64_scope
from jaxkern.estimators.base import KernelEstimator, dense, held
from jaxkern.estimators.sparse import is_wide_and_sparse, on_both
from jaxkern.kernels import Kernel, Precomputed
from jaxkern.runtime.hardware import block_rows, memory_limit, require_memory
from jaxkern.solvers import as_solver
from jaxkern.status import KernelOverflowError


class PairwiseEstimator(KernelEstimator):
    """A callable `kernel` takes two rows, and gets `kernel_params`."""

    kernel_params: Any
    solver: Any
    fitted_: Any

    _model_hyperparameters: ClassVar[tuple[str, ...]] = ()

    def _default_gamma(self, X: Any) -> float:
        return 1.0 if self.kernel == "chi2" and self.gamma is None else super()._default_gamma(X)

    def _needs_matrix(self, X: Any) -> bool:
        """Whether the kernel matrix is built outside the core, which takes only dense rows."""
        is_named = isinstance(self.kernel, str) and np.ndim(self.gamma) == 0
        is_sparse = is_wide_and_sparse(X) and as_solver(self.solver).is_dense
        return not self._is_native() or (
            is_named and is_sparse and _stored_bytes(X) <= memory_limit()
        )

    def _kernel_and_rows(self, X: Any, *, stored: bool) -> tuple[Kernel, np.ndarray]:
        if not stored:
            return self._native_kernel(X), dense(X)
        if not as_solver(self.solver).is_exact:
            raise ValueError(f"Nystrom needs a named or a jaxkern kernel, not {self.kernel!r}.")
        rows = X.shape[0]
        require_memory(_stored_bytes(X), f"The kernel matrix of {rows:,} rows", "Use fewer rows.")
        return Precomputed(self._training_matrix(X)), Precomputed.rows(rows, X.dtype)

    def _training_matrix(self, X: Any) -> np.ndarray:
        return self._matrix(X, X)

    def _matrix(self, X: Any, Z: Any) -> np.ndarray:
        if self.kernel == "rbf":  # scikit-learn's distances would lose a large column's neighbours.
            kernel, rows, columns = on_both(self._native_kernel(Z), X, Z)
            return np.asarray(kernel(rows, columns))
        if callable(self.kernel):
            params = self.kernel_params or {}
        elif self.kernel in (names := [*kernel_metrics(), "precomputed"]):
            params = {"gamma": self.gamma, "degree": self.degree, "coef0": self.coef0}
        else:
            raise ValueError(f"kernel must be a kernel or one of {names}, not {self.kernel!r}.")
        matrix = dense(pairwise_kernels(X, Z, self.kernel, filter_params=True, **params))
        if not np.isfinite(matrix).all():
            raise KernelOverflowError.of(self.kernel, X.dtype)
        return matrix

    def _keep(self, X: Any, fit: Any, *, stored: bool, shifted: bool = False) -> None:
        """Remember a core fit to X, but no stored matrix.

        Args:
            shifted: Whether the fit's centres may be other points than rows of X.
        """
        self.fitted_ = held(
            self, dataclasses.replace(fit, kernel=None, centers=None) if stored else fit
        )
        holds_rows = isinstance(X, np.ndarray) and not (stored or shifted)
        is_low_rank = not as_solver(self.solver).is_exact
        self.X_fit_ = fit.centers if holds_rows or is_low_rank else X.copy()

    def _expand(self, X: Any) -> np.ndarray:
        """The fit's values on the rows of X."""
        check_is_fitted(self)
        fit = self.fitted_
        X = validate_data(self, X, reset=False, accept_sparse="csr", dtype=fit.coef.dtype)
        if not fit.coef.size:
            return np.empty((X.shape[0], 0), fit.coef.dtype)
        if fit.kernel is None:
            batches = gen_batches(X.shape[0], 8 * block_rows(len(fit.coef)))
            sums = [self._matrix(X[batch], self.X_fit_) @ fit.coef for batch in batches]
            return np.asarray(np.concatenate(sums) + fit.intercept)
        with float64_scope():
            # Equinox takes a quarter of a small prediction's time to bind a method.
            return np.asarray(type(fit).evaluate(fit, dense(X)))

    def _fitted_kernel(self) -> Kernel | None:
        return self.fitted_.kernel if hasattr(self, "fitted_") else None


def _stored_bytes(X: Any) -> float:
    """What a fit on a stored matrix needs, with its copy on the device and its factor."""
    return float(2.6 * X.shape[0] ** 2 * X.dtype.itemsize)
