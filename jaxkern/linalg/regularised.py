"""Differentiable solves with ``K + diag(noise)``."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxkern.kernels import Kernel
from jaxkern.linalg import cholesky
from jaxkern.linalg.products import kernel_product
from jaxkern.linalg.tiles import Tiles, gram_tiles, split
from jaxkern.runtime.lean import largest
from jaxkern.runtime.precision import matmul
from jaxkern.status import MAX_ROUNDING_ERROR, Info, Status, unless_failed

Operator = Callable[[Array], Array]
T = TypeVar("T")

_MANY_TARGETS = 64


class System(NamedTuple):
    """The matrix ``kernel(X) + diag(noise)``. The number of rows must be a size class."""

    kernel: Kernel
    X: Float[Array, "n d"]
    noise: Float[Array, " n"]

    @classmethod
    def weighted(cls, kernel: Kernel, X: Array, alpha: Array, weight: Array) -> "System":
        """The matrix ``K + diag(alpha / weight)``, for one alpha or one for each row.

        At weight zero the noise levels off, so high that the row has no effect within rounding,
        and the derivative with respect to that weight is still right.
        """
        unit, heaviest = largest_diagonal(kernel, X), largest(weight)
        tiny = float(jnp.finfo(X.dtype).eps) ** 2
        noise = unit / (weight / heaviest / (alpha / heaviest / unit + tiny) + tiny)
        return cls(kernel, X, unless_failed(noise, (weight >= 0) & (alpha >= 0)))

    @classmethod
    def padded(cls, kernel: Kernel, X: Array, noise: Array) -> "System":
        """The matrix in which the rows past the end of `noise` have weight zero."""
        level = largest_diagonal(kernel, X) / float(jnp.finfo(X.dtype).eps) ** 2
        return cls(kernel, X, jnp.concatenate([noise, jnp.full(len(X) - len(noise), level)]))

    def times(self, V: Float[Array, "n t"]) -> Float[Array, "n t"]:
        return kernel_product(self.kernel, self.X, self.X, V) + self.noise[:, None] * V

    def unit(self) -> Array:
        return largest_diagonal(self.kernel, self.X)

    def factorise(self, dtype: Any) -> Tiles:
        """The factor of the matrix over its `unit`, which keeps it within float32's range."""
        unit = self.unit()
        tiles = gram_tiles(lambda X, Z: (self.kernel.gram(X, Z) / unit).astype(dtype), self.X)
        return cholesky.factorise(*lax.stop_gradient((tiles, (self.noise / unit).astype(dtype))))

    def explained(self, L: Tiles, Z: Float[Array, "q d"]) -> Float[Array, " q"]:
        """``k(z, X) A k(X, z)`` for each row, in half the work of a solve, without derivatives."""
        parts = lax.map(lambda rows: self.kernel.gram(Z, rows), split(self.X, L))
        return (cholesky.forward(L, parts) ** 2).sum(2).sum(0) / self.unit()

    def substitute(self, L: Tiles, B: Float[Array, "n t"]) -> Float[Array, "n t"]:
        """The solution straight from a factor in B's precision, with no estimate of its error."""
        unit = self.unit()
        return lax.custom_linear_solve(
            self.times, B, lambda _, R: cholesky.solve(L, R) / unit, symmetric=True
        )

    def solve(self, L: Tiles, B: Float[Array, "n t"]) -> tuple[Array, Info]:
        """The solution, from a factor that may have a lower precision than the answer."""
        unit = self.unit()

        def approximate(R: Array) -> Array:
            size = largest_entries(R)[None]
            return cholesky.solve(L, (R / size).astype(L.dtype)) * (size / unit)

        is_many = B.shape[1] > _MANY_TARGETS and L.dtype == B.dtype
        return _refined(self.times, approximate, B, L.dtype, probes=is_many)

    def solve_without(
        self, B: Float[Array, "n t"], held_out: Int[Array, "folds m"]
    ) -> tuple[Float[Array, "folds n t"], Info]:
        """Each fold's solution on the rows that it does not hold out, from one factorisation.

        With A the whole inverse, leaving out rows I turns it into ``A - A[:, I] A[I, I]⁻¹ A[I]``.
        Indices past the last row are padding.
        """
        folds, (n, t) = len(held_out), B.shape
        A = cholesky.inverse(cholesky.invert_factor(self.factorise(B.dtype))) / self.unit()
        kept = jnp.ones((folds, n, 1), bool).at[jnp.arange(folds)[:, None], held_out].set(False)
        kept = as_columns(jnp.broadcast_to(kept, (folds, n, t)))

        def block_solve(fold: tuple[Array, Array]) -> Array:
            rows, U = fold
            block = A.at[rows[:, None], rows[None]].get(mode="fill", fill_value=0)
            V = cholesky.inverse_factor(block + jnp.diag((rows >= n).astype(A.dtype)))
            right = U.at[rows].get(mode="fill", fill_value=0)
            return jnp.zeros_like(U).at[rows].set(matmul(V, matmul(V.T, right)), mode="drop")

        def approximate(R: Array) -> Array:
            U = matmul(A, kept * R)
            correction = as_columns(lax.map(block_solve, (held_out, as_folds(U, folds))))
            return jnp.where(kept, U - matmul(A, correction), R)

        def times(V: Array) -> Array:
            return jnp.where(kept, self.times(kept * V), V)

        solution, info = _refined(times, approximate, kept * jnp.tile(B, (1, folds)), B.dtype)
        return as_folds(solution, folds), info


