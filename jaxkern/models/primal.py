"""Ridge on the explicit features of linear and polynomial kernels, and their sums and products."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jaxtyping import Array, Float

from jaxkern.inputs import as_rows, in_one_dtype, pad_rows, require_columns
from jaxkern.kernels import Kernel, Linear
from jaxkern.kernels.explicit import feature_count, feature_map
from jaxkern.linalg.dense import matmul
from jaxkern.linalg.primal import Primal
from jaxkern.models.expansion import Expansion, checked_values, in_chunks
from jaxkern.params import cast, hyperparameters, replace
from jaxkern.runtime.backend import staged, xp
from jaxkern.runtime.hardware import memory_limit
from jaxkern.runtime.loops import branch
from jaxkern.runtime.precision import Numbers, is_tracing, on_host, without_derivatives
from jaxkern.solvers.least_squares import LeastSquares, Terms
from jaxkern.status import Info, Status, first_status, is_accurate, unless_failed

# The work grows with the cube of the features, and this many take some seconds.
_MOST_FEATURES = 5000


class PrimalFit(Expansion):
    """An expansion that predicts from the kernel's explicit features, where rounding is less.

    Attributes:
        slopes: The coefficient of each feature: for `Linear`, of each column of X.
    """

    slopes: Numbers

    def evaluate(self, X: Numbers) -> Numbers:
        require_columns(X, self.feature_names)
        X = in_one_dtype(self.centers, as_rows(X, "X", self.centers.shape[1]))[1]
        terms = self.slopes, self.intercept, self.cancellation
        values = in_chunks(lambda rows: _evaluate(self.kernel, *terms, rows), X)
        return checked_values(values, self.kernel, self.slopes, self.cancellation)


def is_narrow(kernel: Kernel, X: Numbers) -> bool:
    """Whether the kernel is linear, with so few columns that the primal is the quicker problem."""
    return type(kernel) is Linear and 8 * X.shape[1] <= len(X) and has_few_features(kernel, X)


def has_few_features(kernel: Kernel, X: Numbers) -> bool:
    """Whether a kernel has explicit features, and few enough to solve for."""
    count = feature_count(kernel, X.shape[1])
    return count <= _MOST_FEATURES and 64 * count * (X.shape[0] + count) <= memory_limit()


def fit_primal(problem: LeastSquares, y: Numbers) -> PrimalFit:
    """The fit, in the shape of y."""
    terms, slopes = on_host(_solve(problem.padded()))
    centers = problem.X if is_tracing() else problem.X.copy()
    terms, slopes = terms.leading(len(y)).shaped(y), slopes.reshape(-1, *y.shape[1:])
    return PrimalFit(problem.kernel, centers, *terms, slopes)


def primal_loo_residuals(problem: LeastSquares, otherwise: Callable[[], Array]) -> Array:
    """The leave-one-out residuals, which come from `otherwise` where the features cannot tell."""
    kernel, X, Y, weight, alpha, intercept = problem
    # The features hold the roots of the hyperparameters, which have a slope only above zero.
    values = {name: found.value for name, found in hyperparameters(kernel).items()}
    is_positive = xp.array([(value > 0).all() for value in values.values()], bool).all()
    kernel = replace(kernel, {name: xp.where(v > 0, v, 1) for name, v in values.items()})
    found = Primal.solve(feature_map(kernel, X), Y, weight, alpha, intercept)
    # A row that alone decides a slope leaves no digits in this difference.
    rest = 1 - found.leverage[:, None]
    has_digits = rest.min() > xp.finfo(X.dtype).eps ** 0.5
    return branch(is_positive & has_digits, lambda: found.residuals / rest, otherwise)


def fit_minimum_norm(problem: LeastSquares, y: np.ndarray) -> PrimalFit | None:
    """The smallest slopes among those that fit equally well, or None if there are no features."""
    kernel, X, Y, weight, alpha, intercept = problem
    features = np.asarray(_features(kernel, X))
    if not np.isfinite(features).all():
        return None
    root, share = np.sqrt(weight)[:, None], intercept * weight / weight.sum()
    origin, offset = share @ features, share @ Y
    design, targets = root * (features - origin), root * (Y - offset)
    ridge = np.sqrt(alpha, dtype=X.dtype) * np.eye(len(origin), dtype=X.dtype)
    slopes = _least_squares(np.vstack([design, ridge]), pad_rows(targets, len(X) + len(ridge), 0))
    dual = (targets - design @ slopes) / alpha if alpha else 0 * targets
    # A small alpha magnifies the residuals' rounding. Remove the part that predictions see.
    dual += np.linalg.lstsq(design.T, slopes - design.T @ dual)[0]
    coef = root * dual
    info = Info(np.int32(Status.OK), np.int32(1), X.dtype.type(0))
    magnified = np.asarray(_cancellation(features, slopes, Y - offset, weight))
    terms = Terms(coef, offset - origin @ slopes, info, magnified).shaped(y)
    return PrimalFit(kernel, X.copy(), *terms, slopes.reshape(-1, *y.shape[1:]))


def _least_squares(design: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The shortest solution, with the rank judged on columns of equal length."""
    lengths, eps = np.linalg.norm(design, axis=0), np.finfo(design.dtype).eps
    unit = np.where(lengths > 0, lengths, 1)[:, None]
    U, spectrum, Vt = np.linalg.svd(design / unit.T, full_matrices=False)
    is_kept = spectrum > len(design) * eps * spectrum[0]
    solution = Vt[is_kept].T @ (U[:, is_kept].T @ targets / spectrum[is_kept, None]) / unit
    # Dividing by a short column's length would magnify its rounding in these directions.
    free = np.where(np.abs(Vt[~is_kept]) > eps**0.7, Vt[~is_kept], 0).T / unit
    return np.asarray(solution - free @ np.linalg.lstsq(free, solution)[0])


