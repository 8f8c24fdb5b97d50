"""Leave-one-out residuals from one factorisation, with their derivative in closed form.

With A the inverse of ``K + diag(noise)`` and ``c = A y``, row i's residual is ``cᵢ / Aᵢᵢ``.
An unpenalised intercept changes only A, to ``A - a aᵀ / Σa`` with ``a = A 1``. Either way
``dA = -A (dK + diag(dnoise)) A``.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.linalg import cholesky
from jaxkern.linalg.products import cancellation
from jaxkern.linalg.regularised import System
from jaxkern.linalg.tiles import Tiles, gram_tiles, per_side, positions, split
from jaxkern.runtime.precision import matmul
from jaxkern.status import is_accurate, unless_failed

_PROBES = 128


def loo_residuals(
    system: System, Y: Float[Array, "n t"], *, intercept: bool, sketch: bool
) -> Float[Array, "n t"]:
    """The residuals, or NaN if rounding could spoil the predictions.

    Args:
        sketch: Estimate the derivative of that diagonal from a few probes. The residuals stay
            exact, a loss's gradient is off by about 0.5% of the loss, and both take ⅔ n³ flops
            in place of 2 n³.
    """
    tiles = gram_tiles(system.kernel.gram, system.X)
    if sketch:
        residual, precision = _sketched(system, tiles, Y, intercept)
    else:
        residual, precision = _exact(tiles, system.noise, Y, intercept)
    coef, scale = residual * precision[:, None], jnp.sqrt((Y * Y).mean(0))
    magnified = cancellation(*lax.stop_gradient((system.X, coef, scale)), system.kernel)
    return unless_failed(residual, is_accurate(magnified, Y.dtype))


def _sketched(system: System, tiles: Tiles, Y: Array, intercept: bool) -> tuple[Array, Array]:
    V = _inverse_factor(*lax.stop_gradient((tiles, system.noise)))
    diagonal = cholesky.inverse_diagonal(V)

    def solve(B: Array) -> Array:
        return lax.custom_linear_solve(
            system.times, B, lambda _, R: cholesky.inverse_times(V, R), symmetric=True
        )

    targets = jnp.column_stack([Y, jnp.ones_like(diagonal)])
    residual, _ = _residuals(
        cholesky.inverse_times(V, lax.stop_gradient(targets)), diagonal, intercept
    )
    # Each row joins one probe with a random sign, so that its cross terms with the others
    # cancel. They vary least if rows count by the size of their residuals.
    size = (residual * residual).sum(1)
    importance = (size + size.mean() / 100) / jnp.where(size.mean() > 0, size.mean(), jnp.inf)
    signs = np.random.RandomState(0).choice([-1, 1], len(Y)).astype(Y.dtype)
    entries = signs * jnp.sqrt((importance + 1e-6) / diagonal)
    member = (np.arange(len(Y)) % _PROBES)[:, None] == jnp.arange(_PROBES)[None]
    solution = solve(jnp.column_stack([member * entries[:, None], targets]))
    estimate = (member * solution[:, :_PROBES]).sum(1) / entries
    diagonal += estimate - lax.stop_gradient(estimate)
    return _residuals(solution[:, _PROBES:], diagonal, intercept)


def _inverse_factor(tiles: Tiles, noise: Array) -> Tiles:
    return cholesky.invert_factor(cholesky.factorise(tiles, noise))


def _residuals(solution: Array, diagonal: Array, intercept: bool) -> tuple[Array, Array]:
    """From the inverse's diagonal, and its product with Y and a column of ones."""
    coef, a = solution[:, :-1], solution[:, -1]
    if intercept:
        coef = coef - jnp.outer(a, coef.sum(0) / a.sum())
        diagonal = diagonal - a * a / a.sum()
    return coef / diagonal[:, None], diagonal


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _exact(tiles: Tiles, noise: Array, Y: Array, intercept: bool) -> tuple[Array, Array]:
    V = _inverse_factor(tiles, noise)
    solution = cholesky.inverse_times(V, jnp.column_stack([Y, jnp.ones_like(noise)]))
    return _residuals(solution, cholesky.inverse_diagonal(V), intercept)


@_exact.defjvp
def _exact_jvp(
    intercept: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (tiles, noise, Y), (d_tiles, d_noise, dY) = primals, tangents
    A = _inverse(tiles, noise)
    if intercept:
        a = A.sum(1)
        A = A - jnp.outer(a, a / a.sum())
    coef, diagonal = matmul(A, Y), jnp.diag(A)
    residual = coef / diagonal[:, None]

    dK_coef, A_dK_A = _kernel_terms(A, coef, d_tiles)
    d_coef, A_noise_A = _noise_terms(A, coef, d_noise, split(jnp.arange(len(A)), tiles))
    d_coef += matmul(A, dY - dK_coef)
    d_residual = (d_coef + residual * (A_dK_A + A_noise_A)[:, None]) / diagonal[:, None]
    return (residual, diagonal), (d_residual, jnp.zeros_like(diagonal))


def _kernel_terms(A: Array, coef: Array, d_tiles: Tiles) -> tuple[Array, Array]:
    """``dK c`` and ``diag(A dK A)``. Transposed, this is one symmetric product of n³ flops."""
    rows, parts = split(A, d_tiles), split(coef, d_tiles)
    count = per_side(d_tiles)

    @jax.checkpoint
    def term(at: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        i, j, tile = at
        # A tile stands for its mirror image too, unless it is on the diagonal.
        tile = tile * jnp.where(i == j, 0.5, 1).astype(tile.dtype)
        quadratic = 2 * (rows[i] * matmul(tile, rows[j])).sum(0)
        return matmul(tile, parts[j]), matmul(parts[i].T, tile).T, quadratic

    i, j = positions(count)
    down, across, quadratic = lax.map(term, (i, j, d_tiles))
    product = jax.ops.segment_sum(down, i, count) + jax.ops.segment_sum(across, j, count)
    return product.reshape(coef.shape), quadratic.sum(0)


def _noise_terms(A: Array, coef: Array, d_noise: Array, blocks: Array) -> tuple[Array, Array]:
    """``-A (dnoise c)`` and ``diag(A dnoise A)``, less each row's own noise.

    That cancels in the residual, but for a row of weight zero its rounding would swamp the rest.
    """

    @jax.checkpoint
    def term(rows: Array) -> tuple[Array, Array]:
        block = lax.dynamic_slice_in_dim(A, rows[0], len(rows))
        others = jnp.where(rows[:, None] == jnp.arange(len(A))[None], 0, block)
        return -matmul(others, d_noise[:, None] * coef), (others * others * d_noise[None]).sum(1)

    product, quadratic = lax.map(term, blocks)
    return product.reshape(coef.shape), quadratic.reshape(-1)


@jax.custom_jvp
def _inverse(tiles: Tiles, noise: Array) -> Array:
    return cholesky.inverse(_inverse_factor(tiles, noise))


@_inverse.defjvp
def _inverse_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    A = _inverse(*primals)
    return A, cholesky.inverse_tangent(A, *tangents)
