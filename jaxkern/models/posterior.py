"""A Gaussian process that is conditioned on data."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.boundary import float64_scope, precise_method, protected
from jaxkern.inputs import as_rows, in_one_dtype, pad_rows, require_columns
from jaxkern.linalg.cholesky import dense_factor
from jaxkern.linalg.devices import map_blocks
from jaxkern.linalg.regularised import System
from jaxkern.models.expansion import Expansion, in_chunks
from jaxkern.params import (
    cast,
)
from jaxkern.runtime.hardware import size_class
from jaxkern.runtime.precision import Numbers, as_numpy, is_traced, is_tracing, matmul
from jaxkern.solvers.exact import (
    CG,
    Cholesky,
    require_count,
    require_matrices,
)
from jaxkern.status import KernelOverflowError, SolveError, is_accurate, unless_failed

_QUERY_BLOCK = 1024


class Posterior(Expansion):
    """A fitted `GaussianProcess`. `predict` gives its mean.

    Attributes:
        row_noise: The noise of each training row, over the amplitude.
        factor: What `solver` made of the padded training system, or None until that is needed.
    """

    amplitude: Numbers
    noise: Numbers
    row_noise: Numbers = eqx.field(repr=False)
    solver: Cholesky | CG = eqx.field(repr=False)
    factor: Any = eqx.field(default=None, repr=False)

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
        factor = dense_factor(self.factorised().factor)[: len(self.coef), : len(self.coef)]
        return np.asarray(np.sqrt(self.amplitude * unit) * factor, self.coef.dtype)

    def _queries(self, X: Numbers) -> Numbers:
        require_columns(X, self.feature_names)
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
        size, kernel = size_class(len(self.centers)), cast(self.kernel, dtype)
        centers = pad_rows(jnp.asarray(self.centers, dtype), size)
        return System.padded(kernel, centers, jnp.asarray(self.row_noise, dtype))

    def _scaled(self, values: Array) -> Array:
        is_valid = self.info.is_usable & is_accurate(self.cancellation, values.dtype)
        return unless_failed(jnp.asarray(self.amplitude, values.dtype) * values, is_valid)


def _factorise(fit: Posterior) -> Any:
    return fit.solver.factorise(fit._system(fit.coef.dtype), fit.coef.dtype)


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
