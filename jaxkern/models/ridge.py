"""Kernel ridge regression."""

import equinox as eqx
import numpy as np

from jaxkern.boundary import precise_method
from jaxkern.inputs import as_dataset
from jaxkern.kernels.base import require_kernel, scalar, typical_value
from jaxkern.kernels.explicit import feature_count
from jaxkern.linalg.dense import matmul
from jaxkern.linalg.products import cancellation, gram
from jaxkern.linalg.programs import Names, Slopes
from jaxkern.models.expansion import Expansion
from jaxkern.models.held_out import Dataset, Folds
from jaxkern.models.primal import (
    fit_minimum_norm,
    fit_primal,
    has_few_features,
    is_narrow,
    primal_loo_residuals,
)
from jaxkern.models.smoother import LinearSmoother
from jaxkern.params import Range, cast, check_values, positive
from jaxkern.runtime.backend import staged, xp
from jaxkern.runtime.precision import Array, Numbers, is_tracing, on_host
from jaxkern.solvers import Solver, as_solver, solver_for
from jaxkern.solvers.base import require_matrices
from jaxkern.solvers.failures import diagnose, least_noise, warn_if_unfinished
from jaxkern.solvers.least_squares import LeastSquares, Terms
from jaxkern.status import MAX_ROUNDING_ERROR, Info, Status


