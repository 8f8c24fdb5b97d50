"""The solver for duals that are one block: SMO on all of it, and an exact check after each run."""

import numpy as np

from jaxkern.qp.block import Goal, full_reduction, improve_block
from jaxkern.qp.matrix import Matrix
from jaxkern.qp.problem import Dual, gap
from jaxkern.qp.stacks import Selection
from jaxkern.qp.state import RUNNING, Effort, State
from jaxkern.runtime.backend import xp
from jaxkern.runtime.loops import branch
from jaxkern.runtime.precision import Numbers


class WholeBlock:
    """An `Iteration`, with far fewer operations than `Epochs`."""

    def __init__(self, matrix: Matrix, duals: Dual, tol: Numbers, allowed: Effort):
        self.matrix, self.duals, self.tol, self.allowed = matrix, duals, tol, allowed
        self.diagonal = matrix.diagonal[duals.rows]
        self.has_two_signs = (duals.low < 0) & (duals.high > 0)

    def goes_on(self, state: State) -> Numbers:
        return state.goes_on(self.allowed)

    def step(self, state: State) -> State:
        state = self._checked(state)
        return branch((state.status == RUNNING).any(), lambda: self._improved(state), lambda: state)

    def _checked(self, state: State) -> State:
        duals, a = self.duals, state.a
        rows, exact = Selection(duals.rows, duals.size), np.ones(len(a), bool)
        f = duals.linear - self.matrix.times(rows, duals.rows, a, exact)
        up, down = duals.slopes(a, f)
        found = gap(up, down)
        # Near the gradient's own rounding, steps would wander until the limit.
        terms = abs(a) * self.diagonal + abs(f) / self.matrix.working_set
        is_rounding = found <= 4 * np.finfo(f.dtype).eps * terms.sum(1)
        has_stalled = state.checks_next & is_rounding & (found > state.checked_gap / 2)
        # A run cannot close the gap of a variable that it stopped from changing sign.
        was_stopped = self.has_two_signs & (a == 0)
        left = gap(xp.where(was_stopped, -np.inf, up), xp.where(was_stopped, np.inf, down))
        needs_exact = ~state.is_exact & (left > state.gap / 2)
        state = state._replace(
            f=f,
            gap=found,
            checked_gap=xp.minimum(found, state.checked_gap),
            failed_checks=state.failed_checks + (has_stalled | needs_exact),
        )
        status = state.ending(duals, self.diagonal, self.tol, self.allowed.steps)
        return state._replace(status=status)

    def _improved(self, state: State) -> State:
        a, is_running = state.a, state.status == RUNNING
        steps = is_running * (self.allowed.steps - state.steps)
        goal = Goal(gap=0.9 * self.tol, reduction=full_reduction(self.duals), max_steps=steps)
        block = self.duals._replace(linear=state.f, start=a)
        moved, spent, is_solved = improve_block(self.matrix, block, goal, state.is_exact)
        is_stuck = ~xp.isfinite(moved).all(1) | (moved == a).all(1)
        return state._replace(
            a=xp.where(is_stuck[:, None], a, moved),
            checks_next=is_solved,
            failed_checks=state.failed_checks + is_stuck,
            steps=state.steps + spent.steps,
            work=state.work + spent.work,
        )
