"""The solver for a dual that is one block: its exact matrix is computed once, and kept."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxkern.kernels import Kernel
from jaxkern.qp.problem import Dual, gap
from jaxkern.qp.smo import improve_block
from jaxkern.qp.state import RUNNING, Effort, State


def advance_whole(
    kernel: Kernel, X: Array, dual: Dual, state: State, tol: Array, allowed: Effort
) -> tuple[State, Array]:
    """As `advance`, with half as much to compile."""
    K = kernel.gram(X, X)
    diagonal, eps = jnp.abs(jnp.diag(K)), jnp.finfo(K.dtype).eps

    def round_(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, work = carry
        # XLA compiles this loop as one function, in which a matrix product would not vectorise.
        a = state.a
        f = lax.fori_loop(0, dual.size, lambda i, f: f - a[i] * K[i], dual.linear)
        found = gap(*dual.slopes(a, f))
        # Near the gradient's own rounding, steps would wander until the limit.
        rounding = 4 * eps * (jnp.abs(a) * diagonal + jnp.abs(f) / len(f)).sum()
        is_strike = state.checks_next & (found <= rounding) & (found > state.checked_gap / 2)
        state = state._replace(f=f, gap=found, strikes=state.strikes + is_strike)
        status = state.ending(dual, diagonal, tol, allowed.steps)
        most = jnp.where(status == RUNNING, allowed.steps - state.steps, 0)
        moved, spent, is_solved = improve_block(K, dual._replace(start=a), f, 0.9 * tol, most, True)
        is_stuck = ~jnp.isfinite(moved).all() | (moved == a).all()
        return state._replace(
            a=jnp.where(is_stuck, a, moved),
            checks_next=is_solved,
            checked_gap=jnp.minimum(found, state.checked_gap),
            strikes=state.strikes + is_stuck,
            steps=state.steps + spent.steps,
            status=status,
        ), work + spent.work

    def goes_on(carry: tuple[State, Array]) -> Array:
        return (carry[0].status == RUNNING) & (carry[1] < allowed.work)

    return lax.while_loop(goes_on, round_, (state, jnp.zeros_like(allowed.work)))
