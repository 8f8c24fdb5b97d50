"""A symmetric matrix on the host, as the block columns of its lower triangle, and its factor.

That takes half the memory, keeps LAPACK's 32-bit indices in range, and lets Ctrl-C in.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels import Kernel
from jaxkern.kernels.programs import each_tile, side_for
from jaxkern.linalg import lapack
from jaxkern.linalg.dense import less_product, solve_lower
from jaxkern.runtime.backend import xp
from jaxkern.runtime.precision import Numbers


class Panels(NamedTuple):
    """Each panel runs from a whole square on the diagonal down to the last row."""

    panels: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, kernel: Kernel, X: np.ndarray, dtype: Any, scale: float = 1) -> "Panels":
        """Of ``scale kernel(X)``."""
        width, starts = side_for(kernel, X), range(0, len(X), side_for(kernel, X))
        panels = [np.empty((len(X) - at, min(width, len(X) - at)), dtype) for at in starts]

        def store(rows: slice, columns: slice, values: np.ndarray) -> None:
            target = panels[columns.start // width][rows.start - columns.start :]
            with np.errstate(all="ignore"):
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
        pairs = [np.split(panel, [panel.shape[1]]) for panel in self.panels]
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
        return PanelFactor(*zip(*pairs, strict=True))


class PanelFactor(NamedTuple):
    """A `Triangular`: its squares on the diagonal, and the rectangle below each."""

    tops: tuple[Numbers, ...]
    belows: tuple[Numbers, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.tops[0].dtype  # type: ignore[no-any-return]

    @property
    def rows(self) -> int:
        return sum(map(len, self.tops))

    def pivots(self) -> Float[Array, " n"]:
        return xp.concatenate([top.diagonal() for top in self.tops]) ** 2  # type: ignore[no-any-return]

    def solve(self, B: Float[Array, "n t"]) -> Float[Array, "n t"]:
        parts = self._forward(B.copy())
        solved = B[:0]
        for part, top, below in reversed([*zip(parts, *self, strict=True)]):
            own = solve_lower(top, less_product(part, below.T, solved), transposed=True)
            solved = xp.concatenate([own, solved])
        return solved

    def squared_norms(self, B: Float[Array, "n q"]) -> Float[Array, " q"]:
        return sum(xp.einsum("ij,ij->j", part, part) for part in self._forward(B))  # type: ignore[return-value]

    def whole(self) -> np.ndarray:
        L = np.zeros((self.rows, self.rows), self.dtype)
        edges = itertools.pairwise(np.cumsum([0, *map(len, self.tops)]))
        for (start, stop), top, below in zip(edges, *self, strict=True):
            L[start:, start:stop] = np.vstack([top, below])
        return L

    def _forward(self, B: Float[Array, "n t"]) -> list[Array]:
        """``L⁻¹ B``, in a part for each panel. The host overwrites B, which must be in C order."""
        parts = []
        for top, below in zip(*self, strict=True):
            parts.append(solve_lower(top, B[: len(top)], transposed=False))
            B = less_product(B[len(top) :], below, parts[-1])
        return parts
