"""Where a solve of the dual stands, and when it ends."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.qp.problem import Dual
from jaxkern.runtime.precision import Numbers, namespace
from jaxkern.status import Status

RUNNING = -1
_MOST_STRIKES = 5


class Effort(NamedTuple):
    """Work is in about nanoseconds of one CPU. It only paces returns to the host."""

    steps: Numbers
    work: Numbers


class State(NamedTuple):
    """Where the solver stands between epochs.

    Attributes:
        pending: The change in a that the `stale` entries of f do not yet include.
        path: The summed squares of all changes, which f's rounding error grows with.
        checks_next: Whether the last steps met their goal, so that an exact check should agree.
        checked_gap: The gap that such a check must halve.
        strikes: Checks and steps that made no headway. After one, rounds are exact.
    """

    a: Numbers
    f: Numbers
    pending: Numbers
    stale: Numbers
    path: Numbers
    gap: Numbers
    checks_next: Numbers
    checked_gap: Numbers
    strikes: Numbers
    steps: Numbers
    status: Numbers

    @property
    def is_exact(self) -> Numbers:
        return self.strikes > 0

    @classmethod
    def first(cls, dual: Dual) -> "State":
        """The start of a dual, or of each in a stack."""
        xp, a = namespace(dual), dual.start
        stale, path = xp.ones(a.shape, bool), (a * a).sum(-1)
        infinity, zero = xp.full_like(path, xp.inf), xp.zeros(path.shape, np.int32)
        progress = infinity, zero > 0, infinity, zero, zero, zero + RUNNING
        return cls(a, dual.linear, a, stale, path, *progress)

    def ending(self, dual: Dual, diagonal: Array, tol: Array, most_steps: Numbers) -> Array:
        """The status that this gradient and gap call for, if they are exact."""
        endings = {
            Status.OVERFLOW: ~jnp.isfinite(self.f + diagonal + dual.high - dual.low).all(),
            Status.OK: self.gap <= tol,
            Status.STEP_LIMIT: self.steps >= most_steps,
            Status.STALLED: self.strikes >= _MOST_STRIKES,
        }
        status = jnp.int32(RUNNING)
        for code, applies in reversed(endings.items()):
            status = jnp.where(applies, np.int32(code.value), status)
        return status
