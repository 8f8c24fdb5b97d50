"""Ridge on the explicit features of a linear or polynomial kernel."""

import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.dispatch import compiled
from jaxkern.hardware import memory_limit, size_class
from jaxkern.hyperparameters import cast
from jaxkern.inputs import as_rows, in_one_dtype, pad_rows, require_columns
from jaxkern.kernels import Kernel, Linear, Polynomial
from jaxkern.kernels.base import scalar
from jaxkern.linalg.primal import Primal
from jaxkern.models.expansion import Expansion, Terms, checked_values, in_chunks
from jaxkern.precision import Numbers, is_tracing, matmul, on_host
from jaxkern.status import Info, Status, is_accurate, unless_failed

# The work grows with the cube of the features, and this many take some seconds.
_MOST_FEATURES = 5000


class PrimalFit(Expansion):
    """An expansion that predicts from the kernel's explicit features, where rounding is less.

    Attributes:
        slopes: The coefficient of each feature: for `Linear`, of each column of X.
    """

    kernel: Linear | Polynomial
    slopes: Numbers

    def evaluate(self, X: Numbers) -> Numbers:
        require_columns(X, self.feature_names)
        X = in_one_dtype(self.centers, as_rows(X, "X", self.centers.shape[1]))[1]
        terms = self.slopes, self.intercept, self.cancellation
        values = in_chunks(lambda rows: _evaluate(self.kernel, *terms, rows), X)
        return checked_values(values, self.kernel, self.slopes, self.cancellation)


def is_narrow(kernel: Kernel, X: Numbers) -> bool:
    """Whether the kernel is linear, with so few columns that the primal is the smaller problem."""
    return type(kernel) is Linear and 2 * X.shape[1] <= len(X)


def has_few_features(kernel: Kernel, X: Numbers) -> bool:
    """Whether a concrete kernel has explicit features, and few enough to solve for."""
    count = kernel.feature_count(X.shape[1]) if type(kernel) in (Linear, Polynomial) else math.inf  # type: ignore[attr-defined]
    return count <= _MOST_FEATURES and 64 * count * (X.shape[0] + count) <= memory_limit()


def fit_primal(
    kernel: Kernel, alpha: Numbers, intercept: bool, X: Numbers, y: Numbers, weight: Numbers
) -> PrimalFit:
    size = size_class(len(X))
    padded = pad_rows(X, size), pad_rows(y, size), pad_rows(weight, size, 0)
    terms, slopes = on_host(_solve(kernel, alpha, intercept, *padded))
    return PrimalFit(kernel, X if is_tracing() else X.copy(), *terms.leading(len(X)), slopes)  # type: ignore[arg-type]


def fit_minimum_norm(
    kernel: Linear | Polynomial, intercept: bool, X: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> PrimalFit:
    """The limit of the fit as alpha falls to zero, with the smallest `coef` that gives it."""
    features, Y = np.asarray(_features(kernel, X)), y.reshape(len(y), -1)
    root, share = np.sqrt(weight)[:, None], intercept * weight / weight.sum()
    origin, offset = share @ features, share @ Y
    design = root * (features - origin)
    slopes = np.linalg.lstsq(design, root * (Y - offset))[0]
    coef = root * np.linalg.lstsq(design.T, slopes)[0]
    info = Info(np.int32(Status.OK), np.int32(1), X.dtype.type(0))
    magnified = np.asarray(_cancellation(features, slopes, Y - offset, weight))
    terms = Terms(coef, offset - origin @ slopes, info, magnified).shaped(y)
    return PrimalFit(kernel, X.copy(), *terms, slopes.reshape(-1, *y.shape[1:]))


def joined(fits: Sequence[Expansion], order: np.ndarray) -> Expansion:
    """One fit to the targets of several on the same centres, with its columns in this order."""

    def stacked(parts: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate(list(parts), axis=-1)[..., order]

    worst = max(fits, key=lambda fit: fit.cancellation)
    coef, intercept = stacked(fit.coef for fit in fits), stacked(fit.intercept for fit in fits)
    fields = worst.kernel, worst.centers, coef, intercept, worst.info, worst.cancellation
    if not any(isinstance(fit, PrimalFit) for fit in fits):
        return Expansion(*fields)
    features = np.asarray(_features(worst.kernel, worst.centers))  # type: ignore[arg-type]
    slopes = (fit.slopes if isinstance(fit, PrimalFit) else features.T @ fit.coef for fit in fits)
    return PrimalFit(*fields, stacked(slopes))  # type: ignore[arg-type]


@compiled
def _features(kernel: Linear | Polynomial, X: Array) -> Array:
    return cast(kernel, X.dtype).feature_map(X)


@compiled
def _solve(
    kernel: Linear | Polynomial, alpha: Array, intercept: bool, X: Array, y: Array, weight: Array
) -> tuple[Terms, Array]:
    features, Y = _features(kernel, X), y.reshape(len(y), -1)
    alpha = scalar("alpha", alpha).astype(X.dtype)
    found = Primal.solve(features, Y, weight, alpha, intercept)
    coef = weight[:, None] * found.residuals / alpha
    centred = Y - matmul(intercept * weight / weight.sum(), Y)[None]
    magnified = _cancellation(*lax.stop_gradient((features, found.slopes, centred, weight)))
    is_sound = is_accurate(magnified, X.dtype) & (alpha > 0)
    status = jnp.where(is_sound, Status.OK.value, Status.ILL_CONDITIONED.value).astype(jnp.int32)
    info = Info(status, jnp.int32(1), magnified * jnp.finfo(X.dtype).eps)
    coef, constant, slopes = (
        unless_failed(part, is_sound) for part in (coef, found.intercept, found.slopes)
    )
    return Terms(coef, constant, info, magnified).shaped(y), slopes.reshape(-1, *y.shape[1:])


@compiled
def _cancellation(features: Array, slopes: Array, targets: Array, weight: Array) -> Array:
    """How much larger the terms of a prediction are than the targets."""
    terms = matmul(matmul(weight, features**2), slopes**2)
    scale = matmul(weight, targets**2)
    return jnp.sqrt(terms / jnp.where(scale > 0, scale, jnp.inf)).max()


@compiled
def _evaluate(
    kernel: Linear | Polynomial, slopes: Array, intercept: Array, magnified: Array, X: Array
) -> Float[Array, "n *t"]:
    values = matmul(_features(kernel, X), slopes.astype(X.dtype)) + intercept.astype(X.dtype)[None]
    return unless_failed(values, is_accurate(magnified, X.dtype))
