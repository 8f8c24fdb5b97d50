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
from jaxtyping import Float

from jaxkern.linalg import cholesky, lapack
from jaxkern.linalg.cotangents import Pullback, SystemSlopes
from jaxkern.linalg.products import magnification
from jaxkern.linalg.refinement import Operator
from jaxkern.linalg.regularised import System
from jaxkern.linalg.tiles import Tiles, gram_tiles, per_side, positions, split
from jaxkern.runtime.backend import is_on_host, xp
from jaxkern.runtime.precision import Array, matmul
from jaxkern.status import is_accurate, unless_failed

_PROBES = 128
_ROWS_PER_UPDATE = 1024


def loo_residuals(system: System, Y: Float[Array, "n t"], intercept: bool) -> Float[Array, "n t"]:
    """The residuals in a trace, or NaN if rounding could spoil the predictions."""
    tiles = gram_tiles(system.kernel.gram, system.X)
    return _checked(system, Y, *_exact(tiles, system.noise, Y, intercept))


def loo_moments(
    system: System, Y: Float[Array, "n t"]
) -> tuple[Float[Array, "n t"], Float[Array, " n"]]:
    """The residuals with no intercept, and their variances ``1 / Aᵢᵢ``, on either back end."""
    if is_on_host():
        solution, diagonal = _from_factor(lapack.invert(system.square_factor()), Y)
        residual, _ = _residuals(solution, diagonal, intercept=False)
    else:
        tiles = gram_tiles(system.kernel.gram, system.X)
        residual, diagonal = _exact(tiles, system.noise, Y, False)
    return _checked(system, Y, residual, diagonal), 1 / diagonal


def linearised_residuals(
    system: System, Y: np.ndarray, intercept: bool, sketch: bool
) -> tuple[np.ndarray, Pullback]:
    """The same on the host, with the transpose of their derivative.

    For a cotangent G of the residuals R, let ``U = A (G / diag A)`` and ``s = Σ G R / diag A``.
    The matrix's cotangent is then ``A diag(s) A - U cᵀ``.

    Args:
        sketch: Estimate the first term from a few probes. A loss's gradient is then off by about
            0.5% of the loss, and both take ⅔ n³ flops in place of 2 n³.
    """
    V = lapack.invert(system.square_factor())
    solution, diagonal = _from_factor(V, Y)
    residual, diagonal = _residuals(solution, diagonal, intercept)
    a = solution[:, -1:].copy()
    shift = intercept / a.sum()

    def times(B: np.ndarray) -> np.ndarray:
        product = lapack.times_square(V, B)
        return product - a * (shift * product.sum(0))

    def pull(G: np.ndarray) -> SystemSlopes:
        U, s = times(G / diagonal[:, None]), (G * residual).sum(1) / diagonal
        W = _sketched_sandwich(times, s) if sketch else _sandwich(_whole(V, a, shift), s)
        lapack.add_symmetrised(W, -1, U, residual * diagonal[:, None])
        return SystemSlopes.of(system.kernel, system.X, W, U)

    return _checked(system, Y, residual, diagonal), pull


def _from_factor(V: np.ndarray, Y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The product of ``Vᵀ V`` with Y and a column of ones, and its diagonal."""
    solution = lapack.times_square(V, np.column_stack([Y, np.ones_like(Y[:, 0])]))
    return solution, np.einsum("ij,ij->j", V, V)


def _checked(system: System, Y: Array, residual: Array, diagonal: Array) -> Array:
    coef, scale = residual * diagonal[:, None], xp.sqrt((Y * Y).mean(0))
    magnified = magnification(system.diagonal, coef, scale)
    return unless_failed(residual, is_accurate(magnified, Y.dtype))


def _whole(V: np.ndarray, a: np.ndarray, shift: float) -> np.ndarray:
    """``Vᵀ V - shift a aᵀ``, in V's memory."""
    lapack.add_square(A := lapack.square(V), -shift, a)
    return lapack.mirror(A)


def _sandwich(A: np.ndarray, s: np.ndarray) -> np.ndarray:
    """The lower triangle of ``A diag(s) A``."""
    W, roots = np.zeros_like(A), np.sqrt(abs(s))[:, None]
    for sign in (1, -1):
        rows = np.flatnonzero(sign * s > 0)
        for start in range(0, len(rows), _ROWS_PER_UPDATE):
            part = rows[start : start + _ROWS_PER_UPDATE]
            lapack.add_square(W, sign, (A[part] * roots[part]).T)
    return W


def _sketched_sandwich(times: Operator, s: np.ndarray) -> np.ndarray:
    """The same, from probes that each row joins with a random sign, so that cross terms cancel."""
    W = np.zeros((len(s), len(s)), s.dtype)
    roots = np.random.RandomState(0).choice([-1, 1], len(s)) * np.sqrt(abs(s))
    for sign in (1, -1):
        if len(rows := np.flatnonzero(sign * s > 0)):
            probes = np.zeros((len(s), min(_PROBES, len(rows))), s.dtype, order="F")
            probes[rows, np.arange(len(rows)) % _PROBES] = roots[rows]
            lapack.add_square(W, sign, times(probes))
    return W


def _inverse_factor(tiles: Tiles, noise: Array) -> Tiles:
    return cholesky.invert_factor(cholesky.factorise(tiles, noise))


def _residuals(solution: Array, diagonal: Array, intercept: bool) -> tuple[Array, Array]:
    """From the inverse's diagonal, and its product with Y and a column of ones."""
    coef, a = solution[:, :-1], solution[:, -1]
    if intercept:
        coef = coef - xp.outer(a, coef.sum(0) / a.sum())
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
    d_diagonal = -(A_dK_A + A_noise_A + diagonal * (diagonal * d_noise))
    return (residual, diagonal), (d_residual, d_diagonal)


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