def joined(fits: Sequence[Expansion], order: np.ndarray) -> Expansion:
    """One fit to the targets of several on the same centres, with its columns in this order."""

    def stacked(parts: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate(list(parts), axis=-1)[..., order]

    worst = max(fits, key=lambda fit: fit.cancellation)
    coef, intercept = stacked(fit.coef for fit in fits), stacked(fit.intercept for fit in fits)
    fields = worst.kernel, worst.centers, coef, intercept, worst.info, worst.cancellation
    if not any(isinstance(fit, PrimalFit) for fit in fits):
        return Expansion(*fields)
    features = np.asarray(_features(worst.kernel, worst.centers))
    slopes = (fit.slopes if isinstance(fit, PrimalFit) else features.T @ fit.coef for fit in fits)
    return PrimalFit(*fields, stacked(slopes))


@staged
def _features(kernel: Kernel, X: Array) -> Array:
    return feature_map(cast(kernel, X.dtype), X)


@staged
def _solve(problem: LeastSquares) -> tuple[Terms, Array]:
    kernel, X, Y, weight, alpha, intercept = problem
    features = _features(kernel, X)
    found = Primal.solve(features, Y, weight, alpha, intercept)
    centred = Y - matmul(intercept * weight / weight.sum(), Y)[None]
    magnified = _cancellation(*without_derivatives((features, found.slopes, centred, weight)))
    is_sound = is_accurate(magnified, X.dtype) & (alpha > 0)
    status = first_status({Status.ILL_CONDITIONED: ~is_sound})
    info = Info(status, np.int32(1), magnified * np.finfo(X.dtype).eps)
    coef, constant, slopes = (
        unless_failed(part, is_sound) for part in (found.coef, found.intercept, found.slopes)
    )
    return Terms(coef, constant, info, magnified), slopes


@staged
def _cancellation(features: Array, slopes: Array, targets: Array, weight: Array) -> Array:
    """How much larger the terms of a prediction are than the targets."""
    terms = matmul(matmul(weight, features**2), slopes**2)
    scale = matmul(weight, targets**2)
    return xp.sqrt(terms / xp.where(scale > 0, scale, xp.inf)).max()


@staged
def _evaluate(
    kernel: Kernel, slopes: Array, intercept: Array, magnified: Array, X: Array
) -> Float[Array, "n *t"]:
    values = matmul(_features(kernel, X), slopes.astype(X.dtype)) + intercept.astype(X.dtype)[None]
    return unless_failed(values, is_accurate(magnified, X.dtype))
