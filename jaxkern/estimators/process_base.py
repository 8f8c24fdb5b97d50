"""What the Gaussian process estimators share: their kernels, likelihood and tuning."""

import abc
import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import kernels as theirs
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxkern.boundary import float64_scope
from jaxkern.estimators.base import HoldsKernel
from jaxkern.estimators.objects import are_objects, as_objects
from jaxkern.estimators.translation import (
    core_names,
    free_bounds,
    hosted,
    reached_bounds,
    translate,
    with_a_length_per_feature,
)
from jaxkern.kernels import Kernel, Precomputed
from jaxkern.params import hyperparameters
from jaxkern.runtime.hardware import working_dtype
from jaxkern.selection.objectives import Marginal
from jaxkern.selection.options import Options
from jaxkern.selection.problem import Problem
from jaxkern.selection.search import Search

# Likelihoods have long, flat ridges, so the search goes on until a step promises this little.
_TOLERANCE, _MOST_STEPS = 1e-4, 500


class ProcessEstimator(HoldsKernel, abc.ABC):
    """An estimator that tunes one of scikit-learn's kernels, or of jaxkern's, by a likelihood."""

    optimizer: Any
    n_restarts_optimizer: int
    random_state: Any
    ard: bool
    dtype: Any

    X_train_: np.ndarray
    y_train_: np.ndarray
    kernel_: Any
    fitted_: Any
    log_marginal_likelihood_value_: float

    @abc.abstractmethod
    def _default_kernel(self) -> theirs.Kernel:
        """What `kernel=None` stands for."""

    @abc.abstractmethod
    def _model(self, kernel: Any) -> Any:
        """The core model on a kernel of either kind."""

    @abc.abstractmethod
    def _tune_own_kernel(self) -> None:
        """Tune a jaxkern `kernel_`, and what the model has beside it."""

    def log_marginal_likelihood(
        self, theta: Any = None, eval_gradient: bool = False, clone_kernel: bool = True
    ) -> Any:
        """At the fitted kernel, or at the log hyperparameters `theta` of a scikit-learn kernel.

        Args:
            clone_kernel: If false, `kernel_` takes on `theta`, while the fit stays as it is.
        """
        check_is_fitted(self, "X_train_")
        if theta is None:
            if eval_gradient:
                raise ValueError("Gradient can only be evaluated for theta!=None")
            return self.log_marginal_likelihood_value_
        kernel = self._with_theta().clone_with_theta(np.asarray(theta, float))
        if not clone_kernel:
            self.kernel_.theta = kernel.theta
        if not eval_gradient:
            return self._likelihood(kernel)
        model = self._model(kernel)
        names = core_names(kernel, model.kernel)
        values = {name: hyperparameters(model)[name].value for name in names}
        with float64_scope():
            loss, _, slopes, *_ = self._objective(model).evaluate(model, values)
        if not np.isfinite(loss):
            return -np.inf, np.zeros(len(theta))
        with float64_scope():
            found = slopes()
        return negated(loss), -np.hstack([[], *(found[name] * values[name] for name in names)])

    def _takes_objects(self, X: Any) -> bool:
        return not getattr(self.kernel, "requires_vector_input", True) and are_objects(X)

    def _holds_objects(self) -> bool:
        return hasattr(self, "X_train_") and self.X_train_.dtype == object

    def _rows(self) -> np.ndarray:
        """What the core is fitted to: the training rows, or the numbers of the objects."""
        X = self.X_train_
        return Precomputed.rows(len(X), working_dtype(self.dtype)) if self._holds_objects() else X

    def _dataset(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows, targets and weights of the likelihood."""
        X = self._rows()
        return X, self.y_train_, np.ones_like(X[:, 0])

    def _tolerance(self) -> float:
        return _TOLERANCE

    def _translated(self, kernel: Any) -> Kernel:
        if isinstance(kernel, Kernel):
            return kernel
        return hosted(kernel, self.X_train_) if self._holds_objects() else translate(kernel)

    def _kernel_and_queries(self, X: Any) -> tuple[Kernel, np.ndarray]:
        """The fitted or prior kernel, and X as it takes it. New objects follow the known ones."""
        dtype, is_fitted = working_dtype(self.dtype), hasattr(self, "fitted_")
        if self._holds_objects():
            both = np.concatenate([self.X_train_, as_objects(X)])
            numbers = Precomputed.rows(len(both), dtype)
            return hosted(self.kernel_, both), numbers[len(self.X_train_) :]
        if not is_fitted and self._takes_objects(X):
            return hosted(self.kernel, as_objects(X)), Precomputed.rows(len(X), dtype)
        kernel = self.fitted_.kernel if is_fitted else self._model(self._prior_kernel()).kernel
        return kernel, validate_data(self, X, reset=False, dtype=dtype)

    def _prior_kernel(self) -> Any:
        if not isinstance(self.kernel, theirs.Kernel | Kernel | None):
            raise TypeError(
                f"kernel must be a scikit-learn or jaxkern kernel, not {self.kernel!r}."
            )
        return self._default_kernel() if self.kernel is None else self.kernel

    def _current_kernel(self, X: Any = None) -> Kernel:
        kernel = getattr(self, "kernel_", self._prior_kernel())
        kernel = kernel if isinstance(kernel, Kernel) else translate(kernel)
        return kernel if getattr(self, "amplitude_", 1) == 1 else self.amplitude_ * kernel

    def _with_theta(self) -> theirs.Kernel:
        if isinstance(self.kernel_, Kernel):
            raise TypeError(
                "theta, restarts and a callable optimizer need one of scikit-learn's kernels. "
                "For a jaxkern kernel, use jaxkern.marginal_loss and jaxkern.tune."
            )
        return self.kernel_

    def _objective(self, model: Any) -> Marginal:
        return Marginal.of(model, *self._dataset())

    def _likelihood(self, kernel: Any) -> float:
        model = self._model(kernel)
        with float64_scope():
            return negated(self._objective(model).measure(model)[0])

    def _tune(self) -> None:
        if not (callable(self.optimizer) or self.optimizer == "fmin_l_bfgs_b"):
            raise ValueError(f"Unknown optimizer {self.optimizer!r}.")
        needs_theta = self.n_restarts_optimizer or callable(self.optimizer)
        if needs_theta or not isinstance(self.kernel_, Kernel):
            self.kernel_ = self._tuned_theta()
            for message in reached_bounds(self.kernel_):
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
        else:
            self._tune_own_kernel()

    def _tuned_theta(self) -> theirs.Kernel:
        kernel, rng = self._with_theta(), check_random_state(self.random_state)
        if self.ard:
            kernel = with_a_length_per_feature(kernel, self._rows().shape[1])
        if not kernel.n_dims:
            return kernel
        if self.n_restarts_optimizer and not np.isfinite(kernel.bounds).all():
            raise ValueError("n_restarts_optimizer requires that all bounds are finite.")
        restarts = [rng.uniform(*kernel.bounds.T) for _ in range(self.n_restarts_optimizer)]
        if callable(self.optimizer):

            def loss(theta: np.ndarray, eval_gradient: bool = True) -> Any:
                found = self.log_marginal_likelihood(theta, eval_gradient)
                return (-found[0], -found[1]) if eval_gradient else -found

            ends = [
                self.optimizer(loss, at, bounds=kernel.bounds) for at in [kernel.theta, *restarts]
            ]
            return kernel.clone_with_theta(min(ends, key=lambda end: end[1])[0])
        limits = [tuple(map(np.squeeze, pairs.T)) for pairs in free_bounds(kernel).values()]
        model = self._model(kernel)
        bounds = dict(zip(core_names(kernel, model.kernel), limits, strict=True))
        fixed = [name for name in hyperparameters(model) if name not in bounds]
        starts = [kernel, *map(kernel.clone_with_theta, restarts)]
        best = hyperparameters(self._search(starts, bounds, fixed))
        return kernel.clone_with_theta(np.log(np.hstack([best[name].value for name in bounds])))

    def _search(
        self, kernels: list[Any], bounds: dict[str, Any], fixed: list[str], ard: bool = False
    ) -> Any:
        models = [self._model(kernel) for kernel in kernels]
        problem = Problem(models[0], *self._dataset(), None, is_marginal=True)
        options = Options(
            ard=ard,
            fixed=fixed,
            bounds=bounds,
            max_steps=_MOST_STEPS,
            tol=self._tolerance(),
            penalises_spread=ard,
        )
        with float64_scope():
            search = Search(models, problem, options).run()
        if not search.converged:
            warnings.warn(search.message, ConvergenceWarning, stacklevel=5)
        return search.best.model


def negated(loss: Any) -> float:
    """As in scikit-learn, a likelihood that cannot be computed is zero."""
    return -np.float64(loss if np.isfinite(loss) else np.inf)
