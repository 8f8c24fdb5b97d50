"""The search: scan for a start, then descend on ever more rows, dropping beaten candidates."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.params import (
    check_names,
    check_values,
    hyperparameters,
    names_under,
    per_row,
    replace,
)
from jaxkern.runtime.precision import Numbers
from jaxkern.runtime.progress import progress_bar
from jaxkern.selection import descent
from jaxkern.selection.descent import Trial
from jaxkern.selection.objectives import Evaluator, explain_failure
from jaxkern.selection.problem import Problem, Stage
from jaxkern.selection.space import Bounds, Space

# On a subsample, a faint pull towards typical values keeps a hyperparameter that does not yet
# matter off the far end of its plateau, where more rows could not bring it back.
_PULL = 2.0
_CHEAP_ROWS = 2000
# In log coordinates. A shorter step would measure kinks, and not curvature.
_SHORTEST_ACROSS_KINKS = 0.5
# How far the log of the loss must rise to end a scan.
_RISE, _RISE_WITH_KINKS = np.log(2), 0.05
# A tighter tolerance than this needs exact gradients.
_SKETCH_TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `tune` that steer the search."""

    ard: bool = False
    fixed: Iterable[str] = ()
    bounds: Bounds | None = None
    optimizer: Any = None
    max_steps: int = 100
    tol: float = 1e-3
    seed: int = 0
    callback: Callable[[dict[str, Any]], Any] | None = None
    progress: bool | None = None
    penalises_spread: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.max_steps, int | np.integer) and self.max_steps >= 0):
            raise ValueError(f"max_steps must be a whole number, 0 or more, not {self.max_steps}.")
        if not self.tol >= 0:
            raise ValueError(f"tol must not be negative, but is {self.tol}.")


class Point(NamedTuple):
    """A model that was evaluated on all rows."""

    model: Any
    loss: float
    predictions: Numbers


@dataclasses.dataclass(eq=False)
class _Candidate:
    """One model's progress, with its trials on the stage that it last ran on.

    Attributes:
        scans: Whether to look for a start, or to descend from the model's own values.
        starts: Those of the trial with the lowest merit.
    """

    number: int
    space: Space
    scans: bool = True
    curvature: descent.Curvature = dataclasses.field(default_factory=list)
    trials: list[Trial] = dataclasses.field(default_factory=list)
    starts: Any = None
    has_signal: bool = False
    converged: bool = False

    @property
    def best(self) -> Trial | None:
        return next(descent.best_first(self.trials), None)

    @property
    def merit(self) -> float:
        return np.inf if self.best is None else self.best.merit

    def follows(self, other: "_Candidate") -> bool:
        """Whether both are one model, and have found the same minimum."""
        return other.number == self.number and self.merit - other.merit < 2e-3


class _Stopped(Exception):
    """The callback asked to stop."""


class _NotPositive(Exception):
    """The loss has no logarithm."""


