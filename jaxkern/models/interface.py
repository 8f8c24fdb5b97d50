"""What `tune` and the losses may ask of a model."""

import abc
import enum
import functools
from collections.abc import Hashable
from typing import Any, ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.inputs import real_rows
from jaxkern.kernels.base import target_variance
from jaxkern.models.held_out import Dataset, Linearised
from jaxkern.models.labels import codes, count_classes
from jaxkern.models.losses import Loss, MarginLoss, RowLoss, squared_error
from jaxkern.params import Tunable, per_row, replace
from jaxkern.runtime.precision import Numbers, is_traced
from jaxkern.solvers.held_out import FEW_FOLDS
from jaxkern.status import unless_failed


class Task(enum.Enum):
    """What a model predicts. A classifier's folds are stratified, and scored by their margins."""

    REGRESSION = "regression"
    CLASSIFICATION = "classification"
    UNSUPERVISED = "unsupervised"


class Fit(Protocol):
    """What `Model.fit` returns. A classifier's also has `decision_function`."""

    def predict(self, X: Numbers) -> Numbers: ...


class Model(Tunable):
    """A model that `tune` and the held-out losses can work with. Subclass it, and write `fit`.

    Its numeric fields are its hyperparameters. `fit` must be traceable by JAX, and return an object
    with `predict(X)`. If that has an `info`, a fold whose solve failed counts as NaN.

    A classifier sets `task`, and gets labels from 0 to k - 1, or ±1. Its fit also has
    `decision_function(X)`: a score for each class, or for two classes one that is positive for the
    second.

    All other methods have defaults, which a model overrides where it knows a faster way.

    Attributes:
        task: A `Task`.
        search_rows: The default of `tune`'s `max_rows`.
        has_leave_one_out: Whether `held_out` has a closed form for leave-one-out.
        has_likelihood: Whether there is a `marginal_loss`.
        has_kinks: Whether its loss has them, so that short steps would measure no curvature.
        skips_padding: Whether a fold costs only as much as the rows that it uses.

    Example:
        >>> class Smoother(jk.Model):
        ...     kernel: jk.Kernel
        ...     def fit(self, X, y, sample_weight=None):
        ...         w = np.ones(len(X)) if sample_weight is None else sample_weight
        ...         predict = lambda Z: self.kernel(Z, X) @ (w * y) / (self.kernel(Z, X) @ w)
        ...         return types.SimpleNamespace(predict=predict)
        >>> jk.tune(Smoother(jk.RBF()), X, y).model.kernel.gamma
    """

    task: ClassVar[Task] = Task.REGRESSION
    search_rows: ClassVar[float] = np.inf
    has_leave_one_out: ClassVar[bool] = False
    has_likelihood: ClassVar[bool] = False
    has_kinks: ClassVar[bool] = False
    skips_padding: ClassVar[bool] = False

    _formulas: ClassVar[frozenset[str]] = frozenset({"fit"})

    @abc.abstractmethod
    def fit(self, X: Numbers, y: Numbers, sample_weight: Numbers = None) -> Fit:
        """The fitted model. A row of weight zero must have no effect."""

    @property
    def is_standard(self) -> bool:
        """Whether closed forms apply: no subclass has changed a formula and not their slopes."""
        return _keeps_its_formulas(type(self))

    @property
    def family(self) -> Hashable:
        """Candidates can be compared if they are of one family."""
        return self.task

    def require_columns(self, X: Any) -> None:
        """Refuse a DataFrame that does not match rows which the model holds."""

    def layout(self, y: Numbers, trains: Any = (slice(None),)) -> Hashable:
        """Check the targets, and find what fixes the shapes of a fit on each subset in `trains`."""
        if self.task is Task.CLASSIFICATION and not is_traced(y):
            count_classes(y.reshape(-1))
        return None

    def targets(self, y: Numbers) -> Numbers:
        """y in the shape of the predictions that a loss compares it with."""
        return y

    def strata(self, y: Numbers) -> Numbers:
        """The class of each row, of which each fold should get an even share. Otherwise None."""
        if self.task is not Task.CLASSIFICATION:
            return None
        self.layout(y)
        return codes(y.reshape(-1))

    def default_loss(self, layout: Any) -> Loss:
        return MarginLoss() if self.task is Task.CLASSIFICATION else RowLoss(squared_error)

    def held_out(self, data: Dataset) -> Array:
        """In a trace, each fold's predictions or decision values on its test rows."""
        (X, y, weight), folds = data.on_device(), data.folds
        is_classifier = self.task is Task.CLASSIFICATION
        y = y.astype(np.int32) if is_classifier else y
        assert folds is not None

        def refit(split: tuple[Array, Array]) -> Array:
            (train, is_real), (test, _) = (real_rows(rows, len(X)) for rows in split)
            own_weight = jnp.where(is_real, weight[train], 0)
            fitted: Any = self.on_rows(train).fit(X[train], y[train], sample_weight=own_weight)
            values = fitted.decision_function(X[test]) if is_classifier else fitted.predict(X[test])
            # A loss has no `info` in which to admit an unfinished solve.
            info = getattr(fitted, "info", None)
            return values if info is None else unless_failed(values, info.ok)

        # The checkpoint keeps the backward pass from holding a factor for each fold.
        is_many = len(folds.test) > FEW_FOLDS
        return jax.lax.map(jax.checkpoint(refit) if is_many else refit, (folds.train, folds.test))

    def linearised_held_out(self, data: Dataset, starts: Any) -> Linearised | None:
        """`held_out` in a direct call, if its derivative has a closed form.

        With None, JAX differentiates `held_out`, and compiles that for each size of the data.
        """
        return None

    def marginal_loss(self, data: Dataset, cautious: bool) -> Array:
        """In a trace, the negative log marginal likelihood.

        Args:
            cautious: Add a barrier before the point where only luck lets the model be fitted.
                A search must not end there, since the fit that follows rounds differently.
        """
        raise NotImplementedError

    def linearised_marginal_loss(self, data: Dataset, cautious: bool) -> Linearised | None:
        """As `linearised_held_out`, for `marginal_loss`."""
        return None

    def warm_marginal_loss(self, data: Dataset, cautious: bool, starts: Any) -> Linearised | None:
        """`linearised_marginal_loss`, for a model that iterates, from a similar one's `starts`."""
        return self.linearised_marginal_loss(data, cautious)

    @staticmethod
    def constant_loss(data: Dataset) -> float:
        """The `marginal_loss` of a model that ignores X. By default, that of Gaussian noise."""
        y = data.y[data.weight > 0]
        return float(y.size * np.log(2 * np.pi * np.e * target_variance(y)) / 2)

    @staticmethod
    def residuals(coef: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """From the `starts` of a likelihood, what is mere noise if the model has missed nothing.

        By default a row's coefficient, which is its residual over its noise.
        """
        return coef

    def on_rows(self, rows: Array) -> Self:
        """The model for a fit on these rows, where it holds a value for each."""
        return _on_rows(self, rows)

    def for_search(self, X: np.ndarray, weight: np.ndarray) -> Self:
        """The model that `tune` starts from, with anything that it draws from the rows drawn."""
        return self

    def calibrated(
        self, fit: Any, X: np.ndarray, y: np.ndarray, weight: np.ndarray, pinned: set[str]
    ) -> Any:
        """The model and its fit, with what held-out predictions cannot tell set from the data.

        Args:
            pinned: The hyperparameters that must stay as they are.
        """
        return self, fit


class _Plain(Model):
    """A user's module that has only `fit`."""

    module: Any

    def fit(self, X: Numbers, y: Numbers, sample_weight: Numbers = None) -> Any:
        return self.module.fit(X, y, sample_weight=sample_weight)

    def on_rows(self, rows: Array) -> Any:
        return _on_rows(self.module, rows)

    def for_search(self, X: np.ndarray, weight: np.ndarray) -> Any:
        return self.module

    def calibrated(
        self, fit: Any, X: np.ndarray, y: np.ndarray, weight: np.ndarray, pinned: set[str]
    ) -> Any:
        return self.module, fit


def as_model(model: Any) -> Model:
    """The model itself, or the defaults around a module that is no `Model`."""
    return model if isinstance(model, Model) else _Plain(model)


@functools.cache
def _keeps_its_formulas(kind: type[Model]) -> bool:
    nearest = next(base for base in kind.__mro__ if kind._formulas & vars(base).keys())
    return "_own_slopes" in vars(nearest)


def _on_rows(model: Any, rows: Array) -> Any:
    own = {name: values.take(rows, mode="clip") for name, values in per_row(model).items()}
    return replace(model, own)
