"""Gaussian process regression."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Float

from jaxkern.boundary import precise_method
from jaxkern.inputs import as_dataset, column_names, pad_rows
from jaxkern.kernels.base import require_kernel, scalar, target_variance, typical_value
from jaxkern.kernels.mapped import Function
from jaxkern.linalg.likelihood import GaussianTerms
from jaxkern.linalg.programs import Names, Slopes, added
from jaxkern.linalg.regularised import System
from jaxkern.models.held_out import Dataset, Linearised, in_kernel
from jaxkern.models.mean import as_mean, mean_ranges, mean_slopes, row_means, unchecked_means
from jaxkern.models.posterior import Posterior
from jaxkern.models.smoother import LinearSmoother
from jaxkern.models.sparse_posterior import SparsePosterior
from jaxkern.params import (
    Range,
    cast,
    check_values,
    positive,
    real,
    replace,
    require_positive,
    require_row_values,
)
from jaxkern.runtime.backend import is_on_host, staged, xp
from jaxkern.runtime.lean import largest
from jaxkern.runtime.precision import Array, Numbers, is_tracing, on_host, without_derivatives
from jaxkern.solvers import as_solver, solver_for
from jaxkern.solvers.failures import diagnose, least_noise, warn_if_unfinished
from jaxkern.solvers.least_squares import LeastSquares
from jaxkern.solvers.likelihood import Likelihood, likelihood_of
from jaxkern.status import unless_failed

_BARRIER_PER_ROW = 30


class GaussianProcess(LinearSmoother):
    """``y = mean(x) + f(x) + ε``, with ``cov f = amplitude kernel`` and ``var εᵢ = noise / wᵢ``.

    Several targets are independent, and share the kernel, the amplitude and the noise.

    Args:
        kernel: A positive semi-definite kernel.
        noise: A variance, or a known one for each training row, which is then not tuned.
        amplitude: The variance that multiplies the kernel.
        mean: One constant, or one for each target. Or a function of one row that returns those,
            written in JAX. If it is an Equinox module, its arrays are tuned.
        solver: `Cholesky()`, `CG()` or `Nystrom(n_centers)`. None chooses the first if it fits in
            memory, and otherwise the second. The third gives a sparse process, whose
            `marginal_loss` is Titsias's bound.

    Example:
        >>> model = jk.GaussianProcess(jk.RBF(), mean=lambda x: 0.5 * x[0], solver=jk.Nystrom(20))
        >>> fitted = jk.tune(model, X, y).fitted
        >>> fitted.predict(X[:3]), fitted.variance(X[:3], noise=True)
    """

    noise: Numbers = positive(default=1.0, per_row=True)
    amplitude: Numbers = positive(default=1.0)
    mean: Any = real(default=0.0, or_module=True, converter=as_mean)
    solver: Any = None

    has_likelihood: ClassVar[bool] = True

    def __check_init__(self) -> None:
        require_kernel(self.kernel)
        require_positive("amplitude", self.amplitude)
        if not as_solver(self.solver).is_exact:
            require_positive("The noise of a sparse process", self.noise)

    @precise_method
    def fit(self, X: Numbers, y: Numbers, sample_weight: Numbers = None) -> Posterior:
        """Condition on the data. A failure raises `SolveError`, or gives NaN if traced."""
        check_values(self)
        self.require_columns(X)
        names, (X, y, weight) = column_names(X), as_dataset(X, y, sample_weight)
        require_row_values(self, len(X))
        solver = solver_for(self.solver, X)
        centers, terms, row_noise, factor = solver.condition(self.problem(X, y, weight))
        if self._mean_function is None:
            constant = self.mean.reshape(-1).astype(X.dtype)
            terms = terms._replace(intercept=terms.intercept + constant)
        if not is_tracing():
            terms, row_noise = on_host((terms, row_noise))
            factor = jax.tree.map(np.asarray, factor)  # A view, since the factor is large.
            if not terms.info.is_usable:
                raise self._failure(X, weight)
            warn_if_unfinished(terms.info, stacklevel=4)
        return (Posterior if solver.is_exact else SparsePosterior)(
            self.kernel,
            centers,
            **terms.shaped(y)._asdict(),
            amplitude=self.amplitude,
            noise=self.noise,
            row_noise=row_noise,
            solver=solver,
            factor=factor,
            mean_function=self._mean_function,
            feature_names=names,
        )

    def problem(self, X: Numbers, y: Numbers, weight: Numbers) -> LeastSquares:
        """Its system is the covariance of y, over the amplitude."""
        with np.errstate(over="ignore"):  # The solve reports it.
            ratio = (self.row_noise(X) / scalar("amplitude", self.amplitude)).astype(X.dtype)
        Y = self._centred(X, y).astype(X.dtype)
        return LeastSquares(self.kernel, X, Y, weight, ratio, has_intercept=False)

    def for_search(self, X: np.ndarray, weight: np.ndarray) -> Self:
        """With any centres drawn, so that each subsample and the final fit have the same ones."""
        return self if self._solver.is_exact else self._with_centers(X, weight)

    def row_noise(self, X: Array) -> Array:
        """The noise variance of each padded training row, before its weight divides it."""
        return pad_rows(self.noise, len(X)) if self.noise.ndim else self.noise

    def marginal_loss(self, data: Dataset, cautious: bool) -> Array:
        problem, used = self.problem(data.X, data.y, data.weight), data.weight > 0
        system = problem.system()
        terms = self._likelihood.terms(system, used[:, None] * problem.Y, used)
        value = self._density(system, used, problem.Y.shape[1], terms)
        barrier = _BARRIER_PER_ROW * _excess(system, used, terms) ** 2
        return value + used.sum().astype(value.dtype) * barrier if cautious else value

    def linearised_marginal_loss(self, data: Dataset, cautious: bool) -> Linearised | None:
        if not (is_on_host() and self.is_standard):
            return None
        model = cast(self, data.X.dtype)
        problem = model.problem(*data.unpadded())
        system, used, targets = problem.system(), problem.weight > 0, problem.Y.shape[1]
        Y = used[:, None] * problem.Y
        terms, coef, pull = model._likelihood.linearised_terms(system, Y, used)
        amplitude, rows = float(scalar("amplitude", model.amplitude)), int(used.sum())
        excess = _excess(system, used, terms) if cautious else 0

        def pull_loss(cotangent: Numbers, names: Names) -> Slopes:
            found = pull(np.array([1 / amplitude, targets]) / 2, in_kernel(names))
            least = system.noise.argmin()
            if excess:
                found.noise[least] -= 2 * _BARRIER_PER_ROW * rows * excess / system.noise[least]
            direct = {"amplitude": (targets * rows - terms.quadratic / amplitude) / (2 * amplitude)}
            slopes = added(model._slopes(problem, found, names), direct)
            return {name: cotangent * slope for name, slope in slopes.items()}

        value = model._density(system, used, targets, terms) + _BARRIER_PER_ROW * rows * excess**2
        return Linearised(value, pull_loss, coef, is_bulky=True)

    def left_out(self, X: Array, y: Array, weight: Array) -> tuple[Array, Array]:
        """Each target's mean and variance, noise included, given all the other checked rows."""
        return _left_out(self, X, y, weight)

    def fitted_loss(self, fit: Posterior, y: np.ndarray) -> float:
        """`marginal_loss` with unit weights, from the factor of this model's dense fit to y."""
        return float(_fitted_loss(self, fit, y))

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        if (function := self._mean_function) is None:
            mean, reach = np.mean(y, 0, dtype=float), 100 * target_variance(y) ** 0.5
            of_mean = {"mean": Range(mean, mean - reach, mean + reach)}
        else:  # The rest is scaled to what the function leaves.
            row_means(function, X)  # Raises if it is not finite.
            rest = self._centred(X, y).reshape(y.shape)
            of_mean, y = mean_ranges(function, X, y.reshape(len(y), -1)), rest
        variance = target_variance(y)
        own = {
            "noise": Range(*(weight * variance * np.array([0.05, least_noise(X), 1e2]))),
            "amplitude": Range.around(variance / typical_value(self.kernel, X), 1e6),
        }
        return super().ranges(X, y, weight, ard=ard) | own | of_mean

    def calibrated(
        self, fit: Posterior, X: np.ndarray, y: np.ndarray, weight: np.ndarray, pinned: set[str]
    ) -> tuple["GaussianProcess", Posterior]:
        """The model and its fit, at the likeliest common scale of amplitude and noise.

        Held-out means cannot tell that scale. It stays if the name of either is `pinned`.
        """
        if pinned & {"amplitude", "noise"}:
            return self, fit
        if self._solver.is_exact:
            quadratic = np.sum(fit.coef.reshape(len(y), -1) * self._centred(X, y))
            factor = float(quadratic / (np.count_nonzero(weight) * y[0].size) / self.amplitude)
        else:  # The bound's quadratic ignores the variance that the centres leave unexplained.
            mean, variance = self.left_out(X, y, weight)
            factor = float(np.mean(((y - mean) ** 2 / variance)[weight > 0]))
        if not factor > 0:
            return self, fit
        amplitude, noise = np.asarray(factor * self.amplitude), np.asarray(factor * self.noise)
        model = replace(self, {"amplitude": amplitude, "noise": noise})
        return model, dataclasses.replace(fit, amplitude=amplitude, noise=noise)

    @property
    def _likelihood(self) -> Likelihood:
        return likelihood_of(self._solver)

    @property
    def _mean_function(self) -> Function | None:
        return self.mean if isinstance(self.mean, Function) else None

    def _leave_one_out(self, problem: LeastSquares) -> Array:
        return self._likelihood.left_out(problem)[0]

    def _failure(self, X: np.ndarray, weight: np.ndarray) -> ValueError:
        if self._mean_function is not None:
            row_means(self._mean_function, X)  # Raises if it is the cause.
        noise, amplitude = float(np.min(self.noise)), float(self.amplitude)
        return diagnose(self.kernel, X, weight, "noise", noise, amplitude)

    def _own_slopes(
        self, problem: LeastSquares, of_alpha: np.ndarray, of_Y: np.ndarray, names: Names
    ) -> Slopes:
        if (function := self._mean_function) is None:
            of_mean = {"mean": -of_Y.sum() if self.mean.size == 1 else -of_Y.sum(0)}
        else:
            of_mean = mean_slopes(function, names, problem.X, -of_Y.astype(problem.X.dtype))
        return of_mean | {
            "amplitude": -(of_alpha * problem.alpha).sum() / self.amplitude,
            "noise": (of_alpha if self.noise.ndim else of_alpha.sum()) / self.amplitude,
        }

    def _density(self, system: System, used: Array, targets: int, terms: GaussianTerms) -> Array:
        """The loss, or NaN if the rounding of the pivots leaves it no sound digit."""
        amplitude, rows = scalar("amplitude", self.amplitude), used.sum().astype(system.X.dtype)
        misfit, normaliser = terms.quadratic / amplitude, rows * xp.log(2 * np.pi * amplitude)
        value = (misfit + targets * (terms.log_determinant + normaliser)) / 2
        # A pivot divides its row's share of the misfit, and adds its logarithm for each target.
        size = (misfit + targets * rows) / 2
        error = size * _pivot_errors(system, terms).sum() / rows
        return unless_failed(value, error <= 0.1 * xp.maximum(abs(value), size))

    def _centred(self, X: Numbers, y: Numbers) -> Float[Array, "n t"]:
        function = self._mean_function
        means = self.mean.reshape(1, -1) if function is None else unchecked_means(function, X)
        if (count := means.shape[1]) not in (1, y[0].size):
            raise ValueError(f"mean has {count} values, but y has {y[0].size} targets.")
        return y.reshape(len(y), -1) - means


