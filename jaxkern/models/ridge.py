"""Kernel ridge regression."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxkern.boundary import precise_method
from jaxkern.inputs import as_dataset, pad_rows
from jaxkern.kernels import Kernel, Precomputed
from jaxkern.kernels.base import require_kernel, scalar, typical_value
from jaxkern.kernels.explicit import feature_count
from jaxkern.linalg.leave_one_out import loo_residuals
from jaxkern.linalg.products import cancellation, kernel_product
from jaxkern.linalg.regularised import System, as_columns, as_folds
from jaxkern.linalg.tiles import is_slow, stored
from jaxkern.models.expansion import Expansion, Terms
from jaxkern.models.primal import (
    PrimalFit,
    fit_minimum_norm,
    fit_primal,
    has_few_features,
    is_narrow,
    primal_loo_residuals,
)
from jaxkern.params import Range, Tunable, cast, check_values, positive
from jaxkern.runtime.hardware import make_room_for_code, memory_limit, on_cpu, size_class
from jaxkern.runtime.precision import Numbers, is_tracing, matmul, namespace, on_host
from jaxkern.solvers.exact import (
    CG,
    Cholesky,
    diagnose,
    exact_solver,
    least_noise,
    require_matrices,
    warn_if_unfinished,
)
from jaxkern.solvers.nystrom import Nystrom, Regression, require_center_columns
from jaxkern.status import MAX_ROUNDING_ERROR, Info, Status, unless_failed

_LOW_RANK = "Use fewer rows, or solver=Nystrom(n_centers)."


class Ridge(Tunable):
    """Kernel ridge regression, ``coef = (K + alpha I)⁻¹ y``, for one target or many.

    It minimises ``Σ wᵢ (yᵢ - f(xᵢ))² + alpha ‖f‖²``.

    Args:
        kernel: A positive semi-definite kernel.
        alpha: The ridge λ.
        fit_intercept: Whether to add a constant that is not penalised.
        solver: `Cholesky()`, `CG()` or `Nystrom(n_centers)`. None chooses the first if it fits in
            memory, and otherwise the second.
    """

    kernel: Kernel
    alpha: Numbers = positive(default=1.0)
    fit_intercept: bool = eqx.field(default=False, static=True, converter=bool)
    solver: Cholesky | CG | Nystrom | None = None

    def __check_init__(self) -> None:
        require_kernel(self.kernel)
        if not isinstance(self.solver, Cholesky | CG | Nystrom | None):
            raise TypeError(
                f"solver must be None, Cholesky(), CG() or Nystrom(n_centers), not {self.solver!r}."
            )

    @property
    def search_rows(self) -> int:
        return 20_000 if isinstance(self.solver, Nystrom) else 10_000

    @property
    def is_dense(self) -> bool:
        """Whether the held-out losses may hold n × n matrices."""
        return isinstance(self.solver, Cholesky | None)

    @precise_method
    def fit(self, X: Numbers, y: Numbers, sample_weight: Numbers = None) -> Expansion:
        """Solve for the coefficients. A failure raises `SolveError`, or gives NaN if traced."""
        check_values(self)
        require_center_columns(self.solver, X)
        return self.solve(*as_dataset(X, y, sample_weight)).with_columns_of(X)

    def solve(self, X: Numbers, y: Numbers, weight: Numbers) -> Expansion:
        """The fit to checked arrays. Concrete ones need x64 on, and give NumPy arrays."""
        primal = self.kernel, self.alpha, self.fit_intercept, X, y, weight
        if is_tracing():
            return fit_primal(*primal) if self._is_primal(X) else self._fit_dual(X, y, weight)
        make_room_for_code()
        fit = fit_primal(*primal) if self._is_primal(X) else self._fit_dual(X, y, weight)
        if self._has_lost_digits(fit, X, weight):
            other = fit_primal(*primal)
            fit = other if other.info.ok else fit
        if not fit.info.is_usable:
            raise diagnose(self.kernel, X, weight, "alpha", float(self.alpha))
        if isinstance(fit, PrimalFit) and fit.cancellation**2 * np.finfo(X.dtype).eps > 1:
            # Huge, opposite slopes may be fitting the rounding between two equal columns.
            settings = self.kernel, float(self.alpha), self.fit_intercept
            shortest = fit_minimum_norm(*settings, X, y, weight)
            if shortest and shortest.cancellation < fit.cancellation / 1000:
                fit = shortest
        warn_if_unfinished(fit.info, stacklevel=5)
        return fit

    @precise_method
    def fit_least_squares(self, X: Numbers, y: Numbers, sample_weight: Numbers = None) -> Expansion:
        """The minimum-norm least-squares solution, for a system that `fit` refuses."""
        rows, y, weight = as_dataset(X, y, sample_weight)
        if not is_tracing() and has_few_features(self.kernel, rows):
            settings = self.kernel, float(self.alpha), self.fit_intercept
            if fit := fit_minimum_norm(*settings, rows, y, weight):
                return fit.with_columns_of(X)
        require_matrices(6, rows, "Raise alpha, so that the system can be solved.")
        terms = on_host(_least_squares(self, rows, y, weight))
        return Expansion(self.kernel, rows.copy(), *terms).with_columns_of(X)

    def leave_one_out(self, X: Array, y: Array, weight: Array, sketch: bool = False) -> Array:
        """Each row's prediction from the fit to all others, on rows padded to a size class.

        `sketch` allows a much cheaper derivative, which is accurate enough to steer a search.
        """
        Y, intercept = y.reshape(len(y), -1), self.fit_intercept
        centred = Y - self._offset(Y, weight)[None]
        if isinstance(self.solver, Nystrom):
            fit, _ = self._regression(self.solver, X, centred, weight)
            residual = fit.leave_one_out(X, centred, weight, intercept)
            return y - unless_failed(residual, fit.error <= MAX_ROUNDING_ERROR).reshape(y.shape)
        require_matrices(2.5, X, _LOW_RANK)

        def from_dual() -> Array:
            system = self._system(X, weight)
            return loo_residuals(system, centred, intercept=intercept, sketch=sketch)

        if self._is_primal(X) or 4 * feature_count(self.kernel, X.shape[1]) <= min(len(X), 2000):
            alpha, data = scalar("alpha", self.alpha), (X, centred, weight)
            residual = primal_loo_residuals(self.kernel, alpha, intercept, data, from_dual)
        else:
            residual = from_dual()
        return y - residual.reshape(y.shape)

    def leave_out(self, X: Array, y: Array, weight: Array, folds: Int[Array, "k m"]) -> Array:
        """Each fold's predictions from the fit to all other rows, from one factorisation."""

        def refit(rows: Array) -> Array:
            fit = self.solve(X, y, jnp.asarray(weight).at[rows].set(0, mode="drop"))
            return fit.evaluate(X.take(rows, 0, mode="clip"))

        if self._is_primal(X):  # Each fold then costs less than the matrix would.
            return lax.map(jax.checkpoint(refit), folds)
        require_matrices(2.5, X, _LOW_RANK)
        system = self._system(X, weight)
        coef, intercept, info = self._coefficients(
            lambda B: system.solve_without(B, folds), y.reshape(len(y), -1), weight
        )
        fitted = as_folds(kernel_product(self.kernel, X, X, as_columns(coef)), len(folds))
        held_out = jnp.take_along_axis(fitted, folds[..., None], 1, mode="clip") + intercept
        return unless_failed(held_out.reshape(*folds.shape, *y.shape[1:]), info.ok)

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        unit = weight * typical_value(self.kernel, X)
        alpha = Range(0.03 * unit, least_noise(X) * unit, 1e6 * unit)
        return super().ranges(X, y, weight, ard=ard) | {"alpha": alpha}

    def _system(self, X: Array, weight: Array) -> System:
        return System.weighted(self.kernel, X, scalar("alpha", self.alpha), weight)

    def _offset(self, Y: Numbers, weight: Numbers) -> Float[Array, " t"]:
        """A constant that the intercept absorbs. Removing it first preserves digits."""
        xp = namespace(Y, weight)
        if not self.fit_intercept:
            return xp.zeros(Y.shape[1], Y.dtype)
        anchor = xp.asarray(Y)[weight.argmax()]  # Makes the mean of a constant exact.
        mean = anchor + ((weight / weight.sum())[:, None] * (Y - anchor[None])).sum(0)
        return mean if xp is np else lax.stop_gradient(mean)

    def _is_primal(self, X: Numbers) -> bool:
        return self.is_dense and is_narrow(self.kernel, X)

    def _has_lost_digits(self, fit: Expansion, X: np.ndarray, weight: np.ndarray) -> bool:
        """Whether rounding spoiled a concrete fit that explicit features would give too."""
        if isinstance(fit, PrimalFit) or not has_few_features(self.kernel, X):
            return False
        eps = np.finfo(X.dtype).eps
        if not isinstance(self.solver, Nystrom):
            return not (fit.info.ok and fit.cancellation**2 * eps < 1)
        # Enough drawn centres span the features, but their jitter hides the smallest of them.
        count = feature_count(self.kernel, X.shape[1])
        spans = self.solver.centers is None and self.solver.n_centers >= count
        return bool(spans and eps * weight.sum() * typical_value(self.kernel, X) > self.alpha)

    def _fit_dual(self, X: Numbers, y: Numbers, weight: Numbers) -> Expansion:
        if isinstance(self.solver, Nystrom):
            centers, terms = self._fit_low_rank(X, y, weight, self.solver)
        else:
            centers, terms = self._fit_exact(X, y, weight, exact_solver(self.solver, X))
        if not is_tracing():
            centers, terms = on_host((centers, terms))
        return Expansion(self.kernel, centers, *terms.leading(len(centers)))

    def _fit_exact(
        self, X: Numbers, y: Numbers, weight: Numbers, solver: Cholesky | CG
    ) -> tuple[Numbers, Terms]:
        size = size_class(len(X))
        model, rows = self, pad_rows(X, size)
        padded = pad_rows(y, size), pad_rows(weight, size, 0)
        if isinstance(solver, Cholesky) and not is_tracing():
            # Refinement reads the matrix again.
            if is_slow(self.kernel, X) and size**2 * X.dtype.itemsize <= memory_limit() / 16:
                model = Ridge(stored(self.kernel, rows), self.alpha, self.fit_intercept)
                rows = Precomputed.rows(size, X.dtype)
            if self._suits_float32(X, y, weight):
                terms = on_host(solver.run(_solve, model, solver, rows, *padded, np.float32))
                if terms.info.ok:
                    return X.copy(), terms
        return X.copy(), solver.run(_solve, model, solver, rows, *padded, X.dtype)

    def _fit_low_rank(
        self, X: Numbers, y: Numbers, weight: Numbers, solver: Nystrom
    ) -> tuple[Numbers, Terms]:
        Y = y.reshape(len(y), -1)
        offset = self._offset(Y, weight)
        centred = Y - offset[None]
        fit, count = cast(self, X.dtype)._regression(solver, X, centred, weight)
        terms = _low_rank_terms(fit, offset, centred, weight).shaped(y)
        return on_host(fit.basis.centers)[:count], terms

    def _regression(
        self, solver: Nystrom, X: Numbers, Y: Numbers, weight: Numbers
    ) -> tuple[Regression, int]:
        basis, count = solver.basis(self.kernel, X, weight)
        alpha = scalar("alpha", self.alpha)
        alpha = unless_failed(alpha, (alpha >= 0) & (weight >= 0).all())
        return Regression.of(basis, X, Y, weight, alpha, self.fit_intercept), count

    def _coefficients(
        self, solve: Callable[[Array], tuple[Array, Info]], Y: Array, weight: Array
    ) -> tuple[Float[Array, "*folds n t"], Float[Array, "*folds 1 t"], Info]:
        if not self.fit_intercept:
            coef, info = solve(Y)
            return coef, jnp.zeros_like(coef[..., :1, :]), info
        offset = self._offset(Y, weight)
        solution, info = solve(jnp.column_stack([Y - offset[None], jnp.ones_like(weight)]))
        for_targets, for_ones = solution[..., :-1], solution[..., -1:]
        # The best intercept makes the coefficients sum to zero.
        shift = for_targets.sum(-2, keepdims=True) / for_ones.sum(-2, keepdims=True)
        return for_targets - for_ones * shift, shift + jnp.broadcast_to(offset, shift.shape), info

    def _suits_float32(self, X: np.ndarray, y: np.ndarray, weight: np.ndarray) -> bool:
        """A float32 factor takes half the time, and refinement restores every float64 digit.

        It is tried first when the factorisation outweighs the refinement, and alpha is large
        enough for that to converge quickly.
        """
        rows, width = len(X), X.shape[1] + y[0].size
        if X.dtype == np.float32 or not on_cpu() or rows < 1200 + 40 * width:
            return False
        rounding = np.finfo(np.float32).eps * rows**0.5 * typical_value(self.kernel, X)
        return bool(rounding * weight.max() < 0.01 * self.alpha)


