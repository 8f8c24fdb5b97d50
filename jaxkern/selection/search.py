"""The search: scan for a start, then descend on ever more rows, dropping beaten candidates."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxkern.params import (
    by_full_name,
    check_values,
    hyperparameters,
    names_under,
    per_row,
    replace,
)
from jaxkern.runtime.precision import Numbers
from jaxkern.runtime.progress import progress_bar
from jaxkern.selection import descent
from jaxkern.selection.curvature import Curvature
from jaxkern.selection.descent import Trial
from jaxkern.selection.guard import Guard
from jaxkern.selection.merit import Merit, NotPositive, Point
from jaxkern.selection.objectives import explain_failure
from jaxkern.selection.options import Options
from jaxkern.selection.problem import Problem, Stage
from jaxkern.selection.residuals import Leads
from jaxkern.selection.space import Space

_CHEAP_ROWS = 2000
# In log coordinates. A shorter step would measure kinks, and not curvature.
_SHORTEST_ACROSS_KINKS = 0.5
# A shorter one has measured the luck of its subsample. With few axes, longer ones tell enough.
_SHORTEST_KEPT, _FEW_AXES = 0.25, 3
# How far the log of the loss must rise to end a scan.
_RISE, _RISE_WITH_KINKS = np.log(2), 0.05
# A tighter tolerance than this needs exact gradients.
_SKETCH_TOLERANCE = 1e-4
# Merits that are closer than this belong to the same minimum.
_SAME = 2e-3


@dataclasses.dataclass(eq=False)
class _Candidate:
    """One model's progress, with its trials on the stage that it last ran on.

    Attributes:
        origin: The point to descend from, or None to scan for one.
        starts: Those of the trial with the lowest merit.
    """

    number: int
    guard: Guard
    origin: np.ndarray | None = None
    leads: Leads = dataclasses.field(default_factory=Leads)
    curvature: Curvature = dataclasses.field(default_factory=Curvature)
    trials: list[Trial] = dataclasses.field(default_factory=list)
    starts: Any = None
    has_signal: bool = False
    converged: bool = False

    @property
    def space(self) -> Space:
        return self.guard.space

    @property
    def best(self) -> Trial | None:
        return next(descent.best_first(self.trials), None)

    @property
    def merit(self) -> float:
        return np.inf if self.best is None else self.best.merit

    def follows(self, other: "_Candidate") -> bool:
        """Whether both are one model, and have found the same minimum."""
        return other.number == self.number and self.merit - other.merit < _SAME


class _Stopped(Exception):
    """The callback asked to stop."""


class Search:
    """Finds the best of some models on a problem. It must run with x64 on.

    Attributes:
        history, points: As in `Merit`.
        best: The one among the points with the lowest penalised loss.
    """

    best: Point
    converged: bool
    at_bounds: list[str]
    message: str

    def __init__(self, models: list[Any], problem: Problem, options: Options) -> None:
        self.problem, self._options = problem, options
        self._spaces = _spaces(models, problem, options)
        sketch = options.tol >= _SKETCH_TOLERANCE
        is_staged = options.optimizer is None and any(space.axes for space in self._spaces)
        self._stages = problem.stages(options.seed, sketch) if is_staged else [problem.stage()]
        self._merit = Merit(problem, self._stages[-1], options.prior)
        self._is_stopped = False
        self.history, self.points = self._merit.history, self._merit.points

    def run(self) -> "Search":
        bar = progress_bar("tuning", " evaluations", self._options.progress)
        with bar as self._bar:
            try:
                winner = self._eliminate()
            except NotPositive:
                self._merit.drop_logarithm()
                winner = self._eliminate()
        self._merit.release()
        if winner.best is None:
            problem, space = self.problem, winner.space
            model = replace(space.model, space.values(space.typical))
            rows = slice(problem.rows)
            raise explain_failure(model, problem.X[rows], problem.y[rows], problem.weight[rows])
        self.best, self.converged = winner.best.outcome, winner.converged and not self._is_stopped
        self._winner, self._end = winner, winner.best.point
        self.at_bounds = winner.space.at_bounds(self._end)
        self.message = (
            "Converged."
            if self.converged
            else "Stopped early by the callback."
            if self._is_stopped
            else f"Stopped early, at max_steps={self._options.max_steps}. Raise max_steps or tol."
        ) + (f" At a bound: {', '.join(self.at_bounds)}." if self.at_bounds else "")
        return self

    def visit(self, values: dict[str, Numbers]) -> Point | None:
        """After `run`, evaluate the best model at other values on all rows. None if that fails."""
        winner, last = self._winner, self._stages[-1]
        point = winner.space.point(winner.space.values(self._end) | values)
        try:
            trial = self._evaluate(winner, last, point)
        except NotPositive:
            self._merit.drop_logarithm()
            trial = self._evaluate(winner, last, point)
        self._merit.release()
        return trial.outcome  # type: ignore[no-any-return]

    @property
    def hit_step_limit(self) -> bool:
        return not (self.converged or self._is_stopped)

    def _eliminate(self) -> _Candidate:
        """The best candidate, with its best point on all rows."""
        rows, is_guarded = self.problem.distinct_rows, self._options.penalises_spread
        guards = (Guard.of(space, rows, is_guarded) for space in self._spaces)
        field = [_Candidate(*numbered) for numbered in enumerate(guards)]
        # A likelihood has many minima, and the given values may know better. They join on as many
        # rows as are cheap, since a small subsample would mistake their fine structure for noise.
        given = [_Candidate(one.number, one.guard, one.space.given) for one in field]
        *subsamples, whole = self._stages
        cheap = [stage for stage in subsamples if stage.rows <= _CHEAP_ROWS]
        joining = cheap[-1] if cheap and whole.rows >= _CHEAP_ROWS / 2 else whole
        for stage in self._stages:
            if self._is_stopped and stage is not whole:
                continue
            field += given if stage is joining and self.problem.is_marginal else []
            field = sorted(self._advanced(field, stage), key=lambda candidate: candidate.merit)
            # Keep those whose handicap could be the luck of the subsample.
            margin = 3 / stage.rows**0.5
            field = [candidate for candidate in field if candidate.merit <= field[0].merit + margin]
            field = [one for one in field if not any(map(one.follows, field[: field.index(one)]))]
        return field[0]

    def _advanced(self, field: list[_Candidate], stage: Stage) -> Iterator[_Candidate]:
        """Each candidate at its best on this stage, until the callback stops the search.

        The others' merits are then from fewer rows, and do not compare.
        """
        is_final = stage is self._stages[-1] and not self.problem.is_marginal
        cutoff = np.inf
        for candidate in field:
            gain = self._advance(candidate, stage, cutoff if candidate.best else np.inf)
            if is_final:
                # All come from their optimum on half of the rows, and so have similar gains left.
                cutoff = min(cutoff, candidate.merit + 2 * gain + _SAME)
            yield candidate if candidate.merit > cutoff else self._challenged(candidate, stage)
            if self._is_stopped:
                return

    def _challenged(self, holder: _Candidate, stage: Stage) -> _Candidate:
        """The candidate, or a better one that starts from what it left in its residuals."""
        if holder.best is None or self._is_stopped or not self._options.max_steps:
            return holder
        if (found := stage.objective.residuals(holder.best.outcome.predictions)) is None:
            return holder
        for guard, origin in holder.leads.follow(holder.guard, holder.best.point, *found):
            rival = _Candidate(holder.number, guard, origin, holder.leads)
            self._advance(rival, stage)
            if rival.merit < holder.merit - _SAME:
                return self._challenged(rival, stage)
            if self._is_stopped:
                break
        return holder

    def _advance(self, candidate: _Candidate, stage: Stage, cutoff: float = np.inf) -> float:
        """Carry a candidate to its best on this stage, unless its merit starts above `cutoff`.

        Returns:
            What the descent gained, or infinity if that says nothing about other candidates.
        """
        with contextlib.suppress(_Stopped):
            is_new = candidate.best is None
            self._start(candidate, stage)
            if (start := candidate.best) is None or start.merit > cutoff or self._is_stopped:
                return np.inf
            candidate.converged = self._descend(candidate, start, stage, is_new)
            end = candidate.best or start
            if stage is not self._stages[-1] and not candidate.has_signal:
                candidate.has_signal = stage.objective.shows_signal(*end.outcome[1:])
            return np.inf if is_new else start.merit - end.merit
        return np.inf

    def _start(self, candidate: _Candidate, stage: Stage) -> None:
        """Evaluate where the candidate stands, and scan if that tells nothing."""
        evaluate, carried = functools.partial(self._evaluate, candidate, stage), candidate.best
        candidate.starts = None
        candidate.trials.clear()
        if (point := candidate.origin if carried is None else carried.point) is not None:
            evaluate(point)
        is_lost = carried is not None and not candidate.has_signal
        if candidate.best is None or (is_lost and not self._is_stopped):
            rise = _RISE_WITH_KINKS if stage.objective.has_kinks else _RISE
            descent.scan(evaluate, candidate.space, rise)
            if not (stage.objective.has_kinks or stage.objective.unit):
                descent.scan_valley(evaluate, candidate.space, rise)
            candidate.curvature = Curvature()

    def _descend(self, candidate: _Candidate, start: Trial, stage: Stage, is_new: bool) -> bool:
        """Go downhill, and say whether the descent converged."""
        options, space, curvature = self._options, candidate.space, candidate.curvature
        evaluate = functools.partial(self._evaluate, candidate, stage)
        unit, is_last = stage.objective.unit, stage is self._stages[-1]
        tol, steps = options.tol, options.max_steps
        if is_last:  # A logarithm's tolerance is in its own units.
            tol /= unit or 1
        if options.optimizer is not None and space.axes:
            merit = self._merit.traced(candidate.guard, stage)
            return descent.follow(options.optimizer, evaluate, merit, start, space, tol / 10, steps)

        shortest = _SHORTEST_ACROSS_KINKS if stage.objective.has_kinks else 0
        # The first descent is cheap, and learns the curvature that later ones rely on.
        # Those in between only point the way, unless the last has a likelihood's tolerance.
        if (is_new and not shortest) or (unit and not is_last):
            tol /= 30
        elif not is_last:
            tol *= 3
        if unit:  # That of a weak prior, of one nat.
            curvature.unexplored = 1 / unit
        elif shortest or len(start.point) <= _FEW_AXES:
            curvature.forget_steps_below(_SHORTEST_KEPT)
        converged = descent.bfgs(evaluate, start, space, curvature, tol, steps, shortest)
        if shortest and converged and is_last:
            descent.follow_valley(evaluate, candidate.trials, space, tol)
        return converged

    def _evaluate(self, candidate: _Candidate, stage: Stage, point: np.ndarray) -> Trial:
        trial, starts = self._merit.evaluate(
            candidate.number, candidate.guard, stage, point, candidate.starts
        )
        if np.isfinite(trial.merit):
            if all(trial.merit < other.merit for other in candidate.trials):
                candidate.starts = starts
            candidate.trials.append(trial)

        row = self.history[-1]
        self._bar.set_postfix(rows=stage.rows, loss=f"{row['loss']:.4g}", refresh=False)
        self._bar.update()
        if not self._is_stopped and self._options.callback and self._options.callback(row):
            self._is_stopped = True
            raise _Stopped
        return trial


def _spaces(models: list[Any], problem: Problem, options: Options) -> list[Space]:
    fixed, bounds = names_under(models, options.fixed), by_full_name(models, options.bounds or {})
    if both := bounds.keys() & fixed:
        raise ValueError(f"{sorted(both)} cannot be both fixed and given bounds.")
    for model in models:
        check_values(model)
    if options.ard and not any(
        found.per_feature for model in models for found in hyperparameters(model).values()
    ):
        raise ValueError("ard=True needs a kernel with a gamma, such as RBF or Matern.")
    return [
        Space(model, problem.observations, options.ard, [*fixed, *per_row(model)], bounds)
        for model in models
    ]
