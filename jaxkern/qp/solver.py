"""The dual solver: epochs of rounds on a shrunken problem, and an exact check before stopping.

Rounds use the rough view of the matrix, and touch only the variables that may still move. An
epoch ends by bringing the others up to date. When the gap looks closed, the gradient is computed
afresh from the exact view, on every row that is close enough to matter. If that keeps
disagreeing, the rounds go on with the exact view.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxkern.kernels import Kernel
from jaxkern.linalg.products import Subset
from jaxkern.precision import Numbers, namespace
from jaxkern.qp.matrix import Matrix
from jaxkern.qp.problem import Dual, gap
from jaxkern.qp.working_set import Effort, run_rounds
from jaxkern.status import Status

RUNNING = -1
_MOST_STRIKES = 5
EPOCH, MARGIN = 0.1, 0.0


class State(NamedTuple):
    """Where the solver stands between epochs.

    Attributes:
        pending: The change in a that the `stale` entries of f do not yet include.
        path: The summed squares of all changes, which f's rounding error grows with.
        checks_next: Whether the gap looks closed, so that the next epoch is the exact check.
        checked_gap: What the last such check found.
        strikes: Checks and epochs that made no headway. After one, rounds are exact.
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

    @classmethod
    def first(cls, dual: Dual) -> "State":
        xp, a = namespace(dual), dual.start
        infinity, zero = xp.full((), xp.inf, a.dtype), xp.int32(0)
        stale, path = xp.ones(len(a), bool), (a * a).sum()
        progress = infinity, xp.zeros((), bool), infinity, zero, zero, xp.int32(RUNNING)
        return cls(a, dual.linear, a, stale, path, *progress)


def advance(
    kernel: Kernel, X: Array, dual: Dual, state: State, tol: Array, allowed: Effort
) -> State:
    """Run until the solve ends, or until this call has done the allowed work.

    `allowed.steps` is for the whole solve.
    """
    matrix, numbers = Matrix.of(kernel, X[dual.rows]), jnp.arange(len(state.a), dtype=jnp.int32)
    roughness, is_real = matrix.roughness(dual.size), numbers < dual.size
    diagonal = jnp.where(is_real, jnp.abs(kernel.gram_diagonal(X[dual.rows])), 0)
    # Rounding error on a row grows with its length in feature space.
    length = jnp.maximum(jnp.sqrt(diagonal * dual.size / diagonal.sum()), 1)
    scale = jnp.maximum(jnp.abs(dual.linear).max(), tol)
    is_too_rough = ~(roughness * (dual.high - dual.low).max() < 3 * jnp.maximum(tol, scale / 1000))

    def refresh(state: State) -> Array:
        """The gradient, with stale entries updated or doubtful ones recomputed."""
        doubt = 50 * tol + 30 * roughness * length * jnp.sqrt(state.path)
        is_doubtful = _may_move(*dual.slopes(state.a, state.f), jnp.nan_to_num(doubt, nan=jnp.inf))
        wanted = jnp.where(state.checks_next, is_doubtful, state.stale) & is_real
        rows, v = Subset.where(wanted), jnp.where(state.checks_next, state.a, state.pending)
        product = matrix.using(
            state.checks_next | is_too_rough | (state.strikes > 0),
            lambda view: view.reordered(rows.order).times(rows.size, numbers, v),
        )
        base = jnp.where(state.checks_next, dual.linear, state.f)
        return jnp.where(wanted, base - rows.restore(product), state.f)

    def epoch(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, work = carry
        a, f, is_check = state.a, refresh(state), state.checks_next
        up, down = dual.slopes(a, f)
        found, is_finite = gap(up, down), jnp.isfinite(f + diagonal).all()
        is_closed, is_exact = found <= tol, is_too_rough | (state.strikes > 0)
        strikes = state.strikes + (is_check & ~is_closed & (found > state.checked_gap / 2))
        is_spent, is_stuck = state.steps >= allowed.steps, strikes >= _MOST_STRIKES
        status = jnp.select(
            [
                ~is_finite & (is_exact | is_check),
                is_check & is_closed,
                is_check & is_spent,
                is_check & is_stuck,
            ],
            [Status.OVERFLOW, Status.OK, Status.STEP_LIMIT, Status.STALLED],
            RUNNING,
        )
        rests = is_closed | is_spent | is_stuck | ~is_finite

        is_active = _may_move(up, down, MARGIN * found) & is_real
        active = Subset.where(is_active)
        low, high = jnp.where(is_active, dual.low, a), jnp.where(is_active, dual.high, a)
        order = active.order
        part = Dual(order, active.size, f[order], low[order], high[order], dual.epsilon, a[order])
        # On few rows, more epochs would cost more than shrinking again saves.
        target = jnp.maximum(0.9 * tol, jnp.where(active.size > 1024, EPOCH * found, 0))
        left = Effort(jnp.where(rests, 0, allowed.steps - state.steps), allowed.work - work)
        moved, slope, spent, path = matrix.using(
            is_too_rough | (strikes > 0),
            lambda view: run_rounds(part, view.reordered(order), part.linear, target, left),
        )
        moved = active.restore(moved)
        failed = ~rests & ((moved == a).all() | ~jnp.isfinite(slope).all())
        failed |= ~is_finite
        return State(
            a=jnp.where(failed, a, moved),
            f=jnp.where(is_active & ~failed, active.restore(slope), f),
            pending=jnp.where(failed, 0, moved - a),
            stale=~is_active,
            path=jnp.where(failed, jnp.inf, state.path + path),
            gap=found,
            checks_next=rests | failed,
            checked_gap=jnp.where(is_check, found, state.checked_gap),
            strikes=strikes + failed,
            steps=state.steps + spent.steps,
            status=status.astype(jnp.int32),
        ), work + spent.work

    def goes_on(carry: tuple[State, Array]) -> Array:
        return (carry[0].status == RUNNING) & (carry[1] < allowed.work)

    return lax.while_loop(goes_on, epoch, (state, jnp.zeros_like(allowed.work)))[0]


def _may_move(up: Array, down: Array, margin: Array) -> Array:
    """Whether each variable is in a violating pair, or would be if f moved by `margin`."""
    return ~((up + margin < down.min()) & (down - margin > up.max()))
