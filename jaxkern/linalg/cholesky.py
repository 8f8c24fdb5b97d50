"""The Cholesky factorisation ``K + diag(noise) = L Lᵀ`` in tiles, and what follows from it.

LAPACK sees only the diagonal tiles, and all else is matrix products. The loops here are not
differentiable: derivatives come in closed form. Substitution also runs on the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxkern.linalg import lapack
from jaxkern.linalg.dense import less_product, matmul
from jaxkern.linalg.tiles import (
    Tiles,
    diagonal,
    per_side,
    positions,
    slot,
    split,
    tiled,
    untile,
    with_tile,
)
from jaxkern.runtime.backend import is_on_host, xp
from jaxkern.runtime.hardware import unbatched
from jaxkern.runtime.lean import largest, put, take
from jaxkern.runtime.loops import for_each
from jaxkern.runtime.precision import Array, Numbers


def _lapack_factor(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _lapack_divided(B: Array, lower: Array) -> Array:
    """``B L⁻ᵀ``, by substitution."""
    return lax.linalg.triangular_solve(lower, B.T, left_side=True, lower=True).T


def _inverse_transpose(lower: Array) -> Array:
    return unbatched(_lapack_divided)(jnp.eye(len(lower), dtype=lower.dtype), lower)


def inverse_factor(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """``L⁻ᵀ`` for a small positive definite matrix, or NaN for another."""
    if is_on_host():
        return lapack.invert(lapack.factorise(matrix.copy())).T
    return _inverse_transpose(unbatched(_lapack_factor)(matrix))


def _subtract(
    total: Array, start: Numbers, stop: Numbers, factors: Callable[[Array], tuple[Array, Array]]
) -> Array:
    """The total, less the product of `factors(k)` for each k. The host overwrites it."""
    return for_each(start, stop, lambda k, rest: less_product(rest, *factors(k)), total)


def factorise(tiles: Tiles, noise: Float[Array, " n"], count: Numbers = None) -> Tiles:
    """The tiles of L, except that each diagonal tile holds its own inverse transpose.

    Args:
        count: Work on only the leading tiles, this many a side. It may be traced.
    """
    count, noise = per_side(tiles) if count is None else count, split(noise, tiles)

    def remainder(L: Tiles, i: Array, j: Array) -> Array:
        return _subtract(
            take(L, slot(i, j)), 0, j, lambda k: (take(L, slot(i, k)), take(L, slot(j, k)).T)
        )

    def column(j: Array, L: Tiles) -> Tiles:
        block = remainder(L, j, j) + jnp.diag(take(noise, j))
        lower = unbatched(_lapack_factor)(block)
        pivot = _inverse_transpose(lower)
        # A product with the inverse is faster than substitution, but tiny pivots make it unstable.
        is_invertible = (
            largest(jnp.diag(block) * jnp.diag(pivot) ** 2) < jnp.finfo(L.dtype).eps ** -0.5
        )

        def below(i: Array, L: Tiles) -> Tiles:
            tile = lax.cond(
                is_invertible,
                lambda B: matmul(B, pivot),
                lambda B: unbatched(_lapack_divided)(B, lower),
                remainder(L, i, j),
            )
            return put(L, slot(i, j), tile)

        return for_each(j + 1, count, below, put(L, slot(j, j), pivot))

    return for_each(0, count, column, tiles)


class TileFactor(NamedTuple):
    """A `Triangular`, as the tiles that `factorise` gives."""

    tiles: Tiles

    @property
    def dtype(self) -> np.dtype:
        return self.tiles.dtype

    @property
    def rows(self) -> int:
        return per_side(self.tiles) * self.tiles.shape[1]

    def pivots(self) -> Float[Array, " n"]:
        """The squares of L's diagonal."""
        return diagonal(self.tiles) ** -2

    def solve(self, B: Float[Array, "n t"]) -> Float[Array, "n t"]:
        return solve(self.tiles, B)

    def squared_norms(self, B: Float[Array, "q n"]) -> Float[Array, " q"]:
        """``‖L⁻¹ b‖²`` for each row b, in half the work of a solve."""
        parts = B.reshape(len(B), per_side(self.tiles), -1).transpose(1, 0, 2)
        whitened = forward(self.tiles, parts)
        return xp.einsum("kqi,kqi->q", whitened, whitened)

    def whiten(self, B: Array) -> Array:
        """Replace B by ``L⁻¹ B`` on the host, with no copy, and no work on zeros."""
        L = np.asarray(self.tiles)
        parts = B.reshape(per_side(self.tiles), L.shape[1], -1)
        for i, part in enumerate(parts):
            for k in range(i):
                lapack.add_product(part, -1, L[slot(i, k)], parts[k])
            lapack.apply_transpose(L[slot(i, i)], part)
        return B

    def tiled(self) -> "TileFactor":
        return self

    def whole(self) -> np.ndarray:
        """A concrete L as one matrix."""
        count, width = per_side(self.tiles), self.tiles.shape[1]
        matrix = np.zeros((count, width, count, width), self.dtype)
        for tile, i, j in zip(np.asarray(self.tiles), *positions(count), strict=True):
            matrix[i, :, j] = np.linalg.inv(tile).T if i == j else tile
        return matrix.reshape(self.rows, -1)


