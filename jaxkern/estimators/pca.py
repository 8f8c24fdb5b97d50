"""`KernelPCA`, with scikit-learn's interface."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from jaxkern.estimators.base import dense
from jaxkern.estimators.pairwise import PairwiseEstimator
from jaxkern.estimators.ridge import KernelRidge
from jaxkern.kernels import Linear
from jaxkern.models import PCA, Nystrom
from jaxkern.runtime.hardware import working_dtype
from jaxkern.runtime.precision import on_host


class KernelPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, PairwiseEstimator):
    """Kernel principal component analysis, with the parameters of scikit-learn's `KernelPCA`.

    One eigensolver serves every size, to full accuracy. So `eigen_solver`, `tol`, `max_iter`,
    `iterated_power`, `random_state`, `copy_X` and `n_jobs` are accepted, and change nothing.

    Args:
        solver: None for the exact components, or `jaxkern.Nystrom(n_centers)`.
        dtype: `"float64"`, the default except on a TPU, or `"float32"`.

    Attributes:
        fitted_: The core fit, whose `transform` JAX can differentiate.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: Any = "linear",
        gamma: Any = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        fit_inverse_transform: bool = False,
        eigen_solver: str = "auto",
        tol: float = 0,
        max_iter: int | None = None,
        iterated_power: Any = "auto",
        remove_zero_eig: bool = False,
        random_state: Any = None,
        copy_X: bool = True,
        n_jobs: int | None = None,
        solver: Nystrom | None = None,
        dtype: Any = None,
    ) -> None:
        self._remember(locals())

    n_components: int | None
    alpha: float
    fit_inverse_transform: bool
    remove_zero_eig: bool

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of the rows of X."""
        if self.fit_inverse_transform and self.kernel == "precomputed":
            raise ValueError("Cannot fit_inverse_transform with a precomputed kernel.")
        rows = validate_data(self, X, accept_sparse="csr", dtype=working_dtype(self.dtype))
        stored = self._needs_matrix(rows)
        kernel, numbers = self._kernel_and_rows(rows, stored=stored)
        count = len(numbers) if self.n_components is None else self.n_components
        fit = on_host(PCA(kernel, count, self.solver).fit(numbers))
        kept = (fit.eigenvalues > 0) | (not self.remove_zero_eig and self.n_components is not None)
        self._keep(rows, fit.keeping(kept), stored=stored, shifted=isinstance(kernel, Linear))
        self.eigenvalues_, self.eigenvectors_ = self.fitted_.eigenvalues, self.fitted_.eigenvectors
        self.gamma_ = self._default_gamma(rows) if self.gamma is None else self.gamma
        if self.fit_inverse_transform:
            shared = {
                name: getattr(self, name)
                for name in KernelRidge().get_params()
                if name != "fit_intercept"
            }
            # The user's own centres are rows of X, and not scores.
            shared |= {
                "gamma": self.gamma_,
                "solver": self.solver and Nystrom(self.solver.n_centers),
            }
            self._inverse = KernelRidge(**shared).fit(self._training_scores(X), dense(rows))
            self.dual_coef_, self.X_transformed_fit_ = (
                self._inverse.dual_coef_,
                self._inverse.X_fit_,
            )
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and give the scores of the same rows."""
        return self._like(X, self.fit(X)._training_scores(X))

    def transform(self, X: Any) -> np.ndarray:
        """The score of each row of X on each component."""
        return self._like(X, self._expand(X))

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Rows that have about these scores, from a kernel ridge fit with `alpha`."""
        if not (self.fit_inverse_transform and hasattr(self, "_inverse")):
            raise NotFittedError("inverse_transform needs a fit with fit_inverse_transform=True.")
        return self._like(X, self._inverse.predict(np.asarray(X)))

    def _training_scores(self, X: Any) -> np.ndarray:
        if self.solver is not None:
            return self._expand(X)
        return np.asarray(self.eigenvectors_ * np.sqrt(self.eigenvalues_))

    @staticmethod
    def _like(X: Any, values: np.ndarray) -> np.ndarray:
        """As in scikit-learn, float32 stays float32."""
        return values.astype(np.float32) if getattr(X, "dtype", None) == np.float32 else values

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)
