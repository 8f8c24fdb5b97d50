"""`tune` and `loss_surface`: the two ways to explore hyperparameters from the host."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import equinox as eqx
import numpy as np

from jaxkern.boundary import float64_scope, protected
from jaxkern.inputs import as_dataset, column_names
from jaxkern.models import Expansion
from jaxkern.models.interface import Task, as_model
from jaxkern.params import by_full_name, check_values, for_columns, names_under, per_row, replace
from jaxkern.runtime.hardware import working_dtype
from jaxkern.runtime.precision import Numbers, is_tracing, on_host
from jaxkern.runtime.printing import Readable
from jaxkern.selection.options import Options
from jaxkern.selection.problem import Problem
from jaxkern.selection.search import Search
from jaxkern.selection.space import Bounds
from jaxkern.selection.validation import LossLike
from jaxkern.status import ConvergenceWarning


class TuningResult(Readable):
    """What `tune` found.

    Attributes:
        model: The best model.
        fitted: Its fit to all rows.
        loss: Its objective, less any log prior. Having been minimised, this is an optimistic
            estimate of the test loss.
        rows: How many rows that loss is on, if `max_rows` made the search use a subsample.
        history: A dictionary for each evaluation: `seconds`, `rows`, `candidate`, `loss`,
            `penalty` and the hyperparameters.
        converged: False if `max_steps` or the callback ended the search.
        at_bounds: The names of the hyperparameters that ended on a bound.
        message: These facts in words.
    """

    model: Any
    fitted: Any = eqx.field(repr=False)
    loss: float
    history: list[dict[str, Any]] = eqx.field(repr=False)
    converged: bool = eqx.field(repr=False)
    at_bounds: list[str] = eqx.field(repr=False)
    message: str
    rows: int | None = eqx.field(default=None, repr=False)


def tune(
    model: Any,
    X: Numbers,
    y: Numbers = None,
    *,
    cv: Any = None,
    groups: Any = None,
    objective: Callable[..., Any] | None = None,
    loss: LossLike | None = None,
    ard: bool = False,
    fixed: Iterable[str] = (),
    bounds: Bounds | None = None,
    prior: Callable[[Any], Any] | None = None,
    sample_weight: Numbers = None,
    optimizer: Any = None,
    max_steps: int = Options.max_steps,
    tol: float = Options.tol,
    max_rows: int | None = None,
    seed: int = 0,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    progress: bool | None = None,
    dtype: Any = None,
) -> TuningResult:
    """Tune hyperparameters by descending the gradient of a held-out loss, then fit all rows.

    Args:
        model: A model, or a list of candidates.
        cv: A number of folds or a list of (train, test) index arrays. By default a Gaussian
            process uses its marginal likelihood, ridge leave-one-out, and others five folds.
        groups: A label for each row. Rows with one label are held out together.
        objective: Your own differentiable `objective(model, X, y)`, in place of those.
        loss: `loss(y, prediction)` for one held-out row.
        ard: Whether to tune one gamma for each feature, with a penalty on their spread.
        fixed: Names of hyperparameters to leave alone, such as `"kernel__gamma"`. The end of a
            name, `"gamma"`, serves wherever it is unambiguous.
        bounds: `(low, high)` by name, in natural units. Others are scaled to the data.
        prior: `prior(model)` is a log density, written in JAX, which is subtracted from the loss.
        sample_weight: Weights, in the fits and in the mean loss.
        optimizer: Any optax optimiser, to run on all rows. The default is BFGS, which takes
            its early steps on subsamples.
        max_steps: The most steps for one candidate on one sample size.
        tol: Stop when a further step promises less than this relative gain in loss, or this gain
            in log likelihood.
        max_rows: Search on a subsample of this size if there are more rows. By default 10,000 for
            dense solves, and 20,000 for SVMs and `Nystrom`. The final fit uses every row.
        seed: Chooses the subsamples.
        callback: Called with each row of the history. Return True to stop.
        progress: Whether to show a bar. By default, on long runs in a terminal or notebook.
        dtype: `"float64"`, the default except on a TPU, or `"float32"`.
    """
    models = list(model) if isinstance(model, list | tuple) else [model]
    if not models:
        raise ValueError("model is an empty list: there is nothing to tune.")
    options = Options(
        ard=ard,
        fixed=fixed,
        bounds=bounds,
        prior=prior,
        optimizer=optimizer,
        max_steps=max_steps,
        tol=tol,
        seed=seed,
        callback=callback,
        progress=progress,
    )
    if y is None and objective is None:
        raise ValueError("y is missing. Without targets, pass your own objective.")
    y = np.zeros(len(X)) if y is None else y
    scoring = {"cv": cv, "groups": groups, "objective": objective, "loss": loss}
    result, search = tune_quietly(
        models, (X, y, sample_weight), options, max_rows=max_rows, dtype=dtype, **scoring
    )
    if search.hit_step_limit:
        warnings.warn(result.message, ConvergenceWarning, stacklevel=2)
    return result


def tune_quietly(
    models: list[Any],
    data: tuple[Numbers, Numbers, Numbers],
    options: Options,
    *,
    max_rows: int | None,
    dtype: Any,
    **scoring: Any,
) -> tuple[TuningResult, Search]:
    """`tune` on X, y and weights, with its search, whose step limit the caller reports.

    Args:
        scoring: The `cv`, `groups`, `objective` and `loss` of `tune`.
    """
    frame, labels, sample_weight = data
    models = for_columns(models, column_names(frame))
    for one in models:
        as_model(one).require_columns(frame)
    X, y, weight = _host_dataset(*data, dtype)
    with float64_scope():
        models = [as_model(one).for_search(X, weight) for one in models]
        problem = Problem.of(models, (X, y, weight), **scoring)
        searched = problem.limited(max_rows, options.seed)
        search = Search(models, searched, options).run()
        model = search.best.model
        weights = {} if sample_weight is None else {"sample_weight": weight}
        # A classifier answers in the type of its labels.
        is_classifier = as_model(model).task is Task.CLASSIFICATION
        fitted = on_host(model.fit(X, labels if is_classifier else y, **weights))
        if problem.custom is None and not problem.is_marginal and options.prior is None:
            named = [
                *names_under(models, options.fixed),
                *by_full_name(models, options.bounds or {}),
            ]
            pinned = {*named, *per_row(model)}
            model, fitted = as_model(model).calibrated(fitted, X, y, weight, pinned)
    if isinstance(fitted, Expansion):
        fitted = protected(fitted.with_columns_of(frame))
    rows = None if searched is problem else searched.rows
    note = f" Searched on {rows:,} of the {len(X):,} rows." if rows else ""
    result = TuningResult(
        model=model,
        fitted=fitted,
        loss=search.best.loss,
        history=search.history,
        converged=search.converged,
        at_bounds=search.at_bounds,
        message=search.message + note,
        rows=rows,
    )
    return result, search


def loss_surface(
    model: Any,
    X: Numbers,
    y: Numbers,
    grid: Mapping[str, Iterable[Numbers]],
    *,
    sample_weight: Numbers = None,
    max_rows: int | None = None,
    **objective: Any,
) -> np.ndarray:
    """The loss that `tune` minimises, with one axis for each name in `grid`, in its order.

    Points are evaluated one at a time, in float64. Where a solve fails the loss is NaN.

    Args:
        grid: Values by hyperparameter name.
        max_rows: As in `tune`.
        objective: `cv`, `groups`, `objective` and `loss`, as in `tune`.
    """
    model, grid = for_columns(model, column_names(X)), by_full_name([model], grid)
    axes = [[np.asarray(value, np.float64) for value in values] for values in grid.values()]
    models = [replace(model, dict(zip(grid, at, strict=True))) for at in itertools.product(*axes)]
    for one in models:
        check_values(one)
    dataset = _host_dataset(X, y, sample_weight, None)
    with float64_scope():
        stage = Problem.of([model], dataset, **objective).limited(max_rows, 0).stage()
        losses = [float(stage.objective.measure(one)[0]) for one in models]
    return np.reshape(losses, [len(axis) for axis in axes])


def _host_dataset(
    X: Numbers, y: Numbers, sample_weight: Numbers, dtype: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if is_tracing():
        raise TypeError(
            "tune and loss_surface are host loops, which cannot run under jit, grad or vmap. "
            "Use loo_loss or cv_loss there."
        )
    X, y, weight = (np.asarray(a, working_dtype(dtype)) for a in as_dataset(X, y, sample_weight))
    return X, y, weight
