"""Decision values of solved duals on the host, and the transpose of their derivative.

It rests on the optimality conditions in `derivative`. For a cotangent G of the values on some
queries, v and β solve ``K_FF v + β = K(F, queries) G`` with ``Σv = ΣG``. The cotangent of the
kernel's matrix is then ``G aᵀ`` on the queries, and ``-v aᵀ`` on the free variables F.
"""

from typing import NamedTuple

import numpy as np

from jaxkern.kernels import Kernel
from jaxkern.kernels.programs import diagonal, gram
from jaxkern.linalg import lapack
from jaxkern.linalg.panels import Panels
from jaxkern.linalg.programs import Names, Slopes, kernel_product, low_rank_pullback
from jaxkern.qp.derivative import jitter_share
from jaxkern.qp.problem import Dual
from jaxkern.qp.solver import Solution

# Up to so many support vectors, one matrix on them serves all duals. Each dual raises the limit,
# since a matrix of its own has a fixed cost.
_STORED, _STORED_PER_DUAL, _MOST_STORED = 2500, 10, 5000


class DualSlopes(NamedTuple):
    """A loss's derivatives in what a stack of duals is made of.

    Attributes:
        log_box: In the logarithm of a common factor of all bounds.
        total: In each dual's Σa.
    """

    kernel: Slopes
    log_box: float
    epsilon: float
    total: np.ndarray


class SolvedDuals(NamedTuple):
    """A stack of concrete duals on the `train` rows of X, which decide on its `test` rows.

    It copies no rows, since a search holds one for each fold of each trial.
    """

    kernel: Kernel
    X: np.ndarray
    duals: Dual
    found: Solution
    train: np.ndarray
    test: np.ndarray

    def decision(self) -> np.ndarray:
        """A column for each dual."""
        rows, places = self._rows_of(self.found.a != 0)
        coef = _by_row(self.found.a, places, len(rows))
        centers = self.X[self.train[rows]]
        return kernel_product(self.kernel, self.X[self.test], centers, coef) + self.found.intercept

    def pull(self, G: np.ndarray, names: Names) -> DualSlopes:
        a = self.found.a
        is_free = np.asarray(self.duals.is_free(a))
        anchors = self._anchors(is_free)
        rows, places = self._rows_of((a != 0) | anchors)
        centers, queries = self.X[self.train[rows]], self.X[self.test]
        matrix = _Matrix.of(self.kernel, centers, duals=len(a))
        pulled = kernel_product(self.kernel, centers, queries, G)

        V, beta, totals = np.zeros_like(pulled), np.zeros(len(a)), G.sum(0)
        for number, has_free in enumerate(is_free.any(1)):
            own = places[number, anchors[number]]
            if has_free:
                right = pulled[own, number], totals[number]
                V[own, number], beta[number] = matrix.solve_bordered(own, *right)
            else:
                V[own, number] = totals[number] / max(len(own), 1)

        side = np.where(a == 0, np.sign(self.found.f - self.found.intercept[:, None]), np.sign(a))
        coef, bounded, sides = (
            _by_row(part, places, len(rows)) for part in (a, a * ~is_free, side * anchors)
        )
        moving = np.flatnonzero(V.any(1))
        log_box = ((pulled - beta) * bounded).sum()
        if len(moving) and bounded.any():
            pushed = kernel_product(self.kernel, centers[moving], centers, bounded)
            log_box -= (V[moving] * pushed).sum()
        rows, left = np.vstack([queries, centers[moving]]), np.vstack([G, -V[moving]])
        return DualSlopes(
            kernel=low_rank_pullback(self.kernel, names, rows, centers, left, coef),
            log_box=log_box,
            epsilon=-(V * sides).sum(),
            total=beta,
        )

    def _anchors(self, is_free: np.ndarray) -> np.ndarray:
        """The variables that set the intercept: the free ones, or else the two that bound it."""
        anchors = is_free.copy()
        for number in np.flatnonzero(~is_free.any(1)):
            dual = Dual(*(part[number] for part in self.duals))
            up, down = dual.slopes(self.found.a[number], self.found.f[number])
            for slopes in (np.asarray(up), -np.asarray(down)):
                anchors[number, slopes.argmax()] |= np.isfinite(slopes.max())
        return anchors

    def _rows_of(self, variables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The training rows behind a mask of variables, and each variable's place among them."""
        is_used = np.zeros(len(self.train), bool)
        is_used[self.duals.rows[variables]] = True
        is_used[0] |= not is_used.any()
        return np.flatnonzero(is_used), (is_used.cumsum() - 1)[self.duals.rows]


def _by_row(values: np.ndarray, places: np.ndarray, rows: int) -> np.ndarray:
    """A value for each variable as a matrix, with a row for each place and a column a dual."""
    matrix, (dual, variable) = np.zeros((rows, len(values)), values.dtype), values.nonzero()
    matrix[places[dual, variable], dual] = values[dual, variable]
    return matrix


class _Matrix(NamedTuple):
    """The kernel's matrix on the support vectors, which is `stored` if it is small."""

    kernel: Kernel
    X: np.ndarray
    stored: np.ndarray | None
    diagonal: np.ndarray

    @classmethod
    def of(cls, kernel: Kernel, X: np.ndarray, duals: int) -> "_Matrix":
        is_small = len(X) <= min(_STORED + _STORED_PER_DUAL * duals, _MOST_STORED)
        stored = gram(kernel, X) if is_small else None
        return cls(kernel, X, stored, diagonal(kernel, X) if stored is None else stored.diagonal())

    def solve_bordered(
        self, rows: np.ndarray, right: np.ndarray, total: float
    ) -> tuple[np.ndarray, float]:
        """v and β, for ``K v + β = right`` and ``Σv = total`` on these rows."""
        # A constant and a jitter make K definite, as in `derivative`.
        unit = abs(self.diagonal[rows]).max() or 1
        jitter = unit * jitter_share(self.X.dtype)
        B = np.ones((len(rows), 2), self.X.dtype)
        B[:, 0] = right + unit * total
        if self.stored is None:
            matrix = Panels.of(self.kernel, self.X[rows], self.X.dtype)
            solution = matrix.plus(unit).factorised(np.full(len(rows), jitter)).solve(B)
        else:
            block = self.stored[rows[:, None], rows] + unit
            block.flat[:: len(rows) + 1] += jitter
            solution = lapack.solve(block, B)
        sums = solution.sum(0)
        beta = (sums[0] - total) / sums[1]
        return solution[:, 0] - beta * solution[:, 1], beta
