"""Ways downhill from a point, as host loops around an objective."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxkern.selection.curvature import Curvature, Quadratic
from jaxkern.selection.space import Axis, Space

_LONGEST_STEP = 2.5
_SMALLEST_RADIUS = 1e-9
_PATIENCE = 4
_DECADE = np.log(10)
# The magnifications at which the valley is tried: a tenth and a thousandth of a typical γ.
_WIDER = 0.3, 0.03


@dataclasses.dataclass(eq=False)
class Trial:
    """One evaluation. The merit is what descent lowers: the log of the loss, plus penalties.

    Attributes:
        outcome: Whatever the caller keeps with it.
    """

    point: np.ndarray
    merit: float
    find_gradient: Callable[[], np.ndarray]
    outcome: Any = None

    @functools.cached_property
    def gradient(self) -> np.ndarray:
        """Found on first use, since it may cost as much as the merit did."""
        gradient = self.find_gradient()
        del self.find_gradient  # It may hold every fold's solution.
        return gradient

    @property
    def is_usable(self) -> bool:
        return bool(np.isfinite(self.merit) and np.isfinite(self.gradient).all())


def best_first(trials: list[Trial]) -> Iterator[Trial]:
    """The usable trials. Only those that are taken have their gradients found."""
    return (trial for trial in sorted(trials, key=lambda trial: trial.merit) if trial.is_usable)


Evaluate: TypeAlias = Callable[[np.ndarray], Trial]


def scan(evaluate: Evaluate, space: Space, rise: float) -> None:
    """Look for a good start, by walking each hyperparameter both ways, a decade at a time.

    A walk crosses plateaus, where a gradient says nothing, and ends where the merit is
    `rise` above the best.
    """
    best = evaluate(space.typical)
    for axis in (axis for axis in space.axes if axis.is_logarithmic):
        origin = best.point
        for stride in (-_DECADE, _DECADE):
            best = _walk(evaluate, space, origin, axis, stride, best, rise)
    if not np.array_equal(space.given, space.typical):
        evaluate(space.given)


def scan_valley(evaluate: Evaluate, space: Space, rise: float) -> None:
    """Try a wide kernel with ever less regularisation, which no walk along one axis reaches."""
    others = [axis for axis in space.axes if axis.is_logarithmic and not axis.is_width]
    if len(others) + 1 != len(space.axes):
        return
    for origin in (point for factor in _WIDER for _, point in space.magnified(factor)):
        best = first = evaluate(origin)
        for axis, stride in itertools.product(others, (-2 * _DECADE, 2 * _DECADE)):
            if best is first:
                best = _walk(evaluate, space, origin, axis, stride, best, rise)


def _walk(
    evaluate: Evaluate,
    space: Space,
    point: np.ndarray,
    axis: Axis,
    stride: float,
    best: Trial,
    rise: float,
) -> Trial:
    """The best trial, after strides along an axis until a bound or a rise."""
    step = np.zeros_like(point)
    step[axis.where] = stride
    while not np.array_equal(point, ahead := np.clip(point + step, *space.usual)):
        trial = evaluate(point := ahead)
        if trial.merit < best.merit - 0.002:
            best = trial
        elif trial.merit > best.merit + rise:
            break
    return best


def bfgs(
    evaluate: Evaluate,
    current: Trial,
    space: Space,
    curvature: Curvature,
    tol: float,
    steps: int,
    shortest: float,
) -> bool:
    """Bounded BFGS, until steps promise or deliver less than `tol`. Says whether it got there.

    Every trial informs the next direction, so a trust radius takes the place of a line search.
    `curvature` is extended in place, and a later descent on more rows can start from it.
    No step is below `shortest` in every coordinate, and one of that size must gain to go on.
    """
    radius, merits, taken = _LONGEST_STEP, [current.merit], 0
    # Where unexplored directions are taken to be flat, each may need a trial to learn otherwise.
    patience = _PATIENCE + (len(current.point) if curvature.unexplored < np.inf else 0)
    while radius > _SMALLEST_RADIUS:
        point, gradient = current.point, current.gradient
        model = _feasible_model(point, gradient, curvature, space)
        step = model.step(max(radius, shortest))
        reach = np.abs(step).max(initial=0) or 1
        if is_shortest := reach <= shortest:
            step *= shortest / reach
            promise = -gradient @ step / 2
        else:  # A radius that has shrunk is no sign of a minimum, unless kinks made it shrink.
            promise = model.gain(step if shortest else model.step(_LONGEST_STEP))
        has_stalled = len(merits) > patience and merits[-1 - patience] - current.merit <= tol
        would_overshoot = len(merits) > 1 and reach < shortest / 2
        if promise <= tol or has_stalled or would_overshoot:
            return True
        if taken == steps:
            return False
        trial = evaluate(space.clip(point + step))
        step = trial.point - point
        if is_shortest and not (trial.merit < current.merit - tol and trial.is_usable):
            return True
        if trial.is_usable:
            curvature.learn(step, trial.gradient - gradient, model.times(step))
            merits.append(min(trial.merit, current.merit))
        if trial.is_usable and trial.merit < current.merit:
            current, taken = trial, taken + 1
            radius = min(_LONGEST_STEP, max(radius, 3 * np.abs(step).max()))
        else:  # Back off to the minimum of the parabola through both ends.
            slope = gradient @ step
            rise = max(abs(trial.merit - current.merit) - slope, np.finfo(float).tiny)
            radius = np.abs(step).max() * np.clip(-slope / (2 * rise), 0.2, 0.5)
    return True


def follow_valley(evaluate: Evaluate, trials: list[Trial], space: Space, tol: float) -> None:
    """Take long steps that the two best trials both say go downhill, for as long as they gain.

    On a jagged loss, or across a narrow valley, one gradient misleads. The shortest mixture of
    two points along the valley, and vanishes if the minimum lies between them.

    Args:
        trials: Those so far, which `evaluate` extends.
    """
    while True:
        best, *others = itertools.islice(best_first(trials), 2)
        is_free = _steepest(best.point, best.gradient, space) != 0
        first, second = (is_free * trial.gradient for trial in (best, *(others or [best])))
        apart = first - second
        trend = first - apart * np.clip(first @ apart / (apart @ apart or 1), 0, 1)
        step = _steepest(best.point, trend, space)
        if -trend @ step <= 2 * tol:
            return
        trial = evaluate(space.clip(best.point + step))
        if not (trial.merit < best.merit - tol and trial.is_usable):
            return


def _steepest(point: np.ndarray, gradient: np.ndarray, space: Space) -> np.ndarray:
    """A step of one unit downhill, in the coordinates that a bound does not block."""
    return _feasible_model(point, gradient, Curvature(), space).step(1)


def _feasible_model(
    point: np.ndarray, gradient: np.ndarray, curvature: Curvature, space: Space
) -> Quadratic:
    """The model in those coordinates where neither the slope nor its minimum runs into a bound."""

    def is_blocked(direction: np.ndarray) -> np.ndarray:
        return np.where(direction < 0, point <= space.low, point >= space.high)

    free = ~is_blocked(-gradient)
    while True:
        model = curvature.model(gradient, free)
        if not (blocked := free & is_blocked(model.step(_LONGEST_STEP))).any():
            return model
        free &= ~blocked


def follow(
    optimizer: Any,
    evaluate: Evaluate,
    merit: Callable[[jax.Array], jax.Array],
    current: Trial,
    space: Space,
    tol: float,
    steps: int,
) -> bool:
    """Take the steps of any optax optimiser, until the merit settles. Says whether it did.

    Args:
        merit: A traceable merit function, for optimisers with a line search.
    """
    import optax  # On first use, since it takes as long to import as the rest of the package.

    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def update(point: Any, value: Any, gradient: Any, state: Any) -> tuple[jax.Array, Any]:
        return optimizer.update(gradient, state, point, value=value, grad=gradient, value_fn=merit)

    state, merits = optimizer.init(jax.numpy.asarray(current.point)), [current.merit]
    for _ in range(steps):
        change, state = update(current.point, current.merit, current.gradient, state)
        for length in 0.25 ** np.arange(6):  # Back off from a failed solve.
            trial = evaluate(space.clip(current.point + length * np.asarray(change)))
            if trial.is_usable:
                current = trial
                break
        merits.append(current.merit)
        if len(merits) > 10 and np.ptp(merits[-11:]) <= tol:
            return True
    return False
