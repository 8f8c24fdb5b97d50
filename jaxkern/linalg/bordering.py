"""Add rows to a Cholesky factor, in n² work for each, where it had padding."""

from jaxtyping import Float

from jaxkern.inputs import pad_rows
from jaxkern.linalg.cholesky import TileFactor, forward, inverse_factor
from jaxkern.linalg.dense import matmul
from jaxkern.linalg.tiles import Tiles, per_side, positions, slot, split
from jaxkern.runtime.backend import xp
from jaxkern.runtime.lean import put, take
from jaxkern.runtime.loops import for_each
from jaxkern.runtime.precision import Array, Numbers


def bordered(
    factor: TileFactor, scale: Array, border: Float[Array, "k n"], start: Numbers
) -> TileFactor:
    """The factor of `scale` times the first `start` rows of its matrix, with k more rows.

    Args:
        border: Those rows of the new matrix. Their length is a multiple of the tiles' width.
        start: It may be traced.
    """
    width = factor.tiles.shape[1]
    count = border.shape[1] // width
    tiles = pad_rows(factor.tiles, slot(count, 0), 0)
    i, j = positions(count)
    tiles = tiles * xp.where(i == j, scale**-0.5, scale**0.5)[:, None, None].astype(tiles.dtype)
    parts = split(border.T, tiles).mT

    def tile_row(i: Array, L: Tiles) -> Tiles:
        return _tile_row(L, parts, i, xp.arange(width) + i * width - start)

    return TileFactor(for_each(start // width, per_side(tiles), tile_row, tiles))


def _tile_row(L: Tiles, parts: Float[Array, "parts k m"], i: Array, number: Array) -> Tiles:
    """With row i of the tiles complete, given that those above it are.

    Args:
        number: Which of the k new rows each of its rows is: negative if old, and past k if padding.
    """
    added = parts.shape[1]
    is_new, source = (number >= 0) & (number < added), xp.clip(number, 0, added - 1)
    whitened = forward(L, parts, i)

    def beside(j: Array, state: tuple[Tiles, Array]) -> tuple[Tiles, Array]:
        L, rest = state
        rows = take(whitened, j)
        tile = xp.where(is_new[:, None], rows[source], take(L, slot(i, j)))
        return put(L, slot(i, j), tile), rest - matmul(rows, tile.T)

    L, rest = for_each(0, i, beside, (L, take(parts, i)))
    return put(L, slot(i, i), _diagonal_tile(take(L, slot(i, i)), rest, number))


def _diagonal_tile(V: Float[Array, "m m"], rest: Float[Array, "k m"], number: Array) -> Array:
    """The inverse transpose V with its new columns, from the new rows of the Schur complement."""
    added, is_old = len(rest), number < 0
    places = (number[:, None] == xp.arange(added)[None]).astype(V.dtype)
    V = xp.where(is_old[:, None] & is_old[None], V, 0)
    whitened = matmul(rest, V)
    corner = matmul(rest, places) - matmul(whitened, whitened.T)
    is_here = places.any(0)  # Other new rows belong to other tiles.
    corner = xp.where(is_here[:, None] & is_here[None], corner, xp.eye(added, dtype=V.dtype))
    columns = matmul(places - matmul(V, whitened.T), xp.triu(inverse_factor(corner)))
    # A row of padding has the pivot that a weight of zero gives it.
    padding = (number >= added).astype(V.dtype) * xp.finfo(V.dtype).eps
    return V + matmul(columns, places.T) + xp.diag(padding)
