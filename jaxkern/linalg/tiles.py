"""A symmetric matrix as the stack of its lower tiles, in half the memory.

Algorithms loop over the stack, so their compile time does not grow with the matrix.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.hardware import tiling
from jaxkern.precision import Numbers

Tiles: TypeAlias = Float[Array, "tiles width width"]


def slot(i: Numbers, j: Numbers) -> Numbers:
    """Where tile (i, j), with j ≤ i, lies in the stack."""
    return i * (i + 1) // 2 + j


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
    tile = jax.checkpoint(lambda at: gram(parts[at[0]], parts[at[1]]))
    return jax.lax.map(tile, positions(count))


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
