"""Held-out predictions and losses, differentiable in the model and in the data."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.hardware import size_class
from jaxkern.hyperparameters import cast, check_values
from jaxkern.inputs import as_dataset, as_weights, pad_rows
from jaxkern.precision import Numbers, is_traced, is_tracing, keeps_precision, on_host
from jaxkern.selection.folds import PADDING, Folds, Splits, make_splits, strata_of
from jaxkern.status import SolveError

Loss: TypeAlias = Callable[[Array, Array], Array]

# Up to this many folds, refitting each costs no more than inverting the whole matrix.
_FEW_FOLDS = 6


def squared_error(y: Array, prediction: Array) -> Array:
    return (y - prediction) ** 2


class Outcome(NamedTuple):
    """What a validation yields beside its loss.

    Attributes:
        predictions: On the held-out rows, one fold a row.
        starts: Where an iterative model's solves ended, to start the next ones from.
    """

    predictions: Numbers = None
    starts: Numbers = None


class Validation(eqx.Module):
    """Padded data with its folds, or with none for leave-one-out. Call it on a model.

    Attributes:
        is_iterative: Whether the models solve their folds by iteration, as SVMs do.
        solved: Those solutions, if the host has found them for the model of the next call.
    """

    X: Numbers
    y: Numbers
    weight: Numbers
    score_weight: Numbers
    folds: Folds | None
    loss: Any
    layout: Any = eqx.field(static=True)
    sketch: bool = eqx.field(static=True)
    is_iterative: bool = eqx.field(static=True)
    solved: Any = None

    @classmethod
    def of(
        cls,
        model: Any,
        data: tuple[Numbers, Numbers, Numbers, Numbers],
        splits: Splits | None,
        loss: Loss | None = None,
        sketch: bool = False,
    ) -> "Validation":
        """Prepare X, y, and the weights of fit and score, for models of the kind of `model`."""
        X, y, weight, score_weight = data
        if len(X) < 2:
            raise ValueError("Cross-validation needs at least 2 rows, but there is only 1 sample.")
        folds, layout = None if splits is None else Folds.of(splits, len(X)), None
        if (is_iterative := hasattr(model, "held_out")) and splits:
            layout = model.layout(y, [train for train, _ in splits])
            y = y.reshape(len(y)) if y[0].size == 1 else y
        if loss is None:
            loss = model.default_loss(layout) if hasattr(model, "default_loss") else squared_error
        size = size_class(len(X))
        weights = pad_rows(weight, size, 0), pad_rows(score_weight, size, 0)
        padded = pad_rows(X, size), pad_rows(y, size), *weights
        return cls(*padded, folds, loss, layout, sketch, is_iterative)

    def prepared(self, model: Any, starts: Numbers = None) -> "Validation":
        """This validation, with the iterations that one concrete model needs already done."""
        if not self.is_iterative:
            return self
        solved = model.solve_folds(self.X, self.y, self.weight, self.folds, self.layout, starts)
        return dataclasses.replace(self, solved=solved)

    @property
    def tested(self) -> Array:
        return jnp.arange(len(self.X))[None] if self.folds is None else self.folds.test

    def __call__(self, model: Any) -> tuple[Array, Outcome]:
        """The mean loss over all held-out rows."""
        model = cast(model, self.X.dtype)
        if self.is_iterative:
            data = self.X, self.y, self.weight, self.folds
            outcome = Outcome(*model.held_out(*data, self.layout, self.solved))
        else:
            outcome = Outcome(self._predict(model))
        return self._score(outcome.predictions), outcome

    @eqx.filter_jit
    def baseline(self, like: Array) -> Array:
        """The loss of constant predictions: the mean target, or for classes no decision."""
        mean = jnp.average(self.y, axis=0, weights=self.weight)
        return self._score(jnp.broadcast_to(mean * (self.layout is None), like.shape))

    def _score(self, predictions: Array) -> Array:
        _, y, weight = self._take(self.tested.reshape(-1), self.score_weight)
        predictions = predictions.reshape(len(y), *predictions.shape[2:])
        if hasattr(self.loss, "pooled"):
            return self.loss.pooled(y, predictions, weight)
        losses = jax.vmap(self.loss)(y, predictions).reshape(len(y), -1).mean(1)
        return (weight * losses).sum() / weight.sum()

    def _take(self, rows: Array, weight: Array) -> tuple[Array, Array, Array]:
        is_real = rows != PADDING
        rows = jnp.where(is_real, rows, rows[0])
        return self.X[rows], self.y[rows], jnp.where(is_real, weight[rows], 0)

    def _predict(self, model: Any) -> Array:
        if self.folds is None:
            return model.leave_one_out(self.X, self.y, self.weight, self.sketch)[None]
        train, test = self.folds.train, self.folds.test
        is_many = len(test) > _FEW_FOLDS
        if is_many and self.folds.complementary and hasattr(model, "leave_out"):
            return model.leave_out(self.X, self.y, self.weight, test)

        def refit(fold: tuple[Array, Array]) -> Array:
            X, y, weight = self._take(fold[0], self.weight)
            fitted = model.fit(X, y, sample_weight=weight)
            return fitted.predict(self._take(fold[1], self.weight)[0])

        # The checkpoint keeps the backward pass from holding a factor for each fold.
        return jax.lax.map(jax.checkpoint(refit) if is_many else refit, (train, test))


def loo_splits(model: Any, rows: int) -> Splits | None:
    """None where the model has a closed form, and otherwise one fold for each row."""
    if hasattr(model, "leave_one_out"):
        return None
    return [(np.delete(np.arange(rows), row), np.array([row])) for row in range(rows)]


def explain_failure(model: Any, X: Numbers, y: Numbers, weight: Numbers) -> SolveError:
    """The error for a loss that is not finite. A plain fit usually knows the cause."""
    try:
        model.fit(X, y, sample_weight=weight)
    except SolveError as error:
        return error
    return SolveError(
        "The held-out loss or its gradient is not finite. Check that each fold has training rows "
        "of positive weight, that the problem is regularised enough for its precision, and that "
        "a custom kernel or loss and their derivatives are finite, also at x = z."
    )


@eqx.filter_jit
def loss_of(objective: Callable[[Any], tuple[Array, Any]], model: Any) -> Array:
    return objective(model)[0]


@eqx.filter_jit
def evaluate(validation: Validation, model: Any) -> tuple[Array, Array]:
    """The loss, and each row's mean prediction over the folds that test it."""
    value, (predictions, _) = validation(model)
    rows, size = validation.tested.reshape(-1), len(validation.X)
    flat = predictions.reshape(len(rows), -1)
    counts = jax.ops.segment_sum(jnp.ones_like(flat), rows, size)
    means = jax.ops.segment_sum(flat, rows, size) / jnp.maximum(counts, 1)
    return value, jnp.where(counts > 0, means, jnp.nan).reshape(size, *predictions.shape[2:])


