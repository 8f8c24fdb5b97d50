"""Maximise a noisy score without derivatives: flood a lattice from its best points, then refine.

A position counts lattice steps along each axis. Between two positive values it moves
geometrically, and otherwise linearly.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

# A larger lattice is thinned to this size first, and no flood evaluates more points.
_MOST_POINTS = 128
# A flood goes on from each point within so many standard errors of the best: on the thinned
# lattice, and then on the whole one.
_MARGIN, _FINE_MARGIN = 2.0, 1.0
# In lattice steps. Finer ones would mostly fit the noise of the folds.
_REFINING_STEPS = 1 / 2, 1 / 4
_MOST_MOVES = 3
# The number of values on an axis that is given by its ends.
_FEWEST_STEPS, _MOST_STEPS = 5, 8
# With more axes than this, a point has too many diagonal neighbours, and the box too many corners.
_MOST_DIAGONAL_AXES = 3

Axis: TypeAlias = Sequence[float]
Position: TypeAlias = tuple[float, ...]


class Estimate(NamedTuple):
    """A score and its standard error. A failure's score is NaN."""

    score: float
    noise: float = 0.0


def steps_between(low: float, high: float, fewest: int = _FEWEST_STEPS) -> list[float]:
    """An axis with these ends: about a value for each decade if they are positive."""
    if low <= 0:
        return np.linspace(low, high, _FEWEST_STEPS).tolist()
    count = np.clip(round(math.log10(high / low)) + 1, fewest, _MOST_STEPS)
    return np.geomspace(low, high, count).tolist()


def maximise(
    score: Callable[[list[float]], Estimate],
    axes: Sequence[Axis],
    known: Iterable[tuple[Sequence[float], Estimate]] = (),
    *,
    budget: float = math.inf,
    is_exhaustive: bool = False,
) -> bool:
    """Call `score` on the points that may beat the best so far, the most promising first.

    A limited search stays on the lattice, near the known points. One without a limit trusts them
    less: it also tries the corners, where scorers find degenerate models, and ends between the
    lattice's points.

    Args:
        score: Of a value for each axis. The caller keeps what it finds.
        axes: The ascending values of the lattice, whose ends bound the search.
        known: Points that have been scored already, on the lattice or off it.
        budget: The most calls.
        is_exhaustive: Whether to score the whole (thinned) lattice, however bad its points.

    Returns:
        Whether it ended within the budget.
    """
    scored = {tuple(map(_position, axes, values)): found for values, found in known}
    sizes, margin = [len(axis) for axis in axes], math.inf if is_exhaustive else _MARGIN
    for count, position in enumerate(_proposals(scored, sizes, margin, budget == math.inf)):
        if count + 1 > budget:
            return False
        scored[position] = score(list(map(_value, axes, position)))
    return True


def _proposals(
    scored: dict[Position, Estimate], sizes: list[int], margin: float, is_thorough: bool
) -> Iterator[Position]:
    """The positions to score, each of which must be in `scored` before the next is asked for."""
    whole, thinned = [list(range(size)) for size in sizes], _thinned(sizes)
    if not scored:
        yield tuple(ticks[len(ticks) // 2] for ticks in thinned)
    if is_thorough and len(sizes) <= _MOST_DIAGONAL_AXES:
        corners = itertools.product(*((0, size - 1) for size in sizes))
        yield from (corner for corner in corners if corner not in scored)
    yield from _flood(scored, thinned, margin)
    if thinned != whole:
        yield from _flood(scored, whole, _FINE_MARGIN)
    if is_thorough:
        yield from _refine(scored, sizes)


def _flood(
    scored: dict[Position, Estimate], lattice: list[list[int]], margin: float
) -> Iterator[Position]:
    """Neighbours of the points near the best, and of failures, which may hide anything."""
    spent: set[Position] = set()
    for _ in range(_MOST_POINTS):
        ranked = _best_first(scored)
        best = scored[ranked[0]]
        floor = -math.inf if margin == math.inf else best.score - margin * best.noise
        for source in ranked:
            if source in spent or scored[source].score < floor:
                continue
            if fresh := [one for one in _neighbours(source, lattice) if one not in scored]:
                yield fresh[0]
                break
            spent.add(source)
        else:
            return


def _refine(scored: dict[Position, Estimate], sizes: list[int]) -> Iterator[Position]:
    """A compass search around the best point, while its scores differ by more than their noise."""
    for step in _REFINING_STEPS:
        for _ in range(_MOST_MOVES):
            centre = _best_first(scored)[0]
            (best, noise), around = scored[centre], []
            if math.isnan(best):
                return
            for axis, change in itertools.product(range(len(sizes)), (-step, step)):
                moved = round(min(max(centre[axis] + change, 0), sizes[axis] - 1), 9)
                if (position := _with(centre, axis, moved)) not in scored:
                    yield position
                around.append(scored[position].score - best)
            if not any(abs(change) > noise for change in around):
                return
            if not any(change > noise for change in around):
                break


def _best_first(scored: dict[Position, Estimate]) -> list[Position]:
    """Failures come last, and ties in the order of their scoring."""
    order = np.argsort([-found.score for found in scored.values()], stable=True)
    return list(map(list(scored).__getitem__, order))


def _neighbours(position: Position, lattice: list[list[int]]) -> list[Position]:
    """The lattice points around a position, the nearest first."""
    around = [
        ticks[max(bisect.bisect_left(ticks, at) - 1, 0) : bisect.bisect_right(ticks, at) + 1]
        for at, ticks in zip(position, lattice, strict=True)
    ]
    found: Iterable[Position] = itertools.product(*around)
    if len(lattice) > _MOST_DIAGONAL_AXES:
        nearest = tuple(
            ticks[np.abs(np.subtract(ticks, at)).argmin()]
            for at, ticks in zip(position, around, strict=True)
        )
        found = (_with(nearest, axis, at) for axis, ticks in enumerate(around) for at in ticks)
    return sorted(found, key=lambda other: math.dist(other, position))


def _with(position: Position, axis: int, at: float) -> Position:
    return (*position[:axis], at, *position[axis + 1 :])


def _thinned(sizes: list[int]) -> list[list[int]]:
    """Evenly spread positions on each axis, its ends included."""
    counts = list(sizes)
    while math.prod(counts) > _MOST_POINTS and max(counts) > 2:
        counts[counts.index(max(counts))] -= 1
    return [
        np.linspace(0, size - 1, count).round().astype(int).tolist()
        for size, count in zip(sizes, counts, strict=True)
    ]


def _value(axis: Axis, position: float) -> float:
    index, share = int(position), position % 1
    if not share:
        return axis[index]
    low, high = axis[index : index + 2]
    return float(low * (high / low) ** share if low > 0 else low + (high - low) * share)


def _position(axis: Axis, value: float) -> float:
    """The inverse of `_value`, rounded so that a lattice point is recognised."""
    value = min(max(value, axis[0]), axis[-1])
    index = min(bisect.bisect_right(axis, value), len(axis) - 1) - 1
    low, high = axis[index : index + 2]
    share = math.log(value / low, high / low) if low > 0 else (value - low) / (high - low)
    return round(index + share, 9)
