"""The fitted form of every model: a weighted sum of kernels on centres."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array

from jaxkern.boundary import Precise, precise_method
from jaxkern.inputs import as_rows, column_names, in_one_dtype, pad_rows, require_columns
from jaxkern.kernels import Kernel
from jaxkern.linalg.products import kernel_product
from jaxkern.params import cast
from jaxkern.runtime.backend import is_on_host, staged, working_size
from jaxkern.runtime.precision import Numbers, as_numpy, is_tracing, on_host
from jaxkern.status import Info, KernelOverflowError, SolveError, is_accurate, unless_failed

# Queries are answered this many at a time, so memory stays flat and Ctrl-C works.
_CHUNK = 8192


class Expansion(Precise):
    """``f(x) = Σᵢ coef[i] kernel(x, centers[i]) + intercept``.

    Attributes:
        info: How the solve ended.
        cancellation: How much larger the terms of the sum are than its result. Rounding
            errors are magnified by this factor.
        feature_names: The columns of X, if it was a DataFrame. Queries that are one must match.
    """

    kernel: Kernel
    centers: Numbers
    coef: Numbers
    intercept: Numbers
    info: Info
    cancellation: Numbers = eqx.field(repr=False)
    feature_names: tuple[str, ...] | None = eqx.field(
        default=None, static=True, kw_only=True, repr=False
    )

    @property
    def is_double(self) -> bool:
        return bool(self.coef.dtype == np.float64)

    def with_columns_of(self, X: Any) -> Self:
        """The fit, which will expect the columns of X if that is a DataFrame."""
        names = column_names(X)
        return self if names is None else dataclasses.replace(self, feature_names=names)

    @precise_method
    def predict(self, X: Numbers) -> Numbers:
        """The value of f on each row of X."""
        return self.evaluate(X)

    def evaluate(self, X: Numbers) -> Numbers:
        """Checked values of f, for a caller that is inside `keeps_precision`."""
        require_columns(X, self.feature_names)
        return kernel_sum(
            self.kernel, self.centers, self.coef, self.intercept, self.cancellation, X
        )


def kernel_sum(
    kernel: Kernel,
    centers: Numbers,
    coef: Numbers,
    intercept: Numbers,
    magnified: Numbers,
    X: Numbers,
) -> Numbers:
    """`Expansion.evaluate` on bare fields, since a module takes longer to build than a sum."""
    centers, coef = on_host((centers, coef))
    centers, coef, X = in_one_dtype(centers, coef, as_rows(X, "X", centers.shape[1]))
    if not len(centers):
        centers, coef = X[:1], np.zeros((1, *coef.shape[1:]), X.dtype)
    if is_tracing() or is_on_host():
        values = _evaluate(kernel, centers, coef, *on_host((intercept, magnified)), X)
    else:
        size = working_size(len(centers))
        terms = pad_rows(centers, size), pad_rows(coef, size, 0), intercept, magnified
        values = in_chunks(lambda rows: _evaluate(kernel, *terms, rows), X)
    return checked_values(values, kernel, coef, magnified)


def checked_values(values: Numbers, kernel: Kernel, coef: Numbers, magnified: Numbers) -> Numbers:
    """A fit's predictions, or if they are concrete and not finite, an error with the cause."""
    if is_tracing() or np.isfinite(values).all():
        return values
    if not np.isfinite(coef).all():
        raise SolveError("This fit failed under tracing, and cannot predict. See its info.")
    if is_accurate(magnified, values.dtype):
        raise KernelOverflowError.of(kernel, values.dtype)
    raise SolveError(
        f"Rounding in {values.dtype} would swamp this prediction, whose terms are "
        f"{magnified:.0e} times their sum. Scale X, or regularise more."
    )


def in_chunks(function: Callable[[Numbers], Numbers], X: Numbers) -> Numbers:
    """A function of each row. Concrete rows go to it in bounded chunks of a `working_size`."""
    if is_tracing():
        return function(X)
    # Equal chunks share one program.
    size = working_size(min(len(X), _CHUNK)) if len(X) > 1 else 1
    chunks = (X[start : start + size] for start in range(0, len(X), size))
    padded = chunks if is_on_host() else (pad_rows(chunk, size) for chunk in chunks)
    return np.concatenate([as_numpy(function(chunk)) for chunk in padded])[: len(X)]


@staged
def _evaluate(
    kernel: Kernel, centers: Array, coef: Array, intercept: Array, cancellation: Array, X: Array
) -> Array:
    kernel, intercept = cast(kernel, X.dtype), intercept.astype(X.dtype)
    values = kernel_product(kernel, X, centers, coef.reshape(len(coef), -1))
    values = (values + intercept.reshape(1, -1)).reshape(len(X), *coef.shape[1:])
    # A fit made in float64 may be traced in float32.
    return unless_failed(values, is_accurate(cancellation, X.dtype))
