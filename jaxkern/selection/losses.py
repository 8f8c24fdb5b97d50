"""Held-out predictions and losses, differentiable in the model and in the data."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxkern.boundary import keeps_precision
from jaxkern.inputs import as_dataset, as_weights
from jaxkern.models.gaussian_process import GaussianProcess
from jaxkern.models.interface import as_model
from jaxkern.params import check_values, require_row_values
from jaxkern.runtime.lean import scatter_add
from jaxkern.runtime.precision import Numbers, is_traced, namespace, on_host
from jaxkern.selection.folds import Splits, make_splits
from jaxkern.selection.objectives import Marginal, explain_failure
from jaxkern.selection.validation import LossLike, Validation


def loo_splits(model: Any, rows: int) -> Splits | None:
    """None where the model has a closed form, and otherwise one fold for each row."""
    if as_model(model).has_leave_one_out:
        return None
    return [(np.delete(np.arange(rows), row), np.array([row])) for row in range(rows)]


def _by_row(tested: Numbers, predictions: Numbers, count: int) -> Numbers:
    """The mean prediction for each of `count` rows, over the folds that test it."""
    arrays = namespace(tested, predictions)
    rows = arrays.minimum(tested.reshape(-1), count)  # Padding adds to one spare row.
    flat = predictions.reshape(len(rows), -1)
    shape = count + 1, flat.shape[1]
    totals, counts = (scatter_add(shape, rows, part) for part in (flat, arrays.ones_like(flat)))
    means = arrays.where(counts > 0, totals / arrays.maximum(counts, 1), np.nan)
    return means[:count].reshape(count, *predictions.shape[2:])


def _dataset(
    model: Any, X: Numbers, y: Numbers, sample_weight: Numbers
) -> tuple[Numbers, Numbers, Numbers]:
    as_model(model).require_columns(X)
    return as_dataset(X, y, sample_weight)


def _held_out(
    model: Any,
    dataset: tuple[Numbers, Numbers, Numbers],
    splits: Splits | None,
    score_weight: Numbers = None,
    loss: LossLike | None = None,
) -> tuple[Numbers, Callable[[], Numbers]]:
    """The loss, and a function that gives each row's mean held-out prediction."""
    check_values(model)
    X, y, weight = dataset
    scores = weight if score_weight is None else score_weight
    scores = as_weights(scores, len(X), X.dtype, "score_weight")
    validation = Validation.of(model, (X, y, weight, scores), splits, loss)
    value, predictions = on_host(validation.measure(model))
    if not is_traced(value) and not np.isfinite(float(value)):
        raise explain_failure(model, X, y, weight)
    return value, lambda: _by_row(validation.tested, predictions, len(X))


def _with_deviations(
    model: Any, X: Numbers, y: Numbers, weight: Numbers
) -> tuple[Numbers, Numbers]:
    if not (isinstance(model, GaussianProcess) and model.has_leave_one_out):
        raise TypeError(
            f"return_std needs a GaussianProcess with its own fit, not {type(model).__name__}."
        )
    check_values(model)
    require_row_values(model, len(X))
    mean, variance = on_host(model.left_out(X, y, weight))
    if not is_traced(mean) and not np.isfinite(mean).all():
        raise explain_failure(model, X, y, weight)
    arrays, is_observed = namespace(variance, weight), weight.reshape(-1, *[1] * (y.ndim - 1)) > 0
    return mean, arrays.where(is_observed, arrays.sqrt(variance), np.inf)


@keeps_precision
def loo_loss(
    model: Any,
    X: Numbers,
    y: Numbers,
    *,
    sample_weight: Numbers = None,
    score_weight: Numbers = None,
    loss: LossLike | None = None,
) -> Numbers:
    """The mean leave-one-out loss, which for ridge is exact from one factorisation.

    Args:
        sample_weight: Weights in the fits.
        score_weight: Weights in the mean, by default `sample_weight`.
        loss: `loss(y, prediction)` for one row, by default the squared error. Several values,
            one for each target, are averaged.
    """
    dataset = _dataset(model, X, y, sample_weight)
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
    loss: LossLike | None = None,
) -> Numbers:
    """The mean loss over the held-out rows of all folds. Other arguments are as in `loo_loss`.

    For a classifier the predictions are decision values, and the default loss is the logistic
    loss of their margins, at its best temperature.

    Args:
        cv: A number of shuffled, stratified folds, five by default,
            or a list of (train, test) index arrays.
        groups: A label for each row. Rows with one label are held out together.
    """
    dataset = _dataset(model, X, y, sample_weight)
    splits = make_splits(cv, len(dataset[0]), groups, as_model(model).strata(dataset[1]))
    return _held_out(model, dataset, splits, score_weight, loss)[0]


@keeps_precision
def loo_predict(
    model: Any, X: Numbers, y: Numbers, *, sample_weight: Numbers = None, return_std: bool = False
) -> Numbers:
    """Each row's prediction from the fit to all other rows.

    Args:
        sample_weight: Weights in the fits.
        return_std: For a `GaussianProcess`, return the deviation of each left-out target too, in
            the shape of y. It includes that row's noise, and so is infinite at weight zero.

    Example:
        >>> mean, std = jk.loo_predict(jk.GaussianProcess(jk.RBF(), 0.1), X, y, return_std=True)
        >>> outliers = abs(y - mean) > 3 * std
    """
    dataset = _dataset(model, X, y, sample_weight)
    if return_std:
        return _with_deviations(model, *dataset)
    return _held_out(model, dataset, loo_splits(model, len(dataset[0])))[1]()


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
    dataset = _dataset(model, X, y, sample_weight)
    return _held_out(
        model, dataset, make_splits(cv, len(dataset[0]), groups, as_model(model).strata(dataset[1]))
    )[1]()


@keeps_precision
def marginal_loss(model: Any, X: Numbers, y: Numbers, *, sample_weight: Numbers = None) -> Numbers:
    """A Gaussian process's negative log marginal likelihood, summed over rows and targets.

    With `solver=Nystrom(m)` it is the negative of Titsias's bound, which is never less.

    Args:
        sample_weight: Divides each row's noise variance.
    """
    check_values(model)
    X, y, weight = _dataset(model, X, y, sample_weight)
    value = on_host(Marginal.of(model, X, y, weight).measure(model)[0])
    if not is_traced(value) and not np.isfinite(float(value)):
        raise explain_failure(model, X, y, weight)
    return value
