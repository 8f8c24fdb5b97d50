"""Ridge regression on the Nyström features of a few centres."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxkern.inputs import pad_rows
from jaxkern.linalg.cholesky import whitener
from jaxkern.linalg.dense import matmul
from jaxkern.linalg.devices import HOST_BLOCKS, map_blocks, sum_blocks
from jaxkern.linalg.iterative import ratio
from jaxkern.linalg.low_rank import (
    Basis,
    Moments,
    feature_moments,
    moments,
    quick_jitter,
    streamed,
)
from jaxkern.linalg.products import gram, gram_diagonal
from jaxkern.runtime.backend import is_on_host, program, staged, xp
from jaxkern.runtime.hardware import block_rows, round_up, stream_rows
from jaxkern.runtime.loops import checkpointed
from jaxkern.runtime.precision import Array, Numbers, is_tracing, on_host, without_derivatives
from jaxkern.status import (
    is_accurate,
    unless_failed,
)

# An approximate fit is refined until it would move by less than the first share. Each pass over
# the rows must shrink that move by the second, or exact sums are faster.
_REFINED, _SLOWEST_RATE = 1e-6, 0.45
# A sample of this many rows for each centre gives a rate of about a quarter, and so takes about
# this many passes more than sums over all rows would.
_ROWS_PER_CENTRE, _EXTRA_PASSES = 20, 8


class _Sum(NamedTuple):
    """The function ``coefᵀ basis.shifted(x) + offset``. It needs no whitener."""

    basis: Basis
    coef: Float[Array, "m t"]
    offset: Float[Array, " t"]

    def residuals(self, X: Array, Y: Array) -> tuple[Float[Array, "n t"], Float[Array, "n m"]]:
        """The targets less the function, and the shifted kernel values."""
        kernel, centers, used, _, shift, _ = self.basis
        values = gram(kernel, X, centers) * used[None] - shift[None]
        return Y - self.offset[None] - matmul(values, self.coef), values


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
        if not is_tracing() and len(X) > 8 * len(basis.used):
            for sums in _approximate_moments(basis, X, Y, weight, alpha, intercept):
                if fit := _refined(_regress(basis, sums, alpha), X, Y, weight, intercept):
                    return fit
        return _regress(basis, moments(basis, X, Y, weight, centred=intercept), alpha)

    @classmethod
    def of_process(cls, basis: Basis, X: Numbers, Y: Numbers, precision: Numbers) -> "Regression":
        """With a standard normal prior, from exact sums, so that the factor gives variances."""
        return cls.of_moments(basis, feature_moments(basis, X, Y, precision))

    @classmethod
    def of_moments(cls, basis: Basis, sums: Moments) -> "Regression":
        return _regress(basis, sums, np.ones((), basis.centers.dtype))

    def expansion(self) -> tuple[Float[Array, "m t"], Float[Array, " t"]]:
        """The coefficient of each centre, and the intercept."""
        coef = matmul(self.basis.whitener, self.slopes) * self.basis.used[:, None]
        return coef, self.moments.offset - matmul(self.moments.origin + self.basis.shift, coef)

    def as_sum(self) -> _Sum:
        basis = self.basis._replace(shift=self.basis.shift + self.moments.origin, whitener=None)
        return _Sum(basis, self.expansion()[0], self.moments.offset)

    def leave_one_out(
        self, X: Array, Y: Array, weight: Array, intercept: bool
    ) -> tuple[Float[Array, "n t"], Float[Array, " n"]]:
        """Each row's residual in the fit to all others on the same centres, and the fit's variance.

        That is in units of the noise of a row of weight one.
        """
        projection = matmul(self.basis.whitener, self.factor)
        block = checkpointed(_left_out)
        constants = self.as_sum(), projection, intercept / self.moments.total
        both = map_blocks(block, constants, stream_rows(), X, Y, weight)
        return both[:, :-1], both[:, -1]

    def unexplained(self, X: Array) -> Float[Array, " n"]:
        """``k(x, x) - ‖φ(x)‖²``: the prior variance that the features cannot express."""
        return map_blocks(checkpointed(_unexplained), self.basis, stream_rows(), X)


def _unexplained(basis: Basis, X: Array) -> Array:
    features = matmul(gram(basis.kernel, X, basis.centers) * basis.used[None], basis.whitener)
    return xp.maximum(gram_diagonal(basis.kernel, X) - (features**2).sum(1), 0)


def _left_out(constants: tuple[_Sum, Array, Array], X: Array, Y: Array, weight: Array) -> Array:
    fit, projection, intercept_leverage = constants
    residual, values = fit.residuals(X, Y)
    variance = (matmul(values, projection) ** 2).sum(1) + intercept_leverage
    rest = (1 - weight * variance)[:, None]
    is_sound = (rest > 0) & is_accurate(len(projection) / rest, X.dtype)
    return unless_failed(xp.column_stack([residual, variance]) / rest, is_sound)


@staged
def _may_be_quick(basis: Basis, alpha: Array, total: Array) -> Array:
    """Whether the quick sums' jitter is small beside every direction that the fit depends on."""
    rows_per_centre = total / basis.used.sum()
    # Directions whose eigenvalue in the centres' matrix is below the second are shrunk away.
    weakest = xp.maximum(1 / (basis.whitener**2).sum(1).max(), alpha / rows_per_centre)
    return quick_jitter(basis, total) < 0.05 * weakest * (alpha + rows_per_centre * weakest)


