"""`KernelRidgeCV`, the preset for the best regression model in one line."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxkern.boundary import float64_scope
from jaxkern.estimators.base import NAMED_KERNELS, HoldsKernel, dense, held
from jaxkern.estimators.driver import options_of, resolve_splits
from jaxkern.estimators.ridge import KernelRidge
from jaxkern.estimators.scoring import ScaledError
from jaxkern.inputs import as_dataset
from jaxkern.kernels import RBF, Kernel, Matern
from jaxkern.kernels.distances import typical_gamma
from jaxkern.models import Expansion, Ridge
from jaxkern.models.conformal import Conformal
from jaxkern.params import hyperparameters
from jaxkern.runtime.hardware import working_dtype
from jaxkern.selection.options import Options
from jaxkern.selection.space import Observations
from jaxkern.selection.tuning import tune_quietly


class KernelRidgeCV(MultiOutputMixin, RegressorMixin, HoldsKernel):
    """Kernel ridge that tunes itself, whatever the units of X and y.

    It fits an intercept, chooses among kernels, and tunes alpha and a width for each feature.

    Args:
        kernel: A jaxkern kernel, one of scikit-learn's names, or a list of candidates. By default
            the RBF and the three Matérn kernels.
        cv: As in scikit-learn. By default exact leave-one-out, or five folds with `groups`.
        max_steps, tol, max_rows, progress, dtype: As in `jaxkern.tune`.
        random_state: The seed of the subsamples that the search starts on.

    Attributes:
        kernel_: The chosen kernel. Its `gamma` has one value for each feature, in X's units.
        alpha_: The chosen ridge λ.
        best_score_: The held-out R², which is optimistic, since it was maximised.
        best_estimator_: The fitted `KernelRidge`, whose `dual_coef_` and `intercept_` are here too.
        n_rows_searched_: The rows behind that score, which `max_rows` limits.
        conformal_: The calibration behind `predict_interval`.
        history_: As in `jaxkern.tune`.

    Example:
        >>> model = KernelRidgeCV(kernel=[jk.RBF(), jk.Laplacian()]).fit(X, y)
        >>> model.kernel_, model.best_score_
    """

    # With metadata routing on, an outer search then hands its groups on without being asked.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def __init__(
        self,
        *,
        kernel: Any = None,
        cv: Any = None,
        max_steps: int = Options.max_steps,
        tol: float = Options.tol,
        max_rows: int | None = None,
        random_state: int = 0,
        progress: bool | None = None,
        dtype: Any = None,
    ) -> None:
        self.kernel = kernel
        self.cv = cv
        self.max_steps = max_steps
        self.tol = tol
        self.max_rows = max_rows
        self.random_state = random_state
        self.progress = progress
        self.dtype = dtype

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Tune, then fit all rows. Rows with one label in `groups` are held out together."""
        dtype = working_dtype(self.dtype)
        X, y = validate_data(self, X, y, dtype=dtype, multi_output=True, y_numeric=True)
        X, y, weight = as_dataset(X, dense(y).astype(dtype), sample_weight)
        kernels = self._located(self._candidates(Observations.of(X, y, weight).X))
        models = [Ridge(kernel, fit_intercept=True) for kernel in kernels]
        result, search = tune_quietly(
            models,
            (X, y, weight),
            options_of(self, ard=any(map(_has_widths, kernels))),
            max_rows=self.max_rows,
            dtype=dtype,
            cv=resolve_splits(self, self.cv, X, y, groups=groups),
            loss=ScaledError.relative(y, weight),
        )
        if search.hit_step_limit:
            warnings.warn(result.message, ConvergenceWarning, stacklevel=2)
        self.kernel_, self.alpha_ = result.model.kernel, float(result.model.alpha)
        self.best_score_, self.history_ = 1 - result.loss, result.history
        self.n_rows_searched_ = result.rows or len(X)
        with float64_scope():
            held_out = search.problem.held_out(search.best.predictions)
            self.conformal_ = Conformal.of(self.kernel_, *held_out)

        best = KernelRidge(self.alpha_, kernel=self.kernel_, fit_intercept=True, dtype=self.dtype)
        best.n_features_in_ = self.n_features_in_
        best._hold(X, result.fitted, stored=False)
        self.best_estimator_ = best
        self.dual_coef_, self.intercept_ = best.dual_coef_, best.intercept_
        return self

    def _candidates(self, X: np.ndarray) -> list[Kernel]:
        if self.kernel is None:
            gamma = typical_gamma(X, centred=True, ard=True)
            return [RBF(gamma), *(Matern(nu=nu, gamma=gamma) for nu in (2.5, 1.5, 0.5))]
        given = self.kernel if isinstance(self.kernel, list | tuple) else [self.kernel]
        kernels = [
            NAMED_KERNELS[one][0]() if isinstance(one, str) and one in NAMED_KERNELS else one
            for one in given
        ]
        if not (kernels and all(isinstance(one, Kernel) for one in kernels)):
            raise ValueError(
                f"kernel must be a jaxkern kernel, one of {list(NAMED_KERNELS)}, or a list of "
                f"those, not {self.kernel!r}."
            )
        return kernels

    @property
    def fitted_(self) -> Expansion:
        """The core fit, whose predictions JAX can differentiate."""
        return held(self, self.best_estimator_.fitted_)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets of each row of X."""
        X = self._queries(X)
        return self.best_estimator_.predict(X)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Conformal intervals from the held-out residuals, wider where the error is larger.

        They cover about this share of new rows that are like the training rows, or with `groups`
        of rows from new groups. That holds on average, and not for each region of X.

        Args:
            coverage: The share of targets that should fall inside. With fewer than
                `coverage / (1 - coverage)` training rows, the intervals are infinite.

        Returns:
            (low, high) on a last axis, for each row and target.

        Example:
            >>> low, high = KernelRidgeCV().fit(X, y).predict_interval(X_new, coverage=0.95).T
        """
        X = self._queries(X)
        if not hasattr(self, "conformal_"):
            raise ValueError("This model was saved without its held-out residuals. Fit it again.")
        centres = self.best_estimator_.predict(X)
        with float64_scope():
            reach = self.conformal_.half_widths(X, coverage).reshape(centres.shape)
        return np.stack([centres - reach, centres + reach], -1)

    def _queries(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, dtype=self.dual_coef_.dtype)  # type: ignore[no-any-return]


def _has_widths(kernel: Kernel) -> bool:
    return any(found.per_feature for found in hyperparameters(kernel).values())
