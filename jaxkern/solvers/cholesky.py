"""The dense solver."""

from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Float

from jaxkern.kernels import Kernel
from jaxkern.kernels.base import typical_value
from jaxkern.linalg.dense import Triangular
from jaxkern.linalg.products import gram
from jaxkern.linalg.regularised import System
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.precision import Array
from jaxkern.solvers.base import ExactSolver
from jaxkern.solvers.least_squares import LeastSquares, Solution
from jaxkern.status import Info, KernelOverflowError, SolveError


class Cholesky(ExactSolver):
    """The dense, exact solver: n³/3 flops, and half of the n × n matrix in memory."""

    is_dense: ClassVar[bool] = True
    query_rows: ClassVar[int] = 1024

    def system_of(self, problem: LeastSquares) -> System:
        """Refinement reads the matrix again."""
        return problem.system().kept_in_memory()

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

    def explained(self, system: System, factor: Any, Z: Array, differentiable: bool) -> Array:
        if not differentiable:
            return system.explained(_in_dtype(factor, Z.dtype), Z)
        cross = gram(system.kernel, Z, system.X).T
        return (cross * self.substitute(system, factor, cross)).sum(0)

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
