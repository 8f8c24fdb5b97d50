"""Objectives: data, laid out so that one call turns a model into its loss."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.hardware import size_class
from jaxkern.hyperparameters import cast, per_row, replace, require_row_values
from jaxkern.inputs import pad_rows
from jaxkern.models.gaussian_process import target_variance
from jaxkern.precision import Numbers
from jaxkern.selection.folds import PADDING, Folds, Splits
from jaxkern.status import SolveError, unless_failed

Loss: TypeAlias = Callable[[Array, Array], Array]

# Up to this many folds, refitting each costs no more than inverting the whole matrix.
_FEW_FOLDS = 6
# Above this share of the loss of a constant, a model shows no signal.
_SIGNAL = 0.95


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


class Objective(eqx.Module):
    """What a search may ask of an objective, with the answers for a smooth, positive loss."""

    @abc.abstractmethod
    def __call__(self, model: Any) -> tuple[Array, Outcome]:
        """The model's loss."""

    @property
    def is_iterative(self) -> bool:
        """Whether models solve by iteration, as SVMs do, which leaves kinks in the loss."""
        return False

    @property
    def unit(self) -> float | None:
        """For a loss that is a logarithm already, its change when errors grow by a factor e."""
        return None

    def prepared(self, model: Any, starts: Numbers = None) -> "Objective":
        """This objective, with the iterations that one concrete model needs already done."""
        return self

    def shows_signal(self, loss: float, predictions: Numbers) -> bool:
        """Whether this result is clearly better than a constant's."""
        return True


class Custom(Objective):
    """The user's own `function(model, X, y, **options)`."""

    function: Callable[..., Array]
    X: Numbers
    y: Numbers
    options: dict[str, Numbers]

    def __call__(self, model: Any) -> tuple[Array, Outcome]:
        return self.function(cast(model, self.X.dtype), self.X, self.y, **self.options), Outcome()


class Marginal(Objective):
    """The negative log marginal likelihood of padded data."""

    X: Numbers
    y: Numbers
    weight: Numbers

    @classmethod
    def of(cls, model: Any, X: Numbers, y: Numbers, weight: Numbers) -> "Marginal":
        if not hasattr(model, "negative_log_likelihood"):
            raise TypeError(f"marginal_loss needs a GaussianProcess, not {type(model).__name__}.")
        require_row_values(model, len(X))
        size = size_class(len(X))
        return cls(pad_rows(X, size), pad_rows(y, size), pad_rows(weight, size, 0))

    def __call__(self, model: Any) -> tuple[Array, Outcome]:
        model = cast(model, self.X.dtype)
        return model.negative_log_likelihood(self.X, self.y, self.weight), Outcome()

    @property
    def unit(self) -> float:
        return float(np.count_nonzero(self.weight) * self.y[0].size / 2)

    def shows_signal(self, loss: float, predictions: Numbers) -> bool:
        variance = target_variance(self.y[self.weight > 0])
        return bool(loss / self.unit <= np.log(2 * np.pi * np.e * variance * _SIGNAL))


class Validation(Objective):
    """Padded data with its folds, or with none for leave-one-out. Call it on a model.

    Attributes:
        solved: The solutions of an iterative model's folds, if the host has found them.
    """

    X: Numbers
    y: Numbers
    weight: Numbers
    score_weight: Numbers
    folds: Folds | None
    loss: Any
    layout: Any = eqx.field(static=True)
    sketch: bool = eqx.field(static=True)
    iterates: bool = eqx.field(static=True)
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
        require_row_values(model, len(X))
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

    @property
    def is_iterative(self) -> bool:
        return self.iterates

    def prepared(self, model: Any, starts: Numbers = None) -> "Validation":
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

    def shows_signal(self, loss: float, predictions: Numbers) -> bool:
        return loss <= _SIGNAL * float(self._baseline(predictions))

    @eqx.filter_jit
    def _baseline(self, like: Array) -> Array:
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


def explain_failure(model: Any, X: Numbers, y: Numbers, weight: Numbers) -> SolveError:
    """The error for a loss that is not finite. A plain fit usually knows the cause."""
    try:
        model.fit(X, y, sample_weight=weight)
    except SolveError as error:
        return error
    return SolveError(
        "The loss or its gradient is not finite. Check that each fold has training rows "
        "of positive weight, that the problem is regularised enough for its solver, and that "
        "a custom kernel or loss and their derivatives are finite, also at x = z."
    )


@eqx.filter_jit
def loss_of(objective: Objective, model: Any) -> Array:
    return objective(model)[0]
