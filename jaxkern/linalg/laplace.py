"""The mode of a logistic likelihood under a Gaussian prior, by Newton's method.

The latent values are ``f = mean + K a``, and at the mode a is the likelihood's gradient. With W
its curvature, each step solves with ``K + W⁻¹``, the system of a regression whose noise is W⁻¹.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import lax
from jaxtyping import Float

from jaxkern.linalg.products import magnification
from jaxkern.linalg.regularised import System
from jaxkern.runtime.backend import xp
from jaxkern.runtime.loops import branch, drive, repeat
from jaxkern.runtime.precision import Array, is_tracing, without_derivatives
from jaxkern.status import Info, Status, first_status, is_accurate, unless_failed

_MOST_STEPS = 200
# A step costs a small share of a factor, which is kept for as long as steps shrink by this ratio.
_SLOWEST_RATE = 0.3
# No longer move of a latent value can double its curvature, so such a step always goes downhill.
_SAFE_MOVE = 0.5


class Factoriser(Protocol):
    """What Newton's method asks of an exact solver."""

    def factorise(self, system: System, dtype: Any) -> Any: ...

    def substitute(self, system: System, factor: Any, B: Array) -> Array: ...


class Logistic(NamedTuple):
    """Weighted labels of ±1, under a prior with covariance ``K = amplitude prior``."""

    prior: System
    amplitude: Array
    mean: Array
    sign: Float[Array, " n"]
    weight: Float[Array, " n"]

    def times(self, a: Array) -> Array:
        """``K a``."""
        return self.amplitude * self.prior.times(a[:, None])[:, 0]

    def objective(self, a: Array, f: Array) -> Array:
        """The negative log posterior, up to a constant."""
        return (self.weight * xp.logaddexp(0, -self.sign * f) + a * (f - self.mean) / 2).sum()

    def gradient(self, f: Array) -> Array:
        """Of the log likelihood."""
        return self.weight * self.sign * sigmoid(-self.sign * f)

    def curvature(self, f: Array) -> Array:
        return self.weight * sigmoid(f) * sigmoid(-f)

    def noise(self, f: Array) -> Array:
        """W⁻¹ over the amplitude. It levels off at weight zero, as in `System.weighted`."""
        unit, tiny = self.prior.unit, float(np.finfo(f.dtype).eps) ** 2
        return unit / (unit * self.amplitude * self.curvature(f) + tiny)

    def system(self, f: Array) -> System:
        """``K + W⁻¹``, over the amplitude."""
        return self.prior._replace(noise=self.prior.noise + self.noise(f))

    def latent_of(self, a: Array) -> Array:
        """Where the gradient is a. Unlike a itself, that changes little with the kernel."""
        eps = float(np.finfo(a.dtype).eps)
        doubt = xp.clip(abs(a) / xp.where(self.weight > 0, self.weight, 1), eps, 1 - eps)
        return self.sign * xp.log(1 / doubt - 1)


class Mode(NamedTuple):
    """The most probable a and f, which are NaN if the solve failed."""

    a: Float[Array, " n"]
    f: Float[Array, " n"]
    info: Info
    cancellation: Array


def sigmoid(f: Array) -> Array:
    """To full relative precision in both tails, and with every derivative finite."""
    return xp.exp(-xp.logaddexp(0, -f))


def find_mode(
    solver: Factoriser, problem: Logistic, start: Array | None = None, sketch: bool = False
) -> Mode:
    """The mode, with its implicit derivative in a trace.

    Args:
        start: The a of a similar problem.
        sketch: Whether half of the digits will do, as they do to steer a search.
    """
    fixed, eps = without_derivatives(problem), float(np.finfo(problem.weight.dtype).eps)
    newton = _Newton(solver, fixed, tolerance=eps ** (1 / 2 if sketch else 2 / 3))
    end = drive(newton, newton.first_step(start))
    a, f = end.a, end.f
    if is_tracing():
        a = _with_derivative(solver, problem, a, f)
        f = problem.mean + problem.times(a)

    size = xp.maximum(xp.sqrt((end.f**2).mean()), 1)
    magnified = magnification(fixed.prior.diagonal, fixed.amplitude * end.a[:, None], size)
    status = first_status(
        {
            Status.NOT_POSITIVE_DEFINITE: ~xp.isfinite(end.change),
            Status.ILL_CONDITIONED: ~is_accurate(magnified, a.dtype),
            Status.STEP_LIMIT: end.change > newton.tolerance,
        }
    )
    info = Info(status, end.steps, end.change)
    return Mode(unless_failed(a, info.is_usable), unless_failed(f, info.is_usable), info, magnified)