class Ridge(LinearSmoother):
    """Kernel ridge regression, ``coef = (K + alpha I)⁻¹ y``, for one target or many.

    It minimises ``Σ wᵢ (yᵢ - f(xᵢ))² + alpha ‖f‖²``.

    Args:
        kernel: A positive semi-definite kernel.
        alpha: The ridge λ.
        fit_intercept: Whether to add a constant that is not penalised.
        solver: `Cholesky()`, `CG()` or `Nystrom(n_centers)`. None chooses the first if it fits in
            memory, and otherwise the second.
    """

    alpha: Numbers = positive(default=1.0)
    fit_intercept: bool = eqx.field(default=False, static=True, converter=bool)
    solver: Solver | None = None

    def __check_init__(self) -> None:
        require_kernel(self.kernel)
        as_solver(self.solver)

    @precise_method
    def fit(self, X: Numbers, y: Numbers, sample_weight: Numbers = None) -> Expansion:
        """Solve for the coefficients. A failure raises `SolveError`, or gives NaN if traced."""
        check_values(self)
        self.require_columns(X)
        return self.solve(*as_dataset(X, y, sample_weight)).with_columns_of(X)

    def solve(self, X: Numbers, y: Numbers, weight: Numbers) -> Expansion:
        """The fit to checked arrays. Concrete ones need x64 on, and give NumPy arrays."""
        problem = self.problem(X, y, weight)
        fit = self._fit_primal(problem, y) if self._is_primal(X) else self._fit_dual(problem, y)
        if not is_tracing():
            if not fit.info.is_usable:
                raise diagnose(self.kernel, X, weight, "alpha", float(self.alpha))
            warn_if_unfinished(fit.info, stacklevel=5)
        return fit

    @precise_method
    def fit_least_squares(self, X: Numbers, y: Numbers, sample_weight: Numbers = None) -> Expansion:
        """The minimum-norm least-squares solution, for a system that `fit` refuses."""
        rows, y, weight = as_dataset(X, y, sample_weight)
        problem = self.problem(rows, y, weight)
        has_features = not is_tracing() and has_few_features(self.kernel, rows)
        if has_features and (fit := fit_minimum_norm(problem, y)):
            return fit.with_columns_of(X)
        require_matrices(6, rows, "Raise alpha, so that the system can be solved.")
        terms = on_host(_by_pseudo_inverse(problem)).shaped(y)
        return Expansion(self.kernel, rows.copy(), *terms).with_columns_of(X)

    def problem(self, X: Numbers, y: Numbers, weight: Numbers) -> LeastSquares:
        with np.errstate(over="ignore"):  # The solve reports it.
            alpha = scalar("alpha", self.alpha).astype(X.dtype)
        return LeastSquares(
            self.kernel, X, y.reshape(len(y), -1), weight, alpha, self.fit_intercept
        )

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        unit = weight * typical_value(self.kernel, X)
        alpha = Range(0.03 * unit, least_noise(X) * unit, 1e6 * unit)
        return super().ranges(X, y, weight, ard=ard) | {"alpha": alpha}

    def _own_slopes(
        self, problem: LeastSquares, of_alpha: np.ndarray, of_Y: np.ndarray, names: Names
    ) -> Slopes:
        return {"alpha": of_alpha.sum()}

    def _is_primal(self, X: Numbers) -> bool:
        return self.is_dense and is_narrow(self.kernel, X)

    def _leaves_out_by_features(self, X: Numbers) -> bool:
        is_few = 4 * feature_count(self.kernel, X.shape[1]) <= min(len(X), 2000)
        return self._is_primal(X) or (is_few and self._solver.is_exact)

    def _has_pullback(self, data: Dataset) -> bool:
        """JAX differentiates a fit to explicit features."""
        by_features = self._leaves_out_by_features if data.folds is None else self._is_primal
        return super()._has_pullback(data) and not by_features(data.X)

    def _inverts(self, folds: Folds, X: Numbers) -> bool:
        """A fold of the primal costs less than the matrix would."""
        return super()._inverts(folds, X) and not self._is_primal(X)

    def _leave_one_out(self, problem: LeastSquares) -> Array:
        if self._leaves_out_by_features(problem.X):
            return primal_loo_residuals(problem, lambda: self._solver.leave_one_out(problem))
        return super()._leave_one_out(problem)

    def _fit_primal(self, problem: LeastSquares, y: Numbers) -> Expansion:
        fit = fit_primal(problem, y)
        if is_tracing() or not fit.info.ok or fit.cancellation**2 * np.finfo(y.dtype).eps <= 1:
            return fit
        # Huge, opposite slopes may be fitting the rounding between two equal columns.
        shortest = fit_minimum_norm(problem, y)
        return shortest if shortest and shortest.cancellation < fit.cancellation / 1000 else fit

    def _fit_dual(self, problem: LeastSquares, y: Numbers) -> Expansion:
        X, solver = problem.X, solver_for(self.solver, problem.X)
        centers, terms, *_ = solver.regress(problem)
        # With no ridge, coefficients that rounding decides mean that K is singular.
        is_singular = (problem.alpha == 0) & (terms.info.residual > MAX_ROUNDING_ERROR)
        terms = terms.failing({Status.ILL_CONDITIONED: is_singular & terms.info.is_usable})
        if not is_tracing():
            centers, terms = on_host((centers, terms))
            count = feature_count(self.kernel, X.shape[1])
            if has_few_features(self.kernel, X) and solver.hides_features(problem, terms, count):
                by_features = self._fit_primal(problem, y)
                if by_features.info.ok:
                    return by_features
        return Expansion(self.kernel, centers, *terms.shaped(y))


@staged
def _by_pseudo_inverse(problem: LeastSquares) -> Terms:
    (kernel, X, Y, weight, alpha, has_intercept), offset = problem.centred()
    kernel, root, share = cast(kernel, X.dtype), xp.sqrt(weight)[:, None], weight / weight.sum()
    K = gram(kernel, X, X)
    means = has_intercept * matmul(K, share)
    centred = K - means[:, None] - means[None] + matmul(share, means)
    matrix = root * centred * root.T + alpha * xp.eye(len(X), dtype=X.dtype)
    inverse = xp.linalg.pinv(matrix, rtol=10 * len(X) * np.finfo(X.dtype).eps, hermitian=True)
    coef = root * matmul(inverse, root * Y)
    coef -= has_intercept * xp.outer(share, coef.sum(0))
    info = Info(np.int32(Status.OK.value), np.int32(1), xp.zeros((), X.dtype))
    magnified = cancellation(X, coef, xp.sqrt(matmul(share, Y**2)), kernel)
    return Terms(coef, offset - matmul(means, coef), info, magnified)
