"""The Nyström solver: ridge regression on the features of a few centres."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.hardware import require_memory, stream_rows
from jaxkern.hyperparameters import data
from jaxkern.inputs import as_rows
from jaxkern.kernels import Kernel
from jaxkern.linalg.cholesky import whitener
from jaxkern.linalg.devices import map_blocks
from jaxkern.linalg.low_rank import (
    Basis,
    Moments,
    choose_centers,
    moments,
    quick_jitter,
    streamed,
)
from jaxkern.models.solvers import require_count
from jaxkern.precision import Numbers, is_tracing, matmul
from jaxkern.printing import Readable
from jaxkern.status import is_accurate, unless_failed

# The quick sums are refined until the fit moves by less than this share.
_REFINED, _MOST_PASSES = 1e-6, 5


class Nystrom(Readable):
    """The approximate solver: the best model among expansions on m centres.

    It takes n m² to 3 n m² flops, and m² memory, however many rows there are.

    Args:
        n_centers: How many training rows to draw as centres.
        seed: Chooses them.
        centers: Your own centres, in place of those.
    """

    n_centers: int = eqx.field(static=True)
    seed: int = eqx.field(static=True)
    centers: Numbers = data()

    def __init__(self, n_centers: Any = None, *, seed: int = 0, centers: Numbers = None) -> None:
        self.centers = None if centers is None else as_rows(centers, "centers").copy()
        self.n_centers = n_centers if centers is None else len(self.centers)
        self.seed = seed
        require_count("n_centers", self.n_centers)
        if n_centers not in (None, self.n_centers):
            raise ValueError(f"n_centers is {n_centers}, but {self.n_centers} centers are given.")

    def basis(self, kernel: Kernel, X: Numbers, weight: Numbers) -> tuple[Basis, int]:
        """The features, and how many of their centres are not padding."""
        count = self.n_centers if self.centers is not None else min(self.n_centers, len(X))
        require_memory(8 * X.dtype.itemsize * count**2, f"Nystrom({count:,})", "Use fewer centres.")
        if self.centers is None:
            return Basis.of(kernel, *choose_centers(X, weight > 0, count, self.seed)), count
        centers = as_rows(self.centers, "centers", X.shape[1]).astype(X.dtype)
        return Basis.of(kernel, centers, np.ones(count, bool)), count


class Regression(NamedTuple):
    """Ridge regression on the features of a basis.

    Attributes:
        factor: V, with ``V Vᵀ`` the inverse of ``scatter + alpha I``.
        slopes: The coefficient of each feature.
        error: The estimated relative rounding error.
    """

    basis: Basis
    moments: Moments
    alpha: Array
    factor: Float[Array, "m m"]
    slopes: Float[Array, "m t"]
    error: Array

    @classmethod
    def of(
        cls, basis: Basis, X: Numbers, Y: Numbers, weight: Numbers, alpha: Array, intercept: bool
    ) -> "Regression":
        if (
            not is_tracing()
            and len(X) > 8 * len(basis.used)
            and _may_be_quick(basis, alpha, weight.sum())
        ):
            fit = _regress(
                basis, moments(basis, X, Y, weight, centred=intercept, quick=True), alpha
            )
            for _ in range(_MOST_PASSES):
                fit = _corrected(fit, streamed(_misfit, fit, X, Y, weight))
                if fit.error <= _REFINED:
                    return fit
        return _regress(basis, moments(basis, X, Y, weight, centred=intercept), alpha)

    def expansion(self) -> tuple[Float[Array, "m t"], Float[Array, " t"]]:
        """The coefficient of each centre, and the intercept."""
        coef = matmul(self.basis.whitener, self.slopes) * self.basis.used[:, None]
        return coef, self.moments.offset - matmul(self.moments.origin + self.basis.shift, coef)

    def residuals(self, X: Array, Y: Array) -> tuple[Float[Array, "n t"], Float[Array, "m n"]]:
        """The targets less the fit, and the kernel values from the origin."""
        values = self.basis.shifted(X) - self.moments.origin[:, None]
        return Y - self.moments.offset[None] - matmul(self.expansion()[0].T, values).T, values

    def leave_one_out(self, X: Array, Y: Array, weight: Array, intercept: bool) -> Array:
        """Each row's residual in the fit to all others, on the same centres."""
        projection = matmul(self.basis.whitener, self.factor).T
        block = eqx.filter_checkpoint(_left_out)
        return map_blocks(
            block, (self, projection, intercept / self.moments.total), stream_rows(), X, Y, weight
        )


def _left_out(
    constants: tuple[Regression, Array, Array], X: Array, Y: Array, weight: Array
) -> Array:
    fit, projection, intercept_leverage = constants
    residual, values = fit.residuals(X, Y)
    rest = (1 - weight * ((matmul(projection, values) ** 2).sum(0) + intercept_leverage))[:, None]
    return unless_failed(residual / rest, (rest > 0) & is_accurate(len(values) / rest, X.dtype))


@eqx.filter_jit
def _may_be_quick(basis: Basis, alpha: Array, total: Array) -> Array:
    """Whether the quick sums' jitter is small beside every direction that the fit depends on."""
    rows_per_centre = total / basis.used.sum()
    # Directions whose eigenvalue in the centres' matrix is below the second are shrunk away.
    weakest = jnp.maximum(1 / (basis.whitener**2).sum(1).max(), alpha / rows_per_centre)
    return quick_jitter(basis, total) < 0.05 * weakest * (alpha + rows_per_centre * weakest)


@eqx.filter_jit
def _regress(basis: Basis, sums: Moments, alpha: Array) -> Regression:
    matrix = sums.scatter + jnp.diag(jnp.where(basis.used > 0, alpha, 1))
    V = whitener(matrix)
    condition = (V * V).sum(1) * jnp.diag(matrix)
    error = jax.lax.stop_gradient(condition.max()) * jnp.finfo(V.dtype).eps * len(V) ** 0.5
    return Regression(basis, sums, alpha, V, matmul(V, matmul(V.T, sums.cross)), error)


def _misfit(fit: Regression, X: Array, Y: Array, weight: Array) -> Float[Array, "m t"]:
    residual, values = fit.residuals(X, Y)
    return matmul(values, weight[:, None] * residual)


@eqx.filter_jit
def _corrected(fit: Regression, misfit: Array) -> Regression:
    """One step of iterative refinement. Its size, as a change in the fit, is the new error."""
    V = fit.factor
    step = matmul(V.T, matmul(fit.basis.whitener.T, misfit) - fit.alpha * fit.slopes)
    change, size = (
        jnp.linalg.norm(part, axis=0) for part in (step, matmul(V.T, fit.moments.cross))
    )
    error = (change / jnp.where(size == 0, 1, size)).max()
    return fit._replace(slopes=fit.slopes + matmul(V, step), error=error)
