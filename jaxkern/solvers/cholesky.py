"""The dense solver."""

from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Float

from jaxkern.kernels import Kernel
from jaxkern.kernels.base import typical_value
from jaxkern.linalg.bordering import bordered
from jaxkern.linalg.cholesky import TileFactor
from jaxkern.linalg.dense import Triangular
from jaxkern.linalg.products import gram
from jaxkern.linalg.regularised import System
from jaxkern.runtime.backend import is_on_host, xp
from jaxkern.runtime.hardware import round_up
from jaxkern.runtime.precision import Array, Numbers, is_tracing, without_derivatives
from jaxkern.solvers.base import ExactSolver
from jaxkern.solvers.least_squares import LeastSquares, Solution
from jaxkern.status import Info, KernelOverflowError, SolveError

# Up to so many rows, a direct call makes a new factor as quickly as it extends one. It prefers to
# for longer if the old one is full, since a new one has the size class of any other fit.
_FEW_ROWS, _FEW_ROWS_WHEN_FULL = 256, 1024
_MOST_ADDED_SHARE = 1 / 8


class Cholesky(ExactSolver):
    """The dense, exact solver: n³/3 flops, and half of the n × n matrix in memory."""

    is_dense: ClassVar[bool] = True
    query_rows: ClassVar[int] = 2048

    def readied(self, system: System) -> System:
        """Refinement reads the matrix again."""
        return system.kept_in_memory()

    def regress(self, problem: LeastSquares) -> Solution:
        if is_on_host() and _suits_float32(problem):
            solution = self._solution(problem, np.float32, keeps_factor=False)
            if solution.terms.info.ok:
                return solution
        return super().regress(problem)

    def factorise(self, system: System, dtype: Any) -> Triangular:
        return system.factorise(dtype)

    def kept(self, factor: Triangular) -> Any:
        return factor.tiled()

    def solve(self, system: System, factor: Any, B: Float[Array, "n t"]) -> tuple[Array, Info]:
        return system.solve(factor, B)

    def substitute(self, system: System, factor: Any, B: Float[Array, "n t"]) -> Array:
        return system.substitute(_in_dtype(factor, B.dtype), B)

    def size_of(self, factor: TileFactor) -> int:
        return factor.rows

    def explained(
        self,
        system: System,
        factor: Any,
        Z: Array,
        differentiable: bool,
        term: Kernel | None = None,
    ) -> Array:
        if differentiable:
            return super().explained(system, factor, Z, differentiable, term)
        kernel = system.kernel if term is None else term
        return system.explained(_in_dtype(factor, Z.dtype), kernel, Z)

    def extended_size(self, factor: TileFactor, rows: int, added: int) -> int | None:
        is_cheap = rows <= (_FEW_ROWS_WHEN_FULL if rows > factor.rows else _FEW_ROWS)
        if added > _MOST_ADDED_SHARE * rows or (is_cheap and not is_tracing()):
            return None
        return max(factor.rows, round_up(rows, factor.tiles.shape[1]))

    def extended(
        self, old: System, factor: TileFactor, new: System, start: Numbers, added: int
    ) -> TileFactor:
        old, new, factor = without_derivatives((old, new, _in_dtype(factor, new.X.dtype)))
        numbers = start + xp.arange(added)
        is_own = numbers[:, None] == xp.arange(len(new.X))[None]
        border = gram(new.kernel, new.X[numbers], new.X) + is_own * new.noise[None]
        return bordered(factor, old.unit / new.unit, border / new.unit, start)

    def query_failure(self, kernel: Kernel, dtype: Any) -> SolveError:
        return KernelOverflowError.of(kernel, dtype)


def _in_dtype(factor: Any, dtype: Any) -> Any:
    return factor if factor.dtype == dtype else jax.tree.map(lambda x: x.astype(dtype), factor)


def _suits_float32(problem: LeastSquares) -> bool:
    """A float32 factor takes half the time, and refinement restores every float64 digit.

    It is tried first when the factorisation outweighs the refinement, and alpha is large
    enough for that to converge quickly.
    """
    X = problem.X
    if X.dtype == np.float32 or len(X) < 1200 + 40 * (X.shape[1] + problem.Y.shape[1]):
        return False
    rounding = np.finfo(np.float32).eps * len(X) ** 0.5 * typical_value(problem.kernel, X)
    return bool(rounding * problem.weight.max() < 0.01 * problem.alpha.min())
