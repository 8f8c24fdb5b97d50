"""A Gaussian process that is conditioned on data."""

import dataclasses
import math
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from jaxkern.boundary import float64_scope, precise_method, protected
from jaxkern.inputs import (
    as_numbers,
    as_rows,
    as_targets,
    as_weights,
    in_one_dtype,
    pad_rows,
    require_columns,
)
from jaxkern.kernels import Kernel
from jaxkern.kernels.mapped import Function
from jaxkern.kernels.spectral import as_key
from jaxkern.kernels.terms import matching_term
from jaxkern.kernels.white import white_noise
from jaxkern.linalg.dense import matmul
from jaxkern.linalg.devices import map_blocks
from jaxkern.linalg.products import gram, gram_diagonal
from jaxkern.linalg.regularised import System
from jaxkern.models.expansion import Expansion, in_chunks, kernel_sum, require_centers
from jaxkern.models.mean import row_means
from jaxkern.models.padding import padded_leaves, with_padded_rows
from jaxkern.models.paths import SampledFunctions, conditioning_coef, joint_draws
from jaxkern.models.prior import PriorDraws
from jaxkern.params import cast, for_columns
from jaxkern.runtime.backend import working_size, xp
from jaxkern.runtime.hardware import size_class
from jaxkern.runtime.loops import checkpointed
from jaxkern.runtime.precision import Array, Numbers, as_numpy, is_traced, is_tracing, on_host
from jaxkern.solvers import ExactSolver
from jaxkern.solvers.base import require_count, require_matrices
from jaxkern.solvers.failures import diagnose, warn_if_unfinished
from jaxkern.solvers.growth import Solved, appended, grown
from jaxkern.solvers.least_squares import LeastSquares
from jaxkern.status import SolveError, is_accurate, unless_failed


