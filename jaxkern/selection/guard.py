"""What keeps a search from fitting the luck of its rows."""

from typing import NamedTuple

import numpy as np

from jaxkern.runtime.precision import Numbers
from jaxkern.selection.space import Axis, Space

# With more widths than both of these, no prior serves. One that lets a gradient single a column out
# also lets many small changes move every held-out prediction at will.
_MOST_WIDTHS_PER_ROW, _FEW_WIDTHS = 0.15, 20
# Singling out a column costs this many nats, and the log of the number of columns.
_TOLL = 3
# In nats for each unit of the log. A far wider kernel on all columns is linear interpolation,
# whose held-out loss swings the most by luck.
_PULL_ON_ALL_COLUMNS = 4


class Guard(NamedTuple):
    """A prior that holds the features' widths together, once their units are divided out.

    Their logarithms are standard normal around a common centre. If they are too many for the rows,
    they are tied to that centre, and each one that comes loose costs a toll.

    Attributes:
        axes: The vectors of widths that it holds.
        is_crowded: Whether those for the columns of X are more than the rows can support.
        is_tied: Whether they move as one.
        relevant: Columns that have shown a signal of their own, and whose widths are free.
    """

    space: Space
    axes: list[Axis]
    is_crowded: bool
    is_tied: bool
    relevant: tuple[int, ...] = ()

    @classmethod
    def of(cls, space: Space, rows: int, is_active: bool) -> "Guard":
        axes = [axis for axis in space.axes if axis.is_per_feature and is_active]
        columns = space.observations.X.shape[1:]
        is_wide = columns[0] > max(_FEW_WIDTHS, _MOST_WIDTHS_PER_ROW * rows)
        is_crowded = is_wide and any(axis.shape == columns for axis in axes)
        return cls(space, axes, is_crowded=is_crowded, is_tied=is_crowded)

    def penalty(self, point: Numbers) -> tuple[Numbers, Numbers]:
        """The negative log prior, and its gradient."""
        value, gradient, offsets = 0, 0 * point, point - self.space.typical
        for axis in self.axes:
            held = self._held(axis)
            centre = (held * offsets).sum() / held.sum()
            value += (axis.size - held.sum()) * (_TOLL + np.log(axis.size))
            if not (self.is_tied and self._is_on_X(axis)):
                spread = held * (offsets - centre)
                value += (spread * spread).sum() / 2
                value += self.is_crowded * held.sum()  # Luck gains each up to a nat.
                gradient += spread
            elif not self.relevant:
                distance, slope = _pull(centre)
                value += _PULL_ON_ALL_COLUMNS * distance
                gradient += _PULL_ON_ALL_COLUMNS * slope * held / axis.size
        return value, gradient

    def projected(self, gradient: np.ndarray) -> np.ndarray:
        """The gradient along the moves that are allowed."""
        for held in map(self._held, filter(self._is_on_X, self.axes if self.is_tied else [])):
            gradient = np.where(held, gradient[held].mean(), gradient)
        return gradient

    def on_subsample(self, point: Numbers) -> tuple[Numbers, Numbers]:
        """A faint pull towards typical values, and its gradient.

        It keeps a hyperparameter that does not yet matter off the far end of its plateau, where
        more rows could not bring it back. Many widths share one pull.
        """
        shares = np.ones(len(point))
        for axis in self.axes if self.is_crowded else []:
            shares[axis.where] = 1 / axis.size
        distances, slopes = _pull(point - self.space.typical)
        return shares @ distances, shares * slopes

    def _held(self, axis: Axis) -> np.ndarray:
        held = np.zeros(len(self.space.typical), bool)
        held[axis.where] = True
        held[axis.where][list(self.relevant) if self._is_on_X(axis) else []] = False
        return held

    def _is_on_X(self, axis: Axis) -> bool:
        """Whether the widths are for the columns of X, and not for some features of them."""
        return axis.shape == self.space.observations.X.shape[1:]


def _pull(offset: Numbers) -> tuple[Numbers, Numbers]:
    """A smooth absolute value, and its slope."""
    distance = (1 + offset * offset) ** 0.5
    return distance - 1, offset / distance
