"""A symmetric matrix on the host, as the block columns of its lower triangle, and its factor.

That takes half the memory, keeps LAPACK's 32-bit indices in range, and lets Ctrl-C in.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxkern.kernels import Kernel
from jaxkern.kernels.programs import each_tile, side_for
from jaxkern.linalg import lapack
from jaxkern.linalg.cholesky import TileFactor
from jaxkern.linalg.tiles import slot
from jaxkern.runtime.hardware import tiling


class Panels(NamedTuple):
    """Each panel runs from a whole square on the diagonal down to the last row."""

    panels: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, kernel: Kernel, X: np.ndarray, dtype: Any, scale: float = 1) -> "Panels":
        """Of ``scale kernel(X)``."""
        width = side_for(kernel, X)
        starts = range(0, len(X), width)
        panels = [np.empty((len(X) - at, min(width, len(X) - at)), dtype) for at in starts]

        def store(rows: slice, columns: slice, values: np.ndarray) -> None:
            target = panels[columns.start // width][rows.start - columns.start :]
            np.multiply(values, scale, out=target[: len(values)])

        each_tile(store, kernel, X)
        return cls(tuple(panels))

    def scaled(self, scale: float, dtype: Any) -> "Panels":
        copies = (np.multiply(one, scale, out=np.empty(one.shape, dtype)) for one in self.panels)
        return Panels(tuple(copies))

    def plus(self, constant: float) -> "Panels":
        """Add a constant to every entry, in place."""
        for panel in self.panels:
            panel += constant
        return self

    def times(self, V: np.ndarray) -> np.ndarray:
        V = np.ascontiguousarray(V, self.panels[0].dtype)
        total = np.zeros_like(V)
        for panel in self.panels:
            start, width = len(V) - len(panel), panel.shape[1]
            own, below = slice(start, start + width), slice(start + width, None)
            lapack.add_product(total[start:], 1, panel, V[own])
            lapack.add_product(total[own], 1, panel[width:].T, V[below])
        return total

    def factorised(self, noise: np.ndarray) -> "PanelFactor":
        """The factor of the matrix plus ``diag(noise)``, which takes over its memory."""
        diagonal = np.concatenate([panel.diagonal() for panel in self.panels])
        self.plus(lapack.underflow_guard(diagonal + noise))
        pairs = [_top_and_below(panel) for panel in self.panels]
        for number, (top, below) in enumerate(pairs):
            start = len(noise) - len(top) - len(below)
            np.fill_diagonal(top, top.diagonal() + noise[start : start + len(top)])
            lapack.factorise(top)
            if len(below):
                lapack.solve_lower(top, below.T, transposed=False)
            for next_top, next_below in pairs[number + 1 :]:
                beside, below = below[: len(next_top)], below[len(next_top) :]
                lapack.add_square(next_top, -1, beside)
                lapack.add_product(next_below, -1, below, beside.T)
        return PanelFactor(list(self.panels))


class PanelFactor(NamedTuple):
    """A `Triangular` on the host, in the same panels."""

    panels: list[np.ndarray]

    @property
    def dtype(self) -> np.dtype:
        return self.panels[0].dtype

    def solve(self, B: np.ndarray) -> np.ndarray:
        x = np.array(B, self.dtype, order="C")
        blocks = [
            (*_top_and_below(panel), *_split(x[len(x) - len(panel) :], panel.shape[1]))
            for panel in self.panels
        ]
        for top, below, own, later in blocks:
            lapack.solve_lower(top, own, transposed=False)
            lapack.add_product(later, -1, below, own)
        for top, below, own, later in reversed(blocks):
            lapack.add_product(own, -1, below.T, later)
            lapack.solve_lower(top, own, transposed=True)
        return x

    def tiled(self) -> TileFactor:
        rows, (count, width) = len(self.panels[0]), tiling(len(self.panels[0]))
        tiles: Any = np.zeros((slot(count, 0), width, width), self.dtype)
        while self.panels:  # Each is freed once it is copied.
            panel = self.panels.pop()
            start = rows - len(panel)
            for j, own_columns, columns in _overlaps(start, panel.shape[1], width):
                for i, own_rows, tile_rows in _overlaps(start, len(panel), width):
                    if i >= j:
                        tiles[slot(i, j), tile_rows, columns] = panel[own_rows, own_columns]
        # A row of padding has the pivot that a weight of zero gives it.
        part, place = np.divmod(np.arange(rows, count * width), width)
        tiles[slot(part, part), place, place] = 1 / np.finfo(tiles.dtype).eps
        for i in range(count):
            tiles[slot(i, i)] = lapack.invert(tiles[slot(i, i)].copy()).T
        return TileFactor(tiles)


def _top_and_below(panel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _split(panel, panel.shape[1])


def _split(array: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    return array[:rows], array[rows:]


def _overlaps(start: int, length: int, width: int) -> Iterator[tuple[int, slice, slice]]:
    """Each tile that a run of rows meets, and where they overlap: in the run, and in the tile."""
    for tile in range(start // width, -(-(start + length) // width)):
        low, high = max(start, tile * width), min(start + length, (tile + 1) * width)
        yield tile, slice(low - start, high - start), slice(low - tile * width, high - tile * width)
