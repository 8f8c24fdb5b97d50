"""The two terms of a Gaussian log density, with their derivatives in closed form.

With A the inverse of ``K + diag(noise)`` and ``c = A y``, a change dK moves ``yᵀ A y`` by
``-cᵀ dK c`` and the log determinant by ``tr(A dK)``.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from jaxkern.linalg import cholesky, lapack
from jaxkern.linalg.cotangents import SystemSlopes
from jaxkern.linalg.programs import Names
from jaxkern.linalg.regularised import System
from jaxkern.linalg.tiles import Tiles, diagonal, gram_tiles, per_side, positions, split, times
from jaxkern.runtime.precision import Array, matmul


class GaussianTerms(NamedTuple):
    """``tr(Yᵀ A Y)`` and the log determinant on the rows in use, and the factor's pivots."""

    quadratic: Array
    log_determinant: Array
    pivots: Float[Array, " n"]


TermsPullback: TypeAlias = Callable[[np.ndarray, Names], SystemSlopes]
"""From the cotangents of the two terms, and the kernel's names that will be asked for."""


def gaussian_terms(
    system: System, Y: Float[Array, "n t"], used: Bool[Array, " n"]
) -> GaussianTerms:
    """The terms in a trace."""
    tiles = gram_tiles(system.kernel.gram, system.X)
    L = cholesky.factorise(*lax.stop_gradient((tiles, system.noise)))
    quadratic, log_determinant = _terms(tiles, system.noise, Y, used.astype(Y.dtype), L)
    return GaussianTerms(quadratic, log_determinant, diagonal(L) ** -2)


def linearised_terms(
    system: System, Y: np.ndarray, used: np.ndarray
) -> tuple[GaussianTerms, np.ndarray, TermsPullback]:
    """The same on the host, with c, and a pullback that may be called only once."""
    L = system.square_factor()
    whitened, pivots = lapack.solve_lower(L, Y.copy(), transposed=False), L.diagonal() ** 2
    terms = GaussianTerms((whitened**2).sum(), np.log(pivots[used]).sum(), pivots)
    coef = lapack.solve_lower(L, whitened, transposed=True)

    def pull(cotangents: np.ndarray, names: Names) -> SystemSlopes:
        of_quadratic, of_determinant = cotangents
        W = lapack.square(lapack.invert(L))
        lapack.add_square(W, -of_quadratic, coef, of_determinant)
        return SystemSlopes.of(system.kernel, system.X, W, 2 * of_quadratic * coef)

    return terms, coef, pull


@jax.custom_jvp
def _terms(tiles: Tiles, noise: Array, Y: Array, used: Array, L: Tiles) -> tuple[Array, Array]:
    whitened = cholesky.forward(L, split(Y, L).mT)
    return (whitened**2).sum(), -2 * (used * jnp.log(diagonal(L))).sum()


@_terms.defjvp
def _terms_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (tiles, noise, Y, used, L), (d_tiles, d_noise, dY, *_) = primals, tangents
    A = cholesky.inverse_tiles(tiles, noise, L)
    coef = lax.custom_linear_solve(
        lambda V: times(tiles, V) + noise[:, None] * V,
        Y,
        lambda _, R: cholesky.solve(L, R),
        symmetric=True,
    )
    (i, j), parts = positions(per_side(tiles)), split(coef, tiles)
    # A tile stands for its mirror image too, unless it is on the diagonal.
    d_tiles = d_tiles * jnp.where(i == j, 1, 2).astype(Y.dtype)[:, None, None]
    d_quadratic = (coef * (2 * dY - d_noise[:, None] * coef)).sum()
    d_quadratic -= (matmul(parts[i], parts[j].mT) * d_tiles).sum()
    d_log_determinant = (A * d_tiles).sum() + (used * diagonal(A) * d_noise).sum()
    return _terms(*primals), (d_quadratic, d_log_determinant)