class Hessian(NamedTuple):
    """The factor of ``K + W⁻¹``, with W taken at the latent values `f`."""

    f: Array
    factor: Any

    @classmethod
    def at(cls, solver: Factoriser, problem: Logistic, f: Array) -> "Hessian":
        return cls(f, solver.factorise(problem.system(f), f.dtype))

    def solve(self, solver: Factoriser, problem: Logistic, b: Array) -> Array:
        """``(K + W⁻¹)⁻¹ b``."""
        solution = solver.substitute(problem.system(self.f), self.factor, b[:, None])
        return solution[:, 0] / problem.amplitude

    def correction(self, solver: Factoriser, problem: Logistic, residual: Array) -> Array:
        """``(I + W K)⁻¹ residual``."""
        return residual - self.solve(solver, problem, problem.times(residual))


class _State(NamedTuple):
    """`change` is the relative size of the last step, and `rate` its ratio to the one before."""

    a: Array
    f: Array
    hessian: Hessian
    change: Array
    rate: Array
    steps: Array


class _Newton(NamedTuple):
    """An `Iteration`. It corrects the true residual, so an old factor costs it only speed."""

    solver: Factoriser
    problem: Logistic
    tolerance: float

    def first_step(self, start: Array | None) -> _State:
        """From the prior's mean, to the minimum of the quadratic model around the start."""
        solver, problem, _ = self
        a = xp.zeros_like(problem.weight)
        f, one = problem.mean + a, xp.ones((), a.dtype)
        guess = f if start is None else problem.latent_of(start)
        hessian = Hessian.at(solver, problem, guess)
        residual = problem.gradient(guess) + problem.curvature(guess) * (guess - f)
        da = hessian.correction(solver, problem, residual)
        state = _State(a, f, hessian, np.inf * one, 0 * one, xp.zeros((), np.int32))
        return self._advanced(state, da, problem.times(da), one)

    def goes_on(self, state: _State) -> Array:
        return (state.change > self.tolerance) & (state.steps < _MOST_STEPS)

    def step(self, state: _State) -> _State:
        solver, problem, _ = self

        def refactorised() -> _State:
            hessian = Hessian.at(solver, problem, state.f)
            return state._replace(hessian=hessian, change=np.inf * state.change)

        current = branch(state.rate > _SLOWEST_RATE, refactorised, lambda: state)
        residual = problem.gradient(current.f) - current.a
        da = current.hessian.correction(solver, problem, residual)
        df = problem.times(da)
        slope, curvature = (
            (df * residual).sum(),
            (df * (da + problem.curvature(state.f) * df)).sum(),
        )
        length = xp.where((slope > 0) & (curvature > 0), slope / curvature, 1)
        return self._advanced(current, da, df, length)

    def _advanced(self, state: _State, da: Array, df: Array, length: Array) -> _State:
        """The state after a step along a direction, halved until it goes downhill."""
        problem, reach = self.problem, abs(df).max()

        def overshoots(length: Array) -> Array:
            ahead = problem.objective(state.a + length * da, state.f + length * df)
            return (length * reach > _SAFE_MOVE) & (ahead > problem.objective(state.a, state.f))

        length = repeat(overshoots, lambda length: length / 2, length)
        a, f = state.a + length * da, state.f + length * df
        change = xp.maximum(reach / (1 + abs(f).max()), abs(da).max() / problem.weight.max())
        return _State(a, f, state.hessian, change, change / state.change, state.steps + 1)


def _with_derivative(solver: Factoriser, problem: Logistic, a: Array, f: Array) -> Array:
    """The mode's a, as the root of its optimality condition."""
    fixed = without_derivatives(problem)
    hessian = Hessian.at(solver, fixed, f)

    def condition(a: Array) -> Array:
        return a - problem.gradient(problem.mean + problem.times(a))

    def tangent_solve(jacobian: Any, b: Array) -> Array:
        return lax.custom_linear_solve(
            jacobian,
            b,
            solve=lambda _, r: hessian.correction(solver, fixed, r),
            transpose_solve=lambda _, r: r - fixed.times(hessian.solve(solver, fixed, r)),
        )

    return lax.custom_root(condition, a, lambda _, root: root, tangent_solve)
