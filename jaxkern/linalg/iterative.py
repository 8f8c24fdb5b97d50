"""Preconditioned conjugate gradients on ``K + diag(noise)``, with K never stored."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxkern.linalg.preconditioner import Preconditioner, is_left_out
from jaxkern.linalg.products import View, symmetric_product
from jaxkern.linalg.refinement import largest_entries
from jaxkern.linalg.regularised import System
from jaxkern.runtime.backend import staged, xp
from jaxkern.runtime.loops import drive, repeat
from jaxkern.runtime.precision import Array, Numbers, namespace
from jaxkern.status import Status, first_status

# From this many rows, steps in float32 save more time than their second program takes to compile.
_MANY_ROWS = 4000
# The true residual replaces theirs after this many, or once it has fallen by this factor.
_REPLACEMENT_STEPS, _REPLACEMENT_GAIN = 30, 30


class _Iterate(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    last_residual: Array
    product: Array
    steps: Array
    size: Array


class ConjugateGradients(NamedTuple):
    """Steps on one view of the kernel's matrix, until the relative residual is within `tol`.

    Attributes:
        cross: What the preconditioner has stored for this solve.
        first_size: Of each column's first residual.
        report: Called with the relative residual before each step.
    """

    system: System
    matrix: View
    inverse: Preconditioner
    cross: Array | None
    first_size: Array
    tol: Numbers
    max_steps: Numbers
    report: Callable[[Array], None]

    def relative(self, state: _Iterate) -> Array:
        return ratio(state.size, self.first_size).max()

    def goes_on(self, state: _Iterate) -> Array:
        return (self.relative(state) > self.tol) & (state.steps < self.max_steps)

    def step(self, state: _Iterate) -> _Iterate:
        self.report(self.relative(state))
        return _step(self.system, self.matrix, self.inverse, self.cross, state)


def conjugate_gradients(
    system: System,
    inverse: Preconditioner,
    B: Float[Array, "n t"],
    tol: float,
    max_steps: int,
    report: Callable[[Array], None],
) -> tuple[Array, tuple[Array, Array, Array]]:
    """The solution, with its status, steps and true relative residual, all as floats."""
    start = xp.where(is_left_out(system)[:, None], B / system.noise[:, None], 0)
    state = _restart(system, B, start, xp.zeros((), B.dtype))
    method = ConjugateGradients(
        system=system,
        matrix=View.exact(system.kernel, system.X),
        inverse=inverse,
        cross=inverse.stored_cross(system),
        first_size=state.size,
        tol=tol,
        max_steps=max_steps,
        report=report,
    )
    if B.dtype == np.float64 and len(B) >= _MANY_ROWS:
        state = _in_single_precision(method, B, state)

    def attempt(carry: tuple[_Iterate, Array]) -> tuple[_Iterate, Array]:
        """The residual that the steps update drifts from the true one, so check and go on."""
        ended = drive(method, carry[0])
        return _restart(system, B, ended.x, ended.steps), method.relative(carry[0])

    def gains(carry: tuple[_Iterate, Array]) -> Array:
        state, before = carry
        return method.goes_on(state) & (method.relative(state) < before / 2)

    state, _ = repeat(gains, attempt, (state, xp.array(np.inf, B.dtype)))
    residual = method.relative(state)
    endings = {
        Status.NOT_POSITIVE_DEFINITE: ~xp.isfinite(residual),
        Status.OK: residual <= tol,
        Status.STEP_LIMIT: state.steps >= max_steps,
    }
    status = first_status(endings, Status.STALLED.value)
    return state.x, (status.astype(B.dtype), state.steps, residual)


def _in_single_precision(method: ConjugateGradients, B: Array, state: _Iterate) -> _Iterate:
    """Steps on float32 kernel values, for as long as the true residual bears them out."""
    system = method.system
    single = method._replace(matrix=_single_view(system))

    def cycle(carry: tuple[_Iterate, Array]) -> tuple[_Iterate, Array]:
        state = carry[0]
        goal = method.relative(state) / _REPLACEMENT_GAIN
        most_steps = xp.minimum(state.steps + _REPLACEMENT_STEPS, method.max_steps)
        ended = drive(
            single._replace(tol=xp.maximum(goal, method.tol), max_steps=most_steps), state
        )
        true = _restart(system, B, ended.x, ended.steps)
        drift = ratio(_size(system, true.residual - ended.residual), method.first_size).max()
        is_sound = drift <= xp.maximum(method.relative(ended) / 2, 3 * goal)
        # The direction carries on, since a restart would forget what the steps have learned.
        ended = ended._replace(x=true.x, residual=true.residual, size=true.size)
        undone = state._replace(steps=ended.steps, product=0 * state.product)
        return jax.tree.map(lambda *both: xp.where(is_sound, *both), ended, undone), is_sound

    def goes_on(carry: tuple[_Iterate, Array]) -> Array:
        state, was_sound = carry
        return method.goes_on(state) & was_sound

    return repeat(goes_on, cycle, (state, xp.array(True)))[0]


@staged
def _single_view(system: System) -> View:
    return View.single(system.kernel, system.X)


def _times(system: System, matrix: View, V: Array) -> Array:
    size = largest_entries(V)[None]
    return symmetric_product(matrix, V / size) * size + system.noise[:, None] * V


def _size(system: System, R: Array) -> Array:
    """Each column's norm, with rows counted by their weights."""
    return xp.linalg.norm(R * xp.sqrt(system.noise.min() / system.noise)[:, None], axis=0)


@staged
def _restart(system: System, B: Array, x: Array, steps: Array) -> _Iterate:
    """From the true residual. Rows that are left out are solved outright."""
    is_out = is_left_out(system)[:, None]
    residual = B - _times(system, View.exact(system.kernel, system.X), x)
    x = xp.where(is_out, x + residual / system.noise[:, None], x)
    residual, zeros = xp.where(is_out, 0, residual), xp.zeros_like(x)
    return _Iterate(x, residual, zeros, zeros, zeros[0], steps, _size(system, residual))


@staged
def _step(
    system: System, matrix: View, inverse: Preconditioner, cross: Array | None, state: _Iterate
) -> _Iterate:
    is_out, r = is_left_out(system)[:, None], state.residual
    z = xp.where(is_out, 0, inverse.times(system, cross, r))
    # Polak and Ribière's form forgives rounding in the preconditioner.
    turn = ratio((z * (r - state.last_residual)).sum(0), state.product)
    direction, product = z + turn[None] * state.direction, (z * r).sum(0)
    image = xp.where(is_out, 0, _times(system, matrix, direction))
    curvature = (direction * image).sum(0)
    length = ratio((direction * r).sum(0), xp.where(curvature < 0, np.nan, curvature))[None]
    x, residual = state.x + length * direction, r - length * image
    return _Iterate(x, residual, direction, r, product, state.steps + 1, _size(system, residual))


def ratio(top: Numbers, bottom: Numbers) -> Numbers:
    """Zero for a column that is solved exactly, or not begun."""
    return top / namespace(top, bottom).where(bottom == 0, np.inf, bottom)
