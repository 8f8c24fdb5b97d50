"""Support vector classification, regression and novelty detection."""

from typing import Any, ClassVar

import equinox as eqx
import numpy as np

from jaxkern.boundary import precise_method
from jaxkern.inputs import as_dataset, as_rows, as_targets, as_weights, in_one_dtype, pad_rows
from jaxkern.kernels.base import scalar, typical_value
from jaxkern.linalg.programs import Slopes
from jaxkern.models.interface import Task
from jaxkern.models.labels import are_labels, codes, labels_like, require_two_classes
from jaxkern.models.losses import MarginLoss
from jaxkern.models.svm.base import SupportVectorMachine
from jaxkern.models.svm.fits import ClassifierFit, OneClassFit, SVMFit
from jaxkern.models.svm.pairs import Classes
from jaxkern.params import Range, positive, require_positive, winsorised
from jaxkern.qp.problem import Dual
from jaxkern.qp.pullback import DualSlopes
from jaxkern.runtime.hardware import dual_blocks
from jaxkern.runtime.precision import Numbers, is_traced, namespace
from jaxkern.status import unless_failed


class SVMClassifier(SupportVectorMachine):
    """The soft-margin classifier, one against one for more than two classes.

    It minimises ``½ ‖f‖² + C Σ wᵢ max(0, 1 - yᵢ (f(xᵢ) + b))``.

    Args:
        C: The cost of a margin violation.
        n_classes: Needed only where the labels are traced.
        tol, max_steps, cache_size: See `SupportVectorMachine`.
    """

    C: Numbers = positive(default=1.0)
    n_classes: int | None = eqx.field(default=None, static=True)

    task: ClassVar[Task] = Task.CLASSIFICATION

    def __check_init__(self) -> None:
        require_positive("C", self.C)

    @precise_method
    def fit(
        self,
        X: Numbers,
        y: Numbers,
        sample_weight: Numbers = None,
        *,
        warm_start: SVMFit | None = None,
        progress: bool | None = None,
    ) -> ClassifierFit:
        """Fit labels 0 to k - 1, or ±1.

        Args:
            warm_start: An earlier fit on the same rows, to start from.
            progress: Whether to show a bar. By default, on long fits in a terminal or notebook.
        """
        [rows] = in_one_dtype(as_rows(X))
        y = _vector(as_targets(y, len(rows)))
        weight = as_weights(sample_weight, len(rows), rows.dtype)
        if not is_traced((y, weight)):
            require_two_classes(y, weight)
        return self._fit(rows, y, weight, warm_start, progress).with_columns_of(X)

    def layout(self, y: Numbers, trains: Any = (slice(None),)) -> Classes:
        return Classes.of(_vector(y), self.n_classes, trains)

    def dual_shape(self, rows: int, layout: Classes) -> tuple[int, int]:
        return layout.number * (layout.number - 1) // 2, layout.pair_rows

    def default_loss(self, layout: Classes) -> MarginLoss:
        return MarginLoss(pairs_among=layout.number)

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        unit = 1 / (weight * typical_value(self.kernel, X))
        return super().ranges(X, y, weight, ard=ard) | {
            "C": Range(3 * unit, unit / 100, 1e3 * unit)
        }

    def _box(self) -> Numbers:
        return scalar("C", self.C)

    def _duals(self, y: Numbers, weight: Numbers, used: Numbers, layout: Classes) -> Dual:
        labels = namespace(y, used).where(used, codes(_vector(y)), layout.number)
        bound = self._bounds(weight)
        if is_traced(y):  # Concrete labels have been checked.
            bound = unless_failed(bound, are_labels(y, layout.number))
        return layout.duals(labels, bound)

    def _own_slopes(self, duals: Dual, found: DualSlopes) -> Slopes:
        return {"C": found.log_box / self.C}

    def _fitted(self, y: Numbers, support: Numbers, layout: Classes, *fields: Any) -> ClassifierFit:
        y = namespace(y, support).asarray(y)
        labels = labels_like(y, layout.number)
        return ClassifierFit(*fields, labels, codes(y[support]))  # type: ignore[call-arg]


