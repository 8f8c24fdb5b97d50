"""Kernel ridge regression, with given or with tuned hyperparameters."""

import warnings
from typing import Any, Self

import jax
import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics.pairwise import kernel_metrics, pairwise_kernels
from sklearn.utils import gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxkern.estimators.base import KernelEstimator, dense
from jaxkern.estimators.driver import resolve_splits, run_search
from jaxkern.estimators.scoring import ScaledError
from jaxkern.hardware import block_rows, require_memory, working_dtype
from jaxkern.inputs import as_dataset
from jaxkern.kernels import RBF, Kernel, Matern, Precomputed
from jaxkern.kernels.distances import typical_gamma
from jaxkern.models import Cholesky, Expansion, Ridge
from jaxkern.precision import on_host
from jaxkern.selection.folds import distinct_rows
from jaxkern.selection.problem import Problem
from jaxkern.selection.search import Options
from jaxkern.status import KernelOverflowError, SolveError


class KernelRidge(MultiOutputMixin, RegressorMixin, KernelEstimator):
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
        dual_coef_: The coefficient of each training row.
        intercept_: The constant, zero unless it is fitted.
        X_fit_: The training rows.
    """

    _model_hyperparameters = ("alpha",)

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
        solver: Cholesky | None = None,
        dtype: Any = None,
    ) -> None:
        self.alpha = alpha
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.dtype = dtype

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. A singular system warns, and gets its least-squares solution."""
        X, y = self._validate(X, y)
        alphas, Y = np.asarray(self.alpha).ravel(), y.reshape(len(y), -1)
        if len(alphas) not in (1, Y.shape[1]):
            raise ValueError(f"alpha has {len(alphas)} values, but y has {Y.shape[1]} targets.")
        kernel, rows = self._kernel_and_rows(X, stored=self._needs_matrix(X))
        coef, intercept, fits = np.empty_like(Y), np.empty_like(Y[0]), []
        for alpha in dict.fromkeys(alphas.tolist()):
            model = Ridge(kernel, alpha, self.fit_intercept, self.solver)
            targets = slice(None) if len(alphas) == 1 else alphas == alpha
            fits.append(fit := _fit(model, rows, Y[:, targets], sample_weight))
            coef[:, targets], intercept[targets] = fit.coef, fit.intercept
        self.dual_coef_ = coef.reshape(y.shape)
        self.intercept_ = intercept.reshape(y.shape[1:])[()]
        self.X_fit_ = X.copy()
        self._kernel = None if self._needs_matrix(X) else kernel
        self._accuracy = max(((f.info, f.cancellation) for f in fits), key=lambda pair: pair[1])
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets of each row of X."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, accept_sparse="csr", dtype=self.dual_coef_.dtype)
        if self._kernel is None:
            batches = gen_batches(X.shape[0], 8 * block_rows(len(self.dual_coef_)))
            sums = [self._matrix(X[batch], self.X_fit_) @ self.dual_coef_ for batch in batches]
            return np.asarray(np.concatenate(sums) + self.intercept_)
        terms = dense(self.X_fit_), self.dual_coef_, self.intercept_
        with jax.enable_x64(True):
            return np.asarray(Expansion(self._kernel, *terms, *self._accuracy).evaluate(dense(X)))

    def _validate(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        dtype = working_dtype(self.dtype)
        X, y = validate_data(
            self, X, y, accept_sparse="csr", dtype=dtype, multi_output=True, y_numeric=True
        )
        return X, dense(y).astype(dtype)

    def _core(self, X: Any) -> tuple[Ridge, np.ndarray]:
        if np.size(self.alpha) != 1:
            raise ValueError("A search tunes one alpha for all targets, but alpha is a vector.")
        kernel, rows = self._kernel_and_rows(X, stored=not self._is_native())
        return Ridge(kernel, np.ravel(self.alpha)[0], self.fit_intercept, self.solver), rows

    def _needs_matrix(self, X: Any) -> bool:
        """Whether the kernel matrix is built outside the core, which takes only dense rows."""
        is_named = isinstance(self.kernel, str) and np.ndim(self.gamma) == 0
        return not self._is_native() or (is_named and not isinstance(X, np.ndarray))

    def _kernel_and_rows(self, X: Any, *, stored: bool) -> tuple[Kernel, np.ndarray]:
        if not stored:
            return self._native_kernel(X), dense(X)
        rows = X.shape[0]
        work = f"The kernel matrix of {rows:,} rows"
        require_memory(2.6 * rows**2 * X.dtype.itemsize, work, "Fit a subset of the rows.")
        return Precomputed(self._matrix(X, X)), Precomputed.rows(rows, X.dtype)

    def _matrix(self, X: Any, Z: Any) -> np.ndarray:
        if callable(self.kernel):
            params = self.kernel_params or {}
        elif self.kernel in (names := [*kernel_metrics(), "precomputed"]):
            params = {"gamma": self.gamma, "degree": self.degree, "coef0": self.coef0}
            if self.kernel == "chi2" and self.gamma is None:
                del params["gamma"]
        else:
            raise ValueError(f"kernel must be a kernel or one of {names}, not {self.kernel!r}.")
        matrix = dense(pairwise_kernels(X, Z, self.kernel, filter_params=True, **params))
        if not np.isfinite(matrix).all():
            raise KernelOverflowError.of(self.kernel, X.dtype)
        return matrix


def _fit(model: Ridge, X: np.ndarray, y: np.ndarray, sample_weight: Any) -> Expansion:
    try:
        return on_host(model.fit(X, y, sample_weight))
    except KernelOverflowError:
        raise
    except SolveError as error:
        warnings.warn(f"{error} Using the least-squares solution.", LinAlgWarning, stacklevel=3)
        return on_host(model.fit_least_squares(X, y, sample_weight))


class KernelRidgeCV(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Kernel ridge that tunes itself, whatever the units of X and y.

    It fits an intercept, chooses among the RBF and the three Matérn kernels, and tunes alpha
    and a width for each feature.

    Args:
        cv: As in scikit-learn. By default exact leave-one-out, or five folds with `groups`.
        max_steps, tol, progress, dtype: As in `jaxkern.tune`.
        random_state: The seed of the subsamples that the search starts on.

    Attributes:
        kernel_: The chosen kernel. Its `gamma` has one value for each feature, in X's units.
        alpha_: The chosen ridge λ.
        best_score_: The held-out R², which is optimistic, since it was maximised.
        best_estimator_: The fitted `KernelRidge`, whose `dual_coef_` and `intercept_` are here too.
        history_: As in `jaxkern.tune`.
    """

    def __init__(
        self,
        *,
        cv: Any = None,
        max_steps: int = Options.max_steps,
        tol: float = Options.tol,
        random_state: int = 0,
        progress: bool | None = None,
        dtype: Any = None,
    ) -> None:
        self.cv = cv
        self.max_steps = max_steps
        self.tol = tol
        self.random_state = random_state
        self.progress = progress
        self.dtype = dtype

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Tune, then fit all rows. Rows with one label in `groups` are held out together."""
        dtype = working_dtype(self.dtype)
        X, y = validate_data(self, X, y, dtype=dtype, multi_output=True, y_numeric=True)
        X, y, weight = as_dataset(X, dense(y).astype(dtype), sample_weight)
        gamma = typical_gamma(distinct_rows(X[weight > 0]), centred=True, ard=True)
        kernels = [RBF(gamma), *(Matern(nu=nu, gamma=gamma) for nu in (2.5, 1.5, 0.5))]
        models = [Ridge(kernel, fit_intercept=True) for kernel in kernels]
        splits = resolve_splits(self.cv, X, y, groups, classifier=False)
        loss = ScaledError.relative(y, weight)
        problem = Problem.of(models, (X, y, weight), cv=splits, loss=loss)
        search = run_search(self, models, problem, ard=True)

        self.kernel_, self.alpha_ = search.best.model.kernel, float(search.best.model.alpha)
        self.best_score_, self.history_ = 1 - search.best.loss, search.history
        best = KernelRidge(self.alpha_, kernel=self.kernel_, fit_intercept=True, dtype=self.dtype)
        self.best_estimator_ = best.fit(X, y, weight)
        self.dual_coef_, self.intercept_ = best.dual_coef_, best.intercept_
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets of each row of X."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=self.dual_coef_.dtype)
        return self.best_estimator_.predict(X)
