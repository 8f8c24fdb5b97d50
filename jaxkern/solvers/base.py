"""What ridge and Gaussian processes may ask of a solver."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np
from jaxtyping import Float

from jaxkern.kernels import Kernel
from jaxkern.linalg.leave_one_out import loo_residuals
from jaxkern.linalg.products import gram
from jaxkern.linalg.regularised import System
from jaxkern.runtime.backend import staged
from jaxkern.runtime.hardware import require_memory
from jaxkern.runtime.precision import Array, Numbers
from jaxkern.runtime.printing import Readable
from jaxkern.solvers.least_squares import LeastSquares, Solution, Terms
from jaxkern.status import Info, SolveError

T = TypeVar("T")


class Solver(Readable):
    """A way to solve a `LeastSquares`.

    Attributes:
        is_exact: Whether it finds the true minimum, and so is an `ExactSolver`.
        is_dense: Whether held-out losses may hold n × n matrices.
        search_rows: The most rows that a search takes by default.
    """

    is_exact: ClassVar[bool] = False
    is_dense: ClassVar[bool] = False
    search_rows: ClassVar[int] = 10_000

    @abc.abstractmethod
    def regress(self, problem: LeastSquares) -> Solution:
        """The expansion that solves it. A failure gives NaN, and its cause in the terms' `info`."""

    @abc.abstractmethod
    def leave_one_out(self, problem: LeastSquares) -> Float[Array, "n t"]:
        """In a trace, each row's residual in the fit to all others, for a centred problem."""

    def require_columns(self, X: Any) -> None:
        """Refuse a DataFrame that does not match rows which the solver holds."""

    @abc.abstractmethod
    def hides_features(self, problem: LeastSquares, terms: Terms, count: float) -> bool:
        """Whether rounding spoiled a concrete fit that `count` explicit features would give too."""


class ExactSolver(Solver):
    """A solver that makes a factor of the `System`, and then answers questions about it.

    Attributes:
        query_rows: For how many queries at once to find variances.
    """

    is_exact: ClassVar[bool] = True
    query_rows: ClassVar[int]

    @abc.abstractmethod
    def factorise(self, system: System, dtype: Any) -> Any:
        """A tree of arrays, for `solve` and `substitute`."""

    @abc.abstractmethod
    def kept(self, factor: Any) -> Any:
        """The factor as a fit holds it: padded to a size class, and alike on both back ends."""

    @abc.abstractmethod
    def solve(self, system: System, factor: Any, B: Float[Array, "n t"]) -> tuple[Array, Info]:
        """The solution, with derivatives, and how far it can be trusted."""

    @abc.abstractmethod
    def substitute(self, system: System, factor: Any, B: Float[Array, "n t"]) -> Array:
        """The solution for a system that `solve` has accepted already."""

    @abc.abstractmethod
    def size_of(self, factor: Any) -> int:
        """The rows of the system that a `kept` factor serves, with their padding."""

    def explained(
        self,
        system: System,
        factor: Any,
        Z: Array,
        differentiable: bool,
        term: Kernel | None = None,
    ) -> Array:
        """``k(z, X) A k(X, z)`` for each row of Z, from a `kept` factor. A is the inverse.

        Args:
            term: The k in that formula, if it is not the system's whole kernel.
        """
        cross = gram(system.kernel if term is None else term, Z, system.X).T
        return (cross * self.substitute(system, factor, cross)).sum(0)

    def extended_size(self, factor: Any, rows: int, added: int) -> int | None:
        """The size at which `extended` would hold `rows`, or None if a new factor is better."""
        return None

    def extended(self, old: System, factor: Any, new: System, start: Numbers, added: int) -> Any:
        """The factor of a system with `added` rows after the first `start` of an old one."""
        raise NotImplementedError

    @abc.abstractmethod
    def query_failure(self, kernel: Kernel, dtype: Any) -> SolveError:
        """Why `substitute` or `explained` was not finite."""

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call an algorithm that uses this solver."""
        return staged(function)(*arguments)

    def readied(self, system: System) -> System:
        """The system, with whatever speeds up a solve."""
        return system

    def system_of(self, problem: LeastSquares) -> System:
        return self.readied(problem.system())

    def regress(self, problem: LeastSquares) -> Solution:
        return self._solution(problem, problem.X.dtype, keeps_factor=False)

    def condition(self, problem: LeastSquares) -> Solution:
        """`regress`, with the factor that is `kept`."""
        return self._solution(problem, problem.X.dtype, keeps_factor=True)

    def _solution(self, problem: LeastSquares, dtype: Any, keeps_factor: bool) -> Solution:
        """From a factor in `dtype`."""
        terms, noise, factor = self.run(_solve, self, problem.padded(), dtype, keeps_factor)
        rows = len(problem.X)
        return Solution(problem.X.copy(), terms.leading(rows), noise[:rows], factor)

    def leave_one_out(self, problem: LeastSquares) -> Float[Array, "n t"]:
        require_held_out_memory(problem.X)
        return loo_residuals(problem.system(), problem.Y, problem.has_intercept)

    def hides_features(self, problem: LeastSquares, terms: Terms, count: float) -> bool:
        return not (terms.info.ok and terms.cancellation**2 * np.finfo(problem.X.dtype).eps < 1)


def solve_system(solver: ExactSolver, problem: LeastSquares, system: System, factor: Any) -> Terms:
    """The checked terms, from the factor of the problem's system."""
    problem, offset = problem.centred()
    coef, intercept, info = problem.coefficients(
        lambda B: solver.solve(system, factor, B), problem.Y
    )
    terms = Terms(coef, intercept[0] + offset, info, cancellation=None)
    return terms.checked(problem, system.diagonal, problem.weight > 0)


def _solve(
    solver: ExactSolver, problem: LeastSquares, dtype: Any, keeps_factor: bool
) -> tuple[Terms, Array, Any]:
    system = solver.system_of(problem)
    factor = solver.factorise(system, dtype)
    terms = solve_system(solver, problem, system, factor)
    return terms, system.noise, solver.kept(factor) if keeps_factor else None


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")


def require_matrices(count: float, X: Numbers, cure: str) -> None:
    needed = count * len(X) ** 2 * X.dtype.itemsize
    require_memory(needed, f"A dense solve on {len(X):,} rows", cure)


def require_held_out_memory(X: Numbers) -> None:
    require_matrices(2.5, X, "Use fewer rows, or solver=Nystrom(n_centers).")
