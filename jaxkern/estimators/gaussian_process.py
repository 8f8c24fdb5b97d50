"""`GaussianProcessRegressor`, with scikit-learn's interface."""

import dataclasses
import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import kernels as theirs
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxkern.boundary import float64_scope
from jaxkern.estimators.base import HoldsKernel, held
from jaxkern.estimators.objects import are_objects, as_objects, validate_objects
from jaxkern.estimators.translation import (
    core_names,
    free_bounds,
    hosted,
    reached_bounds,
    translate,
    with_a_length_per_feature,
)
from jaxkern.kernels import Kernel, Precomputed
from jaxkern.kernels.base import target_variance
from jaxkern.kernels.white import White, white_noise
from jaxkern.models import Cholesky
from jaxkern.models.white_process import WhiteProcess
from jaxkern.params import hyperparameters
from jaxkern.runtime.hardware import working_dtype
from jaxkern.runtime.precision import on_host
from jaxkern.selection.objectives import Marginal
from jaxkern.selection.problem import Problem
from jaxkern.selection.search import Options, Search
from jaxkern.status import SolveError

# Likelihoods have long, flat ridges, so the search goes on until a step promises this little.
_TOLERANCE, _MOST_STEPS = 1e-4, 500
# On fewer rows, steps are so cheap that it goes on to the precision that scikit-learn reaches.
_FINE_TOLERANCE, _FEW_ROWS = 1e-9, 50