def forward(L: Tiles, parts: Float[Array, "parts t m"], count: Numbers = None) -> Array:
    """``L⁻¹ B`` by substitution, on B's transposed parts, so that no tile has to be transposed."""

    def step(i: Array, x: Array) -> Array:
        rest = _subtract(take(x, i), 0, i, lambda k: (take(x, k), take(L, slot(i, k)).T))
        return put(x, i, matmul(rest, take(L, slot(i, i))))

    return for_each(0, per_side(L) if count is None else count, step, parts.copy())


def solve(L: Tiles, B: Float[Array, "n t"], count: Numbers = None) -> Float[Array, "n t"]:
    """``(L Lᵀ)⁻¹ B``."""
    count = per_side(L) if count is None else count

    def backward(step: Array, x: Array) -> Array:
        i = count - 1 - step
        rest = _subtract(take(x, i), i + 1, count, lambda k: (take(x, k), take(L, slot(k, i))))
        return put(x, i, matmul(rest, take(L, slot(i, i)).T))

    return for_each(0, count, backward, forward(L, split(B, L).mT, count)).mT.reshape(B.shape)


def invert_factor(L: Tiles) -> Tiles:
    """``V = L⁻ᵀ``, which is upper triangular: slot (i, j) holds its tile (j, i)."""
    count = per_side(L)

    def column(j: Array, V: Tiles) -> Tiles:
        # In place: slots to the right of this column, and from row i down, still hold L.
        def entry(i: Array, V: Tiles) -> Tiles:
            zeros = jnp.zeros_like(V[0])
            rest = _subtract(zeros, j, i, lambda k: (take(V, slot(k, j)), take(V, slot(i, k)).T))
            return put(V, slot(i, j), matmul(rest, take(V, slot(i, i))))

        return for_each(j + 1, count, entry, V)

    return for_each(0, count, column, L)


def inverse_times(V: Tiles, B: Float[Array, "n t"]) -> Float[Array, "n t"]:
    """``V Vᵀ B``, on Bᵀ, as in `forward`."""

    def times(x: Array, sources: Array, targets: Array, orient: Callable[[Array], Array]) -> Array:
        def add(total: Array, term: tuple[Array, ...]) -> tuple[Array, None]:
            tile, source, target = term
            return put(
                total, target, take(total, target) + matmul(take(x, source), orient(tile))
            ), None

        return lax.scan(add, jnp.zeros_like(x), (V, sources, targets))[0]

    i, j = positions(per_side(V))
    half = times(split(B, V).mT, j, i, lambda tile: tile)
    return times(half, i, j, jnp.transpose).mT.reshape(B.shape)


def inverse_diagonal(V: Tiles) -> Float[Array, " n"]:
    """The diagonal of the inverse ``V Vᵀ``."""
    count = per_side(V)
    return jax.ops.segment_sum((V * V).sum(2), positions(count)[1], count).reshape(-1)


def _inverse_tile(V: Tiles, i: Array, j: Array) -> Array:
    zeros = jnp.zeros_like(V[0])
    return -_subtract(zeros, i, per_side(V), lambda k: (take(V, slot(k, i)), take(V, slot(k, j)).T))


def inverse(V: Tiles) -> Float[Array, "n n"]:
    """The whole inverse ``V Vᵀ``."""
    count, width = per_side(V), V.shape[1]

    def entry(A: Array, at: tuple[Array, Array]) -> tuple[Array, None]:
        return with_tile(A, *at, _inverse_tile(V, *at)), None

    return lax.scan(entry, jnp.zeros((count * width,) * 2, V.dtype), positions(count))[0]


def inverse_tangent(A: Float[Array, "n n"], d_tiles: Tiles, d_noise: Array) -> Float[Array, "n n"]:
    """How the inverse moves with the matrix. Only second derivatives need it."""
    return -matmul(matmul(A, untile(d_tiles) + jnp.diag(d_noise)), A)


@jax.custom_jvp
def inverse_tiles(tiles: Tiles, noise: Float[Array, " n"], L: Tiles) -> Tiles:
    """The tiles of the inverse, from the matrix's factor L."""

    # In place: no later tile reads this slot.
    def entry(V: Tiles, at: tuple[Array, Array]) -> tuple[Tiles, None]:
        return put(V, slot(*at), _inverse_tile(V, *at)), None

    return lax.scan(entry, invert_factor(L), positions(per_side(L)))[0]


@inverse_tiles.defjvp
def _inverse_tiles_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Tiles, Tiles]:
    A = inverse_tiles(*primals)
    return A, tiled(inverse_tangent(untile(A), *tangents[:2]))


def whitener(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """The upper triangular W with ``Wᵀ matrix W = I``. The size must be a `working_size`."""
    return inverse_factor(matrix) if is_on_host() else _whitener(matrix)


@jax.custom_jvp
def _whitener(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    V = invert_factor(factorise(tiled(matrix), jnp.zeros_like(matrix[0])))
    return jnp.triu(untile(V.mT))


@_whitener.defjvp
def _whitener_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    W = _whitener(*primals)
    change = matmul(W.T, matmul(tangents[0], W))
    share = jnp.triu(jnp.ones_like(W)) - jnp.eye(len(W), dtype=W.dtype) / 2
    return W, -matmul(W, share * change)
