"""Objectives that score held-out rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.inputs import pad_rows, real_rows
from jaxkern.models.svm.base import Split
from jaxkern.params import cast, per_row, replace, require_row_values
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import size_class
from jaxkern.runtime.precision import Numbers, is_tracing, on_host
from jaxkern.runtime.threads import map_threads
from jaxkern.selection.folds import PADDING, Folds, Splits
from jaxkern.selection.objectives import SIGNAL, Evaluation, Objective
from jaxkern.status import unless_failed

Loss: TypeAlias = Callable[[Array, Array], Array]

# Up to this many folds, refitting each costs no more than inverting the whole matrix.
_FEW_FOLDS = 6


def squared_error(y: Array, prediction: Array) -> Array:
    return (y - prediction) ** 2


class Validation(Objective):
    """Padded data with its folds, or with none for leave-one-out. Call it on a model."""

    X: Numbers
    y: Numbers
    weight: Numbers
    score_weight: Numbers
    folds: Folds | None
    loss: Any
    layout: Any = eqx.field(static=True)
    sketch: bool = eqx.field(static=True)

    @staticmethod
    def of(
        model: Any,
        data: tuple[Numbers, Numbers, Numbers, Numbers],
        splits: Splits | None,
        loss: Loss | None = None,
        sketch: bool = False,
    ) -> "Validation":
        """Prepare X, y, and the weights of fit and score, for models of the kind of `model`."""
        X, y, weight, score_weight = data
        require_row_values(model, len(X))
        if len(X) < 2:
            raise ValueError("Cross-validation needs at least 2 rows, but there is only 1 sample.")
        folds, layout = None if splits is None else Folds.of(splits, len(X)), None
        if (is_dual := hasattr(model, "held_out")) and splits:
            layout = model.layout(y, [train for train, _ in splits])
            y = y.reshape(len(y)) if y[0].size == 1 else y
        if loss is None:
            loss = model.default_loss(layout) if hasattr(model, "default_loss") else squared_error
        size = size_class(len(X))
        weights = pad_rows(weight, size, 0), pad_rows(score_weight, size, 0)
        padded = pad_rows(X, size), pad_rows(y, size), *weights
        if is_dual and folds:
            return DualValidation(*padded, folds, loss, layout, sketch)
        return Validation(*padded, folds, loss, layout, sketch)

    @property
    def tested(self) -> Array:
        return jnp.arange(len(self.X))[None] if self.folds is None else self.folds.test

    def __call__(self, model: Any) -> tuple[Array, Array]:
        """The mean loss over all held-out rows."""
        predictions = self._predict(cast(model, self.X.dtype))
        return self.score(predictions), predictions

    def shows_signal(self, loss: float, predictions: Numbers) -> bool:
        # The constant to beat is the mean target, or for classes no decision.
        mean = np.average(self.y, axis=0, weights=self.weight) * (self.layout is None)
        constant = np.broadcast_to(mean, predictions.shape).astype(predictions.dtype)
        return loss <= SIGNAL * float(_score(self, constant))

    def score(self, predictions: Array) -> Array:
        _, y, weight = self._take(self.tested.reshape(-1), self.score_weight)
        predictions = predictions.reshape(len(y), *predictions.shape[2:])
        if hasattr(self.loss, "pooled"):
            return self.loss.pooled(y, predictions, weight)
        losses = jax.vmap(self.loss)(y, predictions).reshape(len(y), -1).mean(1)
        return (weight * losses).sum() / weight.sum()

    def _take(self, rows: Array, weight: Array) -> tuple[Array, Array, Array]:
        rows, is_real = real_rows(rows, len(self.X))
        return self.X[rows], self.y[rows], jnp.where(is_real, weight[rows], 0)

    def _predict(self, model: Any) -> Array:
        if self.folds is None:
            return model.leave_one_out(self.X, self.y, self.weight, self.sketch)[None]
        train, test = self.folds.train, self.folds.test
        is_many = len(test) > _FEW_FOLDS
        if is_many and self.folds.complementary and hasattr(model, "leave_out") and model.is_dense:
            return model.leave_out(self.X, self.y, self.weight, test)

        def refit(fold: tuple[Array, Array]) -> Array:
            X, y, weight = self._take(fold[0], self.weight)
            own = {
                name: values.take(fold[0], mode="clip") for name, values in per_row(model).items()
            }
            fitted = replace(model, own).fit(X, y, sample_weight=weight)
            prediction = fitted.predict(self._take(fold[1], self.weight)[0])
            # A loss has no `info` in which to admit an unfinished solve.
            return (
                unless_failed(prediction, fitted.info.ok) if hasattr(fitted, "info") else prediction
            )

        # The checkpoint keeps the backward pass from holding a factor for each fold.
        return jax.lax.map(jax.checkpoint(refit) if is_many else refit, (train, test))


class DualValidation(Validation):
    """For SVMs, whose folds the host solves from warm starts. Their loss has kinks."""

    folds: Folds

    shortest_step: ClassVar[float] = 0.5
    scan_rise: ClassVar[float] = 0.05

    def measure(self, model: Any) -> tuple[Numbers, Numbers]:
        if is_tracing():
            return super().measure(model)
        loss, predictions, *_ = self.evaluate(on_host(model), {})
        return self.X.dtype.type(loss), predictions

    def evaluate(self, model: Any, values: dict[str, Numbers], starts: Any = None) -> Evaluation:
        """The slopes cost as much as the solves, so they wait until they are asked for."""
        data, layout = (self.X, self.y, self.weight), self.layout
        train, test = self.folds.train, self.folds.test
        used = np.flatnonzero(train[:, 0] != PADDING)
        solutions, starts = model.solve_folds(*data, train[used], layout, starts)

        def on_folds(function: Callable[..., Any], *stacks: np.ndarray) -> list[Any]:
            def run(at: int) -> Any:
                own_train, own_test, *rest = (stack[used[at]] for stack in (train, test, *stacks))
                fold = Split.of(*data, own_train, own_test)
                return on_host(function(model, fold, layout, solutions[at], *rest))

            return map_threads(run, range(len(used)))

        decisions = np.stack(on_folds(_decision))
        predictions = np.zeros((len(train), *decisions.shape[1:]), decisions.dtype)
        predictions[used] = decisions

        def slopes() -> dict[str, Numbers]:
            if not values:
                return {}
            cotangents = np.asarray(_cotangents(self, predictions))
            shares = on_folds(functools.partial(_pullback, values), cotangents)
            return {name: sum(share[name] for share in shares) for name in values}

        return Evaluation(float(_score(self, predictions)), predictions, slopes, starts)

    def thinned(self, kept: np.ndarray, rows: int) -> "DualValidation":
        """Its cost follows the rows in use, so one program serves all stages."""
        return dataclasses.replace(self, folds=self.folds.thinned(kept, 0.9 * rows))

    def compile(self, model: Any, values: dict[str, Numbers]) -> None:
        """All stages share their programs, which the first one compiles."""

    def _predict(self, model: Any) -> Array:
        return model.held_out(self.X, self.y, self.weight, self.folds, self.layout)


@compiled
def _decision(model: Any, fold: Split, layout: Any, found: Any) -> Array:
    return cast(model, fold.X.dtype).decide(fold, layout, found, False)


@compiled
def _score(validation: Validation, predictions: Array) -> Array:
    return validation.score(predictions)


@compiled
def _cotangents(validation: Validation, predictions: Array) -> Array:
    return jax.grad(validation.score)(predictions)  # type: ignore[no-any-return]


@compiled
def _pullback(
    values: dict[str, Array], model: Any, fold: Split, layout: Any, found: Any, cotangent: Array
) -> dict[str, Array]:
    def decide(free: dict[str, Array]) -> Array:
        return cast(replace(model, free), fold.X.dtype).decide(fold, layout, found, True)

    return jax.vjp(decide, values)[1](cotangent)[0]  # type: ignore[no-any-return]
