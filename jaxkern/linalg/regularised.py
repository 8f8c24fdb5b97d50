"""Differentiable solves with ``K + diag(noise)``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxkern.inputs import pad_rows
from jaxkern.kernels import Kernel
from jaxkern.kernels.programs import each_tile, is_slow
from jaxkern.linalg import cholesky, lapack
from jaxkern.linalg.dense import Triangular, matmul
from jaxkern.linalg.panels import Panels
from jaxkern.linalg.products import gram, gram_diagonal, kernel_product
from jaxkern.linalg.refinement import largest_entries, refined
from jaxkern.linalg.tiles import gram_tiles
from jaxkern.runtime.backend import is_on_host, xp
from jaxkern.runtime.hardware import memory_limit
from jaxkern.runtime.lean import largest, scatter_add
from jaxkern.runtime.loops import stacked
from jaxkern.runtime.precision import Array, Numbers, is_tracing
from jaxkern.status import Info, unless_failed

_MANY_TARGETS = 64
# A matrix of so few bytes adds little to what the process holds already.
_SLIGHT_BYTES = 80e6


class System(NamedTuple):
    """The matrix ``kernel(X) + diag(noise)``. The number of rows must be a `working_size`.

    Attributes:
        diagonal: Of the kernel alone.
        stored: The kernel's matrix, if products are to read it from memory.
    """

    kernel: Kernel
    X: Float[Array, "n d"]
    noise: Float[Array, " n"]
    diagonal: Float[Array, " n"]
    stored: Panels | None = None

    @classmethod
    def weighted(cls, kernel: Kernel, X: Array, alpha: Array, weight: Array) -> "System":
        """The matrix ``K + diag(alpha / weight)``, for one alpha or one for each row.

        At weight zero the noise levels off, so high that the row has no effect within rounding,
        and the derivative with respect to that weight is still right.
        """
        diagonal = gram_diagonal(kernel, X)
        unit, heaviest = unit_of(diagonal), largest(weight)
        tiny = float(np.finfo(X.dtype).eps) ** 2
        noise = unit / (weight / heaviest / (alpha / heaviest / unit + tiny) + tiny)
        return cls(kernel, X, unless_failed(noise, (weight >= 0) & (alpha >= 0)), diagonal)

    @classmethod
    def padded(cls, kernel: Kernel, X: Array, noise: Array, count: Numbers) -> "System":
        """The matrix in which the rows past `count`, which may be traced, have weight zero."""
        diagonal = gram_diagonal(kernel, X)
        level = unit_of(diagonal) / float(np.finfo(X.dtype).eps) ** 2
        noise = xp.where(xp.arange(len(X)) < count, pad_rows(noise, len(X)), level)
        return cls(kernel, X, noise, diagonal)

    @property
    def unit(self) -> Array:
        return unit_of(self.diagonal)

    def kept_in_memory(self) -> "System":
        """With its matrix stored on the host, if that is small, or slow to compute again."""
        needed = len(self.X) ** 2 * self.X.dtype.itemsize / 2
        most = memory_limit() / 32 if is_slow(self.kernel, self.X) else _SLIGHT_BYTES
        if not is_on_host() or needed > most:
            return self
        return self._replace(stored=Panels.of(self.kernel, self.X, self.X.dtype))

    def kernel_times(self, V: Float[Array, "n t"]) -> Float[Array, "n t"]:
        if self.stored is None:
            return kernel_product(self.kernel, self.X, self.X, V)
        return self.stored.times(V)

    def times(self, V: Float[Array, "n t"]) -> Float[Array, "n t"]:
        return self.kernel_times(V) + self.noise[:, None] * V

    def factorise(self, dtype: Any) -> Triangular:
        """The factor of the matrix over its `unit`, which keeps it within float32's range."""
        kernel, X, unit = self.kernel, self.X, self.unit
        noise = (self.noise / unit).astype(dtype)
        if self.stored is not None:
            return self.stored.scaled(1 / unit, dtype).factorised(noise)
        if is_on_host():
            return Panels.of(kernel, X, dtype, 1 / unit).factorised(noise)
        tiles = gram_tiles(lambda X, Z: (kernel.gram(X, Z) / unit).astype(dtype), X)
        return cholesky.TileFactor(cholesky.factorise(*lax.stop_gradient((tiles, noise))))

    def square_factor(self) -> np.ndarray:
        """The Cholesky factor as one array on the host, where it can be inverted in place."""
        matrix = np.empty((len(self.X), len(self.X)), self.X.dtype)
        floor = lapack.underflow_guard(self.diagonal + self.noise)

        def store(rows: slice, columns: slice, values: np.ndarray) -> None:
            np.add(values, floor, out=matrix[rows, columns])

        each_tile(store, self.kernel, self.X)
        np.fill_diagonal(matrix, matrix.diagonal() + self.noise)
        return lapack.factorise(matrix)

    def inverse(self) -> Float[Array, "n n"]:
        """The whole inverse, without derivatives."""
        if is_on_host():
            return lapack.mirror(lapack.square(lapack.invert(self.square_factor())))
        tiles = self.factorise(self.X.dtype).tiled().tiles
        return cholesky.inverse(cholesky.invert_factor(tiles)) / self.unit

    def explained(self, L: cholesky.TileFactor, k: Kernel, Z: Float[Array, "q d"]) -> Array:
        """``k(z, X) A k(X, z)`` for each row, in half the work of a solve, without derivatives."""
        if not is_on_host():
            return L.squared_norms(gram(k, Z, self.X)) / self.unit
        whitened = L.whiten(gram(k, self.X, Z))
        return np.einsum("iq,iq->q", whitened, whitened) / self.unit

    def substitute(self, L: Triangular, B: Float[Array, "n t"]) -> Float[Array, "n t"]:
        """The solution straight from a factor in B's precision, with no estimate of its error."""
        unit = self.unit
        if not is_tracing():
            return L.solve(B) / unit
        return lax.custom_linear_solve(
            self.times, B, lambda _, R: L.solve(R) / unit, symmetric=True
        )

    def solve(self, L: Triangular, B: Float[Array, "n t"]) -> tuple[Array, Info]:
        """The solution, from a factor that may have a lower precision than the answer."""
        unit = self.unit

        def approximate(R: Array) -> Array:
            size = largest_entries(R)[None]
            return L.solve((R / size).astype(L.dtype)) * (size / unit)

        is_many = B.shape[1] > _MANY_TARGETS and L.dtype == B.dtype
        return refined(self.times, approximate, B, L.dtype, probes=is_many)

    def without(
        self, held_out: Int[Array, "folds m"]
    ) -> Callable[[Float[Array, "folds n t"]], tuple[Float[Array, "folds n t"], Info]]:
        """A solver for each fold on the rows that it does not hold out, from one factorisation.

        With A the whole inverse, leaving out rows I turns it into ``A - A[:, I] A[I, I]⁻¹ A[I]``.
        Indices past the last row are padding.
        """
        A, folds, n = self.inverse(), len(held_out), len(self.X)
        is_real = (held_out < n)[..., None]
        rows = xp.minimum(held_out, n - 1)
        places = xp.arange(folds)[:, None], rows
        is_kept = scatter_add((folds, n, 1), places, is_real.astype(np.int32)) == 0
        identity = xp.eye(rows.shape[1], dtype=A.dtype)[None]
        blocks = xp.where(is_real & is_real.mT, A[rows[..., None], rows[:, None]], identity)
        V = stacked(cholesky.inverse_factor, blocks)

        def solve(B: Array) -> tuple[Array, Info]:
            kept = as_columns(xp.broadcast_to(is_kept, B.shape))

            def approximate(R: Array) -> Array:
                U = matmul(A, kept * R)
                own = matmul(V, matmul(V.mT, is_real * as_folds(U, folds)[places]))
                correction = as_columns(scatter_add(B.shape, places, own))
                return xp.where(kept, U - matmul(A, correction), R)

            def times(V: Array) -> Array:
                return xp.where(kept, self.times(kept * V), V)

            solution, info = refined(times, approximate, kept * as_columns(B), B.dtype)
            return as_folds(solution, folds), info

        return solve


def unit_of(diagonal: Array) -> Array:
    """A positive constant of the size of a kernel's values, or NaN if they overflow."""
    size = largest(abs(diagonal))
    return xp.where(size == 0, 1, xp.where(xp.isfinite(size), size, np.nan))


def as_columns(stack: Float[Array, "folds n t"]) -> Float[Array, "n folds*t"]:
    return stack.transpose(1, 0, 2).reshape(stack.shape[1], -1)


def as_folds(columns: Float[Array, "n folds*t"], folds: int) -> Float[Array, "folds n t"]:
    return columns.reshape(len(columns), folds, -1).transpose(1, 0, 2)