@with_padded_rows(centers=None, coef=0, noise=None, row_noise=None)
class Posterior(Expansion):
    """A fitted `GaussianProcess`. `predict` gives its mean.

    The leaves that hold its rows are padded to a size class, so a jitted function that takes the
    fit serves all fits of about its size. Only such a function reads the padding, in which
    `centers` repeats training rows and `coef` is zero.

    Attributes:
        row_noise: The noise of each training row, over the amplitude.
        mean_function: The prior mean of one row, or None if that is the constant `intercept`.
        factor: What `solver` made of the training system, or None until that is needed.
        count: The number of training rows, or None if they have no padding.
    """

    amplitude: Numbers
    noise: Numbers
    row_noise: Numbers = eqx.field(repr=False)
    solver: ExactSolver = eqx.field(repr=False)
    factor: Any = eqx.field(default=None, repr=False)
    mean_function: Function | None = eqx.field(default=None, repr=False)
    count: Numbers = eqx.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        vars(self).update(vars(self.padded()))

    def padded(self) -> Self:
        is_narrowed = self.digits and not self.is_double  # Its digits must keep their shapes.
        if is_traced(self.count) or is_narrowed or np.ndim(self.centers) != 2:
            return self
        other = self._with(self.digits)
        if self.solver.is_exact:
            vars(other).update(padded_leaves(self, self._size()), count=self._count())
        return other

    @precise_method
    def predict(self, X: Numbers, kernel: Kernel | None = None) -> Numbers:
        """The posterior mean on each row of X.

        Args:
            X: The queries, one a row.
            kernel: A term of the fit's sum, or a sum of several, to get only the part that it
                explains, without the prior mean. The term as it was before tuning serves too,
                unless another has the same form.

        Example:
            >>> fitted = jk.tune(jk.GaussianProcess(trend + season), X, y).fitted
            >>> fitted.predict(X, kernel=season)
        """
        if kernel is None:
            return self.evaluate(X)
        term, no_mean = self._term(kernel), np.zeros(self.intercept.shape)
        return kernel_sum(
            term, self.centers, self.coef, no_mean, self.cancellation, self._queries(X)
        )

    def evaluate(self, X: Numbers) -> Numbers:
        values = super().evaluate(X)
        if self.mean_function is None:
            return values
        means = row_means(self.mean_function, self._queries(X))
        return (values.reshape(len(values), -1) + means).reshape(values.shape)

    def factorised(self) -> "Posterior":
        """The fit with its factor. A direct call keeps it for the next one."""
        if self.factor is not None:
            return self
        if is_traced(self):
            return dataclasses.replace(self, factor=self.solver.run(_factorise, self))
        with jax.core.eval_context(), float64_scope():
            factor = jax.tree.map(np.asarray, self.solver.run(_factorise, self))
        vars(self).update(vars(protected(dataclasses.replace(self, factor=factor))))
        return self

    @precise_method
    def variance(self, X: Numbers, noise: bool = False, kernel: Kernel | None = None) -> Numbers:
        """The variance of f on each row of X, which all targets share.

        Args:
            X: The queries, one a row.
            noise: Whether to add the noise of a new observation.
            kernel: A term of the fit's sum, as in `predict`, to get the variance of its part.

        Example:
            >>> fitted.predict(X) + 1.96 * fitted.variance(X, noise=True) ** 0.5
        """
        term = self.kernel if kernel is None else self._term(kernel)
        X, extra, fit = self._queries(X), self._noise(noise), self.factorised()
        found = in_chunks(lambda rows: fit._variance(term, rows), X)
        return self._finite(found + extra.astype(X.dtype))

    @precise_method
    def covariance(self, X: Numbers, noise: bool = False) -> Numbers:
        """The covariance matrix of f on the rows of X, or with `noise` of new observations."""
        X = self._queries(X)
        require_matrices(4, X, "Use fewer rows, or the variance alone.")
        return self._finite(self.solver.run(_covariance, self.factorised(), X, self._noise(noise)))

    @precise_method
    def sample(self, X: Numbers, key: Any = 0, n_samples: int = 1, noise: bool = False) -> Numbers:
        """Joint draws on the rows of X, with a leading axis for the draw.

        Args:
            key: A JAX random key, or a seed.
        """
        require_count("n_samples", n_samples)
        return joint_draws(as_key(key), self.predict(X), self.covariance(X, noise), n_samples)

    @precise_method
    def sample_functions(self, key: Any = 0, n_samples: int = 1) -> SampledFunctions:
        """Draws of f itself, as one function of X whose result has the shape of `sample`'s.

        The function is a differentiable pytree, and its cost is linear in the rows of X. Each draw
        is one from an approximate prior, conditioned exactly on the data.

        Args:
            key: A JAX random key, or a seed.
            n_samples: How many functions to draw.

        Example:
            >>> draw = fitted.sample_functions(key=0)
            >>> candidates[draw(candidates)[0].argmin()]  # Thompson sampling.
        """
        require_count("n_samples", n_samples)
        require_centers(self.centers)
        centers, coef = in_one_dtype(vars(self)["centers"], vars(self)["coef"])  # Still padded.
        prior_key, noise_key = jax.random.split(as_key(key))
        prior = PriorDraws.of(self.kernel, centers, prior_key, n_samples * coef[0].size)
        moves = self._finite(self.factorised()._path_coef(prior, noise_key))
        return SampledFunctions.of(self, centers, coef, prior, moves)

    @precise_method
    def update(
        self, X: Numbers, y: Numbers, sample_weight: Numbers = None, noise: Numbers = None
    ) -> "Posterior":
        """The process after more rows, at the same hyperparameters, in n² work for each row.

        It equals a new fit to all rows, in this fit's precision. This fit is left as it is.

        Args:
            X: The new rows.
            y: Their targets, with as many columns as before.
            sample_weight: Their weights, which divide their noise.
            noise: Their noise variances, if not the fit's. It is needed if those were row by row.

        Example:
            >>> fitted = fitted.update(x[None], [objective(x)])
        """
        X = self._queries(X).astype(in_one_dtype(self.centers)[0].dtype)
        y = as_numbers(y, "y")
        y = as_targets(y if y.ndim else y[None], len(X))
        Y, targets = y.reshape(len(X), -1), math.prod(self.coef.shape[1:])
        if Y.shape[1] != targets:
            raise ValueError(f"y has {Y.shape[1]} targets, but the fit has {targets}.")
        Y = Y - self.intercept.reshape(1, -1)
        if self.mean_function is not None:
            Y = Y - row_means(self.mean_function, X)
        noise = self._new_noise(noise, len(X))
        ratio = (noise + white_noise(self.kernel, X)) / self.amplitude.reshape(())
        weight = _new_weights(sample_weight, X)
        new = LeastSquares(self.kernel, X, Y.astype(X.dtype), weight, ratio.astype(X.dtype), False)
        fit = self._updated(new, noise)
        if not is_tracing():
            if not fit.info.is_usable:
                raise fit._update_failure()
            warn_if_unfinished(fit.info, stacklevel=4)
        return fit

    def cholesky_factor(self) -> np.ndarray:
        """The lower Cholesky factor of the targets' covariance, for a concrete, dense fit."""
        unit = np.abs(self.kernel.diag(self.centers)).max() or 1
        factor = self.factorised().factor.whole()[: len(self.coef), : len(self.coef)]
        return np.asarray(np.sqrt(self.amplitude * unit) * factor, self.coef.dtype)

    def system(self, dtype: Any, size: int | None = None) -> System:
        """The training system, padded to `size`, which by default is its factor's."""
        centers = pad_rows(xp.asarray(self.centers, dtype), size or self._size())
        noise = xp.asarray(self.row_noise, dtype)
        return System.padded(cast(self.kernel, dtype), centers, noise, self._count())

    # The fit of a solver that is not exact overrides the next three.

    def _variance(self, term: Kernel, X: Numbers) -> Numbers:
        """The variance of the part of f that has this kernel, on checked rows."""
        return self.solver.run(_variance, self, term, X, is_tracing())

    def _path_coef(self, prior: PriorDraws, key: Array) -> Numbers:
        """On the centres, what conditions each draw at unit amplitude on targets of zero."""
        system = self.system(prior.weights.dtype)
        return conditioning_coef(self.solver, system, self.factor, prior, key)

    def _updated(self, new: LeastSquares, noise: Numbers) -> "Posterior":
        """The fit after the rows of this problem, whose noise variances are also given."""
        count, rows = self._count(), len(self.centers) + len(new.X)
        system = self.system(new.X.dtype)
        coef = pad_rows(self.coef, len(system.X), 0).reshape(len(system.X), -1)
        old = Solved(system, coef.astype(new.X.dtype), self.factor, count)
        centers, terms, row_noise, factor = grown(self.solver, old, new, rows)
        if not is_tracing():
            centers, terms, row_noise = on_host((centers, terms, row_noise))
        return dataclasses.replace(
            self,
            centers=centers[:rows],
            coef=terms.coef[:rows].reshape(rows, *self.coef.shape[1:]),
            info=terms.info,
            cancellation=terms.cancellation,
            noise=appended(self.noise, noise, count, rows) if np.ndim(self.noise) else self.noise,
            row_noise=row_noise[:rows],
            factor=factor,
            count=count + len(new.X) if is_traced(count) else None,
            digits=None,
        )

    def _term(self, kernel: Kernel) -> Kernel:
        return matching_term(self.kernel, for_columns(kernel, self.feature_names))

    def _count(self) -> Numbers:
        return self.count if is_traced(self.count) else np.int32(len(self.centers))

    def _size(self) -> int:
        if self.factor is None:
            return size_class(len(self.centers))
        return self.solver.size_of(self.factor)

    def _new_noise(self, noise: Numbers, rows: int) -> Numbers:
        if noise is None and np.ndim(self.noise):
            raise ValueError("The noise was given row by row, so update needs the new rows' noise.")
        noise = as_numbers(self.noise if noise is None else noise, "noise")
        if noise.shape not in ((), (rows,)):
            raise ValueError(f"noise has shape {noise.shape}, but X has {rows} rows.")
        if not is_traced(noise) and (noise < 0).any():
            raise ValueError(f"noise must not be negative, but is {noise}.")
        return noise * np.ones(rows)

    def _update_failure(self) -> SolveError:
        rows, noise = as_numpy(self.centers), float(np.min(self.noise))
        weight = np.ones(len(rows))
        return diagnose(self.kernel, rows, weight, "noise", noise, self.amplitude.item())

    def _queries(self, X: Numbers) -> Numbers:
        require_centers(self.centers)
        require_columns(X, self.feature_names)
        return in_one_dtype(self.centers, as_rows(X, "X", self.centers.shape[1]))[1]

    def _noise(self, wanted: bool) -> Numbers:
        if wanted and np.ndim(self.noise):
            raise ValueError("The noise was given row by row, so a new row's is not known.")
        return self.noise if wanted else np.zeros(())

    def _finite(self, values: Numbers) -> Numbers:
        if not is_tracing() and not np.isfinite(as_numpy(values)).all():
            raise self.solver.query_failure(self.kernel, values.dtype)
        return values

    def _scaled(self, values: Array) -> Array:
        is_valid = self.info.is_usable & is_accurate(self.cancellation, values.dtype)
        return unless_failed(xp.asarray(self.amplitude, values.dtype) * values, is_valid)


