"""Ways downhill from a point, as host loops around one compiled objective."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxkern.selection.space import Space

_MEMORY = 20
_LONGEST_STEP = 2.5
_LINE_SEARCH_TRIALS = 6
_DECADE = np.log(10)


class Trial(NamedTuple):
    """One evaluation. The merit is what descent lowers: the log of the loss, plus penalties."""

    point: np.ndarray
    merit: float
    gradient: np.ndarray


Evaluate: TypeAlias = Callable[[np.ndarray], Trial]
Curvature: TypeAlias = list[tuple[np.ndarray, np.ndarray]]
"""Recent steps, each with the change in gradient that it made."""


def scan(evaluate: Evaluate, space: Space) -> tuple[Trial, float]:
    """A good start, by walking each hyperparameter both ways, a decade at a time.

    A walk crosses plateaus, where a gradient says nothing, and ends where things get clearly
    worse. Also returns how much better the start is than the worst point that was seen.
    """
    best = evaluate(space.typical)
    merits = [best.merit]
    for axis in (axis for axis in space.axes if axis.is_logarithmic):
        origin = best.point
        for stride in (-_DECADE, _DECADE):
            point = origin
            while True:
                step = np.zeros_like(point)
                step[axis.where] = stride
                if np.array_equal(point, point := space.clip(point + step)):
                    break
                trial = evaluate(point)
                merits.append(trial.merit)
                if trial.merit < best.merit - 0.002:
                    best = trial
                elif trial.merit > best.merit + 0.2:
                    break
    if not np.array_equal(space.given, space.typical):
        best = min(best, evaluate(space.given), key=lambda trial: trial.merit)
    return best, max(filter(np.isfinite, merits), default=best.merit) - best.merit


def lbfgs(
    evaluate: Evaluate, current: Trial, space: Space, curvature: Curvature, tol: float, steps: int
) -> bool:
    """Bounded L-BFGS, until the next step promises less than `tol`. Says whether it got there.

    `curvature` is extended in place, so that a later descent on more rows can start from it.
    """
    for step in range(steps + 1):
        point, gradient = current.point, current.gradient
        blocked = np.where(gradient > 0, point <= space.low, point >= space.high)
        direction = _direction(gradient, curvature, ~blocked)
        if -(gradient @ direction) / 2 <= tol:
            return True
        if step == steps:
            break
        direction *= min(1, _LONGEST_STEP / np.abs(direction).max())
        found = _line_search(evaluate, current, direction, space, curvature, tol)
        if found is current:
            if not curvature:
                return True
            curvature.clear()
        current = found
    return False


def _line_search(
    evaluate: Evaluate,
    start: Trial,
    direction: np.ndarray,
    space: Space,
    curvature: Curvature,
    tol: float,
) -> Trial:
    """Back off from a step that fails or climbs, and stretch one whose slope has not eased."""
    best, length = start, 1.0
    for _ in range(_LINE_SEARCH_TRIALS):
        step = space.clip(start.point + length * direction) - start.point
        slope = start.gradient @ step
        if slope >= 0 or (length < 1 and -slope < tol):
            break
        trial = evaluate(space.clip(start.point + step))
        if trial.merit < best.merit:
            best = trial
            is_steep = trial.gradient @ step < 0.9 * slope
            if not is_steep or length < 1 or np.abs(step).max() >= _LONGEST_STEP * 0.99:
                break
            length *= min(4, _LONGEST_STEP / np.abs(step).max())
        elif best is not start:
            break
        else:  # The minimum of the parabola through both ends.
            length *= np.clip(-slope / (2 * (trial.merit - start.merit - slope)), 0.1, 0.5)
    if best is not start:
        curvature.append((best.point - start.point, best.gradient - start.gradient))
    return best


def _direction(gradient: np.ndarray, curvature: Curvature, free: np.ndarray) -> np.ndarray:
    gradient = free * gradient
    pairs = [(free * step, free * change) for step, change in curvature]
    pairs = [(s, y) for s, y in pairs if s @ y > 1e-6 * np.linalg.norm(s) * np.linalg.norm(y)]
    if not pairs or not gradient.any():
        return -gradient / (np.abs(gradient).max(initial=0) or 1)
    # Optax infers curvature from the path that it is shown. This one has the chosen pairs as
    # its steps and ends at today's gradient, whichever subsample or bounds they came from.
    steps = np.zeros((2, _MEMORY + 1, len(gradient)))
    steps[:, -len(pairs[-_MEMORY:]) :] = np.stack(pairs[-_MEMORY:], axis=1)
    points, gradients = steps.cumsum(1)
    return -np.array(_replay_lbfgs(points, gradients - gradients[-1] + gradient))


@jax.jit
def _replay_lbfgs(points: jax.Array, gradients: jax.Array) -> jax.Array:
    import optax  # On first use, since it takes as long to import as the rest of the package.

    transform = optax.scale_by_lbfgs(memory_size=_MEMORY)

    def update(state: Any, visit: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        direction, state = transform.update(visit[1], state, visit[0])
        return state, direction

    return jax.lax.scan(update, transform.init(points[0]), (points, gradients))[1][-1]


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
    import optax

    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def update(trial: Trial, state: Any) -> tuple[jax.Array, Any]:
        extras = {"value": trial.merit, "grad": trial.gradient, "value_fn": merit}
        return optimizer.update(trial.gradient, state, trial.point, **extras)

    state, merits = optimizer.init(jax.numpy.asarray(current.point)), [current.merit]
    for _ in range(steps):
        change, state = update(current, state)
        for length in 0.25 ** np.arange(_LINE_SEARCH_TRIALS):
            trial = evaluate(space.clip(current.point + length * np.asarray(change)))
            if np.isfinite(trial.merit):
                current = trial
                break
        merits.append(current.merit)
        if len(merits) > 10 and np.ptp(merits[-11:]) <= tol:
            return True
    return False
