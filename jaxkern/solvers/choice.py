"""Which solver a problem gets."""

from typing import Any, TypeVar

from jaxkern.runtime.hardware import memory_limit
from jaxkern.runtime.precision import Numbers
from jaxkern.solvers.base import Solver, require_matrices
from jaxkern.solvers.cg import CG
from jaxkern.solvers.cholesky import Cholesky

S = TypeVar("S", bound=Solver)

# A dense fit holds this many n × n matrices, and is chosen if they leave a third of the memory.
_FIT_MATRICES, _MEMORY_SHARE = 0.6, 2 / 3
_DENSE = Cholesky()


def as_solver(solver: Any) -> Solver:
    """The solver whose ways a `solver` argument stands for, before the data is known."""
    if not isinstance(solver, Solver | None):
        raise TypeError(
            f"solver must be None, Cholesky(), CG() or Nystrom(n_centers), not {solver!r}."
        )
    return _DENSE if solver is None else solver


def solver_for(solver: S | None, X: Numbers) -> S | Cholesky | CG:
    """The given solver if it fits in memory, or for None the fastest exact one that does."""
    if solver is None:
        needed = _FIT_MATRICES * len(X) ** 2 * X.dtype.itemsize
        return _DENSE if needed <= _MEMORY_SHARE * memory_limit() else CG()
    if solver.is_dense:
        require_matrices(_FIT_MATRICES, X, "Use solver=CG() or Nystrom(n_centers).")
    return solver
