"""Ways downhill from a point, as host loops around an objective."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxkern.selection.space import Space

_MEMORY = 20
_LONGEST_STEP = 2.5
_PATIENCE = 4
_DECADE = np.log(10)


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
Curvature: TypeAlias = list[tuple[np.ndarray, np.ndarray]]
"""Recent steps, each with the change in gradient that it made."""


def scan(evaluate: Evaluate, space: Space, rise: float) -> None:
    """Look for a good start, by walking each hyperparameter both ways, a decade at a time.

    A walk crosses plateaus, where a gradient says nothing, and ends where the merit is
    `rise` above the best.
    """
    best = evaluate(space.typical)
    for axis in (axis for axis in space.axes if axis.is_logarithmic):
        origin = best.point
        for stride in (-_DECADE, _DECADE):
            point = origin
            while True:
                step = np.zeros_like(point)
                step[axis.where] = stride
                last, point = point, space.clip(point + step)
                if np.array_equal(point, last):
                    break
                trial = evaluate(point)
                if trial.merit < best.merit - 0.002:
                    best = trial
                elif trial.merit > best.merit + rise:
                    break
    if not np.array_equal(space.given, space.typical):
        evaluate(space.given)


def lbfgs(
    evaluate: Evaluate,
    current: Trial,
    space: Space,
    curvature: Curvature,
    tol: float,
    steps: int,
    shortest: float,
) -> bool:
    """Bounded L-BFGS, until steps promise or deliver less than `tol`. Says whether it got there.

    Every trial informs the next direction, so a trust radius takes the place of a line search.
    `curvature` is extended in place, and a later descent on more rows can start from it.
    No step is below `shortest` in every coordinate, and one of that size must gain to go on.
    """
    radius, merits = _LONGEST_STEP, [current.merit]
    for count in range(steps + 1):
        point, gradient = current.point, current.gradient
        direction = _feasible_direction(point, gradient, curvature, space)
        reach = np.abs(direction).max(initial=0) or 1
        is_shortest = min(reach, radius) <= shortest
        length = (shortest if is_shortest else min(reach, radius)) / reach
        step = space.clip(point + length * direction) - point
        has_stalled = len(merits) > _PATIENCE and merits[-1 - _PATIENCE] - current.merit <= tol
        if has_stalled or -(gradient @ direction) * length * (1 - min(length, 1) / 2) <= tol:
            return True
        if count and reach < shortest / 2:
            return True
        if count == steps:
            break
        trial, slope = evaluate(space.clip(point + step)), gradient @ step
        if is_shortest and not trial.merit < current.merit - tol:
            return True
        if trial.is_usable:
            # Powell's damping: a slope that has not eased makes the next step five times longer.
            change, expected = trial.gradient - gradient, -length * gradient
            if step @ expected > max(0, 5 * (step @ change)):
                share = 0.8 * (step @ expected) / (step @ (expected - change))
                change = share * change + (1 - share) * expected
            curvature.append((step, change))
            merits.append(min(trial.merit, current.merit))
        if trial.is_usable and trial.merit < current.merit:
            current, radius = trial, min(_LONGEST_STEP, max(radius, 3 * np.abs(step).max()))
        else:  # Back off to the minimum of the parabola through both ends.
            rise = max(abs(trial.merit - current.merit) - slope, np.finfo(float).tiny)
            radius = np.abs(step).max() * np.clip(-slope / (2 * rise), 0.2, 0.5)
    return False


def follow_valley(evaluate: Evaluate, trials: list[Trial], space: Space, tol: float) -> None:
    """Take long steps that the two best trials both say go downhill, for as long as they gain.

    On a jagged loss, or across a narrow valley, one gradient misleads. The shortest mixture of
    two points along the valley, and vanishes if the minimum lies between them.

    Args:
        trials: Those so far, which `evaluate` extends.
    """
    while True:
        best, *others = itertools.islice(best_first(trials), 2)
        is_free = _feasible_direction(best.point, best.gradient, [], space) != 0
        first, second = (is_free * trial.gradient for trial in (best, *(others or [best])))
        apart = first - second
        trend = first - apart * np.clip(first @ apart / (apart @ apart or 1), 0, 1)
        step = _feasible_direction(best.point, trend, [], space)
        if -trend @ step <= 2 * tol:
            return
        trial = evaluate(space.clip(best.point + step))
        if not (trial.merit < best.merit - tol and trial.is_usable):
            return


def _feasible_direction(
    point: np.ndarray, gradient: np.ndarray, curvature: Curvature, space: Space
) -> np.ndarray:
    """The quasi-Newton step, in the coordinates that a bound does not block."""
    free, direction = np.ones(len(point), bool), -gradient
    for attempt in range(len(point) + 1):
        blocked = free & np.where(direction < 0, point <= space.low, point >= space.high)
        if attempt and not blocked.any():
            break
        free &= ~blocked
        direction = _direction(gradient, curvature, free)
    return direction


def _direction(gradient: np.ndarray, curvature: Curvature, free: np.ndarray) -> np.ndarray:
    gradient = free * gradient
    pairs = [(free * step, free * change) for step, change in curvature]
    pairs = [(s, y) for s, y in pairs if s @ y > 1e-6 * np.linalg.norm(s) * np.linalg.norm(y)]
    if not pairs or not gradient.any():
        return -gradient / (np.abs(gradient).max(initial=0) or 1)
    # The two-loop recursion, on pairs from whichever subsample or bounds they came from.
    pairs, direction, weights = pairs[-_MEMORY:], -gradient, []
    for s, y in reversed(pairs):
        weights.append(s @ direction / (s @ y))
        direction = direction - weights[-1] * y
    s, y = pairs[-1]
    direction *= s @ y / (y @ y)
    for (s, y), weight in zip(pairs, reversed(weights), strict=True):
        direction += (weight - y @ direction / (s @ y)) * s
    return direction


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
        return optimizer.update(gradient, state, point, value=value, grad=gradient, value_fn=merit)  # type: ignore[no-any-return]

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
