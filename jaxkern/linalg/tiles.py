"""A symmetric matrix in a trace, as the stack of its lower tiles, in half the memory.

Algorithms loop over the stack, so their compile time does not grow with the matrix.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.runtime.hardware import tiling
from jaxkern.runtime.lean import put, take
from jaxkern.runtime.precision import Numbers, matmul

Tiles: TypeAlias = Float[Array, "tiles width width"]


def slot(i: Numbers, j: Numbers) -> Numbers:
    """Where tile (i, j), with j ≤ i, lies in the stack."""
    return (i * (i + 1) >> 1) + j


def per_side(tiles: Tiles) -> int:
    return math.isqrt(2 * len(tiles))


def positions(count: int) -> tuple[Numbers, Numbers]:
    """The i and the j of each slot."""
    i, j = np.tril_indices(count)
    return i.astype(np.int32), j.astype(np.int32)


def split(array: Array, tiles: Tiles) -> Array:
    """Cut rows into the parts that match the tiles."""
    return array.reshape(per_side(tiles), tiles.shape[1], *array.shape[1:])


def gram_tiles(gram: Callable[[Array, Array], Array], X: Float[Array, "n d"]) -> Tiles:
    """The tiles of ``gram(X, X)``. The number of rows must be a size class."""
    count, width = tiling(len(X))
    parts = jnp.reshape(X, (count, width, -1))
    tile = jax.checkpoint(lambda at: gram(take(parts, at[0]), take(parts, at[1])))
    # A loop even for one tile, so that it rounds alike in every program that computes it.
    return jax.lax.map(tile, positions(count))


def diagonal(tiles: Tiles) -> Float[Array, " n"]:
    parts, rows = np.arange(per_side(tiles))[:, None], np.arange(tiles.shape[1])[None]
    return tiles[slot(parts, parts), rows, rows].reshape(-1)


def times(tiles: Tiles, B: Float[Array, "n t"]) -> Float[Array, "n t"]:
    """The matrix times B, on Bᵀ, so that no tile has to be transposed."""
    parts = split(B, tiles).mT

    def add(total: Array, term: tuple[Array, ...]) -> tuple[Array, None]:
        tile, i, j = term
        total = put(total, i, take(total, i) + matmul(take(parts, j), tile.T))
        return put(total, j, take(total, j) + (i != j) * matmul(take(parts, i), tile)), None

    total, _ = jax.lax.scan(add, jnp.zeros_like(parts), (tiles, *positions(len(parts))))
    return total.mT.reshape(B.shape)


def tiled(matrix: Float[Array, "n n"]) -> Tiles:
    count, width = tiling(len(matrix))
    i, j = positions(count)
    return matrix.reshape(count, width, count, width)[i, :, j]


def untile(tiles: Tiles) -> Float[Array, "n n"]:
    count, width = per_side(tiles), tiles.shape[1]

    def place(matrix: Array, at: tuple[Array, Array, Array]) -> tuple[Array, None]:
        return with_tile(matrix, *at), None

    blank = jnp.zeros((count * width,) * 2, tiles.dtype)
    return jax.lax.scan(place, blank, (*positions(count), tiles))[0]


def with_tile(matrix: Float[Array, "n n"], i: Array, j: Array, tile: Array) -> Float[Array, "n n"]:
    """The matrix with tile (i, j) and its mirror image written in."""
    matrix = jax.lax.dynamic_update_slice(matrix, tile, (i * len(tile), j * len(tile)))
    return jax.lax.dynamic_update_slice(matrix, tile.T, (j * len(tile), i * len(tile)))


class TileMatrix(NamedTuple):
    """The tiles as a stored matrix."""

    tiles: Tiles

    def times(self, V: Float[Array, "n t"]) -> Float[Array, "n t"]:
        return times(self.tiles, V)
