"""A model's free hyperparameters as one bounded vector, scaled to the data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxkern.params import (
    REACH,
    Hyperparameter,
    Range,
    Tunable,
    hyperparameters,
    replace,
    winsorised,
)
from jaxkern.runtime.precision import Numbers, namespace
from jaxkern.selection.copies import distinct_rows

Bounds = Mapping[str, tuple[Numbers, Numbers]]

# A range may depend on other hyperparameters: alpha's on a scale factor, and that on a γ.
_DEPENDENCY_DEPTH = 3
# The range of a real hyperparameter spans this many units of the vector.
_WIDTH = 200


class Observations(NamedTuple):
    """What starts and bounds are scaled to: the arguments of `Tunable.ranges`."""

    X: np.ndarray
    y: np.ndarray
    weight: float

    @classmethod
    def of(cls, X: np.ndarray, y: np.ndarray, weight: np.ndarray) -> "Observations":
        """Each distinct one counts once, so that weights act as repetitions do."""
        rows, features = distinct_rows(np.column_stack([X, y])[weight > 0]), X.shape[1]
        y = rows[:, features:].reshape(-1, *y.shape[1:]).astype(y.dtype)
        X = winsorised(rows[:, :features].astype(X.dtype))
        return cls(X, y, float(weight.sum()) / len(rows))


class Axis(NamedTuple):
    """One hyperparameter's part of the vector, which holds its logarithm or its value in `unit`."""

    name: str
    where: slice
    shape: tuple[int, ...]
    is_logarithmic: bool
    is_width: bool
    bounds: np.ndarray
    unit: Numbers

    @property
    def size(self) -> int:
        return int(self.where.stop - self.where.start)

    @property
    def is_per_feature(self) -> bool:
        return self.is_width and self.shape != ()


class Space:
    """The box that a search moves in. Positive hyperparameters are in log coordinates.

    Attributes:
        given: The point where the user's model stands.
        typical: The point that suits the scale of the data.
        usual: The sides of the box before it was widened to hold the given point.
    """

    def __init__(
        self, model: Any, observations: Observations, ard: bool, fixed: list[str], bounds: Bounds
    ) -> None:
        self.model, self.observations, self._ard = model, observations, ard
        self.axes: list[Axis] = []
        free = {
            name: found
            for name, found in hyperparameters(model).items()
            if name not in fixed and (name in bounds or found.can_move)
        }
        ranges: dict[str, Range] = {}
        for _ in range(_DEPENDENCY_DEPTH if isinstance(model, Tunable) else 0):
            starts = {name: np.asarray(ranges[name].start) for name in free if name in ranges}
            ranges = replace(model, starts).ranges(*observations, ard=ard)

        columns, size = [np.empty((6, 0))], 0
        for name, found in free.items():
            shape, suited = np.shape(found.value), ranges.get(name)
            if suited is None:
                shape = observations.X.shape[1:] if found.per_feature and ard else shape
            elif shape in ((), np.shape(suited.start)) or not np.ndim(suited.start):
                shape = shape or np.shape(suited.start)
            else:
                raise ValueError(
                    f"{name} has shape {shape}, but the data needs {suited.start.shape}."
                )
            is_logarithmic, points = _extent(name, found, suited, bounds.get(name), shape)
            unit = (
                1
                if is_logarithmic or suited is None
                else np.subtract(suited.high, suited.low) / _WIDTH
            )
            scaled = np.log(points) if is_logarithmic else points / unit
            columns.append(scaled.reshape(6, -1))
            where = slice(size, size := size + columns[-1].shape[1])
            self.axes.append(
                Axis(name, where, shape, is_logarithmic, found.per_feature, points[2:4], unit)
            )
        self.given, self.typical, self.low, self.high, *self.usual = np.hstack(columns)

    def clip(self, point: np.ndarray) -> np.ndarray:
        return np.clip(point, self.low, self.high)

    def values(self, point: Numbers) -> dict[str, Numbers]:
        """The hyperparameters at a point, in natural units."""
        xp, values = namespace(point), {}
        for axis in self.axes:
            value = point[axis.where].reshape(axis.shape)
            value = xp.exp(value) if axis.is_logarithmic else value * axis.unit
            # Through its logarithm, a bound comes back rounded, and may be just outside itself.
            values[axis.name] = np.asarray(value.clip(*axis.bounds)) if xp is np else value
        return values

    def point(self, values: Mapping[str, Numbers]) -> np.ndarray:
        """The inverse of `values`."""
        point = np.empty_like(self.low)
        for axis in self.axes:
            value = np.broadcast_to(values[axis.name], axis.shape)
            point[axis.where] = np.ravel(
                np.log(value) if axis.is_logarithmic else value / axis.unit
            )
        return self.clip(point)

    def gradient(self, values: dict[str, Numbers], slopes: dict[str, Numbers]) -> np.ndarray:
        """The chain rule from natural units to the vector."""
        gradient = np.empty_like(self.low)
        for name, where, _, is_logarithmic, *_, unit in self.axes:
            gradient[where] = np.ravel(slopes[name] * (values[name] if is_logarithmic else unit))
        return gradient

    def magnified(self, factors: Numbers) -> list[tuple[Axis, np.ndarray]]:
        """Each width, and the typical point with it narrowed to details `factors` times finer.

        Args:
            factors: One for all columns of X, or one for each.
        """
        if not isinstance(self.model, Tunable):
            return []
        X, y, weight = self.observations
        values = self.values(self.typical)
        ranges = replace(self.model, values).ranges(
            (X / factors).astype(X.dtype), y, weight, ard=self._ard
        )
        widths = [axis for axis in self.axes if axis.is_width and axis.name in ranges]
        return [(one, self.point(values | {one.name: ranges[one.name].start})) for one in widths]

    def at_bounds(self, point: np.ndarray) -> list[str]:
        touches = ((point <= self.low) | (point >= self.high)) & (self.low < self.high)
        return [axis.name for axis in self.axes if touches[axis.where].any()]


