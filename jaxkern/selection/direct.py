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

MOST_POINTS = 128
"""A larger lattice is thinned to this size first, and no flood evaluates more points."""
MARGIN = 2.0
"""A flood goes on from each point within this many standard errors of the best."""
FINE_MARGIN = 1.0
"""The same, for the flood of a whole lattice that follows that of the thinned one."""
REFINING_STEPS = (1 / 2, 1 / 4)
"""In lattice steps. Finer ones would mostly fit the noise of the folds."""
MOST_MOVES = 3
"""How often the refinement may move at each step length."""
FEWEST_STEPS, MOST_STEPS = 5, 8
"""The number of values on an axis that is given by its ends."""
# With more axes than this, a point has too many diagonal neighbours.
_MOST_DIAGONAL_AXES = 3

Axis: TypeAlias = Sequence[float]
Position: TypeAlias = tuple[float, ...]


class Estimate(NamedTuple):
    """A score and its standard error. A failure's score is NaN."""

    score: float
    noise: float = 0.0


def steps_between(low: float, high: float) -> list[float]:
    """An axis with these ends: about a value for each decade if they are positive."""
    if low <= 0:
        return np.linspace(low, high, FEWEST_STEPS).tolist()
    count = np.clip(round(math.log10(high / low)) + 1, FEWEST_STEPS, MOST_STEPS)
    return np.geomspace(low, high, count).tolist()


def maximise(
    score: Callable[[list[float]], Estimate],
    axes: Sequence[Axis],
    known: Iterable[tuple[Sequence[float], Estimate]] = (),
    *,
    budget: float = math.inf,
    is_exhaustive: bool = False,
) -> None:
    """Call `score` on the points that may beat the best so far, the most promising first.

    Args:
        score: Of a value for each axis. The caller keeps what it finds.
        axes: The ascending values of the lattice, whose ends bound the search.
        known: Points that have been scored already, on the lattice or off it.
        budget: The most calls.
        is_exhaustive: Whether to score the whole (thinned) lattice, however bad its points.
    """
    scored = {tuple(map(_position, axes, values)): found for values, found in known}
    sizes = [len(axis) for axis in axes]
    proposals = _proposals(scored, sizes, math.inf if is_exhaustive else MARGIN)
    for position in itertools.islice(proposals, None if budget == math.inf else int(budget)):
        scored[position] = score(list(map(_value, axes, position)))


def _proposals(
    scored: dict[Position, Estimate], sizes: list[int], margin: float
) -> Iterator[Position]:
    """The positions to score, each of which must be in `scored` before the next is asked for."""
    whole, thinned = [list(range(size)) for size in sizes], _thinned(sizes)
    if not scored:
        yield tuple(ticks[len(ticks) // 2] for ticks in thinned)
    yield from _flood(scored, thinned, margin)
    if thinned != whole:
        yield from _flood(scored, whole, FINE_MARGIN)
    for step in REFINING_STEPS:
        yield from _refine(scored, sizes, step)


def _flood(
    scored: dict[Position, Estimate], lattice: list[list[int]], margin: float
) -> Iterator[Position]:
    """Neighbours of the points near the best, and of failures, which may hide anything."""
    spent: set[Position] = set()
    for _ in range(MOST_POINTS):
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


def _refine(scored: dict[Position, Estimate], sizes: list[int], step: float) -> Iterator[Position]:
    """A compass search: a step each way along each axis, from wherever the best point is."""
    for _ in range(MOST_MOVES):
        centre = _best_first(scored)[0]
        if math.isnan(scored[centre].score):
            return
        for axis, change in itertools.product(range(len(sizes)), (-step, step)):
            moved = round(min(max(centre[axis] + change, 0), sizes[axis] - 1), 9)
            if (position := _with(centre, axis, moved)) not in scored:
                yield position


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
    while math.prod(counts) > MOST_POINTS and max(counts) > 2:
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
