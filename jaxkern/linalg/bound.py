"""Titsias's bound on a Gaussian log density, with its derivatives in closed form.

The bound puts ``Q = Φ Φᵀ`` in the place of K, and charges ``Σ pᵢ (Kᵢᵢ - Qᵢᵢ)`` for what that omits.
Here p is one over the noise, ``S = Φᵀ diag(p) Φ``, W is the whitener, and c the fit's coefficients.
The charge counts as part of the log determinant, which then has these cotangents:

    2 pᵢ W ((I + S)⁻¹ - I) φᵢ   for k(centers, xᵢ),
    W ((I + S)⁻¹ - I + S) Wᵀ    for the centres' own matrix.

The quadratic is the minimum of ``Σ pᵢ rᵢ² + cᵀ K c``, and so has the slopes of that at a fixed c.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from jaxkern.inputs import blocks
from jaxkern.kernels import Kernel
from jaxkern.kernels.programs import on_cores
from jaxkern.linalg.cotangents import SystemSlopes
from jaxkern.linalg.dense import matmul
from jaxkern.linalg.devices import sum_blocks
from jaxkern.linalg.inducing import InducingFactor
from jaxkern.linalg.likelihood import GaussianTerms, TermsPullback
from jaxkern.linalg.low_rank import PROCESS_JITTER, Basis, jittered
from jaxkern.linalg.products import kernel_product
from jaxkern.linalg.programs import Names, Slopes, added, diagonal_pullback, weighted_slopes
from jaxkern.linalg.regularised import System
from jaxkern.linalg.subspace import Regression
from jaxkern.runtime.backend import program, xp
from jaxkern.runtime.hardware import stream_rows
from jaxkern.runtime.precision import Array, on_device
from jaxkern.status import MAX_ROUNDING_ERROR, is_accurate, unless_failed

# The host holds the slopes in the centres from this many blocks of rows at once.
_BLOCKS_PER_BATCH = 32


class _Inputs(NamedTuple):
    """What the fit to the features depends on."""

    kernel: Kernel
    centers: Float[Array, "m d"]
    is_center: Bool[Array, " m"]
    X: Float[Array, "n d"]
    Y: Float[Array, "n t"]
    precision: Float[Array, " n"]

    def fit(self) -> Regression:
        basis = Basis.of(self.kernel, self.centers, self.is_center, PROCESS_JITTER)
        return Regression.of_process(basis, self.X, self.Y, self.precision)


class _Cotangents(NamedTuple):
    """The m × m factors of the formulas above.

    Attributes:
        whitener: W, with rows of zeros for the centres that are not in use.
        of_features: ``W ((I + S)⁻¹ - I)``. Taking the last W into it too would square the
            condition number.
    """

    whitener: Float[Array, "m m"]
    of_features: Float[Array, "m m"]
    of_centers: Float[Array, "m m"]
    coef: Float[Array, "m t"]

    @classmethod
    def of(cls, fit: Regression, count: int) -> "_Cotangents":
        """For the first `count` centres, since the rest are padding."""
        factor = InducingFactor.of(fit, count)
        W, V, S = factor.whitener, factor.root, factor.scatter
        of_features = matmul(W, matmul(V, V.T) - xp.eye(count, dtype=W.dtype))
        of_centers = matmul(of_features + matmul(W, S), W.T)
        return cls(W, of_features, of_centers, fit.expansion()[0][:count])

    def directions(self, values: Float[Array, "n m"]) -> Float[Array, "n m"]:
        """Each row's cotangent in the log determinant, over ``2 pᵢ``."""
        return matmul(matmul(values, self.whitener), self.of_features.T)


def bound_terms(
    system: System, centers: Array, is_center: Array, Y: Float[Array, "n t"], used: Array
) -> GaussianTerms:
    """The terms in a trace."""
    inputs = _Inputs(system.kernel, centers, is_center, system.X, Y, used / system.noise)
    return _completed(system, inputs, used, *_feature_terms(inputs))


def linearised_bound(
    system: System,
    centers: np.ndarray,
    is_center: np.ndarray,
    Y: np.ndarray,
    used: np.ndarray,
    tunes_centers: bool,
) -> tuple[GaussianTerms, np.ndarray, TermsPullback]:
    """The same on the host, with each residual over its noise, and a pullback."""
    kernel, X, precision = system.kernel, system.X, used / system.noise
    inputs = _Inputs(kernel, centers, is_center, X, Y, precision)
    fit = inputs.fit()
    residuals = Y - kernel_product(kernel, X, centers, fit.expansion()[0])
    scaled = precision[:, None] * residuals

    def pull(cotangents: np.ndarray, names: Names) -> SystemSlopes:
        of_quadratic, of_determinant = cotangents.tolist()
        factors, moving = _Cotangents.of(fit, len(centers)), _Moving(kernel, names, tunes_centers)
        own = of_quadratic * matmul(factors.coef, factors.coef.T)
        own = jittered(own + of_determinant * factors.of_centers, fit.basis.used, PROCESS_JITTER)
        of_own, own_moves = _own_slopes(moving, centers, own)
        weights = 2 * of_determinant * precision, -2 * of_quadratic * scaled
        of_rows, moves, forms = _row_slopes(moving, centers, factors, X, *weights)
        of_diagonal = diagonal_pullback(kernel, names, X, of_determinant * precision)
        of_kernel, of_centers = added(of_own, of_rows, of_diagonal), own_moves + moves

        of_precision = of_quadratic * (residuals**2).sum(1)
        of_precision += of_determinant * (system.diagonal + forms - system.noise)
        of_noise = -precision * (precision * of_precision)
        return SystemSlopes(lambda _: of_kernel, of_noise, 2 * of_quadratic * scaled, of_centers)

    return _completed(system, inputs, used, *_terms_of(fit, inputs)), scaled, pull


