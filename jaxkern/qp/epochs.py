"""Epochs of rounds on a shrunken problem, and an exact check before stopping.

Rounds use float32 kernel values, and touch only the variables that may still move. An epoch ends
by bringing the others up to date. When the gap looks closed, the gradient is computed afresh from
exact values, on every row that is close enough to matter. If that keeps disagreeing, the rounds go
on with exact values.
"""

import numpy as np

from jaxkern.qp.matrix import Matrix
from jaxkern.qp.problem import Dual, gap
from jaxkern.qp.stacks import Selection, highest, pick, placed
from jaxkern.qp.state import RUNNING, Effort, State
from jaxkern.qp.working_set import Rounds, is_about_one_block
from jaxkern.runtime.backend import xp
from jaxkern.runtime.loops import branch, drive
from jaxkern.runtime.precision import Numbers
from jaxkern.status import Status

# The share of the objective that an estimate of its error, about ten times too high, may reach.
_OBJECTIVE_ERROR = 1e-5


class Epochs:
    """An `Iteration` for duals of more than one block."""

    def __init__(self, matrix: Matrix, duals: Dual, tol: Numbers, allowed: Effort):
        self.matrix, self.duals, self.tol, self.allowed = matrix, duals, tol, allowed
        self.is_real = xp.arange(duals.rows.shape[1])[None] < duals.size[:, None]
        self.diagonal = xp.where(self.is_real, matrix.diagonal[duals.rows], 0)
        # A row's error grows with its length in feature space, and with its remoteness in X.
        typical = self.diagonal.sum(1) / duals.size
        length = xp.maximum(xp.sqrt(self.diagonal / typical[:, None]), 1)
        error, remoteness = matrix.error
        self.row_error = error * xp.fmax(30 * length, remoteness[duals.rows])
        # A variable this large would magnify the error of float32 past what checks can mend.
        self.ceiling = 3 * xp.maximum(tol, duals.spread() / 1000) / error

    def goes_on(self, state: State) -> Numbers:
        return state.goes_on(self.allowed)

    def step(self, state: State) -> State:
        needs_exact = ~(highest(abs(state.a)) < self.ceiling)
        state = state._replace(failed_checks=xp.maximum(state.failed_checks, needs_exact))
        f, is_check = self._gradient(state), state.checks_next
        up, down = self.duals.slopes(state.a, f)
        found = gap(up, down)
        has_failed = is_check & (found > xp.maximum(self.tol, state.checked_gap / 2))
        state = state._replace(f=f, gap=found, failed_checks=state.failed_checks + has_failed)
        ending = state.ending(self.duals, self.diagonal, self.tol, self.allowed.steps)
        state = state._replace(
            pending=xp.zeros_like(f),
            path=xp.where(ending == Status.OVERFLOW.value, np.inf, state.path),
            checks_next=ending != RUNNING,
            checked_gap=xp.where(is_check, found, state.checked_gap),
            status=xp.where(is_check, ending, RUNNING),  # Only an exact check ends the solve.
        )
        rests = state.checks_next.all()
        return branch(rests, lambda: state, lambda: self._improved(state, up, down))

    def _gradient(self, state: State) -> Numbers:
        """The gradient, with stale entries updated or, in a check, doubtful ones recomputed."""
        duals, is_check = self.duals, state.checks_next[:, None]

        def doubtful() -> Numbers:
            return xp.where(is_check, self._is_doubtful(state), state.stale)

        wanted = branch(is_check.any(), doubtful, lambda: state.stale) & self.is_real
        order, size = Selection.where(wanted)
        rows, v = (
            Selection(pick(duals.rows, order), size),
            xp.where(is_check, state.a, state.pending),
        )
        product = self.matrix.times(rows, duals.rows, v, state.checks_next | state.is_exact)
        base = xp.where(is_check, duals.linear, state.f)
        return xp.where(wanted, base - placed(base, order, product), state.f)

    def _is_doubtful(self, state: State) -> Numbers:
        """Whether the rounding error in each entry of f could hide a violation or spoil a sum."""
        a, f, travel = state.a, state.f, xp.sqrt(state.path)
        doubt = 50 * self.tol[:, None] + self.row_error * travel[:, None]
        is_near = _may_move(*self.duals.slopes(a, f), doubt) | xp.isinf(travel)[:, None]
        # The objective multiplies these errors by a, even where that is firmly at its bound.
        error = self.matrix.error.typical * travel * xp.sqrt((a * a).sum(1))
        spoils_objective = error > _OBJECTIVE_ERROR * abs(self.duals.objective(a, f))
        return is_near | spoils_objective[:, None] & (a != 0)

    def _improved(self, state: State, up: Numbers, down: Numbers) -> State:
        """Rounds on the variables that are on the wrong side of the likely intercept, or near."""
        duals, a, f, improves = self.duals, state.a, state.f, ~state.checks_next
        # Shrinking would save a dual of about one block less than its further epochs cost.
        is_small = is_about_one_block(self.matrix, duals.size)[:, None]
        is_active = _may_move(up, down, -0.4 * state.gap[:, None]) | is_small
        is_active &= self.is_real & improves[:, None]
        order, size = Selection.where(is_active, least=self.matrix.working_set + 1)
        active = duals._replace(
            rows=pick(duals.rows, order),
            size=size,
            linear=pick(f, order),
            low=pick(xp.where(is_active, duals.low, a), order),
            high=pick(xp.where(is_active, duals.high, a), order),
            start=pick(a, order),
        )
        rounds = Rounds(
            matrix=self.matrix,
            duals=active,
            target=self._target(state, size),
            ceiling=xp.where(state.is_exact, np.inf, self.ceiling),
            allowed=Effort(self.allowed.steps - state.steps, self.allowed.work - state.work.sum()),
            is_exact=state.is_exact,
        )
        last = drive(rounds, rounds.first())
        has_moved = xp.isfinite(last.f).all(1) & (last.a != active.start).any(1)
        is_new, has_failed = is_active & has_moved[:, None], improves & ~has_moved
        moved = xp.where(is_new, placed(a, order, last.a), a)
        return state._replace(
            a=moved,
            f=xp.where(is_new, placed(f, order, last.f), f),
            pending=moved - a,
            stale=~is_active,
            path=xp.where(has_failed, np.inf, state.path + last.path),
            checks_next=~has_moved,
            failed_checks=state.failed_checks + has_failed,
            steps=state.steps + last.spent.steps,
            work=state.work + last.spent.work,
        )

    def _target(self, state: State, active: Numbers) -> Numbers:
        """The gap at which to shrink again: soon, while that may still drop many rows."""
        may_drop = active > 0.4 * self.duals.size
        share = (active > 1024) * xp.where(may_drop, xp.where(active > 4096, 0.6, 0.1), 0.02)
        # Below the gradient's own rounding, steps would wander until the limit.
        eps = np.finfo(state.f.dtype).eps
        rounding = 4 * eps * highest(abs(state.f) + abs(state.a) * self.diagonal)
        target = xp.maximum(xp.maximum(0.9 * self.tol, rounding), share * state.gap)
        return target.astype(state.f.dtype)


def _may_move(up: Numbers, down: Numbers, margin: Numbers) -> Numbers:
    """Whether each variable is in a violating pair, or would be if f moved by `margin`."""
    # Past the optimum these two swap, and the rows that set them still define the intercept.
    ends = highest(up)[:, None], -highest(-down)[:, None]
    bottom, top = xp.minimum(*ends), xp.maximum(*ends)
    return ~((up + margin < bottom) & (down - margin > top))
