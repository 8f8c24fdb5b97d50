"""Gaussian process regression."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.boundary import precise_method
from jaxkern.inputs import as_dataset, column_names, pad_rows
from jaxkern.kernels import Kernel
from jaxkern.kernels.base import require_kernel, scalar, typical_value
from jaxkern.linalg.leave_one_out import loo_residuals
from jaxkern.linalg.likelihood import gaussian_terms
from jaxkern.linalg.regularised import System, largest_diagonal
from jaxkern.linalg.tiles import diagonal
from jaxkern.models.expansion import Terms
from jaxkern.models.posterior import Posterior
from jaxkern.params import (
    Range,
    Tunable,
    cast,
    check_values,
    positive,
    real,
    replace,
    require_positive,
    require_row_values,
)
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import size_class
from jaxkern.runtime.lean import largest
from jaxkern.runtime.precision import Numbers, is_tracing, on_host
from jaxkern.solvers.exact import (
    CG,
    Cholesky,
    diagnose,
    exact_solver,
    least_noise,
    require_matrices,
    warn_if_unfinished,
)
from jaxkern.status import unless_failed

_FEWER_ROWS = "Use fewer rows."


class GaussianProcess(Tunable):
    """``y = mean + f(x) + ε``, with ``cov f = amplitude kernel`` and ``var εᵢ = noise / wᵢ``.

    Several targets are independent, and share the kernel, the amplitude and the noise.

    Args:
        kernel: A positive semi-definite kernel.
        noise: A variance, or a known one for each training row, which is then not tuned.
        amplitude: The variance that multiplies the kernel.
        mean: One constant, or one for each target.
        solver: `Cholesky()` or `CG()`. None chooses the first if it fits in memory.
    """

    kernel: Kernel
    noise: Numbers = positive(default=1.0, per_row=True)
    amplitude: Numbers = positive(default=1.0)
    mean: Numbers = real(default=0.0)
    solver: Cholesky | CG | None = None

    search_rows: ClassVar[int] = 10_000

    def __check_init__(self) -> None:
        require_kernel(self.kernel)
        require_positive("amplitude", self.amplitude)
        if not isinstance(self.solver, Cholesky | CG | None):
            raise TypeError(f"solver must be None, Cholesky() or CG(), not {self.solver!r}.")

    @precise_method
    def fit(self, X: Numbers, y: Numbers, sample_weight: Numbers = None) -> Posterior:
        """Condition on the data. A failure raises `SolveError`, or gives NaN if traced."""
        check_values(self)
        names, (X, y, weight) = column_names(X), as_dataset(X, y, sample_weight)
        require_row_values(self, len(X))
        solver, size = exact_solver(self.solver, X), size_class(len(X))
        padded = pad_rows(X, size), pad_rows(y, size), pad_rows(weight, size, 0)
        terms, row_noise, factor = solver.run(_condition, self, solver, *padded)
        if not is_tracing():
            # A view, since the factor is large, and goes back to the device with each query.
            (terms, row_noise) = on_host((terms, row_noise))
            factor = jax.tree.map(np.asarray, factor)
            if not terms.info.is_usable:
                noise, amplitude = float(np.min(self.noise)), float(self.amplitude)
                raise diagnose(self.kernel, X, weight, "noise", noise, amplitude)
            warn_if_unfinished(terms.info, stacklevel=4)
        return Posterior(
            self.kernel,
            X.copy(),
            *terms.leading(len(X)),
            amplitude=self.amplitude,
            noise=self.noise,
            row_noise=row_noise[: len(X)],
            solver=solver,
            factor=factor,
            feature_names=names,
        )

    def negative_log_likelihood(
        self, X: Array, y: Array, weight: Array, cautious: bool = False
    ) -> Array:
        """Of the rows of positive weight, which are padded to a size class.

        Args:
            cautious: Add a barrier before the point where only luck lets the matrix be factorised.
                A search must not end there, since the fit that follows rounds differently.
        """
        require_matrices(2.5, X, _FEWER_ROWS)
        system, centred, used = self._system(X, weight), self._centred(y), weight > 0
        quadratic, log_determinant, pivots = gaussian_terms(system, used[:, None] * centred, used)
        errors = _pivot_errors(self.kernel, X, pivots)
        value = self._density(used, centred.shape[1], quadratic, log_determinant, errors)
        return (
            value + _barrier(system.noise.min(), largest(errors), used.sum()) if cautious else value
        )

    def fitted_loss(self, fit: Posterior, y: np.ndarray) -> float:
        """`marginal_loss` with unit weights, from the factor of this model's dense fit to y."""
        size = size_class(len(y))
        X, coef, y = pad_rows(fit.centers, size), pad_rows(fit.coef, size, 0), pad_rows(y, size)
        used = np.arange(size) < len(fit.coef)
        return float(_fitted_loss(self, X, y, used, coef, diagonal(fit.factor)))

    def _density(
        self, used: Array, targets: int, quadratic: Array, log_determinant: Array, errors: Array
    ) -> Array:
        """The loss, or NaN if the relative `errors` of the pivots leave it no sound digit."""
        amplitude, rows = scalar("amplitude", self.amplitude), used.sum()
        misfit = quadratic / amplitude
        value = (misfit + targets * (log_determinant + rows * jnp.log(2 * jnp.pi * amplitude))) / 2
        # A pivot divides its row's share of the misfit, and adds its logarithm for each target.
        terms = (misfit + targets * rows) / 2
        error = terms * errors.sum() / rows
        return unless_failed(value, error <= 0.1 * jnp.maximum(jnp.abs(value), terms))

    def leave_one_out(self, X: Array, y: Array, weight: Array, sketch: bool = False) -> Array:
        """Each row's posterior mean given all others, on rows padded to a size class."""
        require_matrices(2.5, X, _FEWER_ROWS)
        system, centred = self._system(X, weight), self._centred(y)
        return y - loo_residuals(system, centred, intercept=False, sketch=sketch).reshape(y.shape)

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        mean, variance = np.mean(y, 0, dtype=float), target_variance(y)
        return super().ranges(X, y, weight, ard=ard) | {
            "noise": Range(*(weight * variance * np.array([0.05, least_noise(X), 1e2]))),
            "amplitude": Range.around(variance / typical_value(self.kernel, X), 1e6),
            "mean": Range(mean, mean - 100 * variance**0.5, mean + 100 * variance**0.5),
        }

    def calibrated(
        self, fit: Posterior, y: np.ndarray, weight: np.ndarray, pinned: set[str]
    ) -> tuple["GaussianProcess", Posterior]:
        """The model and its fit, at the likeliest common scale of amplitude and noise.

        Held-out means cannot tell that scale. It stays if the name of either is `pinned`.
        """
        quadratic = np.sum(fit.coef.reshape(len(y), -1) * self._centred(y))
        factor = float(quadratic / (np.count_nonzero(weight) * y[0].size) / self.amplitude)
        if not factor > 0 or pinned & {"amplitude", "noise"}:
            return self, fit
        amplitude, noise = np.asarray(factor * self.amplitude), np.asarray(factor * self.noise)
        model = replace(self, {"amplitude": amplitude, "noise": noise})
        return model, dataclasses.replace(fit, amplitude=amplitude, noise=noise)

    def row_noise(self, X: Array) -> Array:
        """The noise variance of each padded training row, before its weight divides it."""
        return pad_rows(self.noise, len(X)) if self.noise.ndim else self.noise

    def _system(self, X: Array, weight: Array) -> System:
        """The covariance of y, over the amplitude."""
        ratio = self.row_noise(X) / scalar("amplitude", self.amplitude)
        return System.weighted(self.kernel, X, ratio, weight)

    def _centred(self, y: Numbers) -> Float[Array, "n t"]:
        if self.mean.size not in (1, y[0].size):
            raise ValueError(f"mean has {self.mean.size} values, but y has {y[0].size} targets.")
        return y.reshape(len(y), -1) - self.mean.reshape(1, -1)