class SVMRegressor(SupportVectorMachine):
    """Support vector regression, which minimises ``½ ‖f‖² + C Σ wᵢ max(0, |rᵢ| - epsilon)``.

    Args:
        C: The cost of an error.
        epsilon: The size of error that costs nothing, in the units of y.
        tol, max_steps, cache_size: See `SupportVectorMachine`.
    """

    C: Numbers = positive(default=1.0)
    epsilon: Numbers = positive(default=0.1)

    _has_many_free: ClassVar[bool] = True

    def __check_init__(self) -> None:
        require_positive("C", self.C)

    @precise_method
    def fit(
        self,
        X: Numbers,
        y: Numbers,
        sample_weight: Numbers = None,
        *,
        warm_start: SVMFit | None = None,
        progress: bool | None = None,
    ) -> SVMFit:
        """Fit one target. The other arguments are as in `SVMClassifier.fit`."""
        return self._fit(*as_dataset(X, y, sample_weight), warm_start, progress).with_columns_of(X)

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        spread = float(np.std(winsorised(y))) or 1.0
        unit = spread / (weight * typical_value(self.kernel, X))
        return super().ranges(X, y, weight, ard=ard) | {
            "C": Range(3 * unit, unit / 100, 1e3 * unit),
            "epsilon": Range(spread / 10, spread / 1000, spread),
        }

    def _box(self) -> Numbers:
        return scalar("C", self.C)

    def _duals(self, y: Numbers, weight: Numbers, used: Numbers, layout: None) -> Dual:
        bound, y = used * self._bounds(weight), _vector(y)
        return _single(y, -bound, bound, scalar("epsilon", self.epsilon), 0 * bound)

    def _own_slopes(self, duals: Dual, found: DualSlopes) -> Slopes:
        return {"C": found.log_box / self.C, "epsilon": np.asarray(found.epsilon)}

    def _fitted(self, y: Numbers, support: Numbers, layout: None, *fields: Any) -> SVMFit:
        return SVMFit(*fields)


class OneClass(SupportVectorMachine):
    """The one-class SVM, which finds a region that holds all but a share `nu` of the rows.

    Args:
        nu: In (0, 1]: at most this share is outside, and at least this share are support vectors.
        tol, max_steps, cache_size: See `SupportVectorMachine`.
    """

    nu: Numbers = positive(default=0.5)

    def __check_init__(self) -> None:
        if not is_traced(self.nu) and not np.all((self.nu > 0) & (self.nu <= 1)):
            raise ValueError(f"nu must be above 0 and at most 1, not {self.nu}.")

    @precise_method
    def fit(
        self,
        X: Numbers,
        y: Numbers = None,
        sample_weight: Numbers = None,
        *,
        warm_start: SVMFit | None = None,
        progress: bool | None = None,
    ) -> OneClassFit:
        """Fit the rows of X, and ignore y. The rest is as in `SVMClassifier.fit`."""
        [rows] = in_one_dtype(as_rows(X))
        weight = as_weights(sample_weight, len(rows), rows.dtype)
        no_targets = np.zeros(len(rows), rows.dtype)
        return self._fit(rows, no_targets, weight, warm_start, progress).with_columns_of(X)

    def _box(self) -> Numbers:
        return np.float32(1)

    def _duals(self, y: Numbers, weight: Numbers, used: Numbers, layout: None) -> Dual:
        xp, bound = namespace(self, weight, used), used * weight
        # As in LIBSVM, the first rows start full. Written so that the sum has the right slope.
        total, filled = scalar("nu", self.nu) * bound.sum(), bound.cumsum()
        is_last = xp.arange(len(bound)) == (filled < total).sum()
        start = xp.where(filled < total, bound, xp.where(is_last, total - (filled - bound), 0))
        return _single(0 * bound, 0 * bound, bound, 0.0, start)

    def _own_slopes(self, duals: Dual, found: DualSlopes) -> Slopes:
        return {"nu": found.total.sum() * duals.high.sum()}

    def _fitted(self, y: Numbers, support: Numbers, layout: None, *fields: Any) -> OneClassFit:
        return OneClassFit(*fields)


def _single(linear: Numbers, low: Numbers, high: Numbers, epsilon: Numbers, start: Numbers) -> Dual:
    """A stack of one dual, on all rows."""
    xp, size = namespace(linear, high, epsilon, start), len(linear)
    dtype, room = linear.dtype, dual_blocks(size).rows
    linear, low, high, start = (
        pad_rows(xp.asarray(part, dtype), room, 0)[None] for part in (linear, low, high, start)
    )
    rows = pad_rows(np.arange(size, dtype=np.int32), room)[None]
    return Dual(
        rows, np.array([size], np.int32), linear, low, high, xp.full(1, epsilon, dtype), start
    )


def _vector(y: Numbers) -> Numbers:
    if y.shape[1:] not in ((), (1,)):
        raise ValueError(f"An SVM fits one target, but y has shape {y.shape}.")
    return y.reshape(-1)
