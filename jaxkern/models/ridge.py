"""Kernel ridge regression."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxkern.hardware import on_cpu, require_memory, size_class
from jaxkern.hyperparameters import Range, Tunable, cast, check_values, positive
from jaxkern.inputs import as_dataset, pad_rows
from jaxkern.kernels import Kernel
from jaxkern.kernels.base import require_kernel, scalar, typical_value
from jaxkern.linalg.leave_one_out import loo_residuals
from jaxkern.linalg.products import cancellation, kernel_product
from jaxkern.linalg.regularised import System, as_columns, as_folds, largest_diagonal
from jaxkern.models.expansion import Expansion, is_accurate, unless_failed
from jaxkern.precision import Numbers, is_tracing, matmul, on_host, precise_method
from jaxkern.status import MAX_ROUNDING_ERROR, Info, KernelOverflowError, SolveError, Status


class Cholesky(eqx.Module):
    """The dense, exact solver: n³/3 flops, and half of the n × n matrix in memory."""


class Ridge(Tunable):
    """Kernel ridge regression, ``coef = (K + alpha I)⁻¹ y``, for one target or many.

    It minimises ``Σ wᵢ (yᵢ - f(xᵢ))² + alpha ‖f‖²``.

    Args:
        kernel: A positive semi-definite kernel.
        alpha: The ridge λ.
        fit_intercept: Whether to add a constant that is not penalised.
        solver: `Cholesky()`, which is also what None chooses.
    """

    kernel: Kernel
    alpha: Numbers = positive(default=1.0)
    fit_intercept: bool = eqx.field(default=False, static=True, converter=bool)
    solver: Cholesky | None = None

    def __check_init__(self) -> None:
        require_kernel(self.kernel)
        if not isinstance(self.solver, Cholesky | None):
            raise TypeError(f"solver must be None or Cholesky(), not {self.solver!r}.")

    @precise_method
    def fit(self, X: Numbers, y: Numbers, sample_weight: Numbers = None) -> Expansion:
        """Solve for the coefficients. A failure raises `SolveError`, or gives NaN if traced."""
        check_values(self)
        X, y, weight = as_dataset(X, y, sample_weight)
        _require_matrices(0.6, X)
        size = size_class(len(X))
        padded = pad_rows(X, size), pad_rows(y, size), pad_rows(weight, size, 0)
        if is_tracing():
            return self._expansion(X, _solve(self, *padded, X.dtype))
        for factor_dtype in self._factor_dtypes(X, y, weight):
            solution = on_host(_solve(self, *padded, factor_dtype))
            if solution.info.ok:
                return self._expansion(X, solution)
        raise self._diagnose(X, weight)

    @precise_method
    def fit_least_squares(self, X: Numbers, y: Numbers, sample_weight: Numbers = None) -> Expansion:
        """The minimum-norm least-squares solution, for a system that `fit` refuses."""
        X, y, weight = as_dataset(X, y, sample_weight)
        _require_matrices(6, X)
        return self._expansion(X, on_host(_least_squares(self, X, y, weight)))

    def leave_one_out(self, X: Array, y: Array, weight: Array, sketch: bool = False) -> Array:
        """Each row's prediction from the fit to all others, on rows padded to a size class.

        `sketch` allows a much cheaper derivative, which is accurate enough to steer a search.
        """
        _require_matrices(2.5, X)
        system, Y = self._system(X, weight), y.reshape(len(y), -1)
        centred = Y - self._offset(Y, weight)[None]
        residual, precision = loo_residuals(
            system, centred, intercept=self.fit_intercept, sketch=sketch
        )
        # Rounding K perturbs it by about eps √n in norm, which the inverse magnifies.
        condition = jnp.abs(precision * self.kernel.gram_diagonal(X)).max()
        error = jnp.finfo(X.dtype).eps * len(X) ** 0.5 / 2 * condition
        return unless_failed((Y - residual).reshape(y.shape), error <= MAX_ROUNDING_ERROR)

    def leave_out(self, X: Array, y: Array, weight: Array, folds: Int[Array, "k m"]) -> Array:
        """Each fold's predictions from the fit to all other rows, from one factorisation."""
        _require_matrices(2.5, X)
        system = self._system(X, weight)
        coef, intercept, info = self._coefficients(
            lambda B: system.solve_without(B, folds), y.reshape(len(y), -1), weight
        )
        fitted = as_folds(kernel_product(self.kernel, X, X, as_columns(coef)), len(folds))
        held_out = jnp.take_along_axis(fitted, folds[..., None], 1, mode="clip") + intercept
        return unless_failed(held_out.reshape(*folds.shape, *y.shape[1:]), info.ok)

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        unit = weight * typical_value(self.kernel, X)
        smallest = max(1e-10, 300 * float(np.finfo(X.dtype).eps) * len(X) ** 0.5)
        alpha = Range(0.03 * unit, smallest * unit, 1e6 * unit)
        return super().ranges(X, y, weight, ard=ard) | {"alpha": alpha}

    def _system(self, X: Array, weight: Array) -> System:
        """The weighted problem has the matrix ``K + diag(alpha / weight)``.

        At weight zero the noise levels off, so high that the row has no effect within rounding,
        and the derivative with respect to that weight is still right.
        """
        unit, heaviest = largest_diagonal(self.kernel, X), lax.stop_gradient(weight).max()
        alpha, tiny = scalar("alpha", self.alpha), float(jnp.finfo(X.dtype).eps) ** 2
        noise = unit / (weight / heaviest / (alpha / heaviest / unit + tiny) + tiny)
        return System(self.kernel, X, unless_failed(noise, (weight >= 0) & (alpha >= 0)))

    def _offset(self, Y: Array, weight: Array) -> Float[Array, " t"]:
        """A constant that the intercept absorbs. Removing it first preserves digits."""
        if not self.fit_intercept:
            return jnp.zeros_like(Y[0])
        anchor = Y[weight.argmax()]  # Makes the mean of a constant exact.
        return lax.stop_gradient(anchor + matmul(weight / weight.sum(), Y - anchor[None]))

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

    def _factor_dtypes(self, X: np.ndarray, y: np.ndarray, weight: np.ndarray) -> list[Any]:
        """A float32 factor takes half the time, and refinement restores every float64 digit.

        It is tried first when the factorisation outweighs the refinement, and alpha is large
        enough for that to converge quickly.
        """
        rows, width = len(X), X.shape[1] + y[0].size
        if X.dtype == np.float32 or not on_cpu() or rows < 1200 + 40 * width:
            return [X.dtype]
        rounding = np.finfo(np.float32).eps * rows**0.5 * typical_value(self.kernel, X)
        return [np.float32, X.dtype] if rounding * weight.max() < 0.01 * self.alpha else [X.dtype]

    def _expansion(self, X: Numbers, solution: "_Solution") -> Expansion:
        coef, *rest = solution
        return Expansion(self.kernel, X.copy(), coef[: len(X)], *rest)

    def _diagnose(self, X: np.ndarray, weight: np.ndarray) -> SolveError:
        """Explain a failed solve, from the spectrum on at most 2,000 rows."""
        self.kernel.diag(X)  # Raises on overflow.
        rows = np.flatnonzero(weight)[:2000]
        root = np.sqrt(weight[rows], dtype=np.float64)
        spectrum = np.linalg.eigvalsh(np.asarray(self.kernel(X[rows])) * np.outer(root, root))
        if not np.isfinite(spectrum).all():
            return KernelOverflowError.of(self.kernel, X.dtype)
        rounding = 10 * np.finfo(X.dtype).eps * np.abs(spectrum).max()
        if spectrum[0] < -max(rounding, float(self.alpha)):
            return SolveError(
                f"K + alpha I is not positive definite: the {type(self.kernel).__name__} kernel "
                f"has eigenvalue {spectrum[0]:.2g} on this data. Use a PSD kernel, or raise alpha "
                f"above {-spectrum[0]:.2g}."
            )
        return SolveError(
            f"K + alpha I is singular, or too ill-conditioned for {X.dtype}: K's eigenvalues reach "
            f"{spectrum[-1]:.2g}, and alpha is {float(self.alpha):.2g}. Duplicate rows, a wide "
            "kernel or unscaled features cause this. Raise alpha"
            + (", or use float64." if X.dtype == np.float32 else ".")
        )


