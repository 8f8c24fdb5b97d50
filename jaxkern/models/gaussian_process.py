"""Gaussian process regression."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.dispatch import compiled
from jaxkern.hardware import size_class
from jaxkern.hyperparameters import (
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
from jaxkern.inputs import as_dataset, as_rows, in_one_dtype, pad_rows
from jaxkern.kernels import Kernel
from jaxkern.kernels.base import require_kernel, scalar, typical_value
from jaxkern.linalg.devices import map_blocks
from jaxkern.linalg.leave_one_out import loo_residuals
from jaxkern.linalg.likelihood import gaussian_terms
from jaxkern.linalg.regularised import System, largest_diagonal
from jaxkern.linalg.tiles import diagonal
from jaxkern.models.expansion import Expansion, Terms, in_chunks
from jaxkern.models.solvers import (
    CG,
    Cholesky,
    diagnose,
    exact_solver,
    least_noise,
    require_count,
    require_matrices,
    warn_if_unfinished,
)
from jaxkern.precision import Numbers, as_numpy, is_tracing, matmul, on_host, precise_method
from jaxkern.status import Info, KernelOverflowError, SolveError, Status, is_accurate, unless_failed

_QUERY_BLOCK = 1024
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
    def fit(self, X: Numbers, y: Numbers, sample_weight: Numbers = None) -> "Posterior":
        """Condition on the data. A failure raises `SolveError`, or gives NaN if traced."""
        check_values(self)
        X, y, weight = as_dataset(X, y, sample_weight)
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
        rest = self.amplitude, self.noise, row_noise, factor, solver
        return Posterior(self.kernel, X.copy(), *terms.leading(len(X)), *rest)

    def negative_log_likelihood(self, X: Array, y: Array, weight: Array) -> Array:
        """Of the rows of positive weight, which are padded to a size class."""
        require_matrices(2.5, X, _FEWER_ROWS)
        system, centred, used = self._system(X, weight), self._centred(y), weight > 0
        terms = gaussian_terms(system, used[:, None] * centred, used)
        return self._density(X, used, centred.shape[1], *terms)

    def fitted_loss(self, fit: "Posterior", y: np.ndarray) -> float:
        """`marginal_loss` with unit weights, from the factor of this model's dense fit to y."""
        size = len(fit.row_noise)
        X, coef, y = pad_rows(fit.centers, size), pad_rows(fit.coef, size, 0), pad_rows(y, size)
        used = np.arange(size) < len(fit.coef)
        return float(_fitted_loss(self, X, y, used, coef, diagonal(fit.factor)))

    def _density(
        self,
        X: Array,
        used: Array,
        targets: int,
        quadratic: Array,
        log_determinant: Array,
        pivots: Array,
    ) -> Array:
        amplitude = scalar("amplitude", self.amplitude)
        normaliser = log_determinant + used.sum() * jnp.log(2 * jnp.pi * amplitude)
        # Each pivot is what is left of a diagonal entry after subtractions.
        magnified = lax.stop_gradient(jnp.abs(self.kernel.gram_diagonal(X) / pivots).max())
        value = (quadratic / amplitude + targets * normaliser) / 2
        return unless_failed(value, is_accurate(magnified, X.dtype))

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
        self, fit: "Posterior", y: np.ndarray, weight: np.ndarray, pinned: set[str]
    ) -> tuple["GaussianProcess", "Posterior"]:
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


def _condition(
    model: GaussianProcess, solver: Cholesky | CG, X: Array, y: Array, weight: Array
) -> tuple[Terms, Array, Any]:
    model = cast(model, X.dtype)
    system, centred = model._system(X, weight), model._centred(y)
    factor = solver.factorise(system, X.dtype)
    coef, info = solver.solve(system, factor, centred)
    # With almost no noise the coefficients are ill-determined, though the predictions are not.
    status = jnp.where(info.status == Status.ILL_CONDITIONED.value, Status.OK.value, info.status)
    info = Info(status, info.steps, info.residual)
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
    return model._density(X, used, y[0].size, quadratic, (used * jnp.log(pivots)).sum(), pivots)