def largest_diagonal(kernel: Kernel, X: Array) -> Array:
    """A positive constant of the size of the kernel's values, or NaN if they overflow."""
    size = largest(jnp.abs(kernel.gram_diagonal(X)))
    return jnp.where(size == 0, 1, jnp.where(jnp.isfinite(size), size, jnp.nan))


def as_columns(stack: Float[Array, "folds n t"]) -> Float[Array, "n folds*t"]:
    return stack.transpose(1, 0, 2).reshape(stack.shape[1], -1)


def as_folds(columns: Float[Array, "n folds*t"], folds: int) -> Float[Array, "folds n t"]:
    return columns.reshape(len(columns), folds, -1).transpose(1, 0, 2)


def largest_entries(V: Float[Array, "n t"]) -> Float[Array, " t"]:
    """A positive size for each column."""
    size = largest(jnp.abs(V))
    return jnp.where(size == 0, 1, size)


def implicit(
    times: Operator,
    solve: Callable[[Array], tuple[Array, T]],
    B: Array,
    is_sound: Callable[[T], Array] | None = None,
) -> tuple[Array, T]:
    """`solve(B)`, with the derivatives of ``times(x) = B``. Its outcome must hold only floats.

    Args:
        is_sound: Judges the outcome of a derivative's solve, which no `info` will report.
    """

    def solve_tangent(_: Operator, R: Array) -> Array:
        x, outcome = solve(R)
        return x if is_sound is None else unless_failed(x, is_sound(outcome))

    def tangent_solve(linearised: Operator, R: Array) -> Array:
        return lax.custom_linear_solve(linearised, R, solve_tangent, symmetric=True)

    # Here, unlike in `custom_linear_solve`, the outcome is always that of the primal solve.
    x, outcome = lax.custom_root(
        lambda x: times(x) - B, B, lambda *_: solve(B), tangent_solve, has_aux=True
    )
    return x, lax.stop_gradient(outcome)


class _Progress(NamedTuple):
    """The relative sizes of the last two corrections, and of the residual that the last was for."""

    steps: Array
    size: Array
    size_before: Array
    misfit: Array


def _relative(V: Array, scale: Array) -> Array:
    """The largest entry of V in units of its column of `scale`, and infinity for NaN."""
    sizes = largest(jnp.abs(V)) / largest_entries(scale)
    return jnp.where(jnp.isfinite(sizes), sizes, jnp.inf).max()


def _refined(
    times: Operator, approximate: Operator, B: Array, dtype: Any, probes: bool = False
) -> tuple[Array, Info]:
    """Iterative refinement of a solver that works in `dtype`, with implicit derivatives.

    The first correction measures that solver's error. Corrections go on until the error has
    shrunk by the ratio of the two precisions, so one is enough when they are equal. They then
    need not converge: a solution with a small residual is exact for targets that are that close,
    and so predicts well, however uncertain its coefficients are.

    Args:
        probes: Measure the error on a mixture of the columns, and correct them only if it matters.
    """
    enough = float(jnp.finfo(B.dtype).eps) / float(jnp.finfo(dtype).eps)

    def solve(B: Array) -> tuple[Array, _Progress]:
        def correct(state: tuple[Array, _Progress]) -> tuple[Array, _Progress]:
            x, last = state
            residual = lax.cond(last.steps == 0, lambda: B, lambda: B - times(x))
            step = approximate(residual)
            size = _relative(step, x + step)
            misfit = _relative(residual, B) if enough == 1 else size
            return x + step, _Progress(last.steps + 1, size, last.size, misfit)

        def improving(state: tuple[Array, _Progress]) -> Array:
            steps, size, before, misfit = state[1]
            if enough == 1:
                return (steps < 2) | ((steps < 4) & (misfit > MAX_ROUNDING_ERROR))
            return (steps < 2) | ((size > enough) & (size < before / 10))

        zero = jnp.zeros((), B.dtype)
        start = jnp.zeros_like(B), _Progress(zero, zero, zero, zero)
        if probes:
            x, signs = approximate(B), np.random.RandomState(0).choice([-1, 1], B.shape[1])
            mixture = (signs.astype(B.dtype) / largest_entries(x))[:, None]
            error = jnp.abs(approximate(matmul(B, mixture) - times(matmul(x, mixture)))).max()
            steps = zero + 1 + (error <= jnp.finfo(B.dtype).eps ** 0.7)
            start = x, _Progress(steps, error, zero, zero)
        return lax.while_loop(improving, correct, start)

    x, (steps, size, _, misfit) = implicit(times, solve, B)
    status = jnp.select(
        [jnp.isinf(size), jnp.minimum(size, misfit) > min(enough, MAX_ROUNDING_ERROR)],
        [Status.NOT_POSITIVE_DEFINITE.value, Status.ILL_CONDITIONED.value],
        Status.OK.value,
    )
    return x, Info(status.astype(jnp.int32), steps.astype(jnp.int32), size)
