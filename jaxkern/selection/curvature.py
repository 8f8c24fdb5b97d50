"""A quadratic model of the merit, from BFGS updates, and its minimum within a trust radius."""

from typing import NamedTuple

import numpy as np

_MEMORY = 40


class Quadratic(NamedTuple):
    """``slopes · t + curvatures · t² / 2`` at the step ``directions t``. These are orthonormal."""

    directions: np.ndarray
    slopes: np.ndarray
    curvatures: np.ndarray

    def step(self, radius: float) -> np.ndarray:
        """The minimum, damped as by Levenberg until no coordinate moves by more than `radius`.

        Damping shortens the flat directions, and leaves a sharply curved one its full step.
        """
        damping = 0.0
        while True:
            step = self.directions @ (-self.slopes / (self.curvatures + damping))
            if not (reach := np.abs(step).max(initial=0)) > 1.2 * radius:  # NaN ends it too.
                return step * min(1, radius / (reach or 1))  # type: ignore[no-any-return]
            damping = (damping + self.curvatures.min()) * reach / radius - self.curvatures.min()

    def gain(self, step: np.ndarray) -> float:
        t = step @ self.directions
        return float(-t @ (self.slopes + self.curvatures * t / 2))

    def times(self, step: np.ndarray) -> np.ndarray:
        """The change in gradient that a step is expected to make."""
        return self.directions @ (self.curvatures * (step @ self.directions))  # type: ignore[no-any-return]


class Curvature:
    """Recent steps, each with the change in gradient that it made.

    They may be from another subsample, or from before a bound was met.

    Attributes:
        unexplored: The most curvature to assume in a direction that no step has taken.
    """

    def __init__(self) -> None:
        self.pairs: list[tuple[np.ndarray, np.ndarray]] = []
        self.unexplored = np.inf

    def learn(self, step: np.ndarray, change: np.ndarray, expected: np.ndarray) -> None:
        """With Powell's damping: after a slope that has not eased, steps grow fivefold."""
        if step @ expected > max(0, 5 * (step @ change)):
            share = 0.8 * (step @ expected) / (step @ (expected - change))
            change = share * change + (1 - share) * expected
        self.pairs = [*self.pairs[1 - _MEMORY :], (step, change)]

    def forget_steps_below(self, length: float) -> None:
        self.pairs = [pair for pair in self.pairs if np.abs(pair[0]).max() > length]

    def model(self, gradient: np.ndarray, free: np.ndarray) -> Quadratic:
        """In the `free` coordinates. With no steps so far, its minimum is one unit downhill."""
        slopes = gradient[free]
        pairs = [(step[free], change[free]) for step, change in self.pairs]
        pairs = [(s, y) for s, y in pairs if s @ y > 1e-8 * np.sqrt((s @ s) * (y @ y))]
        # Outside the span of these vectors nothing is known, and no step is taken.
        basis = np.linalg.qr(np.column_stack([slopes, *(v for pair in pairs for v in pair)])).Q
        if pairs:
            # BFGS soon corrects a curvature that is too low, but hardly one that is too high.
            scale = min(self.unexplored, *(y @ y / (s @ y) for s, y in pairs))
        else:
            scale = np.abs(slopes).max(initial=0) or 1
        hessian = scale * np.eye(basis.shape[1])
        for s, y in (np.array(pair) @ basis for pair in pairs):
            expected = hessian @ s
            hessian += np.outer(y, y / (s @ y)) - np.outer(expected, expected / (s @ expected))
        curvatures, rotation = np.linalg.eigh(hessian)
        directions = np.zeros((len(gradient), len(curvatures)))
        directions[free] = basis @ rotation
        least = 1e-15 * curvatures.max(initial=0)
        return Quadratic(directions, gradient @ directions, np.maximum(curvatures, least))