def _new_weights(weight: Numbers, X: Numbers) -> Numbers:
    """Unlike those of a whole data set, they may all be zero."""
    if weight is None or is_traced(weight) or np.any(weight):
        return as_weights(weight, len(X), X.dtype)
    return 0 * as_weights(np.ones(np.shape(weight)), len(X), X.dtype)


def _factorise(fit: Posterior) -> Any:
    system = fit.system(fit.coef.dtype, working_size(len(fit.centers)))
    return fit.solver.kept(fit.solver.factorise(system, fit.coef.dtype))


def _variance(fit: Posterior, term: Kernel, X: Array, differentiable: bool) -> Array:
    def block(constants: tuple[System, Any, Kernel], rows: Array) -> Array:
        system, factor, term = constants
        explained = fit.solver.explained(system, factor, rows, differentiable, term)
        return xp.maximum(gram_diagonal(term, rows) - explained, 0)

    constants = fit.system(X.dtype), fit.factor, cast(term, X.dtype)
    return fit._scaled(map_blocks(checkpointed(block), constants, fit.solver.query_rows, X))


def _covariance(fit: Posterior, X: Array, noise: Array) -> Array:
    system = fit.system(X.dtype)
    cross = gram(system.kernel, system.X, X)
    explained = matmul(cross.T, fit.solver.substitute(system, fit.factor, cross))
    matrix = gram(system.kernel, X, X) - explained
    matrix = fit._scaled(matrix + matrix.T) / 2
    diagonal = xp.maximum(xp.diag(matrix), 0) + xp.asarray(noise, X.dtype)
    return xp.where(xp.eye(len(X), dtype=bool), diagonal[:, None], matrix)
