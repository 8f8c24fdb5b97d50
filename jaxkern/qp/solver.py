"""The dual solver: epochs of rounds on a shrunken problem, and an exact check before stopping.

Rounds use the rough view of the matrix, and touch only the variables that may still move. An
epoch ends by bringing the others up to date. When the gap looks closed, the gradient is computed
afresh from the exact view, on every row that is close enough to matter. If that keeps
disagreeing, the rounds go on with the exact view.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxkern.kernels import Kernel
from jaxkern.linalg.products import Subset
from jaxkern.qp.matrix import Matrix, reordered, sparse_product
from jaxkern.qp.problem import Dual, gap
from jaxkern.qp.state import RUNNING, Effort, State
from jaxkern.qp.whole import advance_whole
from jaxkern.qp.working_set import run_rounds
from jaxkern.runtime.hardware import is_one_block
from jaxkern.runtime.lean import largest
from jaxkern.status import Status


def advance(
    kernel: Kernel,
    X: Array,
    dual: Dual,
    state: State,
    tol: Array,
    allowed: Effort,
    large: bool,
    exact: bool | None = None,
) -> tuple[State, Array]:
    """Run until the solve ends or the allowed work is done, and say how much work that was.

    Args:
        X: The row of each variable.
        allowed: The steps are for the whole solve.
        large: Whether to use the larger working set.
        exact: Compile rounds on only this view, and return when the other is needed.
    """
    # Targets that vary by less than `tol` would otherwise be fitted by a constant.
    spread = dual.spread()
    tol = jnp.where(spread > 0, tol * jnp.minimum(spread, 1), tol)
    if is_one_block(len(X)):
        return advance_whole(kernel, X, dual, state, tol, allowed)

    matrix, numbers = Matrix.of(kernel, X), jnp.arange(len(state.a), dtype=jnp.int32)
    (roughness, remoteness), is_real = matrix.roughness(dual.size), numbers < dual.size
    diagonal = jnp.where(is_real, jnp.abs(kernel.gram_diagonal(X)), 0)
    # Rounding error on a row grows with its length in feature space, and with its remoteness in X.
    length = jnp.maximum(jnp.sqrt(diagonal * dual.size / diagonal.sum()), 1)
    row_error = roughness * jnp.fmax(30 * length, remoteness)
    # A variable this large would magnify the rough view's error past what checks can mend.
    ceiling = 3 * jnp.maximum(tol, spread / 1000) / roughness

    def judged(state: State) -> State:
        is_too_rough = ~(largest(jnp.abs(state.a)) < ceiling)
        return state._replace(strikes=jnp.maximum(state.strikes, is_too_rough))

    def refresh(state: State) -> Array:
        """The gradient, with stale entries updated or doubtful ones recomputed."""
        doubt = 50 * tol + row_error * jnp.sqrt(state.path)
        is_doubtful = _may_move(*dual.slopes(state.a, state.f), doubt) | jnp.isinf(state.path)
        wanted = jnp.where(state.checks_next, is_doubtful, state.stale) & is_real
        rows, v = Subset.where(wanted), jnp.where(state.checks_next, state.a, state.pending)
        product = matrix.using(
            exact or state.checks_next | state.is_exact,
            lambda view: sparse_product(reordered(view, rows.order), rows.size, numbers, v),
        )
        base = jnp.where(state.checks_next, dual.linear, state.f)
        return jnp.where(wanted, base - rows.restore(product), state.f)

    def improve(state: State, allowed: Effort) -> tuple[State, Array]:
        """Rounds on the variables that are on the wrong side of the likely intercept, or near."""
        a, f, (up, down) = state.a, state.f, dual.slopes(state.a, state.f)
        is_active = _may_move(up, down, -0.4 * state.gap) & is_real
        order, size = active = Subset.where(is_active)
        low, high = jnp.where(is_active, dual.low, a), jnp.where(is_active, dual.high, a)
        part = Dual(order, size, f[order], low[order], high[order], dual.epsilon, a[order])
        # Shrink again soon while that may still drop many rows.
        may_drop = size > 0.4 * dual.size
        cases = [size <= 1024, ~may_drop, size <= 4096]
        share = jnp.select(cases, [0.0, 0.02, 0.1], 0.6)
        # Below the gradient's own rounding, steps would wander until the limit.
        rounding = 4 * jnp.finfo(f.dtype).eps * largest(jnp.abs(f) + jnp.abs(a) * diagonal)
        target = jnp.maximum(jnp.maximum(0.9 * tol, rounding), share * state.gap).astype(f.dtype)
        goal = target, jnp.where(state.is_exact, jnp.inf, ceiling)
        moved, slope, spent, path = matrix.using(
            state.is_exact if exact is None else exact,
            lambda view: run_rounds(part, reordered(view, order), *goal, allowed, large),
        )
        moved = active.restore(moved)
        failed = ~jnp.isfinite(slope).all() | (moved == a).all()
        return state._replace(
            a=jnp.where(failed, a, moved),
            f=jnp.where(is_active & ~failed, active.restore(slope), f),
            pending=jnp.where(failed, 0, moved - a),
            stale=~is_active,
            path=jnp.where(failed, jnp.inf, state.path + path),
            checks_next=failed,
            strikes=state.strikes + failed,
            steps=state.steps + spent.steps,
        ), spent.work

    def epoch(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, work = carry
        f, is_check = refresh(state), state.checks_next
        found = gap(*dual.slopes(state.a, f))
        strikes = state.strikes + (is_check & (found > jnp.maximum(tol, state.checked_gap / 2)))
        state = state._replace(f=f, gap=found, strikes=strikes)
        ending = state.ending(dual, diagonal, tol, allowed.steps)
        state = state._replace(
            path=jnp.where(ending == Status.OVERFLOW.value, jnp.inf, state.path),
            checked_gap=jnp.where(is_check, found, state.checked_gap),
            status=jnp.where(is_check, ending, RUNNING),  # Only an exact check ends the solve.
        )
        left = Effort(allowed.steps - state.steps, allowed.work - work)
        resting = state._replace(pending=jnp.zeros_like(f), checks_next=jnp.array(True)), 0 * work
        state, spent = lax.cond(ending == RUNNING, lambda: improve(state, left), lambda: resting)
        return judged(state), work + spent

    def goes_on(carry: tuple[State, Array]) -> Array:
        state, work = carry
        has_view = True if exact is None else state.is_exact == exact
        return (state.status == RUNNING) & (work < allowed.work) & has_view

    return lax.while_loop(goes_on, epoch, (judged(state), jnp.zeros_like(allowed.work)))


def _may_move(up: Array, down: Array, margin: Array) -> Array:
    """Whether each variable is in a violating pair, or would be if f moved by `margin`."""
    # Past the optimum these two swap, and the rows that set them still define the intercept.
    ends = largest(up), -largest(-down)
    bottom, top = jnp.minimum(*ends), jnp.maximum(*ends)
    return ~((up + margin < bottom) & (down - margin > top))
