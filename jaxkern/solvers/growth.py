"""The solution of an exact system after more rows, from the solution before them."""

from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Float

from jaxkern.inputs import pad_rows
from jaxkern.linalg.preconditioner import is_left_out
from jaxkern.linalg.products import kernel_product
from jaxkern.linalg.refinement import largest_entries
from jaxkern.linalg.regularised import System
from jaxkern.runtime.backend import is_on_host, working_size, xp
from jaxkern.runtime.precision import Array, Numbers, is_tracing, without_derivatives
from jaxkern.solvers.base import ExactSolver, solve_system
from jaxkern.solvers.least_squares import LeastSquares, Solution, Terms
from jaxkern.status import MAX_ROUNDING_ERROR, Info, Status, first_status

# The whole residual would need every kernel value again, which is half the time of a new fit.
_CHECKED_ROWS = 128


class Solved(NamedTuple):
    """A system and its solution. Only the first `count` rows are real, and that may be traced."""

    system: System
    coef: Float[Array, "n t"]
    factor: Any
    count: Numbers


def grown(solver: ExactSolver, old: Solved, new: LeastSquares, rows: int) -> Solution:
    """The solution with the new rows after the old ones, with at least `rows` rows in all."""
    size = None if old.factor is None else solver.extended_size(old.factor, rows, len(new.X))
    if size is not None:
        solution = solver.run(_extended, solver, old, new, size)
        info = solution.terms.info
        # A new solve is refined, and so keeps more digits of an ill-conditioned system.
        if is_tracing() or (info.ok and info.residual**2 <= np.finfo(new.X.dtype).eps):
            return solution
    return solver.run(_solved_again, solver, old._replace(factor=None), new, working_size(rows))


def appended(old: Array, new: Array, count: Numbers, size: int) -> Array:
    """The first `count` old rows, the new ones, and then padding up to `size`."""
    rows = pad_rows(old[:size], size)
    if not is_on_host():
        return lax.dynamic_update_slice_in_dim(rows, new.astype(rows.dtype), count, 0)
    return xp.concatenate([rows[:count], new, rows[count + len(new) :]])


def _joined(old: Solved, new: LeastSquares, size: int) -> tuple[System, Array, Array]:
    """The system on all rows, their weights, and the old coefficients followed by zeros."""
    number = xp.arange(size) - old.count
    was_used = (~is_left_out(old.system)).astype(new.X.dtype)
    X = appended(old.system.X, new.X, old.count, size)
    alpha = appended(old.system.noise, new.alpha, old.count, size)
    weight = appended(was_used, new.weight, old.count, size) * (number < len(new.X))
    system = System.weighted(old.system.kernel, X, alpha, weight)
    # The old rows keep the very noise that their factor has.
    system = system._replace(noise=xp.where(number < 0, alpha, system.noise))
    return system, weight, xp.where(number[:, None] < 0, pad_rows(old.coef[:size], size, 0), 0)


def _solved_again(solver: ExactSolver, old: Solved, new: LeastSquares, size: int) -> Solution:
    system, weight, coef = _joined(old, new, size)
    system = solver.readied(system)
    # A fit keeps no targets, but its system gives them back.
    Y = appended(system.times(coef), new.Y, old.count, size)
    factor = solver.factorise(system, Y.dtype)
    problem = new._replace(X=system.X, Y=Y, weight=weight, alpha=system.noise)
    terms = solve_system(solver, problem, system, factor)
    return Solution(system.X, terms, system.noise, solver.kept(factor))


def _extended(solver: ExactSolver, old: Solved, new: LeastSquares, size: int) -> Solution:
    """The coefficients change by the solution for the new rows' surprises."""
    system, weight, coef = _joined(old, new, size)
    factor = solver.extended(old.system, old.factor, system, old.count, len(new.X))
    surprises = new.Y - kernel_product(system.kernel, new.X, system.X, coef)
    B = appended(xp.zeros_like(coef), surprises, old.count, size)
    change = solver.substitute(system, factor, B)

    rows = (xp.arange(1, _CHECKED_ROWS + 1) * (old.count + len(new.X)) - 1) // _CHECKED_ROWS
    both = xp.hstack([coef + change, change])
    found = kernel_product(system.kernel, system.X[rows], system.X, both)
    found = without_derivatives(found + system.noise[rows, None] * both[rows])
    is_used = weight[rows, None] > 0
    Y, reached = xp.split(xp.where(is_used, found, 0), 2, axis=1)
    misfit = without_derivatives(abs(reached - is_used * B[rows]) / largest_entries(Y)[None]).max()
    sample = new._replace(X=system.X[rows], Y=Y, weight=weight[rows], alpha=system.noise[rows])
    terms = Terms(coef + change, xp.zeros_like(coef[0]), _outcome(misfit), cancellation=None)
    terms = terms.checked(sample, system.diagonal, weight > 0)
    return Solution(system.X, terms, system.noise, factor)


def _outcome(misfit: Array) -> Info:
    failures = {
        Status.NOT_POSITIVE_DEFINITE: xp.isnan(misfit),
        Status.ILL_CONDITIONED: misfit > MAX_ROUNDING_ERROR,
    }
    return Info(first_status(failures), np.int32(1), misfit)
