"""Estimators that read `kernel` as scikit-learn's `pairwise_kernels` does, and fit an expansion."""

from typing import Any

import jax
import numpy as np
from sklearn.metrics.pairwise import kernel_metrics, pairwise_kernels
from sklearn.utils import gen_batches
from sklearn.utils.validation import validate_data

from jaxkern.estimators.base import KernelEstimator, dense
from jaxkern.hardware import block_rows, memory_limit, require_memory
from jaxkern.kernels import Kernel, Precomputed
from jaxkern.models import CG, Expansion, Nystrom
from jaxkern.models.expansion import kernel_sum
from jaxkern.status import KernelOverflowError


class PairwiseEstimator(KernelEstimator):
    """A callable `kernel` takes two rows, and gets `kernel_params`."""

    kernel_params: Any
    solver: Any

    def _default_gamma(self, X: Any) -> float:
        return 1.0 if self.kernel == "chi2" and self.gamma is None else super()._default_gamma(X)

    def _needs_matrix(self, X: Any) -> bool:
        """Whether the kernel matrix is built outside the core, which takes only dense rows."""
        is_named = isinstance(self.kernel, str) and np.ndim(self.gamma) == 0
        is_sparse = not isinstance(X, np.ndarray) and not isinstance(self.solver, CG | Nystrom)
        return not self._is_native() or (
            is_named and is_sparse and _stored_bytes(X) <= memory_limit()
        )

    def _kernel_and_rows(self, X: Any, *, stored: bool) -> tuple[Kernel, np.ndarray]:
        if not stored:
            return self._native_kernel(X), dense(X)
        if isinstance(self.solver, Nystrom):
            raise ValueError(f"Nystrom needs a named or a jaxkern kernel, not {self.kernel!r}.")
        rows = X.shape[0]
        require_memory(_stored_bytes(X), f"The kernel matrix of {rows:,} rows", "Use fewer rows.")
        return Precomputed(self._matrix(X, X)), Precomputed.rows(rows, X.dtype)

    def _matrix(self, X: Any, Z: Any) -> np.ndarray:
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

    def _keep(self, X: Any, fit: Expansion) -> None:
        """Remember what `_expand` needs of a core fit, but no stored matrix."""
        is_stored = self._needs_matrix(X)
        self.X_fit_ = X.copy() if is_stored else fit.centers
        self._kernel = None if is_stored else fit.kernel
        self._accuracy = fit.info, fit.cancellation  # Saved files hold this pair.

    def _expand(self, X: Any, coef: np.ndarray, intercept: Any) -> np.ndarray:
        """``kernel(X, X_fit_) @ coef + intercept``."""
        X = validate_data(self, X, reset=False, accept_sparse="csr", dtype=coef.dtype)
        if not coef.size:
            return np.empty((X.shape[0], 0), coef.dtype)
        if self._kernel is None:
            batches = gen_batches(X.shape[0], 8 * block_rows(len(coef)))
            sums = [self._matrix(X[batch], self.X_fit_) @ coef for batch in batches]
            return np.asarray(np.concatenate(sums) + intercept)
        terms = dense(self.X_fit_), coef, intercept, self._accuracy[1]
        with jax.enable_x64(True):
            return np.asarray(kernel_sum(self._kernel, *terms, dense(X)))


def _stored_bytes(X: Any) -> float:
    """What a fit on a stored matrix needs, with its copy on the device and its factor."""
    return float(2.6 * X.shape[0] ** 2 * X.dtype.itemsize)