def target_variance(y: np.ndarray) -> float:
    """The scale of the targets, which is positive for constant ones too."""
    return float(np.var(y - y[:1], 0, dtype=float).mean()) or 1e-12 * float(np.mean(y**2.0)) or 1.0


def _pivot_errors(kernel: Kernel, X: Array, pivots: Array) -> Array:
    """Each pivot is what is left of a diagonal entry after subtractions, and has its rounding."""
    return lax.stop_gradient(jnp.finfo(X.dtype).eps * jnp.abs(kernel.gram_diagonal(X) / pivots))


def _barrier(noise: Array, pivot_error: Array, rows: Array) -> Array:
    """Zero until rounding, which perturbs the matrix by about ε √n, is half of its least pivot.

    That pivot is then little more than the noise, and so has its slope.
    """
    slope = jnp.log(lax.stop_gradient(noise) / noise)
    excess = jnp.log(2 * rows**0.5 * pivot_error) + slope
    return (30 * rows * jnp.maximum(excess, 0) ** 2).astype(noise.dtype)


def _condition(
    model: GaussianProcess, solver: Cholesky | CG, X: Array, y: Array, weight: Array
) -> tuple[Terms, Array, Any]:
    model = cast(model, X.dtype)
    system, centred = model._system(X, weight), model._centred(y)
    factor = solver.factorise(system, X.dtype)
    coef, info = solver.solve(system, factor, centred)
    intercept = jnp.broadcast_to(model.mean.reshape(-1), coef.shape[1:])
    terms = Terms.checked(model.kernel, X, weight > 0, coef, intercept, info, centred, weight)
    return terms.shaped(y), system.noise, factor


@compiled
def _fitted_loss(
    model: GaussianProcess, X: Array, y: Array, used: Array, coef: Array, inverse_roots: Array
) -> Array:
    model = cast(model, X.dtype)
    pivots = largest_diagonal(model.kernel, X) / inverse_roots**2
    quadratic = (coef.reshape(len(y), -1) * model._centred(y)).sum()
    errors = _pivot_errors(model.kernel, X, pivots)
    return model._density(used, y[0].size, quadratic, (used * jnp.log(pivots)).sum(), errors)