def _solve(
    model: Ridge, solver: Cholesky | CG, X: Array, y: Array, weight: Array, factor_dtype: Any
) -> Terms:
    model, Y = cast(model, X.dtype), y.reshape(len(y), -1)
    system = model._system(X, weight)
    factor = solver.factorise(system, factor_dtype)
    coef, intercept, info = model._coefficients(
        lambda B: solver.solve(system, factor, B), Y, weight
    )
    # With no ridge, coefficients that rounding decides mean that K is singular.
    is_singular = (model.alpha.max() == 0) & (info.residual > MAX_ROUNDING_ERROR)
    status = jnp.maximum(info.status, is_singular * Status.ILL_CONDITIONED.value)
    info = Info(status, info.steps, info.residual)
    centred = Y - model._offset(Y, weight)[None]
    return Terms.checked(
        model.kernel, X, weight > 0, coef, intercept, info, centred, weight
    ).shaped(y)


@eqx.filter_jit
def _low_rank_terms(fit: Regression, offset: Array, centred: Array, weight: Array) -> Terms:
    (coef, intercept), (kernel, centers, used, *_) = fit.expansion(), fit.basis
    status = jnp.where(
        fit.error <= MAX_ROUNDING_ERROR, Status.OK.value, Status.ILL_CONDITIONED.value
    )
    info = Info(status, jnp.int32(1), fit.error)
    return Terms.checked(kernel, centers, used > 0, coef, intercept + offset, info, centred, weight)


@eqx.filter_jit
def _least_squares(model: Ridge, X: Array, y: Array, weight: Array) -> Terms:
    model, Y = cast(model, X.dtype), y.reshape(len(y), -1)
    K, root, share = model.kernel.gram(X, X), jnp.sqrt(weight)[:, None], weight / weight.sum()
    centred = K
    if model.fit_intercept:
        means = matmul(K, share)
        centred = K - means[:, None] - means[None] + matmul(share, means)
    matrix = root * centred * root.T + model.alpha * jnp.eye(len(X), dtype=X.dtype)
    offset = model._offset(Y, weight)
    coef = root * matmul(jnp.linalg.pinv(matrix, hermitian=True), root * (Y - offset[None]))
    intercept = offset
    if model.fit_intercept:
        coef -= jnp.outer(share, coef.sum(0))
        intercept = offset - matmul(means, coef)
    info = Info(jnp.int32(Status.OK.value), jnp.int32(1), jnp.zeros((), X.dtype))
    scale = jnp.sqrt(matmul(share, (Y - offset[None]) ** 2))
    magnified = cancellation(*lax.stop_gradient((X, coef, scale)), model.kernel)
    return Terms(coef, intercept, info, magnified).shaped(y)
