"""The objective that scores held-out rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import numpy as np
from jaxtyping import Array

from jaxkern.inputs import pad_rows, real_rows
from jaxkern.linalg.programs import Names
from jaxkern.models.held_out import Dataset, Folds, Splits
from jaxkern.models.interface import Task, as_model
from jaxkern.models.losses import Loss, as_loss
from jaxkern.params import cast, require_row_values
from jaxkern.runtime.precision import Numbers, namespace
from jaxkern.selection.objectives import SIGNAL, Evaluation, Objective

LossLike: TypeAlias = Loss | Callable[[Array, Array], Array]


class Validation(Objective):
    """The mean loss over the held-out rows of all folds. Call it on a model.

    Attributes:
        is_classifier, is_smooth, skips_padding: As for the models that it is for.
    """

    data: Dataset
    score_weight: Numbers
    loss: Loss
    is_classifier: bool = eqx.field(static=True)
    is_smooth: bool = eqx.field(static=True)
    skips_padding: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        model: Any,
        data: tuple[Numbers, Numbers, Numbers, Numbers],
        splits: Splits | None,
        loss: LossLike | None = None,
        sketch: bool = False,
    ) -> "Validation":
        """Prepare X, y, and the weights of fit and score, for models of the kind of `model`."""
        X, y, weight, score_weight = data
        require_row_values(model, len(X))
        if len(X) < 2:
            raise ValueError("Cross-validation needs at least 2 rows, but there is only 1 sample.")
        model, folds = as_model(model), None if splits is None else Folds.of(splits, len(X))
        layout = model.layout(y, [train for train, _ in splits]) if splits else None
        dataset = Dataset.of(X, model.targets(y), weight, folds=folds, layout=layout, sketch=sketch)
        loss = model.default_loss(layout) if loss is None else as_loss(loss)
        return cls(
            data=dataset,
            score_weight=pad_rows(score_weight, len(dataset.X), 0),
            loss=loss,
            is_classifier=model.task is Task.CLASSIFICATION,
            is_smooth=not model.has_kinks,
            skips_padding=model.skips_padding,
        )

    @property
    def tested(self) -> Numbers:
        """The row behind each prediction, one fold a row. Those past the end are padding."""
        folds = self.data.folds
        return np.arange(len(self.data.X), dtype=np.int32)[None] if folds is None else folds.test

    @property
    def has_kinks(self) -> bool:
        return not self.is_smooth

    def __call__(self, model: Any) -> tuple[Array, Array]:
        predictions = as_model(cast(model, self.data.X.dtype)).held_out(self.data)
        y, weight = self._targets()
        flat = predictions.reshape(len(y), *predictions.shape[2:])
        return self.loss.mean(y, flat, weight), predictions

    def in_closed_form(self, model: Any, names: Names, starts: Any) -> Evaluation | None:
        if (found := as_model(model).linearised_held_out(self.data, starts)) is None:
            return None
        loss, cotangent = self._score(found.value, with_cotangent=bool(names))
        slopes = functools.partial(found.pull, cotangent, names)
        return Evaluation(loss, found.value, slopes, found.starts, found.is_bulky)

    def shows_signal(self, loss: float, predictions: Numbers) -> bool:
        # The constant to beat is the mean target, or for classes no decision.
        mean = np.average(self.data.y, axis=0, weights=self.data.weight)
        constant = 0 if self.is_classifier else mean
        baseline, _ = self._score(np.full_like(predictions, constant), with_cotangent=True)
        return bool(loss <= SIGNAL * baseline)

    def residuals(self, predictions: Numbers) -> tuple[np.ndarray, np.ndarray]:
        """The slope of each row's loss, which for a squared error is its residual."""
        _, cotangent = self._score(predictions, with_cotangent=True)
        _, weight = self._targets()
        used = weight > 0
        slopes = cotangent.reshape(len(weight), -1)[used] / weight[used, None]
        return self.data.X[self.tested.reshape(-1)[used]], slopes

    def thinned(self, kept: np.ndarray, rows: int) -> "Validation | None":
        """Few training rows, but whole test folds, where padding costs nothing."""
        if not self.skips_padding or self.data.folds is None:
            return None
        data = dataclasses.replace(self.data, folds=self.data.folds.thinned(kept, 0.9 * rows))
        return dataclasses.replace(self, data=data)

    def _targets(self) -> tuple[Numbers, Numbers]:
        """The target and the weight of each prediction."""
        rows, is_real = real_rows(self.tested.reshape(-1), len(self.data.X))
        arrays = namespace(self.data.y, self.score_weight, rows)
        y, weight = (arrays.asarray(part)[rows] for part in (self.data.y, self.score_weight))
        return y, is_real * weight

    def _score(self, predictions: np.ndarray, with_cotangent: bool) -> tuple[Numbers, np.ndarray]:
        """The loss of concrete predictions, and its cotangent, or zeros if that is not wanted."""
        y, weight = self._targets()
        flat, used = predictions.reshape(len(y), *predictions.shape[2:]), weight > 0
        cotangent = np.zeros_like(flat)
        if not (used.any() and np.isfinite(flat).all()):
            return flat.dtype.type(np.nan), cotangent.reshape(predictions.shape)
        rows = y[used], flat[used], weight[used]
        if with_cotangent:
            loss, cotangent[used] = self.loss.value_and_cotangent(*rows)
        else:
            loss = self.loss.value(*rows)
        return flat.dtype.type(loss), cotangent.reshape(predictions.shape)