class _Moving(NamedTuple):
    """What to differentiate. Centres that only number some objects have no derivative."""

    kernel: Kernel
    names: Names
    has_centers: bool

    def slopes(self, X: Array | None, centers: Array, W: Array) -> tuple[Slopes, Array]:
        """Those of ``Σ W ∘ kernel(X, centers)``, where no X stands for the centres."""

        def matrix(kernel: Kernel, moved: Array) -> Array:
            moved = moved if self.has_centers else centers
            return kernel.gram(moved if X is None else X, moved)

        return weighted_slopes(matrix, self.kernel, self.names, W, centers)


@program
def _own_slopes(moving: _Moving, centers: Array, W: Array) -> tuple[Slopes, Array]:
    return moving.slopes(None, centers, W)


def _row_slopes(
    moving: _Moving, centers: Array, factors: _Cotangents, X: Array, *weights: Array
) -> tuple[Slopes, np.ndarray, np.ndarray]:
    """`_block_slopes` on all rows."""
    constants, size = on_device((moving, centers, factors)), stream_rows() // 2
    parts = [*zip(blocks(X, size), *(blocks(part, size, 0) for part in weights), strict=True)]
    of_kernel, of_centers, forms = Slopes(), np.zeros_like(centers), []
    for start in range(0, len(parts), _BLOCKS_PER_BATCH):
        batch = [[rows for _, rows in part] for part in parts[start : start + _BLOCKS_PER_BATCH]]
        for slopes, moves, form in on_cores(lambda rows: _block_slopes(*constants, *rows), batch):
            of_kernel, of_centers = added(of_kernel, slopes), of_centers + moves
            forms.append(form)
    return of_kernel, of_centers, np.concatenate(forms)[: len(X)]


@program
def _block_slopes(
    moving: _Moving,
    centers: Array,
    factors: _Cotangents,
    X: Array,
    of_directions: Float[Array, " n"],
    of_predictions: Float[Array, "n t"],
) -> tuple[Slopes, Array, Array]:
    """The slopes through these rows' kernel values, and each row's ``φᵀ ((I + S)⁻¹ - I) φ``."""
    values = moving.kernel.gram(X, centers)
    directions = factors.directions(values)
    cotangent = of_directions[:, None] * directions + matmul(of_predictions, factors.coef.T)
    return *moving.slopes(X, centers, cotangent), (directions * values).sum(1)


def _completed(
    system: System, inputs: _Inputs, used: Array, quadratic: Array, log_determinant: Array
) -> GaussianTerms:
    """With the part that needs no features. The noise stands for the pivots, as their floor."""
    own = (used * xp.log(system.noise) + inputs.precision * system.diagonal).sum()
    return GaussianTerms(quadratic, log_determinant + own, system.noise)


def _terms_of(fit: Regression, inputs: _Inputs) -> tuple[Array, Array]:
    """The quadratic, and ``log det (I + S) - tr S``."""
    total = (inputs.precision[:, None] * inputs.Y**2).sum()
    quadratic = total - (fit.moments.cross * fit.slopes).sum()
    log_determinant = -2 * xp.log(xp.diag(fit.factor)).sum() - xp.trace(fit.moments.scatter)
    cancellation = total / xp.where(total > 0, abs(quadratic), 1)
    is_sound = (fit.error <= MAX_ROUNDING_ERROR) & is_accurate(cancellation, total.dtype)
    return unless_failed(quadratic, is_sound), unless_failed(log_determinant, is_sound)


@eqx.filter_custom_jvp
def _feature_terms(inputs: _Inputs) -> tuple[Array, Array]:
    return _terms_of(inputs.fit(), inputs)


@_feature_terms.def_jvp
def _feature_terms_jvp(
    primals: tuple[_Inputs], tangents: tuple[_Inputs]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    [inputs] = primals
    fit = inputs.fit()
    _, slopes = eqx.filter_jvp(_tangent_plane(inputs, fit), primals, tangents)
    return _terms_of(fit, inputs), slopes


def _tangent_plane(at: _Inputs, fit: Regression) -> Callable[[_Inputs], tuple[Array, Array]]:
    """A function with the terms' first derivatives at this point, and no factorisation inside."""
    factors = _Cotangents.of(fit, len(at.centers))

    def plane(moved: _Inputs) -> tuple[Array, Array]:
        constants = factors, (at.kernel, at.centers), (moved.kernel, moved.centers)
        rows = at.X, moved.X, moved.Y, xp.column_stack([at.precision, moved.precision])
        quadratic, log_determinant = sum_blocks(_block_plane, constants, stream_rows(), *rows)
        K = moved.kernel.gram(moved.centers, moved.centers)
        K = jittered(K, at.is_center.astype(K.dtype), PROCESS_JITTER)
        quadratic += (factors.coef * matmul(K, factors.coef)).sum()
        return quadratic, log_determinant + (factors.of_centers * K).sum()

    return plane


def _block_plane(
    constants: tuple[_Cotangents, tuple[Kernel, Array], tuple[Kernel, Array]],
    X: Array,
    moved_X: Array,
    moved_Y: Array,
    precisions: Float[Array, "n 2"],
) -> tuple[Array, Array]:
    factors, (kernel, centers), (moved_kernel, moved_centers) = constants
    values, moved_values = kernel.gram(X, centers), moved_kernel.gram(moved_X, moved_centers)
    precision, moved_precision = precisions[:, :1], precisions[:, 1:]
    quadratic = moved_precision * (moved_Y - matmul(moved_values, factors.coef)) ** 2
    moved = 2 * precision * moved_values + moved_precision * values
    return quadratic.sum(), (factors.directions(values) * moved).sum()
