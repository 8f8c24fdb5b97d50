"""The prior mean of a Gaussian process, as a function of one row."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxkern.kernels.mapped import Function
from jaxkern.kernels.programs import by_rows
from jaxkern.linalg.programs import Names, Slopes, row_pullback
from jaxkern.params import Range, cast, hyperparameters, replace
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.precision import Numbers, is_traced

# A function with more weights is a network, whose own initial values and units suit it best.
_MOST_FITTED_WEIGHTS = 50
_ROWS_FOR_A_START = 1024


class _Holder(eqx.Module):
    """The function under its name in a process, where the row programs expect a kernel."""

    mean: Function

    is_slow: ClassVar[bool] = False


def as_mean(mean: Any) -> Any:
    return Function.of(mean) if callable(mean) else mean


def row_means(function: Function, X: Numbers) -> Numbers:
    """Its values on checked rows, with one column, or one for each target."""
    if not is_traced(means := unchecked_means(function, X)) and not np.isfinite(means).all():
        raise ValueError("The mean function is NaN or infinite on some rows of X.")
    return means


def unchecked_means(function: Function, X: Numbers) -> Numbers:
    """`row_means` for a loss, which must give a search NaN to back off from."""
    holder = _Holder(function)
    return by_rows(_row_means, holder, X) if is_on_host() else _row_means(holder, X)


def mean_slopes(function: Function, names: Names, X: np.ndarray, cotangent: np.ndarray) -> Slopes:
    """The slopes of ``Σ cotangent ∘ row_means``, for those of a model's names that are its own."""
    own = tuple(name for name in names if name.startswith("mean__"))
    return row_pullback(_row_means, _Holder(function), own, X, cotangent) if own else {}


def mean_ranges(function: Function, X: np.ndarray, Y: np.ndarray) -> dict[str, Range]:
    """Starts from a Gauss-Newton step, in units of each weight's standard error from one row.

    Otherwise a trend in raw units would be out of a search's reach.
    """
    holder = _Holder(function)
    found = {n: one.value for n, one in hyperparameters(holder).items() if one.kind == "real"}
    unravel: Any
    flat, unravel = ravel_pytree(found)
    if not 0 < len(flat) <= _MOST_FITTED_WEIGHTS:
        return {}
    rows = np.linspace(0, len(X) - 1, _ROWS_FOR_A_START).astype(int)
    X, Y, start = X[rows], Y[rows], np.asarray(flat)

    def residuals(weights: Numbers) -> np.ndarray:
        return np.ravel(Y - unchecked_means(replace(holder, unravel(weights)).mean, X))

    jacobian = np.broadcast_to(_jacobian(holder, found, X), (*Y.shape, len(start)))
    jacobian, before = jacobian.reshape(Y.size, -1), residuals(start)
    if not (np.isfinite(jacobian).all() and np.isfinite(before).all()):
        return {}
    lengths = np.linalg.norm(jacobian, axis=0)
    scales = 1 / np.where(lengths > 0, lengths, np.inf)
    inverse = scales[:, None] * np.linalg.pinv(jacobian * scales, 1e-8)
    ahead = start + inverse @ before
    if np.linalg.norm(residuals(ahead)) < np.linalg.norm(before):
        start = ahead
    unit = np.linalg.norm(inverse, axis=1) * np.linalg.norm(before)
    reach = 100 * np.where(unit > 0, unit, 1)
    starts, reaches = (jax.tree.map(np.asarray, unravel(part)) for part in (start, reach))
    # Only its width counts, as a real hyperparameter has no bounds.
    return {name: Range(starts[name], -reaches[name], reaches[name]) for name in found}


@compiled
def _row_means(holder: _Holder, X: Float[Array, "n d"]) -> Float[Array, "n t"]:
    return jax.vmap(cast(holder.mean, X.dtype))(X).reshape(len(X), -1).astype(X.dtype)


@compiled
def _jacobian(holder: _Holder, values: dict[str, Array], X: Array) -> Float[Array, "n t weights"]:
    flat, unravel = ravel_pytree(values)
    return jax.jacfwd(lambda flat: _row_means(replace(holder, unravel(flat)), X))(flat)
