"""A kernel's values on concrete rows, from small programs of fixed shapes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Array

from jaxkern.inputs import blocks
from jaxkern.kernels.prepared import Entries, Prepared
from jaxkern.params import cast
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import is_wide, require_memory, tile_side
from jaxkern.runtime.precision import aligned, as_numpy, on_device
from jaxkern.runtime.threads import map_threads

S = TypeVar("S")
T = TypeVar("T")

# Starting the threads takes about as long as a tile.
_FEWEST_THREADED = 3


def is_slow(kernel: Any, X: Any) -> bool:
    """Whether looking a kernel value up is much faster than computing it again."""
    return bool(kernel.is_slow or is_wide(X.shape[1]))


def side_for(kernel: Any, *arrays: np.ndarray) -> int:
    """The side of the tiles for a matrix on these rows."""
    return tile_side(max(map(len, arrays)), not is_slow(kernel, arrays[0]))


def on_cores(function: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """The function of each item, where each is a call of a small program."""
    return (
        map_threads(function, items) if len(items) >= _FEWEST_THREADED else [*map(function, items)]
    )


def shared_blocks(X: np.ndarray, size: int, is_reused: bool) -> list[tuple[slice, Any]]:
    """`blocks`, which go to the device only once if several calls will read them."""
    found = blocks(X, size)
    return on_device(found) if is_reused else found


def prepare(kernel: Any, Z: np.ndarray, queries: int) -> Prepared:
    """The kernel against Z. For a single query, preparing Z would be as much work as the rest."""
    kernel = on_device(kernel)
    if queries == 1 or not is_on_host():
        return Prepared.plain(kernel, Z)
    with np.errstate(all="ignore"):
        # In one layout, since NumPy's sums round differently in another.
        entries, left, right = kernel.prepared(np.ascontiguousarray(Z))
    return Prepared(entries, np.errstate(all="ignore")(left), right)


def map_tiles(
    function: Callable[[slice, slice, Array, Array], T],
    X: np.ndarray,
    Z: np.ndarray,
    side: int,
    is_lower: bool,
) -> list[T]:
    """`function(rows, columns, x, z)` for each tile, or only for the lower ones."""
    left, right = shared_blocks(X, side, len(Z) > side), shared_blocks(Z, side, len(X) > side)
    pairs = [(x, z) for x in left for z in right if not is_lower or z[0].start <= x[0].start]
    return on_cores(lambda pair: function(pair[0][0], pair[1][0], pair[0][1], pair[1][1]), pairs)


def each_tile(
    use: Callable[[slice, slice, np.ndarray], None],
    kernel: Any,
    X: np.ndarray,
    Z: np.ndarray | None = None,
) -> None:
    """Call `use(rows, columns, values)` on each tile, or with no Z on the lower ones."""
    side = side_for(kernel, X, X if Z is None else Z)
    entries, left, right = prepare(kernel, X if Z is None else Z, len(X))

    def visit(rows: slice, columns: slice, x: Array, z: Array) -> None:
        values = as_numpy(tile(entries, x, z))
        use(rows, columns, values[: rows.stop - rows.start, : columns.stop - columns.start])

    map_tiles(visit, left(X), right, side, is_lower=Z is None)


def gram(kernel: Any, X: np.ndarray, Z: np.ndarray | None = None) -> np.ndarray:
    """The whole matrix. With no Z, only half of it is computed."""
    shape = len(X), len(X if Z is None else Z)
    needed = shape[0] * shape[1] * X.itemsize
    require_memory(needed, f"A kernel matrix of shape {shape}", "Use fewer rows.")
    matrix = aligned(shape, X.dtype)

    def store(rows: slice, columns: slice, values: np.ndarray) -> None:
        matrix[rows, columns] = values
        if Z is None and rows != columns:
            matrix[columns, rows] = values.T

    each_tile(store, kernel, X, Z)
    return matrix


def diagonal(kernel: Any, X: np.ndarray) -> np.ndarray:
    return by_rows(_diagonal, on_device(kernel), X)


def by_rows(function: Callable[..., Array], kernel: Any, X: np.ndarray) -> np.ndarray:
    """A compiled `function(kernel, rows)` that gives a result for each row, on all of X."""
    parts = [function(kernel, rows) for _, rows in blocks(X, side_for(kernel, X))]
    return np.concatenate([*map(as_numpy, parts)])[: len(X)]


@compiled
def tile(entries: Entries, left: Array, right: Array) -> Array:
    return entries(left, right)


@compiled
def _diagonal(kernel: Any, X: Array) -> Array:
    return cast(kernel, X.dtype).gram_diagonal(X)
