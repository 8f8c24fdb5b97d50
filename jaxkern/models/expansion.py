"""The fitted form of every model: a weighted sum of kernels on centres."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.hardware import make_room_for_code, size_class
from jaxkern.hyperparameters import cast
from jaxkern.inputs import as_rows, in_one_dtype, pad_rows
from jaxkern.kernels import Kernel
from jaxkern.linalg.products import kernel_product
from jaxkern.precision import Numbers, is_tracing, on_host, precise_method
from jaxkern.status import MAX_ROUNDING_ERROR, Info, KernelOverflowError, SolveError

# Queries go to the device this many at a time, so memory stays flat and Ctrl-C works.
_CHUNK = 8192


class Expansion(eqx.Module):
    """``f(x) = Σᵢ coef[i] kernel(x, centers[i]) + intercept``.

    Attributes:
        info: How the solve ended.
        cancellation: How much larger the terms of the sum are than its result. Rounding
            errors are magnified by this factor.
    """

    kernel: Kernel
    centers: Numbers
    coef: Numbers
    intercept: Numbers
    info: Info
    cancellation: Numbers

    @precise_method
    def predict(self, X: Numbers) -> Numbers:
        """The value of f on each row of X."""
        return self.evaluate(X)

    def evaluate(self, X: Numbers) -> Numbers:
        """Checked values of f, for a caller that is inside `keeps_precision`."""
        fit = on_host(self)
        X = as_rows(X, "X", fit.centers.shape[1])
        centers, coef, X = in_one_dtype(fit.centers, fit.coef, X)
        if not len(centers):
            centers, coef = X[:1], np.zeros((1, *coef.shape[1:]), X.dtype)
        if is_tracing():
            return _evaluate(fit.kernel, centers, coef, fit.intercept, fit.cancellation, X)

        make_room_for_code()
        size = size_class(len(centers))
        terms = (pad_rows(centers, size), pad_rows(coef, size, 0), fit.intercept, fit.cancellation)
        values = np.empty((len(X), *coef.shape[1:]), X.dtype)
        for start in range(0, len(X), _CHUNK):
            chunk = X[start : start + _CHUNK]
            padded = pad_rows(chunk, size_class(len(chunk)) if len(chunk) > 1 else 1)
            result = _evaluate(fit.kernel, *terms, padded)
            values[start : start + _CHUNK] = np.asarray(result)[: len(chunk)]
        if not np.isfinite(values).all():
            if not np.isfinite(coef).all():
                raise SolveError("This fit failed under tracing, and cannot predict. See its info.")
            if is_accurate(fit.cancellation, X.dtype):
                raise KernelOverflowError.of(fit.kernel, X.dtype)
            raise SolveError(
                f"Rounding in {X.dtype} would swamp this prediction, whose terms are "
                f"{fit.cancellation:.0e} times their sum. Scale X, or regularise more."
            )
        return values


def is_accurate(cancellation: Numbers, dtype: Any) -> Numbers:
    return cancellation * float(jnp.finfo(dtype).eps) <= MAX_ROUNDING_ERROR


def unless_failed(values: Array, ok: Numbers) -> Array:
    """NaN unless `ok`. A selection would leave a failed result with a gradient of zero."""
    return values * jnp.where(ok, 1, jnp.nan).astype(values.dtype)


@eqx.filter_jit
def _evaluate(
    kernel: Kernel, centers: Array, coef: Array, intercept: Array, cancellation: Array, X: Array
) -> Array:
    kernel, intercept = cast(kernel, X.dtype), intercept.astype(X.dtype)
    values = kernel_product(kernel, X, centers, coef.reshape(len(coef), -1))
    values = (values + intercept.reshape(1, -1)).reshape(len(X), *coef.shape[1:])
    # A fit made in float64 may be traced in float32.
    return unless_failed(values, is_accurate(cancellation, X.dtype))