def _held_out(
    model: Any,
    dataset: tuple[Numbers, Numbers, Numbers],
    splits: Splits | None,
    score_weight: Numbers = None,
    loss: Loss | None = None,
) -> tuple[Numbers, Numbers]:
    """The loss, and each row's mean held-out prediction."""
    check_values(model)
    X, y, weight = dataset
    scores = weight if score_weight is None else score_weight
    scores = as_weights(scores, len(X), X.dtype, "score_weight")
    validation = Validation.of(model, (X, y, weight, scores), splits, loss)
    if not is_tracing():
        validation = validation.prepared(on_host(model))
    value, by_row = on_host(evaluate(validation, model))
    if not is_traced(value) and not np.isfinite(float(value)):
        raise explain_failure(model, X, y, weight)
    return value, by_row[: len(X)]


@keeps_precision
def loo_loss(
    model: Any,
    X: Numbers,
    y: Numbers,
    *,
    sample_weight: Numbers = None,
    score_weight: Numbers = None,
    loss: Loss | None = None,
) -> Numbers:
    """The mean leave-one-out loss, which for ridge is exact from one factorisation.

    Args:
        sample_weight: Weights in the fits.
        score_weight: Weights in the mean, by default `sample_weight`.
        loss: `loss(y, prediction)` for one row, by default the squared error. Several values,
            one for each target, are averaged.
    """
    dataset = as_dataset(X, y, sample_weight)
    return _held_out(model, dataset, loo_splits(model, len(dataset[0])), score_weight, loss)[0]


@keeps_precision
def cv_loss(
    model: Any,
    X: Numbers,
    y: Numbers,
    cv: Any = None,
    *,
    groups: Any = None,
    sample_weight: Numbers = None,
    score_weight: Numbers = None,
    loss: Loss | None = None,
) -> Numbers:
    """The mean loss over the held-out rows of all folds. Other arguments are as in `loo_loss`.

    For a classifier the predictions are decision values, and the default loss is the logistic
    loss of their margins, at its best temperature.

    Args:
        cv: A number of shuffled, stratified folds, five by default,
            or a list of (train, test) index arrays.
        groups: A label for each row. Rows with one label are held out together.
    """
    dataset = as_dataset(X, y, sample_weight)
    splits = make_splits(cv, len(dataset[0]), groups, strata_of(model, dataset[1]))
    return _held_out(model, dataset, splits, score_weight, loss)[0]


@keeps_precision
def loo_predict(model: Any, X: Numbers, y: Numbers, *, sample_weight: Numbers = None) -> Numbers:
    """Each row's prediction from the fit to all other rows."""
    dataset = as_dataset(X, y, sample_weight)
    return _held_out(model, dataset, loo_splits(model, len(dataset[0])))[1]


@keeps_precision
def cv_predict(
    model: Any,
    X: Numbers,
    y: Numbers,
    cv: Any = None,
    *,
    groups: Any = None,
    sample_weight: Numbers = None,
) -> Numbers:
    """Each row's held-out prediction: their mean if several folds test it, and NaN if none does."""
    dataset = as_dataset(X, y, sample_weight)
    return _held_out(
        model, dataset, make_splits(cv, len(dataset[0]), groups, strata_of(model, dataset[1]))
    )[1]