def _extent(
    name: str,
    found: Hyperparameter,
    suited: Range | None,
    bounds: tuple[Numbers, Numbers] | None,
    shape: tuple[int, ...],
) -> tuple[bool, np.ndarray]:
    """Whether a hyperparameter is on a log scale, and its values at the points of a `Space`."""
    lowest, highest = _checked_bounds(name, bounds, shape)
    is_logarithmic = found.is_logarithmic and (found.kind == "positive" or not (lowest < 0).any())
    given = np.asarray(found.value, np.float64)
    if is_logarithmic:
        if (lowest < 0).any() or (highest <= 0).any():
            raise ValueError(f"{name} is positive, so its bounds cannot be {bounds}.")
        typical, low, high = suited or Range.around(np.where(given > 0, given, 1), REACH)
        given = np.where(given > 0, given, typical)
        # A bound of zero or infinity leaves that side to the data.
        floor = np.where(lowest > 0, lowest, np.fmin(low, highest / REACH))
        ceiling = np.where(highest < np.inf, highest, np.fmax(high, lowest * REACH))
        low = np.where(lowest > 0, floor, np.minimum(floor, given))
        high = np.where(highest < np.inf, ceiling, np.maximum(ceiling, given))
    else:
        typical = suited.start if suited else given
        low, high = floor, ceiling = np.fmax(lowest, -np.inf), np.fmin(highest, np.inf)
    parts = given, typical, low, high, floor, ceiling
    points = np.stack([np.broadcast_to(part, shape) for part in parts])
    points = np.clip(points, points[2], points[3]).astype(np.float64)
    return bool(is_logarithmic), points


def _checked_bounds(name: str, bounds: Any, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The two sides as arrays, with NaN for a side that is not given."""
    try:
        low, high = (
            np.broadcast_to(np.asarray(side, np.float64), shape)
            for side in ((None, None) if bounds is None else bounds)
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"The bounds of {name} must be (low, high), not {bounds!r}.") from error
    if (low > high).any():
        raise ValueError(f"The bounds of {name} are in the wrong order: {bounds}.")
    return [low, high]
