"""Dense algebra for algorithms that are written once: SciPy's on the host, and otherwise JAX's.

On both, an input that has no result gives NaN, and no error.
"""

from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax
from jaxtyping import Float

from jaxkern.linalg import lapack
from jaxkern.linalg.tiles import positions, untile
from jaxkern.runtime import precision
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.hardware import unbatched
from jaxkern.runtime.precision import Array, Numbers


class Triangular(Protocol):
    """A Cholesky factor L, without derivatives."""

    @property
    def dtype(self) -> np.dtype: ...

    def solve(self, B: Float[Array, "n t"]) -> Float[Array, "n t"]:
        """``(L Lᵀ)⁻¹ B``."""

    def tiled(self) -> Any:
        """As a `TileFactor`, the form that serves on both back ends. This uses it up."""


def matmul(A: Numbers, B: Numbers) -> Numbers:
    return lapack.matmul(A, B) if is_on_host() else precision.matmul(A, B)


def less_product(C: Numbers, A: Numbers, B: Numbers) -> Numbers:
    """``C - A B``. The host overwrites C."""
    if not is_on_host():
        return C - matmul(A, B)
    lapack.add_product(C, -1, A, B)
    return C


def lower_times(L: Float[Array, "m m"], B: Float[Array, "m n"]) -> Numbers:
    """``L B``, for a lower triangular L."""
    return lapack.lower_times(L, B) if is_on_host() else precision.matmul(L, B)


def strip_count(rows: int) -> int:
    """Into how many strips to cut a matrix, so that `scatter_tiles` can skip half of the work."""
    return 1 if is_on_host() or rows <= 512 else 8


def scatter_tiles(strips: list[Numbers], weight: Float[Array, " n"]) -> list[Numbers]:
    """The lower part of ``A diag(weight) Aᵀ``, from strips of the rows of A."""
    if is_on_host():
        [A] = strips
        lower = np.zeros((len(A), len(A)), A.dtype)
        if weight.min() == weight.max():
            lapack.add_square(lower, weight[0], A)
        else:
            lapack.add_square(lower, 1, A * np.sqrt(weight))
        return [lower]
    weighted, pairs = [strip * weight[None] for strip in strips], positions(len(strips))
    return [matmul(strips[i], weighted[j].T) for i, j in zip(*pairs, strict=True)]


def assembled(tiles: list[Numbers]) -> Numbers:
    """The symmetric matrix of which `scatter_tiles` gave a part."""
    return lapack.mirror(tiles[0]) if is_on_host() else untile(jnp.stack(tiles))


def eigh(matrix: Float[Array, "m m"]) -> tuple[Numbers, Numbers]:
    """The eigenvalues of a symmetric matrix in descending order, and their vectors."""
    if not is_on_host():
        values, vectors = unbatched(lambda matrix: tuple(jnp.linalg.eigh(matrix)))(matrix)
    elif np.isfinite(matrix).all():
        values, vectors = scipy.linalg.eigh(matrix, driver="evd", check_finite=False)
    else:
        values, vectors = np.full_like(matrix[0], np.nan), np.full_like(matrix, np.nan)
    return values[::-1], vectors[:, ::-1]


def orthonormal(columns: Float[Array, "n k"]) -> Numbers:
    """Q, where ``columns = Q R``."""
    if is_on_host():
        return scipy.linalg.qr(columns, mode="economic", check_finite=False)[0]
    return unbatched(lambda columns: jnp.linalg.qr(columns)[0])(columns)


def orthonormaliser(columns: Float[Array, "n k"]) -> Numbers:
    """``R⁻¹``, where ``columns = Q R``."""
    if is_on_host():
        R = scipy.linalg.qr(columns, mode="raw", check_finite=False)[1]
        return lapack.invert(R.T.copy()).T

    def inverse(columns: Array) -> Array:
        R = jnp.linalg.qr(columns, mode="r")
        return lax.linalg.triangular_solve(R, jnp.eye(len(R), dtype=R.dtype), left_side=True)

    return unbatched(inverse)(columns)
