"""Iterative refinement of an approximate linear solver, and the derivatives of a solve."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.linalg.dense import matmul
from jaxkern.runtime.backend import xp
from jaxkern.runtime.lean import largest
from jaxkern.runtime.loops import branch, drive
from jaxkern.runtime.precision import is_tracing
from jaxkern.status import MAX_ROUNDING_ERROR, Info, Status, first_status, unless_failed

Operator = Callable[[Array], Array]
T = TypeVar("T")


def largest_entries(V: Float[Array, "n t"]) -> Float[Array, " t"]:
    """A positive size for each column."""
    size = largest(xp.abs(V))
    return xp.where(size == 0, 1, size)


def implicit(
    times: Operator,
    solve: Callable[[Array], tuple[Array, T]],
    B: Array,
    is_sound: Callable[[T], Array] | None = None,
) -> tuple[Array, T]:
    """`solve(B)`, with the derivatives of ``times(x) = B``. Its outcome must hold only floats.

    Args:
        is_sound: Judges the outcome of a derivative's solve, which no `info` will report.
    """
    if not is_tracing():
        return solve(B)

    def solve_tangent(_: Operator, R: Array) -> Array:
        x, outcome = solve(R)
        return x if is_sound is None else unless_failed(x, is_sound(outcome))

    def tangent_solve(linearised: Operator, R: Array) -> Array:
        return lax.custom_linear_solve(linearised, R, solve_tangent, symmetric=True)

    # Here, unlike in `custom_linear_solve`, the outcome is always that of the primal solve.
    x, outcome = lax.custom_root(
        lambda x: times(x) - B, B, lambda *_: solve(B), tangent_solve, has_aux=True
    )
    return x, lax.stop_gradient(outcome)


class _Iterate(NamedTuple):
    """A solution, with relative sizes: of its last two corrections, and of the last residual."""

    x: Array
    steps: Array
    size: Array
    size_before: Array
    misfit: Array


class _Refinement(NamedTuple):
    """Corrections until the error has shrunk by `ratio`, that of the two precisions."""

    times: Operator
    approximate: Operator
    B: Array
    ratio: float

    def start(self, probes: bool) -> _Iterate:
        B, zero = self.B, xp.zeros((), self.B.dtype)
        if not probes:
            return _Iterate(xp.zeros_like(B), zero, zero, zero, zero)
        x, signs = self.approximate(B), np.random.RandomState(0).choice([-1, 1], B.shape[1])
        mixture = (signs.astype(B.dtype) / largest_entries(x))[:, None]
        error = abs(self.approximate(matmul(B, mixture) - self.times(matmul(x, mixture)))).max()
        is_done = error <= np.finfo(B.dtype).eps ** 0.7
        return _Iterate(x, zero + 1 + is_done, error, zero, zero)

    def step(self, state: _Iterate) -> _Iterate:
        residual = branch(state.steps == 0, lambda: self.B, lambda: self.B - self.times(state.x))
        correction = self.approximate(residual)
        x = state.x + correction
        size = _relative(correction, x)
        misfit = _relative(residual, self.B) if self.ratio == 1 else size
        return _Iterate(x, state.steps + 1, size, state.size, misfit)

    def goes_on(self, state: _Iterate) -> Array:
        if self.ratio == 1:
            return (state.steps < 2) | ((state.steps < 4) & (state.misfit > MAX_ROUNDING_ERROR))
        is_converging = state.size < state.size_before / 10
        return (state.steps < 2) | ((state.size > self.ratio) & is_converging)


def _relative(V: Array, scale: Array) -> Array:
    """The largest entry of V in units of its column of `scale`, and infinity for NaN."""
    sizes = largest(abs(V)) / largest_entries(scale)
    return xp.where(xp.isfinite(sizes), sizes, np.inf).max()


def refined(
    times: Operator, approximate: Operator, B: Array, dtype: Any, probes: bool = False
) -> tuple[Array, Info]:
    """Iterative refinement of a solver that works in `dtype`, with implicit derivatives.

    The first correction measures that solver's error. Corrections go on until the error has
    shrunk by the ratio of the two precisions, so one is enough when they are equal. They then
    need not converge: a solution with a small residual is exact for targets that are that close,
    and so predicts well, however uncertain its coefficients are.

    Args:
        probes: Measure the error on a mixture of the columns, and correct them only if it matters.
    """
    ratio = float(np.finfo(B.dtype).eps) / float(np.finfo(dtype).eps)

    def solve(B: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        refinement = _Refinement(times, approximate, B, ratio)
        end = drive(refinement, refinement.start(probes))
        return end.x, (end.steps, end.size, end.misfit)

    x, (steps, size, misfit) = implicit(times, solve, B)
    is_inaccurate = xp.minimum(size, misfit) > min(ratio, MAX_ROUNDING_ERROR)
    status = first_status(
        {Status.NOT_POSITIVE_DEFINITE: xp.isinf(size), Status.ILL_CONDITIONED: is_inaccurate}
    )
    return x, Info(status, steps.astype(np.int32), size)