class GaussianProcessRegressor(MultiOutputMixin, RegressorMixin, HoldsKernel):
    """Gaussian process regression, with the parameters and fitted attributes of scikit-learn's.

    Args:
        kernel: One of scikit-learn's kernels, with its bounds, or a jaxkern kernel, whose bounds
            are scaled to the data. A jaxkern kernel is tuned with an amplitude and a noise. If a
            kernel needs no vectors, X may be a list of any objects.
        alpha: The noise variance, one for all rows or one for each. Where the noise is tuned, this
            is its floor.
        ard: Whether to tune a width for each feature.
        optimizer: By default jaxkern's search, from the kernel's values and from ones that suit
            the data. None keeps the kernel, and a callable works as in scikit-learn.
        copy_X_train, n_jobs: Accepted, and change nothing.
        dtype: `"float64"`, the default except on a TPU, or `"float32"`.

    Attributes:
        fitted_: The core fit to `y_train_`, whose predictions JAX can differentiate.
        kernel_: The tuned kernel, of the same form as `kernel`.
        amplitude_: The variance that multiplies a jaxkern kernel, or 1.
        noise_: The noise variance that is tuned beside a jaxkern kernel, or 0. `alpha` adds to it.
        L_: The lower Cholesky factor of the training covariance, assembled on request.
    """

    def __init__(
        self,
        kernel: Any = None,
        *,
        alpha: Any = 1e-10,
        optimizer: Any = "fmin_l_bfgs_b",
        n_restarts_optimizer: int = 0,
        normalize_y: bool = False,
        copy_X_train: bool = True,
        n_targets: int | None = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        ard: bool = False,
        dtype: Any = None,
    ) -> None:
        self._remember(locals())

    alpha: Any
    optimizer: Any
    n_restarts_optimizer: int
    normalize_y: bool
    n_targets: int | None
    random_state: Any
    ard: bool
    dtype: Any

    def fit(self, X: Any, y: Any) -> Self:
        """Tune the kernel by its marginal likelihood, and condition on the data."""
        dtype = working_dtype(self.dtype)
        if self._takes_objects(X):
            X, y = validate_objects(self, self._validate, X, y)
        else:
            X, y = self._validate(X, y)
        if self.n_targets not in (None, y[0].size):
            raise ValueError(
                f"The number of targets seen in `y` is {y[0].size}, not n_targets={self.n_targets}."
            )
        if np.size(self.alpha) not in (1, len(y)):
            raise ValueError(
                "alpha must be a scalar or an array with same number of entries as y, which has "
                f"{len(y)} rows. It has {np.size(self.alpha)}."
            )
        # A deviation that is only the rounding of a constant is none.
        varies = self.normalize_y & (y.std(0) > 10 * np.finfo(dtype).eps * np.abs(y).max(0))
        self._mean, self._scale = self.normalize_y * y.mean(0), np.where(varies, y.std(0), 1)
        self.X_train_, self.y_train_ = X, (y - self._mean) / self._scale
        self.kernel_ = self._located(clone(self._prior_kernel(), safe=False))
        self.amplitude_, self.noise_ = 1.0, 0.0
        try:
            if self.optimizer is not None:
                self._tune()
            model = self._model(self.kernel_)
            fit = on_host(model.fit(self._rows(), self.y_train_))
        except SolveError as error:
            raise np.linalg.LinAlgError(
                f"{error} Here the noise is the parameter alpha."
            ) from error
        self.fitted_ = fit = held(self, fit)
        self.X_train_ = X if self._holds_objects() else fit.centers
        self.alpha_ = fit.coef / self.amplitude_
        with float64_scope():
            self.log_marginal_likelihood_value_ = _negated(model.fitted_loss(fit, self.y_train_))
        return self

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The mean on each row of X, and if asked its deviation or covariance.

        Before `fit`, these are the prior's. A `WhiteKernel` or `noise_` counts in them, and
        `alpha` does not.
        """
        if return_std and return_cov:
            raise RuntimeError("At most one of return_std or return_cov can be requested.")
        kernel, X = self._kernel_and_queries(X)
        is_fitted = hasattr(self, "fitted_")
        with float64_scope():
            if is_fitted:
                fit = self.fitted_
                fit = fit if kernel is fit.kernel else dataclasses.replace(fit, kernel=kernel)
                scale, mean = self._scale, fit.evaluate(X) * self._scale + self._mean
            else:
                scale, mean = np.ones(self.n_targets or 1), np.zeros((len(X), self.n_targets or 1))
            if not (return_std or return_cov):
                return _squeezed(mean, 1)
            white = np.broadcast_to(white_noise(kernel, X), len(X))
        if return_cov:
            spread = np.asarray(fit.covariance(X) if is_fitted else kernel(X)) + np.diag(white)
        else:
            spread = np.asarray(fit.variance(X) if is_fitted else kernel.diag(X)) + white
        spread = _squeezed(np.multiply.outer(spread, scale**2), spread.ndim)
        return _squeezed(mean, 1), spread if return_cov else np.sqrt(spread)

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Draws on the rows of X, with a last axis for the draw."""
        draw = check_random_state(random_state).multivariate_normal
        mean, cov = self.predict(X, return_cov=True)
        targets = zip(mean.reshape(len(mean), -1).T, np.atleast_3d(cov).T, strict=True)
        draws = np.stack([draw(*target, n_samples).T for target in targets], axis=1)
        return draws.reshape(*mean.shape, n_samples)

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
        return _negated(loss), -np.hstack([[], *(found[name] * values[name] for name in names)])

    def __getattr__(self, name: str) -> np.ndarray:
        """`L_` is no property, since a notebook shows an estimator by reading all of those."""
        if name != "L_" or "fitted_" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self.fitted_.cholesky_factor()

    def _validate(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        dtype = working_dtype(self.dtype)
        X, y = validate_data(self, X, y, dtype=dtype, multi_output=True, y_numeric=True)
        return X, y.astype(dtype)

    def _takes_objects(self, X: Any) -> bool:
        return not getattr(self.kernel, "requires_vector_input", True) and are_objects(X)

    def _holds_objects(self) -> bool:
        return hasattr(self, "X_train_") and self.X_train_.dtype == object

    def _rows(self) -> np.ndarray:
        """What the core is fitted to: the training rows, or the numbers of the objects."""
        X = self.X_train_
        return Precomputed.rows(len(X), self.y_train_.dtype) if self._holds_objects() else X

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
        return theirs.ConstantKernel() * theirs.RBF() if self.kernel is None else self.kernel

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

    def _model(self, kernel: Any) -> WhiteProcess:
        if not np.all(np.isfinite(self.alpha) & (np.asarray(self.alpha) >= 0)):
            raise ValueError(f"alpha must be finite and not negative, but is {self.alpha}.")
        if not isinstance(kernel, Kernel):
            kernel = hosted(kernel, self.X_train_) if self._holds_objects() else translate(kernel)
        amplitude, noise = getattr(self, "amplitude_", 1.0), getattr(self, "noise_", 0.0)
        kernel = kernel + White(noise) if noise else kernel
        return WhiteProcess(
            kernel, noise=np.squeeze(self.alpha), amplitude=amplitude, solver=Cholesky()
        )

    def _objective(self, model: WhiteProcess) -> Marginal:
        X = self._rows()
        return Marginal.of(model, X, self.y_train_, np.ones_like(X[:, 0]))

    def _likelihood(self, kernel: Any) -> float:
        model = self._model(kernel)
        with float64_scope():
            return _negated(self._objective(model).measure(model)[0])

    def _tune(self) -> None:
        if not (callable(self.optimizer) or self.optimizer == "fmin_l_bfgs_b"):
            raise ValueError(f"Unknown optimizer {self.optimizer!r}.")
        needs_theta = self.n_restarts_optimizer or callable(self.optimizer)
        if needs_theta or not isinstance(self.kernel_, Kernel):
            self.kernel_ = self._tuned_theta()
            for message in reached_bounds(self.kernel_):
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
            return
        self.amplitude_ = float(np.mean(self.y_train_**2)) or 1.0
        self.noise_ = target_variance(self.y_train_) / 10
        best = self._search([self.kernel_], {}, ["noise", "mean"], self.ard)
        self.kernel_, self.noise_ = best.kernel.k1, float(best.kernel.k2.noise_level)
        self.amplitude_ = float(best.amplitude)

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
        models, X = [self._model(kernel) for kernel in kernels], self._rows()
        problem = Problem(
            models[0], X, self.y_train_, np.ones_like(X[:, 0]), None, is_marginal=True
        )
        options = Options(
            ard=ard,
            fixed=fixed,
            bounds=bounds,
            max_steps=_MOST_STEPS,
            tol=_FINE_TOLERANCE if len(X) < _FEW_ROWS else _TOLERANCE,
            penalises_spread=ard,
        )
        with float64_scope():
            search = Search(models, problem, options).run()
        if not search.converged:
            warnings.warn(search.message, ConvergenceWarning, stacklevel=5)
        return search.best.model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags


def _negated(loss: Any) -> float:
    """As in scikit-learn, a likelihood that cannot be computed is zero."""
    return -np.float64(loss if np.isfinite(loss) else np.inf)


def _squeezed(values: np.ndarray, axis: int) -> np.ndarray:
    """Without the axis of the targets, if there is only one."""
    return values.squeeze(axis) if values.shape[axis:] == (1,) else values
