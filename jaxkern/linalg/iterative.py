"""Preconditioned conjugate gradients on ``K + diag(noise)``, with K never stored."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.linalg.preconditioner import Preconditioner, is_left_out
from jaxkern.linalg.products import View, symmetric_product
from jaxkern.linalg.regularised import System, largest_entries
from jaxkern.runtime.precision import Numbers, as_numpy, is_tracing, namespace
from jaxkern.status import Status

T = TypeVar("T")

# From this many rows, steps in float32 save more time than their second program takes to compile.
_MANY_ROWS = 4000
# They are checked after this many, or once the residual has fallen by this factor.
_LEG_STEPS, _LEG_GAIN = 30, 30


class _Iterate(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    last_residual: Array
    product: Array
    steps: Array
    size: Array


def _times(system: System, V: Array, is_rough: bool = False) -> Array:
    matrix, size = (View.rough if is_rough else View.exact)(*system[:2]), largest_entries(V)[None]
    return symmetric_product(matrix, V / size) * size + system.noise[:, None] * V


def _size(system: System, R: Array) -> Array:
    """Each column's norm, with rows counted by their weights."""
    return jnp.linalg.norm(R * jnp.sqrt(system.noise.min() / system.noise)[:, None], axis=0)


@eqx.filter_jit
def _restart(system: System, B: Array, x: Array, steps: Array) -> _Iterate:
    """From the true residual. Rows that are left out are solved outright."""
    is_out, residual = is_left_out(system)[:, None], B - _times(system, x)
    x = jnp.where(is_out, x + residual / system.noise[:, None], x)
    residual, zeros = jnp.where(is_out, 0, residual), jnp.zeros_like(x)
    return _Iterate(x, residual, zeros, zeros, zeros[0], steps, _size(system, residual))


@eqx.filter_jit
def _step(
    system: System, inverse: Preconditioner, C: Array | None, state: _Iterate, is_rough: bool
) -> _Iterate:
    is_out, r = is_left_out(system)[:, None], state.residual
    z = jnp.where(is_out, 0, inverse.times(system, C, r))
    # Polak and Ribière's form forgives rounding in the preconditioner.
    turn = ratio((z * (r - state.last_residual)).sum(0), state.product)
    direction, product = z + turn[None] * state.direction, (z * r).sum(0)
    image = jnp.where(is_out, 0, _times(system, direction, is_rough))
    curvature = (direction * image).sum(0)
    length = ratio((direction * r).sum(0), jnp.where(curvature < 0, jnp.nan, curvature))[None]
    x, residual = state.x + length * direction, r - length * image
    return _Iterate(x, residual, direction, r, product, state.steps + 1, _size(system, residual))


def ratio(top: Numbers, bottom: Numbers) -> Numbers:
    """Zero for a column that is solved exactly, or not begun."""
    return top / namespace(top, bottom).where(bottom == 0, np.inf, bottom)


def _loop(goes_on: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """On the host if possible, where it can show progress and notice Ctrl-C."""
    if is_tracing():
        return lax.while_loop(goes_on, step, state)
    while as_numpy(goes_on(state)):
        state = step(state)
    return state


def conjugate_gradients(
    system: System,
    inverse: Preconditioner,
    B: Float[Array, "n t"],
    tol: float,
    max_steps: int,
    report: Callable[[Array], None],
) -> tuple[Array, tuple[Array, Array, Array]]:
    """The solution, with its status, steps and true relative residual, all as floats."""
    start = jnp.where(is_left_out(system)[:, None], B / system.noise[:, None], 0)
    first, C = _restart(system, B, start, jnp.zeros((), B.dtype)), inverse.stored_cross(system)

    def relative(state: _Iterate) -> Array:
        return ratio(state.size, first.size).max()

    def unfinished(state: _Iterate) -> Array:
        return (relative(state) > tol) & (state.steps < max_steps)

    def step(state: _Iterate, is_rough: bool = False) -> _Iterate:
        report(relative(state))
        return _step(system, inverse, C, state, is_rough)

    def rough_leg(carry: tuple[_Iterate, Array]) -> tuple[_Iterate, Array]:
        """Steps in float32. They count, and more follow, if the true residual bears them out."""
        state, goal = carry[0], relative(carry[0]) / _LEG_GAIN
        ended = _loop(
            lambda at: (
                unfinished(at) & (relative(at) > goal) & (at.steps < state.steps + _LEG_STEPS)
            ),
            lambda at: step(at, True),
            state,
        )
        true = _restart(system, B, ended.x, ended.steps)
        drift = ratio(_size(system, true.residual - ended.residual), first.size).max()
        is_sound = drift <= jnp.maximum(relative(ended) / 2, 3 * goal)
        # The direction carries on, since a restart would forget what the steps have learned.
        ended = ended._replace(x=true.x, residual=true.residual, size=true.size)
        undone = state._replace(steps=ended.steps, product=0 * state.product)
        return jax.tree.map(lambda *both: jnp.where(is_sound, *both), ended, undone), is_sound

    def attempt(carry: tuple[_Iterate, Array]) -> tuple[_Iterate, Array]:
        """The residual that the steps update drifts from the true one, so check and go on."""
        ended = _loop(unfinished, step, carry[0])
        return _restart(system, B, ended.x, ended.steps), relative(carry[0])

    def gains(carry: tuple[_Iterate, Array]) -> Array:
        return unfinished(carry[0]) & (relative(carry[0]) < carry[1] / 2)

    last = first
    if B.dtype == jnp.float64 and len(B) >= _MANY_ROWS:
        last, _ = _loop(lambda at: unfinished(at[0]) & at[1], rough_leg, (first, jnp.array(True)))
    last, _ = _loop(gains, attempt, (last, jnp.array(jnp.inf, B.dtype)))
    status = jnp.select(
        [~jnp.isfinite(relative(last)), relative(last) <= tol, last.steps >= max_steps],
        [Status.NOT_POSITIVE_DEFINITE.value, Status.OK.value, Status.STEP_LIMIT.value],
        Status.STALLED.value,
    )
    return last.x, (status.astype(B.dtype), last.steps, relative(last))
