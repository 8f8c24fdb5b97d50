"""The fitted form of every model: a weighted sum of kernels on centres."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxkern.boundary import Precise, precise_method
from jaxkern.inputs import as_rows, column_names, in_one_dtype, pad_rows, require_columns
from jaxkern.kernels import Kernel
from jaxkern.linalg.products import cancellation, kernel_product
from jaxkern.params import cast
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import make_room_for_code, size_class
from jaxkern.runtime.precision import Numbers, as_numpy, is_tracing, on_host
from jaxkern.runtime.threads import map_threads
from jaxkern.status import Info, KernelOverflowError, SolveError, Status, is_accurate, unless_failed

# Queries go to the device this many at a time, so memory stays flat and Ctrl-C works.
_CHUNK = 8192
_SLIGHT_FLOPS = 1.5e8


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
    if is_tracing():
        return _evaluate(kernel, centers, coef, *on_host((intercept, magnified)), X)

    # Where the work is slight, coarse sizes save a compilation for each number of support vectors.
    size = max(128, 1 << (len(centers) - 1).bit_length())
    if size * (len(X) + 50) * (centers.shape[1] + coef[0].size + 100) > _SLIGHT_FLOPS:
        size = size_class(len(centers))
    terms = pad_rows(centers, size), pad_rows(coef, size, 0), intercept, magnified
    values = in_chunks(lambda rows: _evaluate(kernel, *terms, rows), X, threaded=True)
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


class Terms(NamedTuple):
    """The fields of an `Expansion` that a solve finds."""

    coef: Numbers
    intercept: Numbers
    info: Info
    cancellation: Numbers

    @classmethod
    def checked(
        cls,
        kernel: Kernel,
        centers: Array,
        is_used: Array,
        coef: Array,
        intercept: Array,
        info: Info,
        targets: Array,
        weight: Array,
    ) -> "Terms":
        """Terms that are NaN if the solve failed, or if rounding would swamp their sum.

        Args:
            targets: What the sum was fitted to, less any constant.
        """
        # A centre that is not in use gets exactly zero, and keeps its derivative.
        coef -= lax.stop_gradient(jnp.where(is_used[:, None], 0, coef))
        scale = jnp.sqrt(jnp.mean(targets * targets, 0, where=weight[:, None] > 0))
        magnified = cancellation(*lax.stop_gradient((centers, coef, scale)), kernel)
        status = jnp.select(
            [
                ~jnp.isfinite(kernel.gram_diagonal(centers)).all(),
                info.is_usable & ~is_accurate(magnified, coef.dtype),
            ],
            [Status.OVERFLOW.value, Status.ILL_CONDITIONED.value],
            info.status,
        )
        info = Info(status.astype(jnp.int32), info.steps, info.residual)
        coef, intercept = (unless_failed(part, info.is_usable) for part in (coef, intercept))
        return cls(coef, intercept, info, magnified)

    def shaped(self, y: Numbers) -> "Terms":
        """With no axis for the targets, if y has none."""
        targets = y.shape[1:]
        return self._replace(
            coef=self.coef.reshape(-1, *targets), intercept=self.intercept.reshape(targets)
        )

    def leading(self, count: int) -> "Terms":
        return self._replace(coef=self.coef[:count])


def in_chunks(
    function: Callable[[Numbers], Numbers], X: Numbers, threaded: bool = False
) -> Numbers:
    """A function of each row. Concrete rows go to it in bounded chunks, padded to a size class.

    Args:
        threaded: Overlap the chunks, for a function that does not keep every core busy.
    """
    if is_tracing():
        return function(X)
    make_room_for_code()
    # Equal chunks share one program.
    size = size_class(-(-len(X) // -(-len(X) // _CHUNK))) if len(X) > 1 else 1

    def answer(start: int) -> np.ndarray:
        chunk = X[start : start + size]
        return as_numpy(function(pad_rows(chunk, size)))[: len(chunk)]

    starts = range(0, len(X), size)
    return np.concatenate(map_threads(answer, starts) if threaded else [*map(answer, starts)])


@compiled
def _evaluate(
    kernel: Kernel, centers: Array, coef: Array, intercept: Array, cancellation: Array, X: Array
) -> Array:
    kernel, intercept = cast(kernel, X.dtype), intercept.astype(X.dtype)
    values = kernel_product(kernel, X, centers, coef.reshape(len(coef), -1))
    values = (values + intercept.reshape(1, -1)).reshape(len(X), *coef.shape[1:])
    # A fit made in float64 may be traced in float32.
    return unless_failed(values, is_accurate(cancellation, X.dtype))