class Posterior(Expansion):
    """A fitted `GaussianProcess`. `predict` gives its mean.

    Attributes:
        row_noise, factor, solver: The padded training system, ready for more solves.
    """

    amplitude: Numbers
    noise: Numbers
    row_noise: Numbers = eqx.field(repr=False)
    factor: Any = eqx.field(repr=False)
    solver: Cholesky | CG = eqx.field(repr=False)

    @precise_method
    def variance(self, X: Numbers, noise: bool = False) -> Numbers:
        """The variance of f on each row of X, or with `noise` that of a new observation."""
        X, extra = self._queries(X), self._noise(noise)
        found = in_chunks(lambda rows: self.solver.run(_variance, self, rows, is_tracing()), X)
        return self._finite(found + extra.astype(X.dtype))

    @precise_method
    def covariance(self, X: Numbers, noise: bool = False) -> Numbers:
        """The covariance matrix of f on the rows of X, or with `noise` of new observations."""
        X = self._queries(X)
        require_matrices(4, X, "Use fewer rows, or the variance alone.")
        return self._finite(self.solver.run(_covariance, self, X, self._noise(noise)))

    @precise_method
    def sample(self, X: Numbers, key: Any = 0, n_samples: int = 1, noise: bool = False) -> Numbers:
        """Joint draws on the rows of X, with a leading axis for the draw.

        Args:
            key: A JAX random key, or a seed.
        """
        require_count("n_samples", n_samples)
        key = jax.random.key(key) if isinstance(key, int | np.integer) else key
        return _draw(key, self.predict(X), self.covariance(X, noise), n_samples)

    def _queries(self, X: Numbers) -> Numbers:
        return in_one_dtype(self.centers, as_rows(X, "X", self.centers.shape[1]))[1]

    def _noise(self, wanted: bool) -> Numbers:
        if wanted and np.ndim(self.noise):
            raise ValueError("The noise was given row by row, so a new row's is not known.")
        return self.noise if wanted else np.zeros(())

    def _finite(self, values: Numbers) -> Numbers:
        if not is_tracing() and not np.isfinite(as_numpy(values)).all():
            if isinstance(self.solver, CG):
                raise SolveError("CG did not converge on these rows. Raise its tol or max_steps.")
            raise KernelOverflowError.of(self.kernel, values.dtype)
        return values

    def _solved(self, cross: Float[Array, "n q"]) -> Float[Array, "n q"]:
        if isinstance(self.solver, Cholesky):
            return self._system(cross.dtype).substitute(self.factor.astype(cross.dtype), cross)
        solution, info = self.solver.solve(self._system(cross.dtype), self.factor, cross)
        return unless_failed(solution, info.ok)

    def _system(self, dtype: Any) -> System:
        centers = pad_rows(self.centers, len(self.row_noise))
        return System(cast(self.kernel, dtype), centers.astype(dtype), self.row_noise.astype(dtype))

    def _scaled(self, values: Array) -> Array:
        is_valid = self.info.is_usable & is_accurate(self.cancellation, values.dtype)
        return unless_failed(jnp.asarray(self.amplitude, values.dtype) * values, is_valid)


def _variance(fit: Posterior, X: Array, differentiable: bool) -> Array:
    @eqx.filter_checkpoint
    def block(fit: Posterior, rows: Array) -> Array:
        system = fit._system(rows.dtype)
        if differentiable or isinstance(fit.solver, CG):
            cross = system.kernel.gram(rows, system.X).T
            explained = (cross * fit._solved(cross)).sum(0)
        else:
            explained = system.explained(fit.factor.astype(rows.dtype), rows)
        return jnp.maximum(system.kernel.gram_diagonal(rows) - explained, 0)

    return fit._scaled(
        map_blocks(block, fit, _QUERY_BLOCK if isinstance(fit.solver, Cholesky) else 64, X)
    )


def _covariance(fit: Posterior, X: Array, noise: Array) -> Array:
    system = fit._system(X.dtype)
    cross = system.kernel.gram(system.X, X)
    matrix = system.kernel.gram(X, X) - matmul(cross.T, fit._solved(cross))
    matrix = fit._scaled(matrix + matrix.T) / 2
    diagonal = jnp.maximum(jnp.diag(matrix), 0) + jnp.asarray(noise, X.dtype)
    return jnp.fill_diagonal(matrix, diagonal, inplace=False)


@eqx.filter_jit
def _draw(key: Array, mean: Array, covariance: Array, count: int) -> Array:
    # The least jitter that makes a singular covariance definite, in spite of its rounding.
    spectrum, limits = jnp.linalg.eigvalsh(lax.stop_gradient(covariance)), jnp.finfo(mean.dtype)
    jitter = 2 * jnp.maximum(-spectrum[0], 0) + 30 * limits.eps * spectrum[-1] + limits.tiny**0.5
    root = jnp.linalg.cholesky(covariance + jitter * jnp.eye(len(mean), dtype=mean.dtype))
    draws = matmul(root, jax.random.normal(key, (count, len(mean), mean[0].size), mean.dtype))
    return mean[None] + draws.reshape(count, *mean.shape)
