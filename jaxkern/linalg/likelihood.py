"""The two terms of a Gaussian log density, with their derivatives in closed form.

With A the inverse of ``K + diag(noise)`` and ``c = A y``, a change dK moves ``yᵀ A y`` by
``-cᵀ dK c`` and the log determinant by ``tr(A dK)``.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkern.linalg import cholesky
from jaxkern.linalg.regularised import System
from jaxkern.linalg.tiles import Tiles, diagonal, gram_tiles, per_side, positions, split, times
from jaxkern.runtime.precision import matmul


def gaussian_terms(
    system: System, Y: Float[Array, "n t"], used: Bool[Array, " n"]
) -> tuple[Array, Array, Float[Array, " n"]]:
    """``tr(Yᵀ A Y)`` and the log determinant on the rows in use, and the factor's pivots."""
    tiles = gram_tiles(system.kernel.gram, system.X)
    L = cholesky.factorise(*lax.stop_gradient((tiles, system.noise)))
    quadratic, log_determinant = _terms(tiles, system.noise, Y, used.astype(Y.dtype), L)
    return quadratic, log_determinant, diagonal(L) ** -2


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
