"""A Gaussian process that is conditioned on data."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.boundary import float64_scope, precise_method, protected
from jaxkern.inputs import as_rows, in_one_dtype, pad_rows, require_columns
from jaxkern.kernels.mapped import Function
from jaxkern.linalg.dense import matmul
from jaxkern.linalg.devices import map_blocks
from jaxkern.linalg.products import gram, gram_diagonal
from jaxkern.linalg.regularised import System
from jaxkern.models.expansion import Expansion, in_chunks
from jaxkern.models.mean import row_means
from jaxkern.params import (
    cast,
)
from jaxkern.runtime.backend import working_size, xp
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import size_class
from jaxkern.runtime.loops import checkpointed
from jaxkern.runtime.precision import Array, Numbers, as_numpy, is_traced, is_tracing
from jaxkern.solvers import ExactSolver
from jaxkern.solvers.base import require_count, require_matrices
from jaxkern.status import is_accurate, unless_failed


class Posterior(Expansion):
    """A fitted `GaussianProcess`. `predict` gives its mean.

    Attributes:
        row_noise: The noise of each training row, over the amplitude.
        mean_function: The prior mean of one row, or None if that is the constant `intercept`.
        factor: What `solver` made of the training system, or None until that is needed.
    """

    amplitude: Numbers
    noise: Numbers
    row_noise: Numbers = eqx.field(repr=False)
    solver: ExactSolver = eqx.field(repr=False)
    factor: Any = eqx.field(default=None, repr=False)
    mean_function: Function | None = eqx.field(default=None, repr=False)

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
    def variance(self, X: Numbers, noise: bool = False) -> Numbers:
        """The variance of f on each row of X, or with `noise` that of a new observation."""
        X, extra, fit = self._queries(X), self._noise(noise), self.factorised()
        found = in_chunks(lambda rows: self.solver.run(_variance, fit, rows, is_tracing()), X)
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
        key = jax.random.key(key) if isinstance(key, int | np.integer) else key
        return _draw(key, self.predict(X), self.covariance(X, noise), n_samples)

    def cholesky_factor(self) -> np.ndarray:
        """The lower Cholesky factor of the targets' covariance, for a concrete, dense fit."""
        unit = np.abs(self.kernel.diag(self.centers)).max() or 1
        factor = self.factorised().factor.whole()[: len(self.coef), : len(self.coef)]
        return np.asarray(np.sqrt(self.amplitude * unit) * factor, self.coef.dtype)

    def system(self, dtype: Any, size: int | None = None) -> System:
        """The training system, padded to `size`, which by default is its factor's."""
        centers = pad_rows(xp.asarray(self.centers, dtype), size or size_class(len(self.centers)))
        return System.padded(cast(self.kernel, dtype), centers, xp.asarray(self.row_noise, dtype))

    def _queries(self, X: Numbers) -> Numbers:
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


def _factorise(fit: Posterior) -> Any:
    system = fit.system(fit.coef.dtype, working_size(len(fit.centers)))
    return fit.solver.kept(fit.solver.factorise(system, fit.coef.dtype))


def _variance(fit: Posterior, X: Array, differentiable: bool) -> Array:
    def block(constants: tuple[System, Any], rows: Array) -> Array:
        system, factor = constants
        explained = fit.solver.explained(system, factor, rows, differentiable)
        return xp.maximum(gram_diagonal(system.kernel, rows) - explained, 0)

    constants = fit.system(X.dtype), fit.factor
    return fit._scaled(map_blocks(checkpointed(block), constants, fit.solver.query_rows, X))


def _covariance(fit: Posterior, X: Array, noise: Array) -> Array:
    system = fit.system(X.dtype)
    cross = gram(system.kernel, system.X, X)
    explained = matmul(cross.T, fit.solver.substitute(system, fit.factor, cross))
    matrix = gram(system.kernel, X, X) - explained
    matrix = fit._scaled(matrix + matrix.T) / 2
    diagonal = xp.maximum(xp.diag(matrix), 0) + xp.asarray(noise, X.dtype)
    return xp.where(xp.eye(len(X), dtype=bool), diagonal[:, None], matrix)


@compiled
def _draw(key: Array, mean: Array, covariance: Array, count: int) -> Array:
    # The least jitter that makes a singular covariance definite, in spite of its rounding.
    spectrum, limits = jnp.linalg.eigvalsh(lax.stop_gradient(covariance)), jnp.finfo(mean.dtype)
    jitter = 2 * jnp.maximum(-spectrum[0], 0) + 30 * limits.eps * spectrum[-1] + limits.tiny**0.5
    root = jnp.linalg.cholesky(covariance + jitter * jnp.eye(len(mean), dtype=mean.dtype))
    draws = matmul(root, jax.random.normal(key, (count, len(mean), mean[0].size), mean.dtype))
    return mean[None] + draws.reshape(count, *mean.shape)
