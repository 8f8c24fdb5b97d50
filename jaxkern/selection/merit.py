"""From a point of a space to the merit that descent lowers: a loss's logarithm, and penalties."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.params import hyperparameters, replace
from jaxkern.runtime.precision import Numbers
from jaxkern.selection.descent import Trial
from jaxkern.selection.guard import Guard
from jaxkern.selection.objectives import Evaluation, Evaluator, Prior
from jaxkern.selection.problem import Problem, Stage


class Point(NamedTuple):
    """A model that was evaluated, with its held-out predictions."""

    model: Any
    loss: float
    predictions: Numbers


class NotPositive(Exception):
    """The loss has no logarithm."""


class Merit:
    """Evaluates points, and keeps the record.

    Attributes:
        history: One row for each evaluation.
        points: The finite evaluations on all rows.
    """

    def __init__(self, problem: Problem, last: Stage, prior: Callable[[Any], Any] | None) -> None:
        self._last = last
        self._distinct_share = problem.distinct_rows / problem.rows
        self._prior = None if prior is None else Prior.of(prior)
        self._unit: float | None = None
        self._evaluator, self._began = Evaluator(), time.perf_counter()
        self.history: list[dict[str, Any]] = []
        self.points: list[Point] = []

    def drop_logarithm(self) -> None:
        """From now on the merit is the loss itself, in units of its usual size."""
        sizes = np.abs([row["loss"] for row in self.history])
        self._unit = float(np.median(sizes[np.isfinite(sizes)])) or 1.0

    def release(self) -> None:
        """Free the matrices behind the latest gradient."""
        self._evaluator.release()

    def evaluate(
        self, number: int, guard: Guard, stage: Stage, point: np.ndarray, starts: Any
    ) -> tuple[Trial, Any]:
        """The trial of candidate `number` at a point, and where its iterative solves ended."""
        space = guard.space
        values = space.values(point)
        model = replace(space.model, values)
        found = self._evaluator.evaluate(stage.objective, model, values, starts)
        if self._prior is not None:
            found = _plus(found, self._prior_share(stage), self._prior.evaluate(model, values))
        loss, predictions, slopes, starts, _ = found
        penalty, penalty_gradient = self._penalty(guard, stage, point)
        self._record(model, rows=stage.rows, candidate=number, loss=loss, penalty=float(penalty))
        if not np.isfinite(loss):
            return Trial(point, np.inf, lambda: np.zeros_like(point)), None

        unit = stage.objective.unit or self._unit
        if unit is None and loss <= 0:
            raise NotPositive

        def gradient() -> np.ndarray:
            of_loss = space.gradient(values, slopes()) / (unit or loss)
            return guard.projected(of_loss + penalty_gradient)

        merit = (np.log(loss) if unit is None else loss / unit) + penalty
        trial = Trial(point, merit, gradient, Point(model, loss, predictions))
        if stage is self._last:
            self.points.append(trial.outcome)
        return trial, starts

    def traced(self, guard: Guard, stage: Stage) -> Callable[[jax.Array], jax.Array]:
        """The merit as a function that JAX can differentiate."""
        unit = stage.objective.unit or self._unit

        def merit(point: jax.Array) -> jax.Array:
            model = replace(guard.space.model, guard.space.values(point))
            loss = stage.objective.measure(model)[0]
            if self._prior is not None:
                loss += self._prior_share(stage) * self._prior(model)[0]
            value: jax.Array = jnp.log(loss) if unit is None else loss / unit
            return value + self._penalty(guard, stage, point)[0]  # type: ignore[no-any-return]

        return merit

    def _prior_share(self, stage: Stage) -> float:
        """A likelihood grows with the rows, so a subsample's gets a like share of the prior."""
        return stage.rows / self._last.rows if stage.objective.unit else 1

    def _penalty(self, guard: Guard, stage: Stage, point: Numbers) -> tuple[Numbers, Numbers]:
        """With its gradient. One nat moves the log of a mean loss by 2 / rows."""
        pulled = (0, 0) if stage is self._last else guard.on_subsample(point)
        nat = 2 / (self._distinct_share * stage.rows)
        value, gradient = (nat * (a + b) for a, b in zip(guard.penalty(point), pulled, strict=True))
        return value, gradient

    def _record(self, model: Any, **columns: float) -> None:
        values = {name: found.value for name, found in hyperparameters(model).items()}
        self.history.append(
            {"seconds": time.perf_counter() - self._began, **columns}
            | {name: value if np.ndim(value) else float(value) for name, value in values.items()}
        )


def _plus(found: Evaluation, share: float, other: Evaluation) -> Evaluation:
    def slopes() -> dict[str, Numbers]:
        return {name: own + share * other.slopes()[name] for name, own in found.slopes().items()}

    return found._replace(loss=found.loss + share * other.loss, slopes=slopes)