@staged
def _regress(basis: Basis, sums: Moments, alpha: Array) -> Regression:
    matrix = sums.scatter + xp.diag(xp.where(basis.used > 0, alpha, 1))
    V = whitener(matrix)
    condition = (V * V).sum(1) * xp.diag(matrix)
    error = without_derivatives(condition.max()) * xp.finfo(V.dtype).eps * len(V) ** 0.5
    return Regression(basis, sums, alpha, V, matmul(V, matmul(V.T, sums.cross)), error)


def _approximate_moments(
    basis: Basis, X: Numbers, Y: Numbers, weight: Numbers, alpha: Array, intercept: bool
) -> Iterator[Moments]:
    """Those that may be good enough to precondition a refinement, from the cheapest up."""
    quick, centres = bool(_may_be_quick(basis, alpha, weight.sum())), len(basis.used)
    rows = np.flatnonzero(weight)
    size = round_up(max(_ROWS_PER_CENTRE * centres, len(rows) // 12), 8 * stream_rows())
    # A kernel value takes about 130 flops, and the extra passes must cost less than the sums.
    pass_flops = 130 + 2 * X.shape[1] + 4 * Y.shape[1]
    if len(rows) >= 3 * size and _EXTRA_PASSES * pass_flops <= centres * (2 - quick):
        sample = np.sort(np.random.default_rng(0).choice(rows, size, replace=False))
        # A sample with far too little of the weight has missed the rows that matter.
        if (scale := weight.sum() / weight[sample].sum()) < 2 * len(rows) / size:
            data = X[sample], Y[sample], scale * weight[sample]
            yield moments(basis, *data, centred=intercept, quick=quick)
    if quick:
        yield moments(basis, X, Y, weight, centred=intercept, quick=True)


def _refined(
    fit: Regression, X: Numbers, Y: Numbers, weight: Numbers, intercept: bool
) -> Regression | None:
    """Conjugate gradients from an approximate fit, with its factor as the preconditioner.

    The unknowns are the slopes, with the offset as a last row. None if they converge slowly.
    """

    def descent(x: np.ndarray) -> tuple[Numbers, Numbers]:
        trial = _moved(fit, x)
        misfit = streamed(_misfit, trial.as_sum(), X, Y, weight)
        return on_host(_descent(trial, misfit, intercept))

    x = np.vstack([fit.slopes, fit.moments.offset])
    (residual, step), direction, before = descent(x), 0 * x, np.inf
    # The squared size of the fit. The second term counts if a sample missed most of it.
    size = (x[:-1] * np.asarray(fit.moments.cross)).sum(0) + (residual * step).sum(0)
    for passes in itertools.count():
        product = (residual * step).sum(0)
        error = np.sqrt(np.abs(ratio(product, size))).max()
        if error <= _REFINED:
            return _moved(fit, x + step)._replace(error=np.maximum(error, fit.error))
        if not error <= _SLOWEST_RATE**passes:
            break
        direction, before = step + ratio(product, before) * direction, product
        # Both are linear in x, and each pass finds them afresh, so rounding cannot pile up.
        ahead, step_ahead = descent(x + direction)
        length = ratio(product, (direction * (residual - ahead)).sum(0))
        x = x + length * direction
        residual, step = residual + length * (ahead - residual), step + length * (step_ahead - step)
    return None


def _moved(fit: Regression, x: Numbers) -> Regression:
    return fit._replace(slopes=x[:-1], moments=fit.moments._replace(offset=x[-1]))


def _misfit(fit: _Sum, X: Array, Y: Array, weight: Array) -> tuple[Array, Array]:
    """The weighted residuals' products with the shifted kernel values, and their sum."""
    if not is_on_host():
        return _block_misfit(fit, X, Y, weight)
    size = HOST_BLOCKS * stream_rows()
    return _fused_misfit(fit, pad_rows(X, size), pad_rows(Y, size), pad_rows(weight, size, 0))


@program
def _fused_misfit(fit: _Sum, *rows: Array) -> tuple[Array, Array]:
    """Both products read each block of kernel values while it is in cache."""
    return sum_blocks(_block_misfit, fit, block_rows(2 * len(fit.coef)), *rows)


def _block_misfit(fit: _Sum, X: Array, Y: Array, weight: Array) -> tuple[Array, Array]:
    # XLA multiplies by one column on one core, and by two on all.
    targets = Y.shape[1]
    fit = fit._replace(coef=pad_rows(fit.coef.T, max(targets, 2), 0).T)

    residual, values = fit.residuals(X, Y)
    weighted = weight[None] * residual.T
    return matmul(weighted, values)[:targets], weighted.sum(1)[:targets]


@staged
def _descent(fit: Regression, misfit: tuple[Array, Array], intercept: bool) -> tuple[Array, Array]:
    """The residual of the normal equations, and the step that the factor makes of it."""
    V, of_offset = fit.factor, intercept * misfit[1]
    of_slopes = matmul(misfit[0], fit.basis.whitener).T - fit.alpha * fit.slopes
    step = matmul(V, matmul(of_slopes.T, V).T), of_offset / fit.moments.total
    return xp.vstack([of_slopes, of_offset]), xp.vstack(step)
