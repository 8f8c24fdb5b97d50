"""The regularised least-squares problem behind ridge and Gaussian processes, and its solution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxkern.inputs import pad_rows
from jaxkern.kernels import Kernel
from jaxkern.linalg.products import magnification
from jaxkern.linalg.refinement import largest_entries
from jaxkern.linalg.regularised import System
from jaxkern.params import cast
from jaxkern.runtime.backend import working_size, xp
from jaxkern.runtime.precision import Array, Numbers, namespace, without_derivatives
from jaxkern.status import Info, Status, first_status, is_accurate, unless_failed


class LeastSquares(NamedTuple):
    """Minimise ``Σ weightᵢ / alphaᵢ ‖Yᵢ - f(Xᵢ) - b‖² + ‖f‖²``, where b is zero or free.

    Attributes:
        alpha: One for all rows, or one for each.
    """

    kernel: Kernel
    X: Float[Array, "n d"]
    Y: Float[Array, "n t"]
    weight: Float[Array, " n"]
    alpha: Numbers
    has_intercept: bool

    def padded(self) -> "LeastSquares":
        """With rows of weight zero, up to a `working_size`."""
        size = working_size(len(self.X))
        return self._replace(
            X=pad_rows(self.X, size),
            Y=pad_rows(self.Y, size),
            weight=pad_rows(self.weight, size, 0),
            alpha=pad_rows(self.alpha, size) if self.alpha.ndim else self.alpha,
        )

    def on_rows(self, rows: np.ndarray) -> "LeastSquares":
        alpha = self.alpha[rows] if self.alpha.ndim else self.alpha
        return self._replace(X=self.X[rows], Y=self.Y[rows], weight=self.weight[rows], alpha=alpha)

    def system(self) -> System:
        return System.weighted(cast(self.kernel, self.X.dtype), self.X, self.alpha, self.weight)

    def centred(self) -> tuple["LeastSquares", Float[Array, " t"]]:
        """Less a constant that the intercept absorbs, which preserves digits; and that constant."""
        arrays, Y, weight = namespace(self.Y, self.weight), self.Y, self.weight
        if not self.has_intercept:
            return self, arrays.zeros(Y.shape[1], Y.dtype)
        anchor = arrays.asarray(Y)[weight.argmax()]  # Makes the mean of a constant exact.
        mean = anchor + ((weight / weight.sum())[:, None] * (Y - anchor[None])).sum(0)
        offset = without_derivatives(mean)
        return self._replace(Y=Y - offset[None]), offset

    def coefficients(
        self,
        solve: Callable[[Array], tuple[Array, Info]],
        B: Float[Array, "*folds n t"],
        total: Numbers = 0,
    ) -> tuple[Float[Array, "*folds n t"], Float[Array, "*folds 1 t"], Info]:
        """The coefficients and intercept for targets B, given a solver of the `system`.

        Args:
            total: What the intercept makes the coefficients sum to.
        """
        if not self.has_intercept:
            coef, info = solve(B)
            return coef, xp.zeros_like(coef[..., :1, :]), info
        solution, info = solve(xp.concatenate([B, xp.ones_like(B[..., :1])], axis=-1))
        for_targets, for_ones = solution[..., :-1], solution[..., -1:]
        intercept = (for_targets.sum(-2, keepdims=True) - total) / for_ones.sum(-2, keepdims=True)
        return for_targets - for_ones * intercept, intercept, info


class Terms(NamedTuple):
    """The fields of an `Expansion` that a solve finds."""

    coef: Numbers
    intercept: Numbers
    info: Info
    cancellation: Numbers

    def checked(self, problem: LeastSquares, diagonal: Array, is_used: Array) -> "Terms":
        """With their cancellation, and NaN if the solve failed or rounding would swamp their sum.

        Args:
            problem: A centred one, which they solve.
            diagonal, is_used: For each centre, its kernel value, and whether it is not padding.
        """
        # A centre that is not in use gets exactly zero, and keeps its derivative.
        coef = self.coef - without_derivatives(xp.where(is_used[:, None], 0, self.coef))
        is_fitted = problem.weight[:, None] > 0
        targets = xp.where(is_fitted, problem.Y, 0)
        unit = largest_entries(targets)[None]  # In which squares cannot overflow.
        scale = xp.sqrt(((targets / unit) ** 2).sum(0) / is_fitted.sum(dtype=coef.dtype))
        magnified = magnification(diagonal, coef / unit, scale)
        failures = {
            Status.OVERFLOW: ~xp.isfinite(diagonal).all(),
            Status.ILL_CONDITIONED: self.info.is_usable & ~is_accurate(magnified, coef.dtype),
        }
        return self._replace(coef=coef, cancellation=magnified).failing(failures)

    def failing(self, failures: dict[Status, Numbers]) -> "Terms":
        """With the first of these statuses that applies, and NaN if there is no result."""
        info = Info(first_status(failures, self.info.status), self.info.steps, self.info.residual)
        coef, intercept = (unless_failed(part, info.is_usable) for part in self[:2])
        return Terms(coef, intercept, info, self.cancellation)

    def shaped(self, y: Numbers) -> "Terms":
        """With no axis for the targets, if y has none."""
        targets = y.shape[1:]
        return self._replace(
            coef=self.coef.reshape(-1, *targets), intercept=self.intercept.reshape(targets)
        )

    def leading(self, count: int) -> "Terms":
        return self._replace(coef=self.coef[:count])


class Solution(NamedTuple):
    """What a solver makes of a `LeastSquares`.

    Attributes:
        noise, factor: From an exact solver, those of the system that it solved.
    """

    centers: Numbers
    terms: Terms
    noise: Numbers = None
    factor: Any = None