class Search:
    """Finds the best of some models on a problem. It must run with x64 on.

    Attributes:
        history: One row for each evaluation.
        points: The finite evaluations on all rows.
        best: The one among them with the lowest penalised loss.
    """

    best: Point
    converged: bool
    at_bounds: list[str]
    message: str

    def __init__(self, models: list[Any], problem: Problem, options: Options) -> None:
        fixed, bounds = names_under(models, options.fixed), options.bounds or {}
        if both := set(fixed).intersection(check_names(models, bounds)):
            raise ValueError(f"{sorted(both)} cannot be both fixed and given bounds.")
        for model in models:
            check_values(model)
        self._problem, self._options, self._began = problem, options, time.perf_counter()
        weight = float(problem.weight.sum()) / len(problem.distinct)
        scale = problem.distinct, problem.y[problem.weight > 0], weight
        self._spaces = [
            Space(model, *scale, options.ard, [*fixed, *per_row(model)], bounds) for model in models
        ]
        if options.ard and not any(
            found.per_feature for model in models for found in hyperparameters(model).values()
        ):
            raise ValueError("ard=True needs a kernel with a gamma, such as RBF or Matern.")
        sketch = options.tol >= _SKETCH_TOLERANCE
        is_staged = options.optimizer is None and any(space.axes for space in self._spaces)
        self._stages = problem.stages(options.seed, sketch) if is_staged else [problem.stage()]
        self._unit: float | None = None
        self._is_stopped = False
        self._evaluator = Evaluator()
        self.history: list[dict[str, Any]] = []
        self.points: list[Point] = []

    def run(self) -> "Search":
        bar = progress_bar("tuning", " evaluations", self._options.progress)
        with bar as self._bar:
            try:
                winner = self._eliminate()
            except _NotPositive:
                # The loss itself is then the merit, in units of its usual size.
                sizes = np.abs([row["loss"] for row in self.history])
                self._unit = float(np.median(sizes[np.isfinite(sizes)])) or 1.0
                winner = self._eliminate()
        self._evaluator.release()
        self._winner = winner
        if winner.best is None:
            problem, space = self._problem, winner.space
            model = replace(space.model, space.values(space.typical))
            rows = slice(problem.rows)
            raise explain_failure(model, problem.X[rows], problem.y[rows], problem.weight[rows])
        self.best, self.converged = winner.best.outcome, winner.converged and not self._is_stopped
        self.at_bounds = winner.space.at_bounds(winner.best.point)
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
        space = self._winner.space
        point = space.point(space.values(self._winner.best.point) | values)
        trial = self._evaluate(self._winner, self._stages[-1], point)
        self._evaluator.release()
        return trial.outcome

    @property
    def hit_step_limit(self) -> bool:
        return not (self.converged or self._is_stopped)

    def _eliminate(self) -> _Candidate:
        """The best candidate, with its best point on all rows."""
        field = [_Candidate(*numbered) for numbered in enumerate(self._spaces)]
        # A likelihood has many minima, and the given values may know better. They join on as many
        # rows as are cheap, since a small subsample would mistake their fine structure for noise.
        given = [
            _Candidate(one.number, one.space, False) for one in field if self._problem.is_marginal
        ]
        joining = [self._stages[0], *(s for s in self._stages[:-1] if s.rows <= _CHEAP_ROWS)][-1]
        for stage in self._stages:
            is_last = stage is self._stages[-1]
            if self._is_stopped and not is_last:
                continue
            field += given if stage is joining else []
            for candidate in field[:1] if self._is_stopped else field:
                with contextlib.suppress(_Stopped):
                    self._advance(candidate, stage)
                if self._is_stopped:
                    break
            # After a stop, the others' merits are from fewer rows and do not compare.
            field = field[: field.index(candidate) + 1]
            field.sort(key=lambda candidate: candidate.merit)
            # Keep those whose handicap could be the luck of the subsample.
            margin = 3 / stage.rows**0.5
            field = [candidate for candidate in field if candidate.merit <= field[0].merit + margin]
            field = [one for one in field if not any(map(one.follows, field[: field.index(one)]))]
        return field[0]

    def _advance(self, candidate: _Candidate, stage: Stage) -> None:
        """Carry a candidate from its best point so far to its best on this stage."""
        options, space, carried = self._options, candidate.space, candidate.best
        evaluate = functools.partial(self._evaluate, candidate, stage)
        objective, is_last = stage.objective, stage is self._stages[-1]
        shortest = _SHORTEST_ACROSS_KINKS if objective.has_kinks else 0
        candidate.starts = None
        candidate.trials.clear()
        candidate.curvature[:] = [
            pair for pair in candidate.curvature if np.abs(pair[0]).max() > shortest / 2
        ]
        if carried is not None:
            evaluate(carried.point)
        elif not candidate.scans:
            evaluate(space.given)
        is_lost = not candidate.has_signal and (candidate.scans or carried is not None)
        if candidate.best is None or (is_lost and not self._is_stopped):
            descent.scan(evaluate, space, _RISE_WITH_KINKS if objective.has_kinks else _RISE)
            candidate.curvature.clear()
        if candidate.best is None or self._is_stopped:
            return
        start, tol, steps = candidate.best, options.tol, options.max_steps
        if is_last:  # A logarithm's tolerance is in its own units.
            tol /= objective.unit or 1
        if options.optimizer is not None and space.axes:
            merit = functools.partial(self._traced_merit, space, stage)
            candidate.converged = descent.follow(
                options.optimizer, evaluate, merit, start, space, tol / 10, steps
            )
        else:
            # The first descent is cheap, and learns the curvature that later ones rely on.
            # Those in between only point the way, unless the last has a likelihood's tolerance.
            if (carried is None and not shortest) or (objective.unit and not is_last):
                tol /= 30
            elif not is_last:
                tol *= 3
            candidate.converged = descent.lbfgs(
                evaluate, start, space, candidate.curvature, tol, steps, shortest
            )
            if shortest and candidate.converged and is_last:
                descent.follow_valley(evaluate, candidate.trials, space, tol)
        if not is_last and not candidate.has_signal:
            candidate.has_signal = objective.shows_signal(*candidate.best.outcome[1:])

    def _penalty(self, space: Space, stage: Stage, point: Numbers) -> tuple[Numbers, Numbers]:
        """The guard against overfitting with a width per feature, and its gradient."""
        rows = stage.rows * min(1, len(self._problem.distinct) / self._problem.rows)
        spread = space.spread(point) * self._options.penalises_spread
        offset = point - space.typical
        distance = (1 + offset * offset) ** 0.5
        pull = 0 if stage is self._stages[-1] else _PULL
        value = (spread * spread).sum() + pull * (distance - 1).sum()
        return value / rows, (2 * spread + pull * offset / distance) / rows

    def _traced_merit(self, space: Space, stage: Stage, point: jax.Array) -> jax.Array:
        loss = stage.objective.measure(replace(space.model, space.values(point)))[0]
        unit = stage.objective.unit or self._unit
        merit = jnp.log(loss) if unit is None else loss / unit
        return merit + self._penalty(space, stage, point)[0]

    def _evaluate(self, candidate: _Candidate, stage: Stage, point: np.ndarray) -> Trial:
        space = candidate.space
        values = space.values(point)
        model = replace(space.model, values)
        found = self._evaluator.evaluate(stage.objective, model, values, candidate.starts)
        loss, predictions, slopes, starts, _ = found
        penalty, penalty_gradient = self._penalty(space, stage, point)
        row = {
            "seconds": time.perf_counter() - self._began,
            "rows": stage.rows,
            "candidate": candidate.number,
            "loss": loss,
            "penalty": float(penalty),
        } | {
            name: float(found.value) if np.ndim(found.value) == 0 else found.value
            for name, found in hyperparameters(model).items()
        }
        self.history.append(row)

        trial = Trial(point, np.inf, lambda: np.zeros_like(point))
        if np.isfinite(loss):
            unit = stage.objective.unit or self._unit
            if unit is None and loss <= 0:
                raise _NotPositive
            trial = Trial(
                point,
                (np.log(loss) if unit is None else loss / unit) + penalty,
                lambda: space.gradient(values, slopes()) / (unit or loss) + penalty_gradient,
                Point(model, loss, predictions),
            )
            if stage is self._stages[-1]:
                self.points.append(trial.outcome)
            if all(trial.merit < other.merit for other in candidate.trials):
                candidate.starts = starts
            candidate.trials.append(trial)

        self._bar.set_postfix(rows=stage.rows, loss=f"{loss:.4g}", refresh=False)
        self._bar.update()
        if not self._is_stopped and self._options.callback and self._options.callback(row):
            self._is_stopped = True
            raise _Stopped
        return trial
