"""The solvers of ridge and Gaussian processes, behind one interface."""

from jaxkern.solvers.base import ExactSolver, Solver
from jaxkern.solvers.cg import CG
from jaxkern.solvers.choice import solver_for
from jaxkern.solvers.cholesky import Cholesky
from jaxkern.solvers.nystrom import Nystrom

__all__ = ["CG", "Cholesky", "ExactSolver", "Nystrom", "Solver", "solver_for"]
