"""Rounds of decomposition: choose a block, solve it, and update the gradient."""

from typing import NamedTuple

import numpy as np

from jaxkern.qp.block import Goal, full_reduction, improve_block
from jaxkern.qp.matrix import Matrix
from jaxkern.qp.problem import Dual
from jaxkern.qp.stacks import Selection, highest, nearest, pick, placed
from jaxkern.qp.state import Effort
from jaxkern.runtime.backend import xp
from jaxkern.runtime.precision import Numbers

_WORK_PER_ENTRY, _WORK_PER_FEATURE = 0.5, 0.01
# A block is solved until its gap has fallen to this share, unless it holds most of the variables.
_REDUCTION = 0.05


def is_about_one_block(matrix: Matrix, size: Numbers) -> Numbers:
    return 0.7 * size <= matrix.working_set


class Round(NamedTuple):
    """Where the rounds stand.

    Attributes:
        path: The summed squares of the changes so far.
        kept: The newer half of the last block, which stays for the next.
    """

    a: Numbers
    f: Numbers
    up: Numbers
    down: Numbers
    spent: Effort
    path: Numbers
    kept: Numbers
    is_running: Numbers


class Rounds(NamedTuple):
    """An `Iteration` until the gap is within `target`, or a variable reaches `ceiling`.

    `duals.linear` is the gradient at `duals.start`.
    """

    matrix: Matrix
    duals: Dual
    target: Numbers
    ceiling: Numbers
    allowed: Effort
    is_exact: Numbers

    def first(self) -> Round:
        a, f, half = self.duals.start, self.duals.linear, self.matrix.working_set // 2
        up, down = self.duals.slopes(a, f)
        zero = xp.zeros(len(a), f.dtype)
        return Round(
            a=a,
            f=f,
            up=up,
            down=down,
            spent=Effort(zero.astype(np.int32), zero),
            path=zero,
            kept=xp.broadcast_to(xp.arange(half, dtype=np.int32)[None], (len(a), half)),
            is_running=(highest(up) + highest(-down) > self.target) & (self.allowed.steps > 0),
        )

    def goes_on(self, state: Round) -> Numbers:
        return state.is_running.any() & (state.spent.work.sum() < self.allowed.work)

    def step(self, state: Round) -> Round:
        duals, size = self.duals, self.matrix.working_set
        is_whole = duals.size <= size
        chosen = xp.where(is_whole[:, None], np.arange(size, dtype=np.int32)[None], _block(state))
        block = duals._replace(
            rows=pick(duals.rows, chosen),
            linear=pick(state.f, chosen),
            low=pick(duals.low, chosen),
            high=pick(duals.high, chosen),
            start=pick(state.a, chosen),
        )
        goal = Goal(
            gap=self.target,
            reduction=xp.where(
                is_about_one_block(self.matrix, duals.size), full_reduction(block), _REDUCTION
            ),
            max_steps=state.is_running * (self.allowed.steps - state.spent.steps),
        )
        new, used, _ = improve_block(self.matrix, block, goal, self.is_exact)
        change, rows = new - block.start, Selection(duals.rows, duals.size)
        a = placed(state.a, chosen, new)
        f = state.f - self.matrix.times(rows, block.rows, change, self.is_exact)
        up, down = duals.slopes(a, f)

        changed = (change != 0).sum(1, dtype=f.dtype)
        entries = changed * duals.size.astype(f.dtype) + size * size
        work = used.work + (_WORK_PER_ENTRY + _WORK_PER_FEATURE * self.matrix.features) * entries
        spent = Effort(state.spent.steps + used.steps, state.spent.work + work)
        is_running = (changed > 0) & (highest(abs(new)) < self.ceiling)
        is_running &= highest(up) + highest(-down) > self.target
        return Round(
            a=a,
            f=f,
            up=up,
            down=down,
            spent=spent,
            path=state.path + (change * change).sum(1),
            kept=chosen[:, : size // 2],
            is_running=is_running & (spent.steps < self.allowed.steps),
        )


def _block(state: Round) -> Numbers:
    """The best variables to raise and to lower, and then those that are kept."""
    top, bottom = highest(state.up)[:, None], -highest(-state.down)[:, None]
    gap, count = top - bottom, state.kept.shape[1] // 2
    to_raise = nearest((top - state.up) / gap, state.kept, count)
    taken = xp.concatenate([to_raise, state.kept], 1)
    return xp.concatenate([nearest((state.down - bottom) / gap, taken, count), taken], 1)
