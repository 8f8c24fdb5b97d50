"""Where the solve of a stack of duals stands, and when it ends."""

from typing import NamedTuple

import numpy as np

from jaxkern.qp.problem import Dual
from jaxkern.runtime.backend import xp
from jaxkern.runtime.precision import Numbers, namespace
from jaxkern.status import Status

RUNNING = -1
_MOST_FAILED_CHECKS = 5


class Effort(NamedTuple):
    """Work is in about nanoseconds of one CPU. It only paces progress reports and Ctrl-C."""

    steps: Numbers
    work: Numbers


class State(NamedTuple):
    """Where the solver stands between epochs.

    Attributes:
        pending: The change in a that the `stale` entries of f do not yet include.
        path: The summed squares of all changes, which f's rounding error grows with.
        checks_next: Whether the last steps met their goal, so that an exact check should agree.
        checked_gap: The gap that such a check must halve.
        failed_checks: Checks and steps that made no headway. After one, rounds are exact.
        work: What has been done since the caller last had control.
    """

    a: Numbers
    f: Numbers
    pending: Numbers
    stale: Numbers
    path: Numbers
    gap: Numbers
    checks_next: Numbers
    checked_gap: Numbers
    failed_checks: Numbers
    steps: Numbers
    work: Numbers
    status: Numbers

    @property
    def is_exact(self) -> Numbers:
        return self.failed_checks > 0

    @classmethod
    def first(cls, duals: Dual) -> "State":
        xp, a = namespace(duals), duals.start
        infinity, zero = xp.full(len(a), np.inf, a.dtype), xp.zeros(len(a), np.int32)
        return cls(
            a=a,
            f=duals.linear,
            pending=a,
            stale=xp.ones(a.shape, bool),
            path=(a * a).sum(1),
            gap=infinity,
            checks_next=zero > 0,
            checked_gap=infinity,
            failed_checks=zero,
            steps=zero,
            work=zero.astype(a.dtype),
            status=zero + RUNNING,
        )

    def ending(self, duals: Dual, diagonal: Numbers, tol: Numbers, most_steps: Numbers) -> Numbers:
        """The status that this gradient and gap call for, if they are exact."""
        endings = {
            Status.OVERFLOW: ~xp.isfinite(self.f + diagonal + duals.high - duals.low).all(1),
            Status.OK: self.gap <= tol,
            Status.STEP_LIMIT: self.steps >= most_steps,
            Status.STALLED: self.failed_checks >= _MOST_FAILED_CHECKS,
        }
        status, where = np.int32(RUNNING), xp.where
        for code, applies in reversed(endings.items()):
            status = where(applies, np.int32(code.value), status)
        return status

    def goes_on(self, allowed: Effort) -> Numbers:
        """Until the work is done or any dual ends, so that the caller can drop it."""
        return (self.status == RUNNING).all() & (self.work.sum() < allowed.work)
