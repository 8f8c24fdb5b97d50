"""Improve a block of variables: scale it for SMO, and undo the rounding of the result."""

from typing import NamedTuple

import numpy as np

from jaxkern.qp.matrix import Matrix
from jaxkern.qp.problem import Dual
from jaxkern.qp.smo import Block
from jaxkern.qp.stacks import highest, pick, placed
from jaxkern.qp.state import Effort
from jaxkern.runtime.backend import xp
from jaxkern.runtime.precision import Numbers

_WORK_PER_STEP_AND_ROW = 2.0
_MOST_STEPS_PER_ROW = 20


class Goal(NamedTuple):
    """When to leave a block.

    Attributes:
        gap: The gap at which the caller will stop.
        reduction: The share of its gap that a block need not go below.
    """

    gap: Numbers
    reduction: Numbers
    max_steps: Numbers


def full_reduction(block: Dual) -> Numbers:
    """The reduction for a block that holds about all of the variables that may move."""
    # Signs are fixed for a run, so where they are in doubt it should not go far.
    return xp.where(((block.low < 0) & (block.high > 0)).any(1), 1e-2, 1e-4)


def improve_block(
    matrix: Matrix, block: Dual, goal: Goal, is_exact: Numbers
) -> tuple[Numbers, Effort, Numbers]:
    """Better variables with the same sum, the effort, and whether the gap fell as far as meant.

    `block.linear` is the gradient at `block.start`.
    """
    a, (up, down) = block.start, block.slopes(block.start, block.linear)
    top, bottom = highest(up), -highest(-down)
    f, low, high = _with_fixed_signs(block, (top + bottom) / 2)

    # In units where the gap and the largest curvature are one, nothing over- or underflows.
    least = -highest(xp.where(a > low, -f, -np.inf))[:, None]
    gap = highest(xp.where(a < high, f, -np.inf))[:, None] - least
    unit = highest(matrix.diagonal[block.rows])
    scale = 1 / xp.where(unit > 0, unit, 1)
    stride = gap * scale[:, None]
    scaled = Block(
        slope=(f - least) / gap,
        low=(low - a) / stride,
        high=(high - a) / stride,
        scale=scale,
        enough=xp.maximum(goal.reduction, goal.gap / (top - bottom) / 2),
        max_steps=xp.minimum(goal.max_steps, _MOST_STEPS_PER_ROW * matrix.working_set),
    )
    change, steps = matrix.solve(block.rows, scaled, is_exact)

    eps = xp.where(is_exact, np.finfo(a.dtype).eps, np.finfo(np.float32).eps)
    nearly = 1 - 4 * eps[:, None]
    moved = xp.where(change >= nearly * scaled.high, high, a + stride * change)
    moved = xp.where(change == 0, a, xp.where(change <= nearly * scaled.low, low, moved))
    work = _WORK_PER_STEP_AND_ROW * matrix.working_set * steps.astype(a.dtype)
    return _feasible(moved, a, low, high), Effort(steps, work), steps < scaled.max_steps


def _with_fixed_signs(block: Dual, intercept: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """The gradient and bounds when each variable keeps to one sign, so that ‖a‖₁ is linear."""
    a, f, low, high = block.start, block.linear, block.low, block.high
    prefers_positive = (f > intercept[:, None]) & (high > 0)
    is_positive = (a > 0) | (a == 0) & (prefers_positive | (low == 0))
    epsilon = block.epsilon[:, None]
    return (
        f - xp.where(is_positive, epsilon, -epsilon),
        xp.where(is_positive & (low < 0), 0, low),
        xp.where(~is_positive & (high > 0), 0, high),
    )


def _feasible(moved: Numbers, a: Numbers, low: Numbers, high: Numbers) -> Numbers:
    """Rounding has changed the sum. The variable with the most room makes up for it."""
    change, room = moved - a, xp.minimum(high - moved, moved - low)
    roomiest = room.argmax(1)[:, None]
    excess = xp.where(pick(room, roomiest) > 0, change.sum(1, keepdims=True), 0)
    moved = placed(moved, roomiest, pick(moved, roomiest) - excess)
    # A variable that misses its bound only by rounding would count as free, and set the intercept.
    slack = 8 * np.finfo(a.dtype).eps * highest(abs(change))[:, None] * (moved != a)
    return xp.where(moved >= high - slack, high, xp.where(moved <= low + slack, low, moved))
