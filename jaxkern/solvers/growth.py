"""The solution of an exact system after more rows, from the solution before them."""

from typing import Any, NamedTuple

from jax import lax
from jaxtyping import Float

from jaxkern.inputs import pad_rows
from jaxkern.linalg.preconditioner import is_left_out
from jaxkern.linalg.regularised import System
from jaxkern.runtime.backend import is_on_host, working_size, xp
from jaxkern.runtime.precision import Array, Numbers, is_tracing
from jaxkern.solvers.base import ExactSolver, solve_system
from jaxkern.solvers.least_squares import LeastSquares, Solution
from jaxkern.status import MAX_ROUNDING_ERROR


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
        solution = solver.run(_grown, solver, old, new, size)
        info = solution.terms.info
        # A new factor rounds less than one that was extended.
        if is_tracing() or (info.ok and info.residual <= MAX_ROUNDING_ERROR):
            return solution
    return solver.run(_grown, solver, old._replace(factor=None), new, working_size(rows))


def appended(old: Array, new: Array, count: Numbers, size: int) -> Array:
    """The first `count` old rows, the new ones, and then padding up to `size`."""
    rows = pad_rows(old[:size], size)
    if not is_on_host():
        return lax.dynamic_update_slice_in_dim(rows, new.astype(rows.dtype), count, 0)
    return xp.concatenate([rows[:count], new, rows[count + len(new) :]])


def _grown(solver: ExactSolver, old: Solved, new: LeastSquares, size: int) -> Solution:
    kernel, added = old.system.kernel, len(new.X)
    number = xp.arange(size) - old.count

    def joined(old_rows: Array, new_rows: Array) -> Array:
        return appended(old_rows, new_rows, old.count, size)

    X, alpha = joined(old.system.X, new.X), joined(old.system.noise, new.alpha)
    is_kept = ~is_left_out(old.system)
    weight = joined(is_kept.astype(X.dtype), new.weight) * (number < added)
    system = System.weighted(kernel, X, alpha, weight)
    # The old rows keep the very noise that their factor has.
    system = solver.readied(system._replace(noise=xp.where(number < 0, alpha, system.noise)))
    # A fit keeps no targets, but its system gives them back.
    coef = xp.where(number[:, None] < 0, pad_rows(old.coef[:size], size, 0), 0)
    Y = joined(system.times(coef), new.Y)
    if old.factor is None:
        factor = solver.factorise(system, X.dtype)
    else:
        factor = solver.extended(old.system, old.factor, system, old.count, added)
    terms = solve_system(solver, LeastSquares(kernel, X, Y, weight, alpha, False), system, factor)
    return Solution(X, terms, system.noise, solver.kept(factor))
