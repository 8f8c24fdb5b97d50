"""The dual solver, on a stack of duals and any `Matrix`."""

from typing import NamedTuple

import numpy as np

from jaxkern.qp.epochs import Epochs
from jaxkern.qp.matrix import Matrix
from jaxkern.qp.problem import Dual
from jaxkern.qp.stacks import highest
from jaxkern.qp.state import Effort, State
from jaxkern.qp.whole import WholeBlock
from jaxkern.runtime.backend import xp
from jaxkern.runtime.loops import drive
from jaxkern.runtime.precision import Numbers
from jaxkern.status import Info

WIDEST = 1e7
"""The spread of the targets from which the tolerance grows with it."""


def advance(matrix: Matrix, duals: Dual, state: State, tol: Numbers, allowed: Effort) -> State:
    """Run until a dual ends or the allowed work is done. The steps are for a whole solve."""
    # Relative to the targets, the tolerance is at most `tol`, lest a constant meet it. It is at
    # least `tol / WIDEST`, since rounding would keep a finer one out of reach.
    spread = duals.spread()
    tol = xp.where(spread > 0, tol * spread / xp.clip(spread, 1, WIDEST), tol)
    method = WholeBlock if duals.rows.shape[1] <= matrix.working_set else Epochs
    return drive(method(matrix, duals, tol, allowed), state._replace(work=0 * state.work))


class Solution(NamedTuple):
    """The outcome of each dual.

    Attributes:
        is_support: Marks the variables that are not zero, or may leave it.
        cancellation: How much larger the terms of an output are than the output.
    """

    a: Numbers
    f: Numbers
    is_support: Numbers
    intercept: Numbers
    objective: Numbers
    cancellation: Numbers
    info: Info

    @classmethod
    def of(cls, matrix: Matrix, duals: Dual, state: State) -> "Solution":
        a, f = duals.settled(state.a), state.f
        intercept, diagonal = duals.intercept(a, f), matrix.diagonal[duals.rows]
        # |k(x, z)| ≤ √(k(x, x) k(z, z)), and independent rounding errors add in squares.
        terms = xp.sqrt((diagonal * a * a).sum(1)) * xp.sqrt(diagonal.mean(1))
        # Outputs are as large as the targets, or for one class as the threshold and the scores.
        spread = duals.spread()
        scale = xp.maximum(xp.where(spread > 0, spread, highest(abs(f))), abs(intercept))
        return cls(
            a=a,
            f=f,
            is_support=a != 0,
            intercept=intercept,
            objective=duals.objective(a, f),
            cancellation=terms / xp.where(scale > 0, scale, np.inf),
            info=Info(state.status, state.steps, state.gap),
        )
