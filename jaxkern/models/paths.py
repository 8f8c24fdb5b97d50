"""Draws from a posterior: joint ones on given rows, and functions by pathwise conditioning."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.boundary import Precise, precise_method
from jaxkern.inputs import as_rows, in_one_dtype, pad_rows, require_columns
from jaxkern.kernels.mapped import Function
from jaxkern.kernels.spectral import normal
from jaxkern.linalg.dense import matmul
from jaxkern.linalg.preconditioner import is_left_out
from jaxkern.linalg.regularised import System
from jaxkern.models.expansion import Expansion, checked_values
from jaxkern.models.mean import row_means
from jaxkern.models.prior import PriorDraws
from jaxkern.runtime.backend import program, xp
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.precision import Array, Numbers
from jaxkern.solvers import ExactSolver

_normal = program(normal)


class SampledFunctions(Precise):
    """What `sample_functions` returns: draws from the prior, each moved to agree with the data.

    Attributes:
        correction: The move, with the constant mean. Its outputs are by draw, and then by target.
        prior: The draws, at the process's amplitude, in that order.
    """

    correction: Expansion = eqx.field(repr=False)
    prior: PriorDraws = eqx.field(repr=False)
    mean_function: Function | None = eqx.field(repr=False)
    n_samples: int = eqx.field(static=True)
    target_shape: tuple[int, ...] = eqx.field(static=True, repr=False)

    @classmethod
    def of(
        cls, fit: Any, centers: Numbers, coef: Numbers, prior: PriorDraws, moves: Numbers
    ) -> "SampledFunctions":
        """From a posterior, its padded terms, and draws at unit amplitude with their own terms."""
        deviation = (fit.amplitude.reshape(()) ** 0.5).astype(coef.dtype)
        count, moves = moves.shape[1] // coef[0].size, pad_rows(moves[: len(coef)], len(coef), 0)
        correction = Expansion(
            kernel=fit.kernel,
            centers=centers,
            coef=xp.tile(xp.asarray(coef).reshape(len(coef), -1), (1, count)) + deviation * moves,
            intercept=xp.tile(fit.intercept.reshape(-1), count),
            info=fit.info,
            cancellation=fit.cancellation,
            feature_names=fit.feature_names,
        )
        prior = dataclasses.replace(prior, weights=deviation * xp.asarray(prior.weights))
        return cls(correction, prior, fit.mean_function, count, coef.shape[1:])

    def __hash__(self) -> int:
        """Arrays have no hash, but `jax.jit` needs one."""
        return hash(type(self))

    @property
    def is_double(self) -> bool:
        return self.correction.is_double

    @precise_method
    def __call__(self, X: Numbers) -> Numbers:
        """The value of each function on each row of X, with a leading axis for the function."""
        fit = self.correction
        require_columns(X, fit.feature_names)
        X = in_one_dtype(fit.centers, as_rows(X, "X", fit.centers.shape[1]))[1]
        values = (fit.evaluate(X) + self.prior.values(X)).reshape(len(X), self.n_samples, -1)
        if self.mean_function is not None:
            values = values + row_means(self.mean_function, X)[:, None]
        values = values.swapaxes(0, 1).reshape(self.n_samples, len(X), *self.target_shape)
        return checked_values(values, fit.kernel, fit.coef, np.zeros(()))


def conditioning_coef(
    solver: ExactSolver, system: System, factor: Any, prior: PriorDraws, key: Array
) -> Numbers:
    """Matheron's rule: a draw is conditioned by taking off the fit to its own noisy values."""
    values = prior.values(system.X)
    noise = _normal(key, values.shape, values.dtype)
    return solver.run(_negated_fit, solver, system, factor, values, noise)


def _negated_fit(
    solver: ExactSolver, system: System, factor: Any, values: Array, noise: Array
) -> Array:
    is_used = ~is_left_out(system)[:, None]
    observed = xp.where(is_used, values + xp.sqrt(system.noise)[:, None] * noise, 0)
    return xp.where(is_used, -solver.substitute(system, factor, observed), 0)


@compiled
def joint_draws(key: Array, mean: Array, covariance: Array, count: int) -> Array:
    # The least jitter that makes a singular covariance definite, in spite of its rounding.
    spectrum, limits = jnp.linalg.eigvalsh(lax.stop_gradient(covariance)), jnp.finfo(mean.dtype)
    jitter = 2 * jnp.maximum(-spectrum[0], 0) + 30 * limits.eps * spectrum[-1] + limits.tiny**0.5
    root = jnp.linalg.cholesky(covariance + jitter * jnp.eye(len(mean), dtype=mean.dtype))
    draws = matmul(root, jax.random.normal(key, (count, len(mean), mean[0].size), mean.dtype))
    return mean[None] + draws.reshape(count, *mean.shape)