class _Solution(NamedTuple):
    coef: Numbers
    intercept: Numbers
    info: Info
    cancellation: Numbers


def _require_matrices(count: float, X: Numbers) -> None:
    needed = count * len(X) ** 2 * X.dtype.itemsize
    require_memory(needed, f"A dense solve on {len(X):,} rows", "Fit a subset of the rows.")


def _cancellation(model: Ridge, X: Array, Y: Array, weight: Array, coef: Array) -> Array:
    centred = jnp.where(weight[:, None] > 0, Y - model._offset(Y, weight)[None], 0)
    scale = jnp.linalg.norm(centred, axis=0) / jnp.sqrt(jnp.sum(weight > 0, dtype=Y.dtype))
    return cancellation(*lax.stop_gradient((X, coef, scale)), model.kernel)


@eqx.filter_jit
def _solve(model: Ridge, X: Array, y: Array, weight: Array, factor_dtype: Any) -> _Solution:
    model, Y = cast(model, X.dtype), y.reshape(len(y), -1)
    system = model._system(X, weight)
    coef, intercept, info = model._coefficients(lambda B: system.solve(B, factor_dtype), Y, weight)
    # A row of weight zero gets exactly zero, and keeps its derivative.
    coef -= lax.stop_gradient(jnp.where(weight[:, None] == 0, coef, 0))
    magnified = _cancellation(model, X, Y, weight, coef)
    status = jnp.select(
        [jnp.isnan(system.unit()), info.ok & ~is_accurate(magnified, X.dtype)],
        [Status.OVERFLOW.value, Status.ILL_CONDITIONED.value],
        info.status,
    )
    info = Info(status.astype(jnp.int32), info.steps, info.residual)
    coef, intercept = jax.tree.map(lambda part: unless_failed(part, info.ok), (coef, intercept))
    return _Solution(coef.reshape(y.shape), intercept.reshape(y.shape[1:]), info, magnified)


@eqx.filter_jit
def _least_squares(model: Ridge, X: Array, y: Array, weight: Array) -> _Solution:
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
    magnified = _cancellation(model, X, Y, weight, coef)
    return _Solution(coef.reshape(y.shape), intercept.reshape(y.shape[1:]), info, magnified)