def _pivot_errors(system: System, terms: GaussianTerms) -> Array:
    """Each pivot is what is left of a diagonal entry after subtractions, and has its rounding."""
    return without_derivatives(np.finfo(system.X.dtype).eps * abs(system.diagonal / terms.pivots))


def _excess(system: System, used: Array, terms: GaussianTerms) -> Array:
    """Zero until rounding, which perturbs the matrix by about ε √n, is half of its least pivot.

    That pivot is then little more than the noise, and so has its slope.
    """
    noise, rows = system.noise.min(), used.sum().astype(system.X.dtype)
    slope = xp.log(without_derivatives(noise) / noise)
    return xp.maximum(xp.log(2 * rows**0.5 * largest(_pivot_errors(system, terms))) + slope, 0)


@staged
def _left_out(model: GaussianProcess, X: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    model, rows = cast(model, X.dtype), len(X)
    residual, variance = model._likelihood.left_out(model.problem(X, y, weight).padded())
    variance = scalar("amplitude", model.amplitude) * variance[:rows, None]
    variance = xp.broadcast_to(variance, residual[:rows].shape)
    return y - residual[:rows].reshape(y.shape), variance.reshape(y.shape)


@staged
def _fitted_loss(model: GaussianProcess, fit: Posterior, y: Array) -> Array:
    model, system = cast(model, y.dtype), fit.system(y.dtype)
    used, pivots = xp.arange(len(system.X)) < len(y), system.unit * fit.factor.pivots()
    quadratic = (
        fit.coef.reshape(len(y), -1) * model._centred(xp.asarray(fit.centers, y.dtype), y)
    ).sum()
    terms = GaussianTerms(quadratic, (used * xp.log(pivots)).sum(), pivots)
    return model._density(system, used, y[0].size, terms)
